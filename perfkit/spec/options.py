"""The settings of a sweep, checked."""

import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perfkit.errors import require, unknown
from perfkit.spec.terms import HOST_MODES, MODES, DeviceKind, Mode, is_non_negative

WARMUP_S = 0.02
ROUNDS = 40
TIMEOUT_S = 60.0
# `perfkit report` sets this environment variable for the notebook that it runs.
CONFIGURATION_VARIABLE = "PERFKIT_STUDY"


@dataclass(frozen=True)
class Explain:
    """The settings of the pass that says why variants are slow. `explain=True` takes the defaults.

    metrics: further metrics of Nsight Compute, by their names, for `run.counters`.
    keep: a folder in which to keep the `.ncu-rep` files.
    variants: the names of those to explain; by default, all.
    shapes: likewise, the shapes. A dict with some of the keys stands for every shape that has them.
    counters: whether to run Nsight Compute at all.
    budget_s: the most seconds for a sweep's pass. Rows that it does not reach say so.
    """

    metrics: Sequence[str] = ()
    keep: str | os.PathLike[str] | None = None
    variants: Sequence[str] | None = None
    shapes: Sequence[Mapping[str, object]] | None = None
    counters: bool = True
    budget_s: float = 300.0

    def __post_init__(self) -> None:
        given = self.metrics.split(",") if isinstance(self.metrics, str) else self.metrics
        metrics = tuple(str(name).strip() for name in given)
        for name in metrics:
            example = "such as lts__t_sector_hit_rate.pct"
            require(
                bool(re.fullmatch(r"[\w.]+", name)), f"{name!r} is no metric's name, {example}."
            )
        object.__setattr__(self, "metrics", metrics)
        if isinstance(self.variants, str):
            object.__setattr__(self, "variants", [self.variants])
        if isinstance(self.shapes, Mapping):
            object.__setattr__(self, "shapes", [self.shapes])
        are_dicts = all(isinstance(each, Mapping) for each in self.shapes or ())
        require(are_dicts, f"The shapes to explain must be dicts, not {self.shapes!r}.")
        require(is_seconds(self.budget_s), f"budget_s must be seconds, not {self.budget_s!r}.")

    def names(self, variant: str) -> bool:
        """The name of a function stands for all of its configurations."""
        own = {variant, variant.partition("(")[0]}
        return self.variants is None or not own.isdisjoint(self.variants)

    def covers(self, shape: Mapping[str, object]) -> bool:
        return self.shapes is None or any(each.items() <= shape.items() for each in self.shapes)


def is_seconds(value: object) -> bool:
    return is_non_negative(value) and value != 0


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
    explain: Explain | None = None

    @classmethod
    def checked(cls, **given: Any) -> "Options":
        """`modes` and `devices` may also be None, one value, or any iterable."""
        modes = _checked_modes(given.pop("modes", None), given.get("device", "gpu"))
        devices = _checked_devices(given.pop("devices", None))
        explain = given.pop("explain", None)
        usable = isinstance(explain, bool | Explain | None)
        require(usable, f"explain must be True, False or a pk.Explain, not {explain!r}.")
        explain = Explain() if explain is True else explain or None
        return cls(modes=modes, devices=devices, explain=explain, **given)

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
            require(is_non_negative(value), f"{name} must be a number of seconds, not {value!r}.")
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
