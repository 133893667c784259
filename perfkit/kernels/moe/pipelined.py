"""The experts' GEMM for large layers on sm_90: persistent blocks, fed through shared memory.

A work item is one tile of routes, times one block of rows. The blocks take the items in turn.
Producer warps fill a pipeline with k-tiles: one warp with the weights, and the others with the
routes' rows. They run ahead into the next item, so DRAM is never idle. Each consumer warp takes 16
pairs of rows, multiplies with wgmma, and stores its results straight from its registers.

After the stages lie these mbarriers, of 8 bytes each:

full[stage]   completes when all producers' copies have arrived.
empty[stage]  completes when every consumer has read the stage.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

from perfkit import driver
from perfkit.driver.tensor_maps import TensorMap
from perfkit.driver.views import View
from perfkit.kernels.moe import pipeline_stage, tiles
from perfkit.kernels.moe.pipeline_stage import Layout, own_row
from perfkit.kernels.moe.routing import MAX_EXPERTS
from perfkit.kernels.moe.rows import TILE_K, bf16_offset
from perfkit.kernels.parts.pipeline import ALIGNMENT, advance
from perfkit.kernels.silu_gate import fast_silu
from perfkit.lang import (
    DeviceFunction,
    Floats,
    Kernel,
    Launch,
    LocalArray,
    Pointer,
    Words,
    ceil_div,
    cuda,
    device_function,
    f32,
    i32,
    i64,
    ptx,
    specialized,
    u8,
    u32,
)

MAX_FRAGMENTS = 8
TABLE_SIZE = MAX_EXPERTS + 1
# With one or two blocks on an SM, the tables and barriers leave this much for the stages.
PIPELINE_BYTES = {1: 217 << 10, 2: 103 << 10}


class TileConfig(NamedTuple):
    """A tile has `fragments` times 8 routes. The other counts are of a block's warps."""

    fragments: int
    consumers: int
    producers: int
    blocks_per_sm: int

    def __str__(self) -> str:
        return f"{8 * self.fragments} routes, {self.consumers} + {self.producers} warps"

    @property
    def layout(self) -> Layout:
        return Layout(rows=16 * self.consumers, routes=8 * self.fragments)


@functools.cache
def epilogue(gated: bool, fragments: int) -> DeviceFunction:
    """A warp stores its results. `start` is the first route's first word in `target`."""

    @device_function
    def store(
        sums: LocalArray,
        target: Pointer,
        start: int,
        pitch: int,
        route_count: int,
        first_row: int,
        half: int,
    ) -> None:
        col = first_row + own_row(0, gated)
        stored = i32(route_count if col < half else 0)
        for j in range(2 * fragments):
            route = 8 * (j >> 1) + 2 * (ptx.thread() & 3) + (j & 1)
            # This route's accumulators are i and i + 2 in the first half, and k and k + 2.
            i = 4 * (j >> 1) + (j & 1)
            k = i + 4 * fragments
            at = start + route * pitch
            if route < stored and gated:
                low = fast_silu(sums[i]) * sums[k]
                high = fast_silu(sums[i + 2]) * sums[k + 2]
                target[at + bf16_offset(col) + (col & 3)] = ptx.cvt_bf16x2(low, high)
            elif route < stored:
                for q in range(4):
                    value = sums[(k if q >> 1 else i) + 2 * (q & 1)]
                    target[at + col + 8 * (q & 1) + half * (q >> 1)] = ptx.as_word(value)

    return store


@specialized
def pipelined_experts(gated: bool, config: TileConfig, vectors: bool, decodes: bool) -> Kernel:
    """The consumers are the first warps. The weights' producer is next, and then the inputs'."""
    fragments, consumers, producers, blocks_per_sm = config
    rows, tile_routes = layout = config.layout
    stage_bytes = layout.nbytes
    stages = PIPELINE_BYTES[blocks_per_sm] // stage_bytes
    threads = 32 * (consumers + producers)
    copy_weights = pipeline_stage.weight_copier(layout, vectors)
    copy_inputs = pipeline_stage.input_copier(layout, warps=producers - 1)
    multiply = pipeline_stage.multiplier(layout, gated, decodes)
    store = epilogue(gated, fragments)
    wait_for_copies = ptx.cp_async_wait_group(0)

    def kernel(
        code_map: TensorMap,
        scales: Floats,
        biases: Floats,
        source: Words,
        target: Words,
        offsets: Words,
        experts: int,
        half: int,
        groups: int,
        pitch: int,
    ) -> None:
        # A thread has four accumulators for every fourth route.
        accumulators = cuda.local.array(tile_routes, f32)
        first_places = cuda.shared.array(TABLE_SIZE, i32)
        first_tiles = cuda.shared.array(TABLE_SIZE, i32)
        pipeline = (ptx.cvta_shared(cuda.shared.array(0, u8), 0) + (ALIGNMENT - 1)) & -ALIGNMENT
        full = pipeline + stages * stage_bytes
        empty = full + 8 * stages
        warp = ptx.shfl_lane_0(ptx.thread() >> 5)
        if ptx.thread() == threads - 1:
            ptx.prefetch_tensormap(code_map)
            for at in range(stages):
                ptx.mbarrier_init(full + 8 * at, 32 * producers + 1)  # One more arrives for TMA.
                ptx.mbarrier_init(empty + 8 * at, 32 * consumers)
            ptx.fence_proxy_async()
        tiles.number_tiles(first_places, first_tiles, offsets, experts, tile_routes, threads)
        tables = first_places, first_tiles, experts
        row_blocks = i64(u32(half + rows - 1) // u32(rows))
        items = first_tiles[experts] * row_blocks
        k_tiles = (groups + 3) >> 2
        stage, parity = i32(0), i32(0)
        item = ptx.block()
        while item < items and warp >= consumers:
            found = tiles.find_numbered_tile(tables, item, row_blocks, tile_routes)
            row_block, expert, first, route_count = found
            first_row = 2 * expert * half + row_block * rows
            row_count = min(half - row_block * rows, rows)
            k_tile = 0
            while k_tile < k_tiles:
                buffer = pipeline + stage * stage_bytes
                # A wait for parity 1 passes on a new barrier, so every stage starts empty.
                ptx.mbarrier_wait(empty + 8 * stage, parity ^ 1)
                if warp == consumers:
                    matrix = code_map, scales, biases, groups, half
                    copy_weights(buffer, full + 8 * stage, matrix, first_row, row_count, k_tile)
                else:
                    own = warp - consumers - 1
                    copy_inputs(buffer, source, own, first, route_count, k_tile, groups)
                ptx.cp_async_mbarrier_arrive(full + 8 * stage)
                stage, parity = advance(stage, parity, stages)
                k_tile += 1
            item += cuda.gridDim.x
        if warp >= consumers:  # A thread must outlast its copies.
            ptx.cp_async_commit_group()
            wait_for_copies()
            return
        while item < items:
            found = tiles.find_numbered_tile(tables, item, row_blocks, tile_routes)
            row_block, _, first, route_count = found
            for i in range(tile_routes):
                accumulators[i] = 0
            k_tile = 0
            while k_tile < k_tiles:
                ptx.mbarrier_wait(full + 8 * stage, parity)
                ptx.fence_proxy_async()  # wgmma is to read what `cp.async` has written.
                multiply(accumulators, pipeline + stage * stage_bytes)
                ptx.mbarrier_arrive(empty + 8 * stage, True)
                stage, parity = advance(stage, parity, stages)
                k_tile += 1
            store(accumulators, target, first * pitch, pitch, route_count, row_block * rows, half)
            item += cuda.gridDim.x

    return Kernel(
        kernel,
        threads,
        min_arch=90,
        arch_specific=True,
        min_blocks_per_sm=blocks_per_sm,
        shared_bytes=ALIGNMENT + stages * (stage_bytes + 16),
    )


def choose(routes: int, experts: int, half: int, cols: int) -> TileConfig | None:
    """Returns None if the card is not sm_90, or if `tensor`'s kernel is as fast.

    | fragments | blocks an SM | consumers | k-tiles that each block must get |
    | 1 or 2    | 2            | 4         | 40                               |
    | more      | 1            | 8         | 16                               |

    With less work than that, filling and draining the pipeline costs more than it saves.
    """
    fragments = min(tiles.fragments_for(routes, experts), MAX_FRAGMENTS)
    if fragments <= 2:
        config, min_k_tiles = TileConfig(fragments, consumers=4, producers=2, blocks_per_sm=2), 40
    else:
        config, min_k_tiles = TileConfig(fragments, consumers=8, producers=4, blocks_per_sm=1), 16
    tile_count = max(tiles.expected_experts(routes, experts), routes / (8 * fragments))
    blocks = config.blocks_per_sm * driver.processors()
    items_per_block = tile_count * ceil_div(half, config.layout.rows) / blocks
    fills_card = items_per_block > 0.75 and items_per_block * ceil_div(cols, TILE_K) >= min_k_tiles
    return config if driver.arch() == 90 and fills_card else None


def plan(
    matrix: list[View],
    source: View,
    target: View,
    order: list[View],
    config: TileConfig,
    gated: bool,
    decodes: bool,
) -> Launch:
    codes, scales, biases = matrix
    sorted_ids, offsets = order
    experts, matrix_rows, groups = scales.shape
    half = matrix_rows // 2
    rows, tile_routes = config.layout
    shape = experts * matrix_rows, codes.shape[2]
    code_map = TensorMap(replace(codes, shape=shape, strides=(shape[1], 1)), rows)
    vectors = groups % 4 == 0 and (scales.address | biases.address) % 16 == 0
    max_items = tiles.slots(sorted_ids.size, experts, tile_routes) * ceil_div(half, rows)
    grid = min(max_items, config.blocks_per_sm * driver.processors())
    arrays = code_map, scales, biases, source, target, offsets
    kernel = pipelined_experts(gated, config, vectors, decodes)
    return kernel.over(grid, *arrays, experts, half, groups, target.shape[1])
