"""Sums and maxima: of a thread's values, of a warp's lanes, and of the warps that share a row."""

import functools
from typing import Any

from numba import cuda

from perfkit.device import ptx, ptx_shared
from perfkit.device.inline import device_function
from perfkit.device.ptx import f32

WARP = 32
# Up to this many warps' values are sooner read by every thread than exchanged by shuffles.
FEW_WARPS = 4


@device_function
def add(a: float, b: float) -> float:
    return a + b


def combiner(operation: str) -> Any:
    return add if operation == "sum" else ptx.maximum


@functools.cache
def within_thread(operation: str, count: int) -> Any:
    """The "sum" or "max" of an array's first `count` values, in pairs, so that steps overlap."""
    combine, size = combiner(operation), 2 * count

    @device_function
    def pairwise(values: Any) -> float:
        tree = cuda.local.array(size, f32)
        for i in range(count):
            tree[i] = values[i]
        for i in range(count - 1):
            tree[count + i] = combine(tree[2 * i], tree[2 * i + 1])
        return tree[size - 2]

    return pairwise


@functools.cache
def within_warp(operation: str, lanes: int, hurried: bool = False) -> Any:
    """The "sum" or "max" over each aligned group of `lanes` in a warp, given to all of them.

    A `hurried` one has three shuffles in flight where it can: more instructions, for fewer waits.
    """
    steps, combine = min(lanes, WARP).bit_length() - 1, combiner(operation)
    doubled = steps // 2 * 2 * hurried

    @device_function
    def butterfly(value: float) -> float:
        for step in range(0, doubled, 2):
            near, far = ptx.shuffle_xor(value, 1 << step), ptx.shuffle_xor(value, 2 << step)
            value = combine(combine(value, near), combine(far, ptx.shuffle_xor(value, 3 << step)))
        for step in range(doubled, steps):
            value = combine(value, ptx.shuffle_xor(value, 1 << step))
        return value

    return ptx.warp_maximum if operation == "max" and lanes >= WARP else butterfly


@device_function
def leave(slots: Any, first: int, value: float) -> None:
    """Warp w leaves its value in slots[first + w]."""
    ptx_shared.store_if(slots, first + (ptx.thread() >> 5), value, ptx.thread() & 31 == 0)


@functools.cache
def across_row(operation: str, lanes: int) -> Any:
    """The "sum" or "max" over a row's lanes, given to all of them.

    `slots` is 32 aligned floats of shared memory, which nothing else in the kernel may use.
    """
    warps = max(lanes // WARP, 1)
    few = warps <= FEW_WARPS
    first, alone = within_warp(operation, lanes, few), within_thread(operation, warps)
    second = within_warp(operation, WARP if operation == "max" else warps)

    @device_function
    def reduce(value: float, slots: Any) -> float:
        total = first(f32(value))
        if warps > 1:
            leave(slots, 0, total)
            cuda.syncthreads()  # Every warp's value is in place before any is read.
            total = alone(slots) if few else second(slots[ptx.thread() & (warps - 1)])
        return total

    return reduce
