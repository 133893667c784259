"""Sums and maxima within a thread, a warp and a block. `operation` is "sum" or "max"."""

import functools
from typing import Literal

from perfkit.lang import ptx
from perfkit.lang.numba_internals import cuda
from perfkit.lang.primitives import device_function
from perfkit.lang.types import DeviceFunction, LocalArray, SharedArray, f32

Operation = Literal["sum", "max"]
WARP = 32
# With up to this many warps, it is faster for each thread to read all of their results than for
# a warp to reduce those by shuffles.
FEW_WARPS = 4


@device_function
def add(a: float, b: float) -> float:
    return a + b


def combiner(operation: Operation) -> DeviceFunction:
    return add if operation == "sum" else ptx.maximum


@functools.cache
def thread_reduce(operation: Operation, count: int) -> DeviceFunction:
    """Reduces an array's first `count` values as a tree, whose steps can overlap."""
    combine = combiner(operation)
    size = 2 * count

    @device_function
    def pairwise(values: LocalArray) -> float:
        tree = cuda.local.array(size, f32)
        for i in range(count):
            tree[i] = values[i]
        for i in range(count - 1):
            tree[count + i] = combine(tree[2 * i], tree[2 * i + 1])
        return tree[size - 2]

    return pairwise


@functools.cache
def warp_reduce(operation: Operation, lanes: int, radix_4: bool = False) -> DeviceFunction:
    """Reduces each aligned group of `lanes` in a warp. Every lane gets its group's result.

    With `radix_4`, three independent shuffles replace two dependent ones. That costs more
    instructions, but has a lower latency.
    """
    combine = combiner(operation)
    steps = min(lanes, WARP).bit_length() - 1
    paired_steps = steps // 2 * 2 if radix_4 else 0

    @device_function
    def butterfly(value: float) -> float:
        for step in range(0, paired_steps, 2):
            near = ptx.shfl_bfly_f32(value, 1 << step)
            far = ptx.shfl_bfly_f32(value, 2 << step)
            value = combine(combine(value, near), combine(far, ptx.shfl_bfly_f32(value, 3 << step)))
        for step in range(paired_steps, steps):
            value = combine(value, ptx.shfl_bfly_f32(value, 1 << step))
        return value

    return ptx.redux_max_f32 if operation == "max" and lanes >= WARP else butterfly


@device_function
def store_warp_result(slots: SharedArray, first: int, value: float) -> None:
    """Lane 0 of warp w stores its value to slots[first + w]."""
    ptx.st_shared_f32_if(slots, first + (ptx.thread() >> 5), value, ptx.thread() & 31 == 0)


@functools.cache
def block_reduce(operation: Operation, threads: int, few_warps: int = FEW_WARPS) -> DeviceFunction:
    """Reduces over `threads`, which are a whole block or a part of a warp. All get the result.

    `slots` is 32 aligned floats of shared memory, which nothing else in the kernel may use.
    """
    warps = max(threads // WARP, 1)
    few = warps <= few_warps
    within_warp = warp_reduce(operation, threads, few)
    by_reading = thread_reduce(operation, warps)
    by_shuffles = warp_reduce(operation, WARP if operation == "max" else warps)

    @device_function
    def reduce(value: float, slots: SharedArray) -> float:
        total = within_warp(f32(value))
        if warps > 1:
            store_warp_result(slots, 0, total)
            cuda.syncthreads()  # Every warp's result is stored before any is read.
            total = by_reading(slots) if few else by_shuffles(slots[ptx.thread() & (warps - 1)])
        return total

    return reduce
