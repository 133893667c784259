"""The settings of a sweep, checked."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from perfkit.errors import require, unknown
from perfkit.spec.terms import HOST_MODES, MODES, DeviceKind, Mode

WARMUP_S = 0.02
ROUNDS = 40
TIMEOUT_S = 60.0
# `perfkit report` sets this environment variable for the notebook that it runs.
CONFIGURATION_VARIABLE = "PERFKIT_STUDY"


@dataclass(frozen=True)
class Options:
    """The options of `compare`. `checked` makes them from what a user gave."""

    device: DeviceKind = "gpu"
    modes: tuple[Mode, ...] = ("cold",)
    warmup: float = WARMUP_S
    rounds: int = ROUNDS
    seed: int = 0
    isolate: bool = False
    timeout: float = TIMEOUT_S
    progress: bool = True
    devices: tuple[int, ...] = ()

    @classmethod
    def checked(cls, **given: Any) -> "Options":
        """`modes` and `devices` may also be None, one value, or any iterable."""
        modes = _checked_modes(given.pop("modes", None), given.get("device", "gpu"))
        devices = _checked_devices(given.pop("devices", None))
        return cls(modes=modes, devices=devices, **given)

    def __post_init__(self) -> None:
        if self.device not in ("gpu", "cpu"):
            raise unknown("device", self.device, ("gpu", "cpu"))
        for name, least in (("rounds", 1), ("seed", 0)):
            value = getattr(self, name)
            usable = isinstance(value, numbers.Integral) and int(value) >= least
            require(usable, f"{name} must be a whole number from {least} up, not {value!r}.")
            object.__setattr__(self, name, int(value))
        for name in ("warmup", "timeout"):
            value = getattr(self, name)
            usable = isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
            require(usable, f"{name} must be a number of seconds, not {value!r}.")
        require(self.timeout > 0, "timeout must be more than 0 seconds.")


def _checked_devices(devices: Any) -> tuple[int, ...]:
    if devices is None:
        return ()
    cards = list(devices) if isinstance(devices, Iterable) else [devices]
    usable = all(isinstance(card, numbers.Integral) and int(card) >= 0 for card in cards)
    require(usable, f"devices must be cards' numbers, such as [0, 1], not {devices!r}.")
    return tuple(map(int, cards))


def _checked_modes(given: object, device: DeviceKind) -> tuple[Mode, ...]:
    asked = "cold" if given is None else given
    modes = list(asked) if isinstance(asked, Iterable) and not isinstance(asked, str) else [asked]
    require(bool(modes), f"modes is empty. Choose from {', '.join(MODES)}.")
    for mode in modes:
        if mode not in MODES:
            raise unknown("mode", mode, MODES)
    if device == "cpu":  # The CPU has only the host's clock.
        return tuple(mode for mode in HOST_MODES if mode in modes) or ("solo",)
    return tuple(mode for mode in MODES if mode in modes)
