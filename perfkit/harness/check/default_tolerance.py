"""The tolerance of a problem that declares none. docs/method.md gives the formulas."""

import math

import ml_dtypes
import numpy as np

from perfkit.dtypes import FLOATS
from perfkit.spec.tolerance import rms

# An element may be off by this many eps of its true value. That leaves room for fast intrinsics,
# since exp(x) loses about |x| eps.
EPS_OF_VALUE = 64
# It may also be off by this many eps of the magnitude of the terms that were added up for it.
EPS_OF_TERMS = 16
# A 16-bit type is computed in float32, and may then be off by this many of its own eps.
ROUNDINGS = 2.5
# The terms' magnitude is at most this many times the typical output, so outliers hide nothing.
OUTLIER = 64
# With this many terms for each output, a problem counts as a reduction.
REDUCTION = 16
# However ill-conditioned a problem is, its terms count as at most this many times its outputs.
# Otherwise zeros could pass.
MAX_CONDITION = 512
MAX_CONDITION_16_BIT = 2
# Adding more terms than this one after another, in float32, earns no wider tolerance.
MAX_TERMS = 1 << 20
# The typical output is estimated from about this many elements.
SAMPLE = 1 << 16


def typical(size: np.ndarray) -> float:
    """The median of the distinct non-zero magnitudes. A mask's constant counts only once."""
    fraction, exponent = np.frexp(size.reshape(-1)[:: size.size // SAMPLE | 1])
    distinct = np.unique(np.ldexp(np.trunc(fraction * 2**20) / 2**20, exponent))
    return float(np.median(distinct[distinct > 0])) if distinct.any() else 0.0


def _working(dtype: np.dtype) -> np.finfo:
    return np.finfo(FLOATS[dtype].accumulator)


def default_allowed(size: np.ndarray, dtype: np.dtype, magnitude: np.ndarray | None) -> np.ndarray:
    """The error allowed for outputs of magnitude `size`, whose terms have `magnitude`, if known."""
    own = ml_dtypes.finfo(dtype)
    working = _working(dtype)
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

    An honest kernel gives the exact answer for inputs that are off by a few eps. That moves each
    output by as many eps of its `sensitivity`. The errors grow with the square root of `terms`.
    """
    usual = typical(sensitivity)
    # Each element's sensitivity comes from a few random trials, so it may be low by chance.
    moved = np.maximum(sensitivity, np.where(sensitivity > 0, usual, 0))
    scale = size + max(rms(size), usual if terms >= REDUCTION else 0)
    count = max(EPS_OF_TERMS, 2 * math.sqrt(min(terms, MAX_TERMS)))
    extra = count * float(_working(dtype).eps) * np.clip(moved, size, MAX_CONDITION * scale)
    if dtype.itemsize < 4:
        beyond = np.clip(moved - size, 0, MAX_CONDITION_16_BIT * (size + rms(size)))
        extra += ROUNDINGS * float(ml_dtypes.finfo(dtype).eps) * beyond
    return extra
