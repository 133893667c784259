"""Checks of the arrays that a user passes to a kernel."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import DTypeLike

from perfkit.driver.views import View
from perfkit.errors import UsageError, unknown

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


def pitch(matrix: View) -> int:
    """The elements from the start of one row to the start of the next."""
    return matrix.strides[0] // 4 if matrix.shape[0] > 1 else 0


def width(*views: View) -> int:
    """The vector width: 4 if every row can be accessed 16 bytes at a time, and otherwise 1."""

    def vectorizable(view: View) -> bool:
        lengths = (view.shape[1], pitch(view)) if len(view.shape) == 2 else (view.size,)
        return view.address % 16 == 0 and all(length % WIDE == 0 for length in lengths)

    return WIDE if all(map(vectorizable, views)) else 1
