"""Tensors of up to four dimensions with any strides: checking them, and finding their elements."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from perfkit.driver.views import View
from perfkit.errors import UsageError
from perfkit.kernels.parts import operands
from perfkit.lang import DeviceFunction, device_function

RANK = 4


def check(**views: View) -> None:
    for name, view in views.items():
        if view.dtype != np.float32:
            raise UsageError(f"{name} must be float32, not {view.dtype}.")
        if not 1 <= len(view.shape) <= RANK:
            raise UsageError(
                f"{name} must have 1 to {RANK} dimensions, not the shape {view.shape}."
            )
        if any(n > 1 and (s < 0 or s % 4) for n, s in zip(view.shape, view.strides, strict=True)):
            raise UsageError(f"The strides of {name} must be whole elements, from 0 up.")


def check_output(out: View, **inputs: View) -> None:
    """Checks that `out` can take the result. The inputs must be broadcast to one shape already."""
    check(out=out)
    shape = next(iter(inputs.values())).shape
    if out.shape != shape:
        raise UsageError(f"out must have the shape {shape}, not {out.shape}.")
    if out.size and any(n > 1 and not s for n, s in zip(shape, out.strides, strict=True)):
        raise UsageError("out must not be broadcast: each of its elements needs its own place.")
    for name, view in inputs.items():
        if _overlaps(out, view):
            raise UsageError(f"out overlaps {name}, so one thread would write what another reads.")


def _overlaps(out: View, view: View) -> bool:
    """Whether they surely share memory. Working exactly in place is safe, and does not count."""
    if not out.meets(view):
        return False
    strides = zip(out.shape, out.strides, view.strides, strict=True)
    alike = all(n == 1 or ours == theirs for n, ours, theirs in strides)
    return not alike if out.address == view.address else out.dense


def broadcast(name: str, view: View, shape: tuple[int, ...]) -> View:
    """Broadcasts by NumPy's rule: a missing dimension, or one of size 1, gets the stride 0."""
    missing = len(shape) - len(view.shape)
    if missing < 0 or any(
        n not in (1, to) for n, to in zip(view.shape, shape[missing:], strict=True)
    ):
        raise UsageError(f"{name} has the shape {view.shape}, which does not broadcast to {shape}.")
    kept = (0 if n == 1 else s for n, s in zip(view.shape, view.strides, strict=True))
    return replace(view, shape=shape, strides=(*[0] * missing, *kept))


class Axis(NamedTuple):
    """A dimension. `steps` has each tensor's stride along it, in elements rather than bytes."""

    size: int
    steps: tuple[int, ...]


def axes(views: Sequence[View], keep_last: bool = False) -> list[Axis]:
    """The dimensions that the tensors share, from the last to the first. There is at least one.

    Finding an element costs a division for each dimension but one. So this drops dimensions of size
    1, and merges neighbours that are contiguous in every tensor. With `keep_last`, it leaves the
    last dimension as it is.
    """
    found: list[Axis] = []
    kept = 1 if keep_last else 0
    for at, size in reversed(list(enumerate(views[0].shape))):
        steps = tuple(view.strides[at] // 4 for view in views)
        if len(found) > kept and steps == tuple(found[-1].size * s for s in found[-1].steps):
            found[-1] = Axis(found[-1].size * size, found[-1].steps)
        elif size != 1 or (keep_last and not found):
            found.append(Axis(size, steps))
    return found or [Axis(1, (1,) * len(views))]


def width(views: Sequence[View], found: Sequence[Axis]) -> int:
    """The vector width: 4 if all allow 16-byte accesses along the last dimension, or else 1."""
    counts = [found[0].size, *(step for axis in found[1:] for step in axis.steps)]
    aligned = not any(c % operands.WIDE for c in counts) and not any(v.address % 16 for v in views)
    return operands.WIDE if aligned and set(found[0].steps) == {1} else 1


def arguments(found: Sequence[Axis], count: int, tensors: int) -> list[int]:
    """A kernel's arguments: `count` sizes, and then `count` strides for each tensor."""
    padded = [*found, *[Axis(1, (0,) * tensors)] * (count - len(found))]
    return [axis.size for axis in padded] + [a.steps[t] for t in range(tensors) for a in padded]


@functools.cache
def locator(rank: int) -> DeviceFunction:
    """Turns a flat index into an offset. `sizes` and `strides` start with the last dimension."""

    @device_function
    def locate(index: int, sizes: tuple[int, ...], strides: tuple[int, ...]) -> int:
        offset = 0
        rest = index
        for axis in range(rank - 1):
            offset += rest % sizes[axis] * strides[axis]
            rest //= sizes[axis]
        return offset + rest * strides[rank - 1] if rank else 0

    return locate
