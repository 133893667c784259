"""Split-K for the tuned GEMVs, which multiply a matrix of weights by a few activation vectors.

An *output tile* is 16 rows of the result. Its weights are cut along k, the summed dimension, into
*weight tiles*. A *split-K group* of warps computes one output tile: the warps take its weight tiles
round robin, and the epilogue adds up their accumulators.

A group is usually one block. If there are so few output tiles that some SMs would get far more work
than others, it is a cluster of blocks instead. The thresholds below were tuned on an H200.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from perfkit import driver
from perfkit.errors import require
from perfkit.kernels.parts.across_blocks import MBARRIER_BYTES
from perfkit.lang import (
    DeviceFunction,
    Kernel,
    LocalArray,
    Pointer,
    SharedArray,
    ceil_div,
    cuda,
    device_function,
    f32,
    i32,
    i64,
    ptx,
    reductions,
    u8,
    u32,
)

TILE_ROWS = 16
# A warp has this many accumulators: two in each lane.
WARP_SUMS = 64
# Clusters of three or more blocks pack less tightly, so they can count on this share of the SMs.
CLUSTER_PACKING = 0.92
# A kernel's launch bounds never ask for more blocks per SM than this.
MAX_BLOCKS_PER_SM = 8
# Blocks shrink to fit the grid into one wave, as long as each may still have this many warps.
MIN_WARPS_FOR_ONE_WAVE = 4
# A grid of several waves is sized for this many blocks per SM, so that one block's epilogue
# overlaps another's loads. Warps either loop over several weight tiles, or take a single one.
BLOCKS_PER_SM_LOOPING = 4
BLOCKS_PER_SM_SINGLE_TILE = 2


class SplitKGroup(NamedTuple):
    """The warps that compute one output tile: `cluster` blocks of `warps` each."""

    warps: int
    min_blocks_per_sm: int
    cluster: int = 1

    def __str__(self) -> str:
        return f"{self.cluster} x {self.warps} warps, {self.min_blocks_per_sm} blocks per SM"

    @property
    def total_warps(self) -> int:
        return self.cluster * self.warps

    def grid(self, rows: int) -> int:
        return ceil_div(rows, TILE_ROWS) * self.cluster


class ClusterRule(NamedTuple):
    """Clusters of these `sizes` pay off if output tiles are few, and each has enough work."""

    max_output_tiles_per_sm: float
    min_k_tiles: int
    sizes: tuple[int, ...]


# The key is (pdl, several activation columns). Where those make instructions the limit, a finer
# balance is worth a third block. Under PDL even a short k is worth two blocks, because whole
# output tiles would pile up on the SMs that fall free first.
CLUSTER_RULES = {
    (False, False): ClusterRule(max_output_tiles_per_sm=2.5, min_k_tiles=12, sizes=(1, 2)),
    (False, True): ClusterRule(max_output_tiles_per_sm=2.5, min_k_tiles=12, sizes=(1, 2, 3)),
    (True, False): ClusterRule(max_output_tiles_per_sm=4, min_k_tiles=4, sizes=(2,)),
    (True, True): ClusterRule(max_output_tiles_per_sm=2.5, min_k_tiles=4, sizes=(2,)),
}


def choose_cluster(rows: int, k_tiles: int, columns: int, pdl: bool) -> int:
    """Returns the smallest allowed cluster size that gives the busiest SM the least work.

    `k_tiles` counts the weight tiles along k, and `columns` the activation vectors.
    """
    rule = CLUSTER_RULES[pdl, columns > 1]
    output_tiles = ceil_div(rows, TILE_ROWS)
    sms = driver.processors()
    pays_off = output_tiles <= rule.max_output_tiles_per_sm * sms and k_tiles >= rule.min_k_tiles
    if driver.arch() < 90 or not pays_off:
        return 1

    def tiles_on_busiest_sm(size: int) -> float:
        packing = 1 if size < 3 else CLUSTER_PACKING
        return math.ceil(output_tiles * size / sms / packing) / size

    return min(rule.sizes, key=tiles_on_busiest_sm)


def choose_group(
    rows: int, k_tiles: int, cluster: int, *, warps_per_sm: int, single_tile_warps_per_sm: int
) -> SplitKGroup:
    """Gives each weight tile a warp of its own, if the registers allow.

    Otherwise uses few enough warps for the whole grid to be resident in one wave, if it can,
    because a small second wave costs as much as a full one. An SM's registers hold `warps_per_sm`
    warps that loop over k, or `single_tile_warps_per_sm` warps that take one weight tile each.
    """
    tiles_per_block = ceil_div(k_tiles, cluster)
    one_wave_blocks_per_sm = ceil_div(ceil_div(rows, TILE_ROWS) * cluster, driver.processors())

    def group(warps: int, sm_capacity: int) -> SplitKGroup:
        return SplitKGroup(warps, min(sm_capacity // warps, MAX_BLOCKS_PER_SM), cluster)

    blocks_per_sm = one_wave_blocks_per_sm
    if cluster == 1:
        blocks_per_sm = min(blocks_per_sm, BLOCKS_PER_SM_SINGLE_TILE)
    if k_tiles % cluster == 0 and tiles_per_block * blocks_per_sm <= single_tile_warps_per_sm:
        return group(tiles_per_block, single_tile_warps_per_sm)

    max_warps = warps_per_sm // one_wave_blocks_per_sm
    if max_warps < MIN_WARPS_FOR_ONE_WAVE:
        max_warps = warps_per_sm // BLOCKS_PER_SM_LOOPING
    iterations = ceil_div(tiles_per_block, max_warps)
    fewest_warps = ceil_div(tiles_per_block, iterations)
    return group(fewest_warps, warps_per_sm)


class GroupFunctions(NamedTuple):
    """A split-K group's device functions. All of its threads must call each, in this order.

    locate(): returns the output tile, and this warp's first weight tile, which may not exist.
    init_cluster(): sets up the mbarrier through which a cluster's blocks send their results.
    epilogue(accumulators, out, rows, pitch): reduces over the group, and stores the output tile.
        Lane 4g + t has its parts of rows g and g + 8 in two accumulators. With several columns,
        those belong to column t.
    """

    locate: DeviceFunction
    init_cluster: DeviceFunction
    epilogue: DeviceFunction


@device_function
def _store_float(out: Pointer, index: int, value: float) -> None:
    out[index] = value


@functools.cache
def group_functions(
    group: SplitKGroup, columns: int, store: DeviceFunction = _store_float
) -> GroupFunctions:
    """In a cluster, the last block stores the output, and the others send it their partial sums.

    Its dynamic shared memory holds an mbarrier, and then the sums of each other block.
    """
    warps = group.warps
    cluster = group.cluster
    is_clustered = cluster > 1
    last_rank = cluster - 1
    sums_per_thread = ceil_div(WARP_SUMS, 32 * warps)
    partial_count = WARP_SUMS * warps
    quad_sum = reductions.warp_reduce("sum", 4)

    @device_function
    def tile_and_rank() -> tuple[int, int]:
        output_tile = i64(u32(ptx.block()) // u32(cluster))
        return output_tile, ptx.block() - output_tile * cluster

    @device_function
    def mbarrier_address() -> int:
        if is_clustered:
            return ptx.cvta_shared(cuda.shared.array(0, u8, alignment=16), 0)
        return i32(0)

    @device_function
    def locate() -> tuple[int, int]:
        output_tile, rank = tile_and_rank()
        return output_tile, (ptx.thread() >> 5) * cluster + rank

    @device_function
    def init_cluster() -> None:
        if is_clustered:
            if ptx.thread() == 0 and tile_and_rank()[1] == last_rank:
                ptx.mbarrier_init(mbarrier_address(), 1)
                ptx.mbarrier_arrive_expect_tx(mbarrier_address(), 4 * WARP_SUMS * last_rank)
            ptx.barrier_cluster_arrive()

    @device_function
    def sum_over_warps(partials: SharedArray, at: int) -> float:
        """Two chains of additions take half as long as one."""
        even, odd = partials[at], f32(0)
        for warp in range(1, warps):
            if warp & 1:
                odd += partials[warp * WARP_SUMS + at]
            else:
                even += partials[warp * WARP_SUMS + at]
        return even + odd

    @device_function
    def epilogue(accumulators: LocalArray, out: Pointer, rows: int, pitch: int) -> None:
        partials = cuda.shared.array(partial_count, f32)  # Its axes are warp, accumulator and lane.
        output_tile, rank = tile_and_rank()
        mbarrier = mbarrier_address()
        lane = ptx.thread() & 31
        warp = ptx.thread() >> 5
        for i in range(2):
            partials[warp * WARP_SUMS + 32 * i + lane] = accumulators[i]
        if is_clustered:
            ptx.barrier_cluster_wait()  # The mbarrier is initialised before any block sends to it.
        cuda.syncthreads()  # Every warp's partial sums are stored before any is read.
        for step in range(sums_per_thread):
            at = ptx.thread() + 32 * warps * step
            if at < WARP_SUMS:
                total = sum_over_warps(partials, at)
                slot = mbarrier + MBARRIER_BYTES + 4 * at
                if rank < last_rank:
                    ptx.st_async_f32(last_rank, slot + 4 * WARP_SUMS * rank, total, mbarrier)
                else:
                    if is_clustered:
                        ptx.mbarrier_wait_cluster(mbarrier, 0)
                        for other in range(last_rank):
                            total += ptx.ld_shared_f32(slot + 4 * WARP_SUMS * other)
                    if columns == 1:
                        total = quad_sum(total)
                    row, column = TILE_ROWS * output_tile + (at >> 2), at & 3
                    if column < columns and row < rows:
                        store(out, column * pitch + row, total)

    return GroupFunctions(locate, init_cluster, epilogue)


def kernel(fn: Callable[..., None], group: SplitKGroup, columns: int, pdl: bool) -> Kernel:
    """Makes a kernel of `fn`, with the launch settings that `group_functions` needs."""
    require(
        TILE_ROWS * columns <= WARP_SUMS, f"A warp's accumulators cannot hold {columns} columns."
    )
    shared_bytes = 0
    if group.cluster > 1:
        shared_bytes = MBARRIER_BYTES + 4 * WARP_SUMS * (group.cluster - 1)
    return Kernel(
        fn,
        32 * group.warps,
        min_arch=80,
        min_blocks_per_sm=group.min_blocks_per_sm,
        shared_bytes=shared_bytes,
        pdl=pdl,
        cluster=group.cluster,
    )
