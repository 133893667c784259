"""An array of any library, reduced to an address and a layout."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from perfkit.arrays import dtype_of, is_tensor
from perfkit.errors import UsageError


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """An array's address and layout. `strides` are in bytes. `owner` keeps the memory alive."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    on_host: bool = False
    owner: Any = field(default=None, compare=False, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dense(self) -> bool:
        """Whether the elements lie in row-major order with no gaps."""
        wanted = dense_strides(self.shape, self.dtype.itemsize)
        steps = zip(self.shape, self.strides, wanted, strict=True)
        return self.size == 0 or all(n == 1 or has == want for n, has, want in steps)

    @property
    def has_gaps(self) -> bool:
        return self.extent[1] > self.size * self.dtype.itemsize

    @property
    def extent(self) -> tuple[int, int]:
        """The lowest address of an element, and the bytes from there to the end of the highest."""
        if self.size == 0:
            return self.address, 0
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        lowest = self.address + sum(reach for reach in reaches if reach < 0)
        return lowest, sum(map(abs, reaches)) + self.dtype.itemsize

    def meets(self, other: "View") -> bool:
        """Whether their extents overlap. A placeholder has no memory, and so overlaps nothing."""
        start, nbytes = self.extent
        other_start, other_nbytes = other.extent
        if not start or not other_start:
            return False
        return start < other_start + other_nbytes and other_start < start + nbytes

    def flat(self, start: int, count: int) -> "View":
        """`count` elements of a dense array, from the one numbered `start`."""
        size = self.dtype.itemsize
        return replace(self, address=self.address + start * size, shape=(count,), strides=(size,))


def placeholder(*shape: int, dtype: DTypeLike = np.float32) -> View:
    """A dense, aligned array with no memory: enough to plan a launch and to name its kernels."""
    dtype = np.dtype(dtype)
    return View(0, shape, dense_strides(shape, dtype.itemsize), dtype)


def view_of(array: Any, name: str = "the array") -> View:
    """Describes a NumPy, Numba, CuPy or PyTorch array without copying it."""
    if isinstance(array, View):
        return array
    if isinstance(array, np.ndarray):
        return View(array.ctypes.data, array.shape, array.strides, array.dtype, True, array)
    if is_tensor(array):
        dtype = dtype_of(array)
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        return View(array.data_ptr(), tuple(array.shape), strides, dtype, not array.is_cuda, array)
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        raise UsageError(f"{name} is a {type(array).__name__}, not an array.")
    # The interface cannot name bfloat16 or fp8, and leaves out a column-major array's strides.
    dtype = np.dtype(getattr(array, "dtype", interface["typestr"]))
    shape = tuple(interface["shape"])
    steps = interface.get("strides") or getattr(array, "strides", None)
    strides = tuple(steps or dense_strides(shape, dtype.itemsize))
    return View(interface["data"][0] or 0, shape, strides, dtype, False, array)
