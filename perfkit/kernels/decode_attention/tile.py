"""A warp's attention to a tile of 16 keys, for up to eight query heads, on the tensor cores.

The scores are Q @ K.T, so lane 4g + t gets four scores of head g. Their softmax is at once the B
fragment of V.T @ P.T, which is the transposed result. The keys and the values come straight from
16-byte loads. That permutes a head's dimensions, which a dot product does not notice.
"""

import functools
import math
from typing import NamedTuple

from perfkit.kernels.parts.fast_math import LOG2_E
from perfkit.lang import DeviceFunction, LocalArray, cuda, device_function, f32, ptx, reductions

KEYS = 16
MAX_HEADS = 8
# The running softmax of a lane's head has these two entries.
MAXIMUM, TOTAL = 0, 1


class TileFunctions(NamedTuple):
    """A lane holds `vectors` vectors of a tile's keys, as many of its values, and half as many of
    its head's query. The query's vector j lies at the same bytes as the keys' vector j.

    key_place(j, lane), value_place(j, lane): the key in the tile, and the byte in its row, at which
        the lane's vector j starts.
    weigh(weights, softmax, accumulators, query, keys, valid): takes a step of the online softmax
        over the tile's first `valid` keys. It fills `weights` with a B fragment of two words.
    accumulate(accumulators, weights, values): adds the weighted values. In lane 4g + t,
        accumulator 16 j + 2 i + h belongs to head 2t + h and dimension 64 j + 8 g + i.
    """

    vectors: int
    key_place: DeviceFunction
    value_place: DeviceFunction
    weigh: DeviceFunction
    accumulate: DeviceFunction


@functools.cache
def tile_functions(head_size: int, dtype: str) -> TileFunctions:
    per_key = head_size // 32  # Four lanes share a key, and each loads this many vectors of it.
    per_value = head_size // 64  # Eight lanes share a value.
    accumulator_count = head_size // 4
    scale = LOG2_E / math.sqrt(head_size)
    mma_into = ptx.mma_bf16_into if dtype == "bfloat16" else ptx.mma_f16_into
    pack = ptx.pack_pair(dtype)
    quad_max = reductions.warp_reduce("max", 4)

    @device_function
    def key_place(j: int, lane: int) -> tuple[int, int]:
        return 8 * (j // per_key) + (lane >> 2), 64 * (j % per_key) + 16 * (lane & 3)

    @device_function
    def key_of_score(i: int, lane: int) -> int:
        """A lane gets four scores, and then multiplies the values of the same four keys."""
        return 8 * (i >> 1) + 2 * (lane & 3) + (i & 1)

    @device_function
    def value_place(j: int, lane: int) -> tuple[int, int]:
        return key_of_score(j & 3, lane), 128 * (j >> 2) + 16 * (lane >> 2)

    @device_function
    def score(scores: LocalArray, query: LocalArray, keys: LocalArray) -> None:
        """Rows g and g + 8 of A hold the two halves of head g's vector, which saves registers.

        So of the product with each half of a key's vector, only the matching rows count.
        """
        products = cuda.local.array(8, f32)
        for eight in range(2):
            for i in range(8):
                products[i] = 0
            for j in range(per_key):
                a, b, c, d = query[4 * j], query[4 * j + 1], query[4 * j + 2], query[4 * j + 3]
                word = 4 * (per_key * eight + j)
                mma_into(products, 0, a, c, b, d, keys[word], keys[word + 1])
                mma_into(products, 4, a, c, b, d, keys[word + 2], keys[word + 3])
            for i in range(2):
                scores[2 * eight + i] = products[i] + products[6 + i]

    @device_function
    def weigh(
        weights: LocalArray,
        softmax: LocalArray,
        accumulators: LocalArray,
        query: LocalArray,
        keys: LocalArray,
        valid: int,
    ) -> None:
        scores = cuda.local.array(4, f32)
        score(scores, query, keys)
        maximum = softmax[MAXIMUM]
        for i in range(4):
            is_valid = key_of_score(i, ptx.thread()) < valid
            scores[i] = scores[i] * f32(scale) if is_valid else f32(-math.inf)
            maximum = ptx.maximum(maximum, scores[i])
        maximum = quad_max(maximum)
        correction = ptx.exp2(softmax[MAXIMUM] - maximum)
        softmax[MAXIMUM] = maximum
        softmax[TOTAL] *= correction
        for i in range(4):
            scores[i] = ptx.exp2(scores[i] - maximum)
            softmax[TOTAL] += scores[i]
        for h in range(2):
            of_head = ptx.shfl_idx_f32(correction, 4 * (2 * (ptx.thread() & 3) + h))
            for i in range(h, accumulator_count, 2):
                accumulators[i] *= of_head
        weights[0], weights[1] = pack(scores[0], scores[1]), pack(scores[2], scores[3])

    @device_function
    def accumulate(accumulators: LocalArray, weights: LocalArray, values: LocalArray) -> None:
        # A word holds two dimensions of one key, and A needs one dimension of two keys.
        for step in range(4 * per_value):
            word = 16 * (step >> 2) + (step & 3)
            a0, a1 = ptx.transposed_halves(values[word], values[word + 4])
            a2, a3 = ptx.transposed_halves(values[word + 8], values[word + 12])
            mma_into(accumulators, 4 * step, a0, a1, a2, a3, weights[0], weights[1])

    return TileFunctions(2 * per_key, key_place, value_place, weigh, accumulate)
