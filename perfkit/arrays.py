"""The few operations in which NumPy arrays and PyTorch tensors differ.

The judge is written once, in these and in the functions that `namespace` gives. So a NumPy problem
is judged on the host's cores, and a PyTorch problem wherever its tensors lie.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from perfkit import threads
from perfkit.errors import UsageError

# A NumPy array, or a PyTorch tensor.
Array: TypeAlias = Any
Result = TypeVar("Result")

# A slice is large enough to hide the cost of a call, and its float64 temporaries are still small.
GPU_SLICE_ELEMENTS = 1 << 24
CPU_SLICE_ELEMENTS = 1 << 20


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def namespace(array: Array) -> Any:
    """The module `torch` or `numpy`."""
    return sys.modules["torch"] if is_tensor(array) else np


def numpy_dtype(dtype: Any) -> np.dtype:
    """Takes a type of either library. ml_dtypes gives NumPy the names that PyTorch uses."""
    return np.dtype(str(dtype).removeprefix("torch.") if is_torch_dtype(dtype) else dtype)


def is_torch_dtype(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "dtype", ()))


def torch_dtype(dtype: DTypeLike) -> Any:
    return getattr(sys.modules["torch"], np.dtype(dtype).name)


def dtype_of(array: Array) -> np.dtype:
    try:
        return numpy_dtype(array.dtype)
    except TypeError:
        raise UsageError(f"perfkit does not know the type {array.dtype}.") from None


def count(array: Array) -> int:
    return int(array.numel() if is_tensor(array) else array.size)


def cast(array: Array, dtype: DTypeLike) -> Array:
    """Converts the elements. If they have that type already, it returns `array` itself."""
    return array.to(torch_dtype(dtype)) if is_tensor(array) else array.astype(dtype, copy=False)


def copy(array: Array) -> Array:
    return array.detach().clone() if is_tensor(array) else array.copy(order="K")


def bits(array: Array) -> Array:
    """Views the elements as integers of the same size. PyTorch computes only with signed ones."""
    size = array.dtype.itemsize
    return array.view(torch_dtype(f"i{size}") if is_tensor(array) else f"u{size}")


def to_numpy(array: Array) -> np.ndarray:
    if not is_tensor(array):
        return np.asarray(array)
    return bits(array.detach()).cpu().numpy().view(dtype_of(array))


def to_tensor(array: np.ndarray) -> Array:
    """A tensor over the same memory, which must be writable and have no negative strides."""
    integers = sys.modules["torch"].from_numpy(array.view(f"i{array.dtype.itemsize}"))
    return integers.view(torch_dtype(array.dtype))


def nan_to_num(magnitudes: Array, number: float, infinity: float) -> Array:
    """Replaces NaN and infinity. NumPy takes ten passes for that, so one first looks for them."""
    if not is_tensor(magnitudes) and np.isfinite(np.max(magnitudes, initial=0)):
        return magnitudes
    return namespace(magnitudes).nan_to_num(magnitudes, nan=number, posinf=infinity)


def first_true(mask: Array) -> int:
    return int(cast(mask, np.uint8).argmax())


def slice_elements(tensor: Array) -> int:
    return GPU_SLICE_ELEMENTS if tensor.is_cuda else CPU_SLICE_ELEMENTS


def map_slices(fn: Callable[[slice], Result], flat: Array) -> list[Result]:
    """Calls `fn` on slices that together cover a flat array. PyTorch has threads of its own."""
    size = count(flat)
    if not is_tensor(flat):
        return threads.map_slices(fn, size)
    step = slice_elements(flat)
    return [fn(slice(start, min(start + step, size))) for start in range(0, size, step)]


def marked(fn: Callable[[slice], Array], flat: Array) -> tuple[int, int]:
    """How many elements `fn` marks, slice by slice, and the index of the first, or else -1."""

    def in_slice(part: slice) -> tuple[int, int]:
        mask = fn(part)
        found = int(namespace(mask).count_nonzero(mask))
        return found, part.start + first_true(mask) if found else -1

    slices = map_slices(in_slice, flat)
    return sum(found for found, _ in slices), next((at for found, at in slices if found), -1)


def differing_bits(array: Array, other: Array) -> tuple[int, int]:
    """How many elements of two arrays of one shape and type differ, and the flat first of them."""
    ours = bits(array).reshape(-1)
    theirs = bits(other).reshape(-1)
    return marked(lambda part: ours[part] != theirs[part], ours)


def same(array: Array, other: Array) -> bool:
    alike = array.shape == other.shape and array.dtype == other.dtype
    return array is other or (alike and not differing_bits(array, other)[0])
