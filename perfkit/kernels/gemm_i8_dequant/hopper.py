"""The tuned kernel: a producer warp fills a pipeline by TMA, and consumers multiply with wgmma.

It computes out = A @ B.T in int8, scaled to float32, where A is m x k and B is n x k.

Blocks are persistent: each computes several output tiles. A consumer is the set of warps that
computes one tile: one warpgroup (four warps) for a tile of 64 rows, and two for 128. Two consumers
take the block's tiles in turn (the ping-pong schedule), so that one uses the tensor cores while the
other runs its epilogue.

Shared memory holds the pipeline's stages, then an output buffer for each consumer warp, and then
these mbarriers, of 8 bytes each:

full[stage]     completes when TMA has written the stage.
empty[stage]    completes when every warpgroup of a consumer has read the stage.
turn[consumer]  completes when the previous consumer has issued its tile's last wgmma.
"""

import functools
from typing import Any, NamedTuple

from perfkit import driver
from perfkit.driver.tensor_maps import TensorMap
from perfkit.kernels.gemm_i8_dequant.product import EpilogueArguments, tile_origin
from perfkit.kernels.parts.pipeline import ALIGNMENT, advance
from perfkit.lang import (
    DeviceFunction,
    Floats,
    Kernel,
    LocalArray,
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

# A stage holds this many elements of k, for each row of the tiles of A and B.
TILE_K = TensorMap.WIDTH
# A warp stores this many rows and columns of results at a time, through its output buffer.
OUT_ROWS, OUT_COLS = 16, 32
OUT_BYTES = 4 * OUT_ROWS * OUT_COLS


class TileConfig(NamedTuple):
    """The size of an output tile, the depth of the pipeline, and the consumers in a block."""

    rows: int
    cols: int
    stages: int
    consumers: int = 1

    def __str__(self) -> str:
        return f"{self.rows} x {self.cols}, {self.stages} stages, {self.consumers} consumers"

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.cols) * TILE_K


# `choose` tries these in order.
TILE_CONFIGS = (
    TileConfig(rows=128, cols=128, stages=6, consumers=2),
    TileConfig(rows=64, cols=128, stages=6, consumers=2),
    TileConfig(rows=64, cols=64, stages=8, consumers=1),
    TileConfig(rows=64, cols=32, stages=6, consumers=1),
)


@functools.cache
def producer(tile: TileConfig) -> DeviceFunction:
    """One warp loads the operands of all the block's tiles, each stage as soon as it is empty."""
    rows, cols, stages, _ = tile
    stage_bytes = tile.stage_bytes

    @device_function
    def produce(
        pipeline: int, full: int, a: TensorMap, b: TensorMap, k: int, tiles_m: int, tiles: int
    ) -> None:
        # A wait for parity 1 passes on a new barrier, so every stage starts empty.
        stage, parity = i32(0), i32(1)
        tile_index = ptx.block()
        while tile_index < tiles:
            top, left = tile_origin(tile_index, tiles_m, rows, cols)
            k_start = i32(0)
            while k_start < i32(k):
                buffer = pipeline + stage * stage_bytes
                barrier = full + 8 * stage
                ptx.mbarrier_wait(barrier + 8 * stages, parity)  # This is empty[stage].
                if ptx.elect_sync():
                    ptx.mbarrier_arrive_expect_tx(barrier, stage_bytes)
                    ptx.tma_load_2d(buffer, a, top, k_start, barrier)
                    # The output's columns are rows of B.
                    ptx.tma_load_2d(buffer + rows * TILE_K, b, left, k_start, barrier)
                stage, parity = advance(stage, parity, stages)
                k_start = i32(k_start + TILE_K)
            tile_index += cuda.gridDim.x

    return produce


@functools.cache
def main_loop(tile: TileConfig) -> DeviceFunction:
    """A warpgroup multiplies its 64 rows of one output tile, in `steps` steps of one stage each.

    `steps` is at least 1, since an empty matrix has no tensor map. `first_step` counts the steps of
    the block's earlier tiles. The tensor cores idle whenever the loop's own instructions take
    longer than a stage's wgmmas, so its variables are all 32-bit and warp-uniform.
    """
    stages = tile.stages
    stage_stride = tile.stage_bytes // 16  # A descriptor counts addresses in units of 16 bytes.
    b_offset = tile.rows * TILE_K
    wgmma = ptx.wgmma_mma_async(tile.cols)
    wait_for_all = ptx.wgmma_wait_all(tile.cols)

    @device_function
    def multiply(
        accumulators: LocalArray,
        pipeline: int,
        barriers: tuple[int, int],
        warpgroup: int,
        first_step: int,
        steps: int,
    ) -> None:
        full, next_turn = barriers
        is_leader = ptx.thread() & 127 == 0
        a = ptx.wgmma_descriptor(pipeline + warpgroup * 64 * TILE_K)
        b = ptx.wgmma_descriptor(pipeline + b_offset)
        stage, parity = i32(u32(first_step) % u32(stages)), i32(u32(first_step) // u32(stages) & 1)
        previous, remaining = i32(0), i32(steps)
        while True:
            ptx.mbarrier_wait(full + 8 * stage, parity)
            ptx.wgmma_fence()
            # Each wgmma takes 32 elements of k, and adds to all accumulators from index 0.
            for at in range(0, TILE_K // 16, ptx.WGMMA_K_BYTES // 16):
                wgmma(accumulators, 0, a + stage * stage_stride + at, b + stage * stage_stride + at)
            ptx.wgmma_commit_and_wait_previous()
            # The previous step, if there was one, has now finished, so its stage is empty.
            ptx.mbarrier_arrive(
                full + 8 * (stages + previous), is_leader and remaining != i32(steps)
            )
            previous = stage
            remaining = i32(remaining - 1)
            stage, parity = advance(stage, parity, stages)
            if remaining == 0:
                break
        ptx.mbarrier_arrive(next_turn, ptx.thread() & 31 == 0)
        wait_for_all(accumulators, 0)
        ptx.mbarrier_arrive(full + 8 * (stages + previous), is_leader)

    return multiply


@functools.cache
def epilogue(cols: int, tma_store: bool, by_column: bool, part: int = 0) -> DeviceFunction:
    """A warp scales 16 x 32 results into its output buffer, and stores that by TMA.

    It then does the next `part` of its columns by recursion, because the compiler would not unroll
    a loop of this size. Without `tma_store`, the warp copies the buffer to global memory itself.
    With `by_column`, each column has a scale of its own besides the common one.
    """
    has_next = (part + 1) * OUT_COLS < cols
    store_next: Any = epilogue(cols, tma_store, by_column, part + 1) if has_next else None

    @device_function
    def store(
        accumulators: LocalArray,
        buffer: int,
        out_map: TensorMap,
        output: EpilogueArguments,
        top: int,
        left: int,
    ) -> None:
        out, column_scales, scale, m, n, pitch = output
        lane = ptx.thread() & 31
        scaled = cuda.local.array(16, f32)
        # Of every 8 columns, lane 4g + t has four accumulators: columns 2t and 2t + 1 of row g, and
        # then the same two of row g + 8.
        g, t = lane >> 2, lane & 3
        for i in range(16):
            col = min(left + 8 * (i >> 2) + 2 * t + (i & 1), n - 1)
            scaled[i] = f32(accumulators[16 * part + i]) * (
                scale * column_scales[col] if by_column else scale
            )
        ptx.tma_store_wait_read()
        ptx.bar_warp_sync()  # The previous store has read the buffer.
        for j in range(4):
            # A row takes 128 bytes, and the xor applies the tensor map's swizzle.
            to = buffer + 128 * g + ((32 * j + 8 * t) ^ (g << 4))
            ptx.st_shared_v2_f32(to, scaled[4 * j], scaled[4 * j + 1])
            ptx.st_shared_v2_f32(to + 8 * 128, scaled[4 * j + 2], scaled[4 * j + 3])
        ptx.fence_proxy_async()
        ptx.bar_warp_sync()
        if tma_store and ptx.elect_sync():
            ptx.tma_store_2d(buffer, out_map, top, left)
        rows_to_copy = 0 if tma_store else min(OUT_ROWS, m - top)
        for row in range(rows_to_copy):
            if left + lane < n:
                value = ptx.ld_shared_f32(buffer + 128 * row + ((4 * lane) ^ ((row & 7) << 4)))
                out[(top + row) * pitch + left + lane] = value
        if has_next:
            store_next(accumulators, buffer, out_map, output, top, left + OUT_COLS)

    return store


@specialized
def wgmma_gemm(tile: TileConfig, tma_store: bool, by_column: bool, pdl: bool) -> Kernel:
    """Each consumer has a warp for every 16 rows of a tile. The last warp is the producer."""
    rows, cols, stages, consumers = tile
    produce = producer(tile)
    multiply = main_loop(tile)
    store = epilogue(cols, tma_store, by_column)
    warps_per_tile = rows // OUT_ROWS
    consumer_warps = warps_per_tile * consumers
    accumulator_count = cols // 2
    pipeline_bytes = stages * tile.stage_bytes
    buffer_bytes = pipeline_bytes + consumer_warps * OUT_BYTES

    def kernel(
        a: TensorMap,
        b_t: TensorMap,
        out_map: TensorMap,
        k: int,
        tiles: int,
        out: Floats,
        column_scales: Floats,
        scale: float,
        m: int,
        n: int,
        pitch: int,
        tiles_m: int,
    ) -> None:
        accumulators = cuda.local.array(accumulator_count, i32)
        warp = u32(ptx.shfl_lane_0(ptx.thread() >> 5))
        pipeline = (ptx.cvta_shared(cuda.shared.array(0, u8), 0) + (ALIGNMENT - 1)) & -ALIGNMENT
        full = pipeline + buffer_bytes
        turns = pipeline + buffer_bytes + 16 * stages
        if warp == consumer_warps:
            ptx.prefetch_tensormap(a)
            ptx.prefetch_tensormap(b_t)
            if ptx.elect_sync():  # One lane does this far faster than a lane for each barrier.
                for stage in range(stages):
                    ptx.mbarrier_init(full + 8 * stage, 1)
                    ptx.mbarrier_init(full + 8 * (stages + stage), warps_per_tile // 4)
                for consumer in range(consumers):
                    ptx.mbarrier_init(turns + 8 * consumer, warps_per_tile)
                ptx.fence_proxy_async()
        cuda.syncthreads()  # Every barrier is initialized before any thread waits at it.
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            ptx.griddepcontrol_wait()
        if warp == consumer_warps:
            produce(pipeline, full, a, b_t, k, tiles_m, tiles)
            return
        if warp == 0:
            ptx.prefetch_tensormap(out_map)
        consumer = i64(warp) // warps_per_tile
        warp_in_tile = i64(warp) % warps_per_tile
        steps = (k + TILE_K - 1) >> 7  # This divides by TILE_K, which is 2**7.
        barriers = full, turns + 8 * ((consumer + 1) % consumers)
        nth_tile = consumer  # This counts the block's own tiles.
        while ptx.block() + nth_tile * cuda.gridDim.x < tiles:
            top, left = tile_origin(ptx.block() + nth_tile * cuda.gridDim.x, tiles_m, rows, cols)
            for i in range(accumulator_count):
                accumulators[i] = 0
            if consumers > 1 and nth_tile > 0:
                # The turn barrier completes once before each of this consumer's tiles, apart from
                # the block's first. The parity is that of the number of earlier completions.
                ptx.mbarrier_wait(turns + 8 * consumer, (nth_tile - 1) // consumers & 1)
            multiply(accumulators, pipeline, barriers, warp_in_tile >> 2, nth_tile * steps, steps)
            output = out, column_scales, scale, m, n, pitch
            buffer = pipeline + pipeline_bytes + warp * OUT_BYTES
            store(accumulators, buffer, out_map, output, top + OUT_ROWS * warp_in_tile, left)
            nth_tile += consumers
        ptx.tma_store_wait_read()  # Shared memory must outlast the stores that read it.

    barrier_bytes = 8 * (2 * stages + consumers)
    return Kernel(
        kernel,
        32 * (consumer_warps + 1),
        min_arch=90,
        arch_specific=True,
        shared_bytes=ALIGNMENT + buffer_bytes + barrier_bytes,
        pdl=pdl,
    )


def grid(tiles: int) -> int:
    """Returns the fewest blocks that finish in as few rounds of tiles as a block on every SM."""
    if tiles == 0:
        return 0
    tiles_per_block = ceil_div(tiles, driver.processors())
    return ceil_div(tiles, tiles_per_block)


def choose(m: int, n: int) -> TileConfig:
    """Returns the largest tile that is not mostly padding, and gives over half the SMs work."""
    *larger, smallest = TILE_CONFIGS
    for tile in larger:
        fits = tile.rows < 2 * m and tile.cols < 2 * n
        tiles = ceil_div(m, tile.rows) * ceil_div(n, tile.cols)
        if fits and tiles > driver.processors() // 2:
            return tile
    return smallest
