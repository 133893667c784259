"""An array of any library, reduced to an address and a layout."""

import math
import os
import sys
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from perfkit.errors import UsageError

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0"
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """`strides` are in bytes. `owner` keeps the memory alive."""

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
    def extent(self) -> tuple[int, int]:
        """The lowest address of an element, and the bytes from there to the end of the highest."""
        if self.size == 0:
            return self.address, 0
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        lowest = self.address + sum(reach for reach in reaches if reach < 0)
        return lowest, sum(map(abs, reaches)) + self.dtype.itemsize

    def meets(self, other: "View") -> bool:
        """Whether their extents overlap. A blank has no memory, and so meets nothing."""
        (start, nbytes), (second, more) = self.extent, other.extent
        return bool(start and second and start < second + more and second < start + nbytes)

    def flat(self, start: int, count: int) -> "View":
        """`count` elements of a dense array, from the one numbered `start`."""
        size = self.dtype.itemsize
        return replace(self, address=self.address + start * size, shape=(count,), strides=(size,))


@dataclass(frozen=True)
class Boxes:
    """A matrix as sm_90's copy engine (TMA) moves it: in boxes of `rows` rows by 128 bytes.

    In shared memory, the 16-byte pieces of a box's row r lie at their number xor (r mod 8). What
    lies outside the matrix is read as zeros, and is not written.
    """

    matrix: View
    rows: int
    WIDTH: ClassVar[int] = 128

    @property
    def address(self) -> int:
        return self.matrix.address

    @property
    def pitch(self) -> int:
        (rows, cols), size = self.matrix.shape, self.matrix.dtype.itemsize
        return self.matrix.strides[0] if rows > 1 else cols * size

    @property
    def possible(self) -> bool:
        """The engine needs rows of whole, aligned pieces, and counts them in 32 bits."""
        row = self.matrix.shape[1] * self.matrix.dtype.itemsize
        aligned = (self.address | self.pitch | row) % 16 == 0
        return aligned and 0 < row <= self.pitch and max(self.matrix.shape) < 2**31 - 512


def blank(*shape: int, dtype: Any = np.float32) -> View:
    """A dense, aligned array with no memory: enough to plan a launch and to name its kernels."""
    dtype = np.dtype(dtype)
    return View(0, shape, dense_strides(shape, dtype.itemsize), dtype)


def is_launcher(fn: Any) -> bool:
    """Whether `fn` was made by `kernel.launcher`, and so takes views."""
    return hasattr(fn, "bind_copies")


def is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def view_of(array: Any, name: str = "the array") -> View:
    """Describes a NumPy, Numba, CuPy or PyTorch array without copying it."""
    if isinstance(array, View):
        return array
    if isinstance(array, np.ndarray):
        return View(array.ctypes.data, array.shape, array.strides, array.dtype, True, array)
    if is_tensor(array):
        dtype = np.dtype(str(array.dtype).removeprefix("torch."))
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        return View(array.data_ptr(), tuple(array.shape), strides, dtype, not array.is_cuda, array)
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        raise UsageError(f"{name} is a {type(array).__name__}, not an array.")
    # The interface cannot name bfloat16, and leaves the strides of a column-major array out.
    dtype = np.dtype(getattr(array, "dtype", interface["typestr"]))
    shape = tuple(interface["shape"])
    steps = interface.get("strides") or getattr(array, "strides", None)
    strides = tuple(steps or dense_strides(shape, dtype.itemsize))
    return View(interface["data"][0] or 0, shape, strides, dtype, False, array)
