"""The plain kernel: a block for each query head, whose warps take the keys round robin."""

import math

from perfkit.kernels.decode_attention.split import Heads
from perfkit.kernels.parts import typed
from perfkit.kernels.parts.fast_math import LOG2_E
from perfkit.lang import Kernel, Words, cuda, f32, ptx, reductions, specialized

WARPS = 8


@specialized
def block_per_head(heads: Heads, dtype: str) -> Kernel:
    """A word holds two dimensions, and lane l takes words l, l + 32 and so on of every row."""
    head_size, group = heads.size, heads.group
    row_words = head_size // 2
    lane_words, lane_floats = row_words // 32, head_size // 32
    partial_count = WARPS * head_size
    scale = LOG2_E / math.sqrt(head_size)
    unpack, pack = ptx.unpack_pair(dtype), ptx.pack_pair(dtype)
    warp_sum = reductions.warp_reduce("sum", 32)

    def kernel(
        query: Words, keys: Words, values: Words, length: Words, out: Words, capacity: int
    ) -> None:
        own_query = cuda.local.array(lane_floats, f32)
        accumulators = cuda.local.array(lane_floats, f32)
        partials = cuda.shared.array(partial_count, f32)
        maxima = cuda.shared.array(WARPS, f32)
        totals = cuda.shared.array(WARPS, f32)
        head, warp, lane = ptx.block(), ptx.thread() >> 5, ptx.thread() & 31
        for j in range(lane_words):
            own_query[2 * j], own_query[2 * j + 1] = unpack(query[head * row_words + 32 * j + lane])
            accumulators[2 * j], accumulators[2 * j + 1] = 0, 0
        maximum, total = f32(-math.inf), f32(0)
        for key in range(warp, max(min(length[0], capacity), 1), WARPS):
            row = (head // group * capacity + key) * row_words
            score = f32(0)
            for j in range(lane_words):
                low, high = unpack(keys[row + 32 * j + lane])
                score += own_query[2 * j] * low + own_query[2 * j + 1] * high
            score = warp_sum(score) * f32(scale)
            new_maximum = ptx.maximum(maximum, score)
            correction, weight = ptx.exp2(maximum - new_maximum), ptx.exp2(score - new_maximum)
            maximum, total = new_maximum, total * correction + weight
            for j in range(lane_words):
                pair = unpack(values[row + 32 * j + lane])
                for i in range(2):
                    accumulators[2 * j + i] = (
                        accumulators[2 * j + i] * correction + weight * pair[i]
                    )
        for i in range(lane_floats):
            partials[warp * head_size + 64 * (i >> 1) + 2 * lane + (i & 1)] = accumulators[i]
        if lane == 0:
            maxima[warp], totals[warp] = maximum, total
        cuda.syncthreads()  # Every warp's result is stored before any is read.
        if ptx.thread() < row_words:
            for other in range(WARPS):
                maximum = ptx.maximum(maximum, maxima[other])
            low, high, total = f32(0), f32(0), f32(0)
            for other in range(WARPS):
                weight = ptx.exp2(maxima[other] - maximum)
                total += weight * totals[other]
                low += weight * partials[other * head_size + 2 * ptx.thread()]
                high += weight * partials[other * head_size + 2 * ptx.thread() + 1]
            out[head * row_words + ptx.thread()] = pack(low / total, high / total)

    return Kernel(kernel, 32 * WARPS, min_arch=typed.min_arch(dtype))
