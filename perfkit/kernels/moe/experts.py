"""The experts' products: each route's row times its expert's 4-bit matrix.

A matrix's rows go in pairs, r and r + half. For the first product, which is `gated`, a pair is a
gate and its up, and gives silu(gate) * up. `tensor` has the tuned kernel.
"""

from perfkit.driver.views import View
from perfkit.kernels.moe import tensor
from perfkit.kernels.moe.tiles import find_tile, slots
from perfkit.kernels.silu_gate import precise_silu
from perfkit.lang import Floats, Kernel, Launch, Words, cuda, f32, i32, ptx, reductions, specialized

GROUP = 64
PLAIN_TILE, PLAIN_WARPS = 8, 4


@specialized
def plain(gated: bool) -> Kernel:
    """A warp owns a pair of rows, and lane l their words l, l + 32 and so on. All is float32."""
    warp_sum, count = reductions.warp_reduce("sum", 32), 2 * PLAIN_TILE

    def kernel(
        codes: Words,
        scales: Floats,
        biases: Floats,
        source: Floats,
        target: Floats,
        sorted_ids: Words,
        offsets: Words,
        routes: int,
        experts: int,
        half: int,
        cols: int,
        pitch: int,
    ) -> None:
        sums, weights = cuda.local.array(count, f32), cuda.local.array(16, f32)
        order, lane = (sorted_ids, offsets, routes, experts), ptx.thread() & 31
        piece, expert, first, held = find_tile(order, half // PLAIN_WARPS, PLAIN_TILE)
        if held <= 0:
            return
        row = piece * PLAIN_WARPS + (ptx.thread() >> 5)
        for i in range(count):
            sums[i] = 0
        for col in range(8 * lane, cols, 256):
            for h in range(2):
                at = ((2 * expert + h) * half + row) * cols + col
                word, scale, bias = codes[at >> 3], scales[at >> 6], biases[at >> 6]
                for i in range(8):
                    weights[8 * h + i] = ptx.fma(f32(i32(word >> 4 * i & 15)), scale, bias)
            for j in range(count):
                r, i = j >> 1, 4 * (j & 1)
                four = ptx.ld_v4_f32(source, (first + r) * cols + col + i, r < held, 0)
                for k in range(4):
                    sums[2 * r] = ptx.fma(weights[i + k], four[k], sums[2 * r])
                    sums[2 * r + 1] = ptx.fma(weights[8 + i + k], four[k], sums[2 * r + 1])
        for r in range(PLAIN_TILE):
            if r < held:
                a, b, at = (
                    warp_sum(sums[2 * r]),
                    warp_sum(sums[2 * r + 1]),
                    (first + r) * pitch + row,
                )
                if lane == 0 and gated:
                    target[at] = precise_silu(a) * b
                elif lane == 0:
                    target[at], target[at + half] = a, b

    return Kernel(kernel, 32 * PLAIN_WARPS)


def plan(
    matrix: list[View], source: View, target: View, order: list[View], gated: bool, how: str
) -> Launch:
    """`matrix` is the codes, scales and biases, and `order` the sorted ids and the offsets.

    `how` is "plain", "tensor", or for a probe of that, "no_decode".
    """
    (experts, rows, groups), routes = matrix[1].shape, order[0].size
    half, cols = rows // 2, groups * GROUP
    if how == "plain":
        kernel, tile, pieces = plain(gated), PLAIN_TILE, half // PLAIN_WARPS
    else:
        split = tensor.choose(routes, experts, half, cols)
        kernel = tensor.product(gated, split, decodes=how == "tensor")
        tile, pieces = 8 * split.eights, half // (16 * split.units)
    sizes = routes, experts, half, cols, target.shape[1]
    return kernel.over(
        slots(routes, experts, tile) * pieces, *matrix, source, target, *order, *sizes
    )
