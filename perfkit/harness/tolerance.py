"""How far an output may lie from the reference, element by element."""

import math
import numbers
from collections.abc import Callable
from dataclasses import asdict, dataclass

import ml_dtypes
import numpy as np

from perfkit.harness.calls import require

# In units of eps. The first leaves room for fast intrinsics: exp(x) loses about |x| of them.
EPS_OF_VALUE = 64
EPS_OF_TERMS = 16
# Types of 16 bits are taken to accumulate in float32, and to be rounded a few times on top.
ROUNDINGS_OF_VALUE = 4
ROUNDINGS_OF_TERMS = 1
# From this many terms an output on, the problem counts as a reduction.
REDUCTION = 16
# A few huge outputs may not raise the terms' magnitude further above the typical one than this.
OUTLIER = 1024
SAMPLE = 1 << 16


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
        size = sizes(expected)
        return self.rtol * size + (
            self.atol + self.rms * rms(size) + self.peak * size.max(initial=0)
        )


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
    return float(peak * np.sqrt(np.mean(np.square(size / peak)))) if peak else 0.0


def typical(size: np.ndarray) -> float:
    """The median of the non-zero magnitudes."""
    some = size.reshape(-1)[:: size.size // SAMPLE | 1]
    return float(np.median(some[some > 0])) if some.any() else 0.0


def terms_magnitude(size: np.ndarray, terms: float, sensitivity: Callable[[], float]) -> float:
    """The size of the terms that make up an output, where the problem does not say.

    It is the outputs' RMS, with two exceptions: outliers may not inflate it, and cancellation in
    a reduction may not hide it. `sensitivity()` is how far a typical output moves, per relative
    change of the inputs. Rounding errors grow with the square root of the count of terms.
    """
    magnitude, usual = rms(size), typical(size)
    skewed = magnitude > OUTLIER * usual
    if skewed or terms >= REDUCTION:
        moved = sensitivity()
        magnitude = min(magnitude, OUTLIER * max(usual, moved))
        if terms >= REDUCTION:
            magnitude = max(magnitude, moved)
    return magnitude * max(1, math.sqrt(terms) / 8)


def default_allowed(
    size: np.ndarray, dtype: np.dtype, magnitude: np.ndarray | float, longest_row: int
) -> np.ndarray:
    """A few eps of each true value, plus some of the terms' magnitude.

    An output may be scaled by a sum over a row, so long rows widen the first part.
    """
    own, working = ml_dtypes.finfo(dtype), np.finfo(np.float64 if dtype.itemsize == 8 else "f4")
    of_value = float(working.eps) * max(EPS_OF_VALUE, math.sqrt(longest_row))
    allowed = of_value * size
    allowed += EPS_OF_TERMS * float(working.eps) * magnitude + float(working.tiny)
    if dtype.itemsize < 4:
        allowed += ROUNDINGS_OF_VALUE * float(own.eps) * size + float(own.smallest_subnormal)
        allowed += ROUNDINGS_OF_TERMS * float(own.eps) * np.minimum(magnitude, rms(size))
    return allowed
