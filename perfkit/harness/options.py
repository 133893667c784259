"""The settings of a sweep, checked."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from perfkit.errors import unknown
from perfkit.harness.calls import require
from perfkit.runs.records import HOST_MODES, MODES

WARMUP_S = 0.02
ROUNDS = 40
TIMEOUT_S = 60.0
# Set in a notebook that `perfkit report` runs.
ORDERS_VARIABLE = "PERFKIT_STUDY"


@dataclass(frozen=True)
class Options:
    device: str = "gpu"
    modes: Any = None
    warmup: float = WARMUP_S
    rounds: int = ROUNDS
    seed: int = 0
    isolate: bool = False
    timeout: float = TIMEOUT_S
    progress: bool = True
    devices: Any = None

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
        object.__setattr__(self, "modes", self._checked_modes())
        object.__setattr__(self, "devices", self._checked_devices())

    def _checked_devices(self) -> tuple[int, ...]:
        if self.devices is None:
            return ()
        cards = list(self.devices) if isinstance(self.devices, Iterable) else [self.devices]
        usable = all(isinstance(card, numbers.Integral) and int(card) >= 0 for card in cards)
        require(usable, f"devices must be cards' numbers, such as [0, 1], not {self.devices!r}.")
        return tuple(map(int, cards))

    def _checked_modes(self) -> tuple[str, ...]:
        asked = "cold" if self.modes is None else self.modes
        listed = isinstance(asked, Iterable) and not isinstance(asked, str)
        modes = list(asked) if listed else [asked]
        require(bool(modes), f"modes is empty. Choose from {', '.join(MODES)}.")
        for mode in modes:
            if mode not in MODES:
                raise unknown("mode", mode, MODES)
        if self.device == "cpu":  # It has only the host's clock.
            return tuple(mode for mode in HOST_MODES if mode in modes) or ("solo",)
        return tuple(mode for mode in MODES if mode in modes)
