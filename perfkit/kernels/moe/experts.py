"""The experts' GEMMs: each route's row times its expert's 4-bit matrix.

Kernels take a matrix's rows in pairs, r and r + half. In the first GEMM, which is `gated`, a pair
is a gate row and its up row, and gives silu(gate) * up. The tuned kernels are in `tensor` and
`pipelined`.
"""

from typing import Literal

from perfkit.driver.views import View
from perfkit.kernels.moe import pipelined, tensor
from perfkit.kernels.moe.tiles import find_tile, slots
from perfkit.kernels.silu_gate import precise_silu
from perfkit.lang import Floats, Kernel, Launch, Words, cuda, f32, i32, ptx, reductions, specialized

# This many weights of a row share a scale and a bias.
GROUP = 64
# A block of the float32 kernel has this many routes, and this many warps.
PLAIN_TILE = 8
PLAIN_WARPS = 4

# "tensor_cores" takes the pipelined kernel where that is faster, and "unpipelined" never does.
# "no_decode" is a probe: "tensor_cores" without the dequantization.
Method = Literal["float32", "tensor_cores", "unpipelined", "no_decode"]


@specialized
def float32_experts(gated: bool) -> Kernel:
    """A warp computes a pair of rows. Lane l takes their words l, l + 32, ... of 8 codes each."""
    warp_sum = reductions.warp_reduce("sum", 32)
    count = 2 * PLAIN_TILE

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
        accumulators = cuda.local.array(count, f32)
        weights = cuda.local.array(16, f32)
        order = sorted_ids, offsets, routes, experts
        lane = ptx.thread() & 31
        row_block, expert, first, route_count = find_tile(order, half // PLAIN_WARPS, PLAIN_TILE)
        if route_count <= 0:
            return
        row = row_block * PLAIN_WARPS + (ptx.thread() >> 5)
        for i in range(count):
            accumulators[i] = 0
        for col in range(8 * lane, cols, 256):
            for h in range(2):
                at = ((2 * expert + h) * half + row) * cols + col
                word, scale, bias = codes[at >> 3], scales[at >> 6], biases[at >> 6]
                for i in range(8):
                    weights[8 * h + i] = ptx.fma(f32(i32(word >> 4 * i & 15)), scale, bias)
            for j in range(count):
                r = j >> 1  # Each route's eight inputs take two loads.
                i = 4 * (j & 1)
                x = ptx.ld_v4_f32(source, (first + r) * cols + col + i, r < route_count, 0)
                for k in range(4):
                    accumulators[2 * r] = ptx.fma(weights[i + k], x[k], accumulators[2 * r])
                    accumulators[2 * r + 1] = ptx.fma(
                        weights[8 + i + k], x[k], accumulators[2 * r + 1]
                    )
        for r in range(PLAIN_TILE):
            if r < route_count:
                a = warp_sum(accumulators[2 * r])
                b = warp_sum(accumulators[2 * r + 1])
                at = (first + r) * pitch + row
                if lane == 0 and gated:
                    target[at] = precise_silu(a) * b
                elif lane == 0:
                    target[at], target[at + half] = a, b

    return Kernel(kernel, 32 * PLAIN_WARPS)


def plan(
    matrix: list[View], source: View, target: View, order: list[View], method: Method, gated: bool
) -> Launch:
    """`matrix` is the codes, scales and biases. `order` is the sorted ids and the offsets."""
    experts, rows, groups = matrix[1].shape
    routes = order[0].size
    half = rows // 2
    cols = groups * GROUP
    decodes = method != "no_decode"
    if method == "float32":
        kernel = float32_experts(gated)
        tile = PLAIN_TILE
        row_blocks = half // PLAIN_WARPS
    elif method != "unpipelined" and (large := pipelined.choose(routes, experts, half, cols)):
        return pipelined.plan(matrix, source, target, order, large, gated, decodes)
    else:
        config = tensor.choose(routes, experts, half, cols)
        kernel = tensor.tensor_core_experts(gated, config, decodes)
        tile = 8 * config.fragments
        row_blocks = half // (16 * config.row_warps)
    grid = slots(routes, experts, tile) * row_blocks
    sizes = routes, experts, half, cols, target.shape[1]
    return kernel.over(grid, *matrix, source, target, *order, *sizes)
