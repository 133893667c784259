"""How far an output may lie from the reference, element by element."""

import math
import numbers
from dataclasses import asdict, dataclass

import numpy as np

from perfkit.errors import require
from perfkit.threads import map_slices


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by atol + rtol·|true| + rms·(outputs' RMS) + peak·(largest |true|).

    `Tolerance()` demands the reference's value, rounded to the output's type.
    """

    rtol: float = 0.0
    atol: float = 0.0
    rms: float = 0.0
    peak: float = 0.0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            usable = isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
            require(
                usable, f"A tolerance's {name} must be a finite number from 0 up, not {value!r}."
            )

    def __str__(self) -> str:
        terms = {"": self.atol, "·|true|": self.rtol, "·RMS": self.rms, "·max|true|": self.peak}
        return " + ".join(f"{value:g}{unit}" for unit, value in terms.items() if value) or "exact"

    def allowed(self, expected: np.ndarray) -> np.ndarray:
        if self == Tolerance():
            return np.zeros(expected.shape)
        size = sizes(expected)
        shared = self.atol
        if self.rms:
            shared += self.rms * rms(size)
        if self.peak:
            shared += self.peak * size.max(initial=0)
        size *= self.rtol
        size += shared
        return size


def as_tolerance(value: "Tolerance | float | None") -> Tolerance | None:
    """A bare number is relative: to each true value, and to the outputs' RMS."""
    if value is None or isinstance(value, Tolerance):
        return value
    return Tolerance(rtol=value, rms=value)


def sizes(expected: np.ndarray) -> np.ndarray:
    """Magnitudes, with 0 for NaN and infinities: those must be matched, not approached."""
    size = np.abs(expected, dtype=np.float64)
    size[~np.isfinite(size)] = 0
    return size


def rms(size: np.ndarray) -> float:
    peak = size.max(initial=0)
    if not peak:
        return 0.0
    flat = size.reshape(-1)
    squares = map_slices(lambda part: np.square(flat[part] / peak).sum(), flat.size)
    return float(peak * np.sqrt(sum(squares) / flat.size))
