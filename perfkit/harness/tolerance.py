"""How far an output may lie from the reference, element by element."""

import math
import numbers
from dataclasses import asdict, dataclass

import ml_dtypes
import numpy as np

from perfkit import cores
from perfkit.harness.calls import require

# In units of eps. The first leaves room for fast intrinsics: exp(x) loses about |x| of them.
EPS_OF_VALUE = 64
EPS_OF_TERMS = 16
# Types of 16 bits are taken to accumulate in float32, and to be rounded a few times on top.
ROUNDINGS = 2.5
# A few huge outputs may not raise the terms' magnitude further above the typical one than this.
OUTLIER = 64
# From this many terms an output on, the problem counts as a reduction.
REDUCTION = 16
# However ill-conditioned a problem, its terms count as at most this many times its outputs.
# Otherwise zeros could pass. The second figure is for types of 16 bits.
WORST_CONDITION, WORST_NARROW_CONDITION = 512, 2
# A float32 sum of more terms than this, one after another, is no longer a fair way to add.
MOST_TERMS = 1 << 20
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
        if self == Tolerance():
            return np.zeros(expected.shape)
        size = sizes(expected)
        shared = self.atol + (self.rms and self.rms * rms(size))
        shared += self.peak and self.peak * size.max(initial=0)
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
    squares = cores.in_pieces(lambda part: np.square(flat[part] / peak).sum(), flat.size)
    return float(peak * np.sqrt(sum(squares) / flat.size))


def typical(size: np.ndarray) -> float:
    """The median of the distinct non-zero magnitudes. A mask's constant counts only once."""
    fraction, exponent = np.frexp(size.reshape(-1)[:: size.size // SAMPLE | 1])
    distinct = np.unique(np.ldexp(np.trunc(fraction * 2**20) / 2**20, exponent))
    return float(np.median(distinct[distinct > 0])) if distinct.any() else 0.0


def _working(dtype: np.dtype) -> np.finfo:
    return np.finfo(np.float64 if dtype.itemsize == 8 else np.float32)


def default_allowed(size: np.ndarray, dtype: np.dtype, magnitude: np.ndarray | None) -> np.ndarray:
    """A few eps of each true value, plus some of the terms' magnitude: by default, the RMS."""
    own, working = ml_dtypes.finfo(dtype), _working(dtype)
    terms = min(rms(size), OUTLIER * typical(size)) if magnitude is None else magnitude
    allowed = EPS_OF_VALUE * float(working.eps) * size
    allowed += EPS_OF_TERMS * float(working.eps) * terms + float(working.tiny)
    if dtype.itemsize < 4:
        allowed += ROUNDINGS * float(own.eps) * size + float(own.smallest_subnormal)
    return allowed


def conditioned_extra(
    size: np.ndarray, dtype: np.dtype, sensitivity: np.ndarray, terms: float
) -> np.ndarray:
    """What cancellation and long sums add to the default.

    An honest kernel is as right as if its inputs were off by a few eps, which moves each output by
    that times its `sensitivity`. Rounding errors grow with the root of the count of `terms`.
    """
    usual = typical(sensitivity)
    # Each element's figure comes from a few random trials, so it may be low by chance.
    moved = np.maximum(sensitivity, np.where(sensitivity > 0, usual, 0))
    scale = size + max(rms(size), usual if terms >= REDUCTION else 0)
    count = max(EPS_OF_TERMS, 2 * math.sqrt(min(terms, MOST_TERMS)))
    extra = count * float(_working(dtype).eps) * np.clip(moved, size, WORST_CONDITION * scale)
    if dtype.itemsize < 4:
        beyond = np.clip(moved - size, 0, WORST_NARROW_CONDITION * (size + rms(size)))
        extra += ROUNDINGS * float(ml_dtypes.finfo(dtype).eps) * beyond
    return extra
