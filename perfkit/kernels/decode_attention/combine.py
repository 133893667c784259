"""Combines the partial results of a block's warps.

A partial result is a weighted mean of values, with the base-2 logarithm of the sum of its weights
(its log-sum-exp). A thread combines four dimensions of one head.
"""

import functools

from perfkit.kernels.decode_attention.tile import MAXIMUM, TOTAL
from perfkit.lang import DeviceFunction, LocalArray, cuda, device_function, f32, ptx, reductions

# A partial result has four dimensions, and then its log-sum-exp.
PARTIAL_FLOATS = 5
LOG_SUM = 4
# Each head's row in shared memory ends with its running softmax, padded to a vector.
ROW_PADDING = 4


def shared_bytes(warps: int, heads: int, head_size: int) -> int:
    return 4 * warps * heads * (head_size + ROW_PADDING)


@device_function
def begin_merge(partial: LocalArray, maximum: float) -> float:
    """Turns the mean into a sum, with weights relative to 2^maximum. Returns those weights' sum."""
    total = ptx.exp2(partial[LOG_SUM] - maximum)
    for i in range(4):
        partial[i] *= total
    return total


@device_function
def end_merge(partial: LocalArray, maximum: float, total: float) -> None:
    """Turns the sum back into a mean, once the other results have been added to it and `total`."""
    for i in range(4):
        partial[i] *= ptx.reciprocal(total)
    partial[LOG_SUM] = maximum + ptx.log2(total)


@functools.cache
def over_warps(warps: int, heads: int, head_size: int) -> DeviceFunction:
    """The function merges the warps' results into `partial`. `shared` is an address.

    All threads must call it. Thread t gets dimensions 4t to 4t + 3 of the block's heads.
    """
    row_bytes = 4 * (head_size + ROW_PADDING)
    vectors = head_size // 32
    quad_sum = reductions.warp_reduce("sum", 4)

    @device_function
    def combine(
        partial: LocalArray, softmax: LocalArray, accumulators: LocalArray, shared: int
    ) -> None:
        maxima = cuda.local.array(warps, f32)
        totals = cuda.local.array(warps, f32)
        lane = ptx.thread() & 31
        total = quad_sum(softmax[TOTAL])
        rows = shared + (ptx.thread() >> 5) * heads * row_bytes
        for h in range(2):
            head = 2 * (lane & 3) + h
            for j in range(vectors):
                at = rows + head * row_bytes + 4 * (64 * (j >> 1) + 8 * (lane >> 2) + 4 * (j & 1))
                i = 8 * j + h
                a, b = ptx.as_word(accumulators[i]), ptx.as_word(accumulators[i + 2])
                c, d = ptx.as_word(accumulators[i + 4]), ptx.as_word(accumulators[i + 6])
                if head < heads:
                    ptx.st_shared_v4_b32(at, a, b, c, d)
        if lane & 3 == 0 and lane >> 2 < heads:
            at = rows + (lane >> 2) * row_bytes + 4 * head_size
            ptx.st_shared_v2_f32(at, softmax[MAXIMUM], total)
        cuda.syncthreads()  # Every warp's result is stored before any is read.
        row = shared + min(4 * ptx.thread() // head_size, heads - 1) * row_bytes
        maximum = partial[LOG_SUM]
        for warp in range(warps):
            words = ptx.ld_shared_v2_b32(row + warp * heads * row_bytes + 4 * head_size)
            maxima[warp], totals[warp] = ptx.as_float(words[0]), ptx.as_float(words[1])
            maximum = ptx.maximum(maximum, maxima[warp])
        total = begin_merge(partial, maximum)
        for warp in range(warps):
            weight = ptx.exp2(maxima[warp] - maximum)
            total += weight * totals[warp]
            at = row + warp * heads * row_bytes + 4 * (4 * ptx.thread() % head_size)
            vector = ptx.ld_shared_v4_b32(at)
            for i in range(4):
                partial[i] += weight * ptx.as_float(vector[i])
        end_merge(partial, maximum, total)

    return combine
