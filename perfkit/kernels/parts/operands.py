"""The arrays that a user passes to a kernel: their checks, their layout, and example draws."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from perfkit.driver.views import View
from perfkit.errors import UsageError, unknown
from perfkit.kernels.parts.typed import TYPES, VECTOR_BYTES

# The widest load or store moves 16 bytes, which is this many floats.
WIDE = 4


def choice(name: str, value: str, known: Iterable[str]) -> None:
    if value not in known:
        raise unknown(name, value, known)


def counts(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or value < 1:
            raise UsageError(f"{name} must be a whole number from 1 up, not {value!r}.")


def _check(name: str, view: View, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> None:
    if view.dtype != dtype:
        raise UsageError(f"{name} must be {np.dtype(dtype)}, not {view.dtype}.")
    if view.shape != shape:
        raise UsageError(f"{name} must have the shape {shape}, not {view.shape}.")


def dense(shape: tuple[int, ...], dtype: DTypeLike = np.float32, /, **views: View) -> None:
    """Checks that each array is contiguous, and has this shape and element type."""
    for name, view in views.items():
        _check(name, view, shape, dtype)
        if not view.dense:
            raise UsageError(f"{name} must be contiguous.")


def aligned(**views: View) -> None:
    for name, view in views.items():
        if view.address % 16:
            raise UsageError(f"{name} must start at a multiple of 16 bytes.")


def apart(written: Mapping[str, View], read: Mapping[str, View]) -> None:
    """Checks that no written array overlaps any other array. All must be contiguous."""
    for name, view in written.items():
        for other, second in {**read, **written}.items():
            if other != name and view.meets(second):
                raise UsageError(f"{name} must not overlap {other}.")


def matrices(**views: View) -> tuple[int, int]:
    """Checks that these are float32 matrices of one shape, and returns its rows and columns.

    There may be gaps between the rows, but each row must be contiguous.
    """
    name, first = next(iter(views.items()))
    if len(first.shape) != 2:
        raise UsageError(f"{name} must have two dimensions, not the shape {first.shape}.")
    rows, cols = first.shape
    for name, view in views.items():
        _check(name, view, first.shape)
        if view.size and cols > 1 and view.strides[1] != view.dtype.itemsize:
            raise UsageError(f"Each row of {name} must be contiguous.")
        if view.size and rows > 1 and (view.strides[0] < 0 or view.strides[0] % 4):
            raise UsageError(f"The rows of {name} must follow each other, whole elements apart.")
    return rows, cols


def element_type(**views: View) -> str:
    """Checks that the arrays share a type that the row and gate kernels take, and names it."""
    (name, first), *others = views.items()
    if first.dtype.name not in TYPES or not first.dtype.isnative:
        raise UsageError(f"{name} must be float32, bfloat16 or float16, not {first.dtype}.")
    for other, view in others:
        if view.dtype != first.dtype:
            raise UsageError(f"{other} must be {first.dtype}, as {name} is, not {view.dtype}.")
    return first.dtype.name


def rows(**views: View) -> list[View]:
    """Checks arrays of one type and shape, and merges their leading dimensions into rows.

    There may be gaps between the rows, but each row must be contiguous.
    """
    dtype = element_type(**views)
    name, first = next(iter(views.items()))
    if not first.shape:
        raise UsageError(f"{name} must have at least one dimension.")
    for name, view in views.items():
        _check(name, view, first.shape, dtype)
    return [_as_matrix(name, view) for name, view in views.items()]


def _as_matrix(name: str, view: View) -> View:
    size = view.dtype.itemsize
    *leading, (cols, step) = zip(view.shape, view.strides, strict=True)
    shape = math.prod(view.shape[:-1]), cols
    if not view.size:
        return replace(view, shape=shape, strides=(cols * size, size))
    if cols > 1 and step != size:
        raise UsageError(f"Each row of {name} must be contiguous.")
    axes = [(count, stride) for count, stride in leading if count > 1] or [(1, cols * size)]
    row_bytes = axes[-1][1]
    even = all(outer == count * inner for (_, outer), (count, inner) in itertools.pairwise(axes))
    if row_bytes < 0 or row_bytes % size or not even:
        raise UsageError(f"The rows of {name} must follow each other, equally far apart.")
    return replace(view, shape=shape, strides=(row_bytes, size))


def pitch(matrix: View) -> int:
    """The elements from the start of one row to the start of the next."""
    return matrix.strides[0] // matrix.dtype.itemsize if matrix.shape[0] > 1 else 0


def width(*views: View) -> int:
    """The vector width: the elements in 16 bytes if every row can be moved so, and otherwise 1."""
    wide = VECTOR_BYTES // views[0].dtype.itemsize

    def vectorizable(view: View) -> bool:
        lengths = (view.shape[1], pitch(view)) if len(view.shape) == 2 else (view.size,)
        return view.address % VECTOR_BYTES == 0 and all(length % wide == 0 for length in lengths)

    return wide if all(map(vectorizable, views)) else 1


def normal(rng: np.random.Generator, shape: int | tuple[int, ...], dtype: str) -> np.ndarray:
    """Draws standard normal values of one of the `TYPES`."""
    choice("dtype", dtype, TYPES)
    return rng.standard_normal(shape, dtype=np.float32).astype(dtype, copy=False)
