"""The layer for a few tokens: two launches of matrix-vector products (GEMVs), with no grouping.

Few routes seldom share an expert, so each route reads its expert's weights for itself. A block
computes 16 outputs, each from several terms. In the first launch, the terms are a route's gate and
up products. In the second, they are the down products of a token's routes, so it also combines.

A warp takes one term, and a share of its k-tiles. Lane 4g + t has group t of two rows, as `weights`
explains. It also has the eight inputs for word g of that group, and gives them to only that word's
mma. So each word's products land in a column of their own, and the sum of a row is its result.
"""

import functools
import math

from perfkit import driver
from perfkit.driver.views import View
from perfkit.kernels.moe import weights
from perfkit.kernels.moe.routing import report_unless_valid
from perfkit.kernels.moe.rows import TILE_K
from perfkit.kernels.moe.tiles import expected_experts
from perfkit.kernels.moe.weights import Matrix
from perfkit.kernels.silu_gate import fast_silu
from perfkit.lang import (
    DeviceFunction,
    Floats,
    Kernel,
    Launch,
    LocalArray,
    Pointer,
    SharedArray,
    Words,
    ceil_div,
    cuda,
    device_function,
    f32,
    i32,
    i64,
    ptx,
    reductions,
    specialized,
    u32,
)

ROWS = 16
# This many warps fit into a block, and with 64 registers a thread also into an SM.
MAX_WARPS = 32
# k is split until an SM gets about this many warps.
TARGET_WARPS_PER_SM = 24
# With more routes, starting their many blocks takes longer than grouping them would.
MAX_ROUTES = 256
# The two launches that are saved take as long as reading this many bytes.
SAVED_BYTES = 20e6


@device_function
def load_inputs(inputs: LocalArray, x: Pointer, group: int, inside: bool) -> None:
    for i in range(0, 8, 4):
        loaded = ptx.ld_v4_f32(x, 64 * group + 8 * (ptx.thread() >> 2 & 7) + i, inside, 0)
        inputs[i], inputs[i + 1], inputs[i + 2], inputs[i + 3] = loaded


@device_function
def multiply(
    sums: LocalArray, words: LocalArray, scale_bias: LocalArray, inputs: LocalArray
) -> None:
    """A warp adds a k-tile of 16 rows times the inputs to its four accumulators."""
    packed = cuda.local.array(4, i32)
    a = cuda.local.array(4, i32)
    b = cuda.local.array(4, i32)
    g = ptx.thread() >> 2 & 7
    for i in range(4):  # Codes i and i + 4 of a word unpack as a pair.
        b[i] = ptx.cvt_bf16x2(inputs[i], inputs[i + 4])
    weights.pack_scales(packed, scale_bias, 2)
    for step in range(16):
        w, s = step >> 1, 2 * (step & 1)
        weights.dequantize(a, words, packed, (0, w, s), True)
        b0, b1 = (b[s], b[s + 1]) if g == w else (i32(0), i32(0))
        ptx.mma_bf16_into(sums, 0, a[0], a[1], a[2], a[3], b0, b1)


@functools.cache
def partial_sums(split_k: int) -> DeviceFunction:
    """Each warp leaves its 16 sums times `factor` in `partials`, or zeros unless it is `kept`."""
    quad_sum = reductions.warp_reduce("sum", 4)

    @device_function
    def compute(
        partials: SharedArray,
        matrix: Matrix,
        first_row: int,
        x: Pointer,
        x_row: int,
        factor: float,
        kept: bool,
    ) -> None:
        sums = cuda.local.array(4, f32)
        words = cuda.local.array(16, i32)
        scale_bias = cuda.local.array(4, f32)
        inputs = cuda.local.array(8, f32)
        for i in range(4):
            sums[i] = 0
        warp = ptx.thread() >> 5
        g, t = ptx.thread() >> 2 & 7, ptx.thread() & 3
        groups = matrix[3]
        group = 4 * (warp % split_k) + t
        while kept and group - t < groups:
            first = (first_row + g) * groups + group
            weights.load(words, scale_bias, 2, matrix, first, group < groups)
            load_inputs(inputs, x, x_row * groups + group, group < groups)
            multiply(sums, words, scale_bias, inputs)
            group += 4 * split_k
        for q in range(2):
            total = quad_sum(sums[2 * q] + sums[2 * q + 1])
            if t == 0:
                partials[ROWS * warp + 8 * q + g] = factor * total if kept else f32(0)
        cuda.syncthreads()

    return compute


@device_function
def sum_over_warps(partials: SharedArray, first: int, count: int) -> float:
    """Adds up `count` warps' partial sums in order, for the row that has this thread's index."""
    total = partials[ROWS * first + ptx.thread()]
    for warp in range(first + 1, first + count):
        total += partials[ROWS * warp + ptx.thread()]
    return total


@specialized
def gate_up_gemv(split_k: int) -> Kernel:
    """The first half of a block's warps take the gate rows, and the others the up rows."""
    warps = 2 * split_k
    partial_count = warps * ROWS
    compute = partial_sums(split_k)

    def kernel(
        codes: Words,
        scales: Floats,
        biases: Floats,
        x: Floats,
        ids: Words,
        inner: Floats,
        errors: Words,
        experts: int,
        top: int,
        hidden: int,
        intermediate: int,
    ) -> None:
        partials = cuda.shared.array(partial_count, f32)
        route = i64(cuda.blockIdx.y)
        expert = i64(ids[route])
        if expert < 0 or expert >= experts:
            if ptx.block() == 0 and ptx.thread() == 0:
                report_unless_valid(errors, expert, experts)
            return
        term = (ptx.thread() >> 5) // split_k
        first_row = (2 * expert + term) * intermediate + ROWS * ptx.block()
        token = i64(u32(route) // u32(top))
        matrix = codes, scales, biases, hidden >> 6, 0
        compute(partials, matrix, first_row, x, token, f32(1), True)
        if ptx.thread() < ROWS:
            gate = sum_over_warps(partials, 0, split_k)
            up = sum_over_warps(partials, split_k, split_k)
            inner[route * intermediate + ROWS * ptx.block() + ptx.thread()] = fast_silu(gate) * up

    return Kernel(
        kernel,
        32 * warps,
        min_arch=80,
        min_blocks_per_sm=MAX_WARPS // warps,
    )


@specialized
def down_gemv(top: int, split_k: int) -> Kernel:
    """A block takes one token, and has `split_k` warps for each of its routes."""
    warps = top * split_k
    partial_count = warps * ROWS
    compute = partial_sums(split_k)

    def kernel(
        codes: Words,
        scales: Floats,
        biases: Floats,
        inner: Floats,
        ids: Words,
        factors: Floats,
        out: Floats,
        experts: int,
        hidden: int,
        intermediate: int,
    ) -> None:
        partials = cuda.shared.array(partial_count, f32)
        token = i64(cuda.blockIdx.y)
        route = token * top + (ptx.thread() >> 5) // split_k
        expert = i64(ptx.ld_b32(ids, route, True))
        factor = ptx.ld_f32(factors, route, True, 0)
        kept = expert >= 0 and expert < experts
        matrix = codes, scales, biases, intermediate >> 6, 0
        compute(partials, matrix, expert * hidden + ROWS * ptx.block(), inner, route, factor, kept)
        if ptx.thread() < ROWS:
            at = token * hidden + ROWS * ptx.block() + ptx.thread()
            out[at] = sum_over_warps(partials, 0, warps)

    return Kernel(kernel, 32 * warps, min_arch=80, min_blocks_per_sm=min(MAX_WARPS // warps, 16))


def is_faster(routes: int, experts: int, expert_bytes: int) -> bool:
    """Whether the launches that it saves cost more than reading shared experts again.

    Its blocks also fill the card more evenly, which is worth about an eighth of the weights.
    """
    needed = expected_experts(routes, experts) * expert_bytes
    return routes <= MAX_ROUTES and routes * expert_bytes < needed * 9 / 8 + SAVED_BYTES


def _split_k(grid: tuple[int, int], terms: int, cols: int) -> int:
    """Splits k enough to fill the card, but leaves out warps that would not shorten the loop."""
    wanted = ceil_div(TARGET_WARPS_PER_SM * driver.processors(), math.prod(grid) * terms)
    k_tiles = ceil_div(cols, TILE_K)
    return ceil_div(k_tiles, ceil_div(k_tiles, min(wanted, MAX_WARPS // terms)))


def plan(
    given: dict[str, View], gate_up: list[View], down: list[View], inner: View
) -> list[Launch]:
    """`given` has the layer's arguments. Each matrix is its codes, scales and biases."""
    x, ids, factors, out, errors = (given[k] for k in ("x", "ids", "weights", "out", "errors"))
    tokens, top = ids.shape
    experts, hidden, _ = down[0].shape
    intermediate = inner.shape[1]
    grid = intermediate // ROWS, ids.size
    kernel = gate_up_gemv(_split_k(grid, 2, hidden))
    first = kernel.over(grid, *gate_up, x, ids, inner, errors, experts, top, hidden, intermediate)
    grid = hidden // ROWS, tokens
    kernel = down_gemv(top, _split_k(grid, top, intermediate))
    second = kernel.over(grid, *down, inner, ids, factors, out, experts, hidden, intermediate)
    return [first, second]
