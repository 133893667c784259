"""The tolerance of a problem that declares none. docs/method.md gives the formulas."""

import math

import ml_dtypes
import numpy as np

from perfkit import arrays
from perfkit.arrays import Array
from perfkit.dtypes import BFLOAT16, FLOATS, eps
from perfkit.spec.tolerance import Scale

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
# The allowance for fewer terms than this is hardly wider than the default.
LONG_SUM = 1 << 12


def usual_magnitude(scale: Scale) -> float:
    """The magnitude of the terms behind an output, for a problem that does not declare it."""
    return min(scale.rms, OUTLIER * scale.typical)


def default_allowed(size: Array, dtype: np.dtype, magnitude: Array | float) -> Array:
    """The error allowed for outputs of magnitude `size`, whose terms have `magnitude`."""
    working = FLOATS[dtype].accumulator
    relative = EPS_OF_VALUE * eps(working)
    smallest = float(np.finfo(working).tiny)
    if dtype.itemsize < 4:
        # No kernel keeps its partial results in 8 bits, so such an output is rounded only once.
        relative += (ROUNDINGS if dtype.itemsize == 2 else 1) * eps(dtype)
        smallest += float(ml_dtypes.finfo(dtype).smallest_subnormal)
    return relative * size + (EPS_OF_TERMS * eps(working) * magnitude + smallest)


def conditioned_extra(
    size: Array, dtype: np.dtype, rms: float, sensitivity: Array, typical: float, terms: float
) -> Array:
    """What cancellation and long sums add to the default.

    An honest kernel gives the exact answer for inputs that are off by a few eps. That moves each
    output by as many eps of its `sensitivity`. The errors grow with the square root of `terms`.
    `rms` is that of the whole output, and `typical` is its typical sensitivity.
    """
    xp = arrays.namespace(size)
    # Each element's sensitivity comes from a few random trials, so it may be low by chance.
    moved = xp.where(sensitivity > 0, sensitivity.clip(min=typical), 0.0)
    scale = size + max(rms, typical if terms >= REDUCTION else 0)
    extra = _sum_error(dtype, terms) * moved.clip(size, MAX_CONDITION * scale)
    if dtype.itemsize < 4:
        beyond = xp.minimum((moved - size).clip(min=0), MAX_CONDITION_16_BIT * (size + rms))
        extra += ROUNDINGS * eps(dtype if dtype.itemsize == 2 else BFLOAT16) * beyond
    return extra


def hidden_terms(dtype: np.dtype, rms: float, typical: float, terms: float) -> float:
    """About how many of a long sum's terms could be left out within `conditioned_extra`.

    Random nudges add up as squares, so one term is about the sensitivity over the root of `terms`.
    """
    if terms < LONG_SUM or not typical:
        return 0
    return min(_sum_error(dtype, terms) * max(rms, typical) * math.sqrt(terms) / typical, terms)


def _sum_error(dtype: np.dtype, terms: float) -> float:
    count = max(EPS_OF_TERMS, 2 * math.sqrt(min(terms, MAX_TERMS)))
    return count * eps(FLOATS[dtype].accumulator)
