"""How an array lies in memory, between two guards that show a write outside it."""

import functools
from dataclasses import dataclass

import numpy as np

from perfkit import arrays
from perfkit.arrays import Array, bits
from perfkit.driver import View, dense_strides, view_of
from perfkit.dtypes import FLOATS, is_float

GUARD = 4096
# Around an input lie NaNs, so that a stray read spoils the result. Around an output lies a finite
# pattern, so that adding to it, or copying an input's guard onto it, shows too.
INPUT_GUARD = 0xFF
OUTPUT_GUARD = 0xC3


def index_text(flat: int, shape: tuple[int, ...]) -> str:
    return str([int(i) for i in np.unravel_index(flat, shape)])


def sentinel(dtype: np.dtype, expected: Array | None, like: Array | None = None) -> Array:
    """The bits that an output starts with. Integers have no NaN, so theirs avoid the answer.

    They come as a tensor if `expected` or `like` is one.
    """
    number = FLOATS[dtype].sentinel if is_float(dtype) else int("A5" * dtype.itemsize, 16)
    pattern = np.array(number, f"u{dtype.itemsize}")
    beside: Array = like if expected is None else expected
    if arrays.is_tensor(beside):
        pattern = bits(arrays.to_tensor(pattern)).to(beside.device)
    if is_float(dtype) or expected is None:
        return pattern
    taken = bits(arrays.cast(expected, dtype)) == pattern
    return arrays.namespace(expected).where(taken, ~pattern, pattern)


@dataclass(frozen=True)
class Layout:
    """Where an array's elements lie in its image, which is the array between its two guards.

    `strides` are in bytes. `offset` is how far the first element lies past an aligned address.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def packed(cls, shape: tuple[int, ...], dtype: np.dtype) -> "Layout":
        return cls(shape, dtype, dense_strides(shape, dtype.itemsize))

    @classmethod
    def of(cls, array: Array) -> "Layout":
        """The array's own strides and misalignment, since those may be what is being tested."""
        view = view_of(array)
        packed = cls.packed(view.shape, view.dtype)
        if arrays.is_tensor(array):  # PyTorch tells memory formats by the strides of axes of 1 too.
            return cls(view.shape, view.dtype, view.strides, view.address % 16)
        if any(stride < 0 for stride in view.strides) or not array.flags.aligned:
            return packed
        own = packed.strides if array.flags.c_contiguous else view.strides
        return cls(view.shape, view.dtype, own, view.address % 16)

    def view(self, base: int, owner: object = None) -> View:
        return View(base + self.start, self.shape, self.strides, self.dtype, owner=owner)

    @property
    def start(self) -> int:
        return GUARD + self.offset

    @functools.cached_property
    def end(self) -> int:
        return self.start + self.view(0).extent[1]

    @functools.cached_property
    def size(self) -> int:
        """The bytes of an image: the array and both guards."""
        return -(-(self.end + GUARD) // 512) * 512

    def array(self, image: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, image, self.start, self.strides)

    def image(self, values: np.ndarray, guard: int) -> np.ndarray:
        """`values` must have elements of this layout's size; their bits are what counts."""
        image = np.full(self.size, guard, np.uint8)
        bits(self.array(image))[...] = bits(values)
        return image

    def first_stray(self, image: np.ndarray, guard: int) -> int | None:
        """The first byte outside the elements that is not `guard` any more."""
        blanked = image.copy()
        pattern = np.full(self.dtype.itemsize, guard, np.uint8).view(self.dtype)
        bits(self.array(blanked))[...] = bits(pattern)[0]
        changed = blanked != guard
        return int(changed.argmax()) if changed.any() else None

    def place(self, byte: int, what: str) -> str:
        """Where a byte of an image lies, in words."""
        itemsize = self.dtype.itemsize
        if byte < self.start:
            return f"outside {what}, {(self.start - byte - 1) // itemsize + 1} before its start"
        if byte >= self.end:
            return f"outside {what}, {(byte - self.end) // itemsize + 1} past its end"
        index = [0] * len(self.shape)
        left = byte - self.start
        for axis in np.argsort(self.strides)[::-1]:
            if self.strides[axis]:
                index[axis] = min(left // self.strides[axis], self.shape[axis] - 1)
                left -= index[axis] * self.strides[axis]
        if left < itemsize:
            return f"into {what}, first at {index}"
        return f"into the padding of {what}, after {index}"
