"""The error that a PyTorch reference itself makes, when it runs at the problem's precision."""

import numpy as np

from perfkit import arrays
from perfkit.arrays import Array
from perfkit.dtypes import FLOATS, eps
from perfkit.harness.check.default_tolerance import default_allowed, usual_magnitude
from perfkit.spec.tolerance import Scale, sizes

# A variant may be off by this many times the reference's largest error in the same row. Honest
# 16-bit kernels reach 5, and the subtlest wrong ones in `selftest.precision` start at 10.
ALLOWANCE = 6
# A row takes in further axes until it has this many elements, so that its largest error is not low
# by chance. A longer one than the maximum is cut into pieces.
MIN_ROW = 32
MAX_ROW = 1 << 20
# A value below -MASK times the typical output is taken for a mask. It does not loosen its row.
MASK = 4096
# A row that cancels to zero, as the first of causal attention's query gradients does, has no scale
# of its own. It may be off by this many of the accumulator's eps of the typical output.
EPS_OF_ZERO_ROW = 1024
# In 16 bits, a row's allowance can be larger than most of its values. So only this share of the
# elements, and a few more, may be imprecise. The reference's own imprecise ones count threefold.
IMPRECISE_SHARE = 0.1
IMPRECISE_FEW = 8
IMPRECISE_FACTOR = 3


class OwnRounding:
    """Compares `native`, the reference's result on the inputs as they are, with the true one.

    covers_native: whether every element of `native` is within what `allowed` gives. A mask, or an
        overflow, may not be.
    most_imprecise: how many elements of a 16-bit output may be beyond what `precise` gives.
    """

    def __init__(self, native: Array, expected: Array, scale: Scale) -> None:
        self._torch = torch = arrays.namespace(native)
        self._width = width = _row_width(tuple(expected.shape))
        self._scale = scale
        self._mask_below = -MASK * scale.typical
        self.covers_native = True
        self.most_imprecise = IMPRECISE_FEW + IMPRECISE_SHARE * arrays.count(native)
        step = width * max(arrays.slice_elements(native) // width, 1)
        pairs = zip(native.reshape(-1).split(step), expected.reshape(-1).split(step), strict=True)
        # Each row has its largest error here, and then its largest true magnitude.
        self._rows = torch.cat([self._largest_in_rows(*pair) for pair in pairs])
        if arrays.count(native) % width:  # The last piece of a long row may be very short.
            self._rows[-1] = self._rows[-2:].amax(0)

    def _largest_in_rows(self, native: Array, expected: Array) -> Array:
        got = native.double()
        want = expected.double()
        error = (got - want).abs()
        size = sizes(want)
        counts = error.isfinite() & (want >= self._mask_below)
        self.covers_native &= bool((counts | (got == want)).all())
        if native.itemsize == 2:
            imprecise = error > self.precise(size, arrays.dtype_of(native))
            self.most_imprecise += IMPRECISE_FACTOR * int(imprecise.count_nonzero())
        if native.itemsize == 1:  # Rounding to 8 bits comes last, and kernels agree on it.
            error = (error - eps(arrays.dtype_of(native)) / 2 * size).clip(min=0)
        padding = 0, -len(got) % self._width
        padded = (
            self._torch.nn.functional.pad(each.where(counts, 0.0), padding)
            for each in (error, size)
        )
        return self._torch.stack([each.view(-1, self._width).amax(1) for each in padded], 1)

    def precise(self, size: Array, dtype: np.dtype) -> Array:
        """The largest error with which an element of this magnitude counts as precise."""
        return 2 * default_allowed(size, dtype, usual_magnitude(self._scale))

    def allowed(self, part: slice, dtype: np.dtype) -> Array:
        """The allowed error of each element in a slice of a flat output of this type."""
        first = part.start // self._width
        errors, peaks = self._rows[first : (part.stop - 1) // self._width + 1].T
        # The reference may be exact by luck, so its error counts as at least half an ulp.
        half_ulps = (eps(dtype) / 2 if dtype.itemsize > 1 else 0) * peaks
        rows = ALLOWANCE * self._torch.maximum(errors, half_ulps)
        noise = EPS_OF_ZERO_ROW * eps(FLOATS[dtype].accumulator) * self._scale.typical
        rows = rows.where(peaks > noise, rows.clip(min=noise))
        start = part.start - first * self._width
        return rows.repeat_interleave(self._width)[start : start + part.stop - part.start]


def _row_width(shape: tuple[int, ...]) -> int:
    width = 1
    for length in reversed(shape):
        if width < MIN_ROW:
            width *= length
    return min(max(width, 1), MAX_ROW)
