"""The tuned kernel: the copy engine feeds a ring of stages, which `wgmma` multiplies in place.

A block stays for several tiles. Two teams of warps take them in turn, so that the tensor cores
multiply one team's tile while the other writes its results.
"""

import functools
from typing import Any, NamedTuple

from perfkit import driver
from perfkit.driver.tensor_maps import TensorMap
from perfkit.kernels.gemm_i8_dequant.product import corner
from perfkit.lang import (
    Floats,
    Kernel,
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

DEPTH = TensorMap.WIDTH
# A warp's results leave in boxes of 16 rows by 32 floats.
OUT_ROWS, OUT_COLS, OUT_BYTES = 16, 32, 2048


class Tile(NamedTuple):
    """A team's part of the output, the stages of the ring, and the block's count of teams."""

    rows: int
    cols: int
    stages: int
    teams: int = 1

    def __str__(self) -> str:
        return f"{self.rows} x {self.cols}, {self.stages} stages, {self.teams} teams"

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.cols) * DEPTH


@device_function
def advance(slot: int, parity: int, stages: int) -> tuple[int, int]:
    wraps = slot == stages - 1
    return i32(0 if wraps else slot + 1), i32(parity ^ wraps)


@functools.cache
def producer(tile: Tile) -> Any:
    """One warp fills the ring. It refills a stage once a whole team has called it `empty`."""
    rows, cols, stages, stage_bytes = tile.rows, tile.cols, tile.stages, tile.stage_bytes

    @device_function
    def fill(ring: int, full: int, a: Any, b: Any, k: int, down: int, tiles: int) -> None:
        slot, parity, number = i32(0), i32(1), ptx.block()  # A new barrier counts as past phase 1.
        while number < tiles:
            (top, left), col = corner(number, down, rows, cols), i32(0)
            while col < i32(k):
                stage, barrier = ring + slot * stage_bytes, full + 8 * slot
                ptx.mbarrier_wait(barrier + 8 * stages, parity)
                if ptx.elect_sync():
                    ptx.mbarrier_arrive_expect_tx(barrier, stage_bytes)
                    ptx.tma_load_2d(stage, a, top, col, barrier)
                    ptx.tma_load_2d(stage + rows * DEPTH, b, left, col, barrier)
                (slot, parity), col = advance(slot, parity, stages), i32(col + DEPTH)
            number += cuda.gridDim.x

    return fill


@functools.cache
def consumer(tile: Tile) -> Any:
    """A group of four warps multiplies its 64 rows of each stage, as soon as that is `full`.

    `step` counts the block's stages so far. The tensor cores wait whenever this loop's own
    instructions take longer than a stage's products, so all its figures are 32-bit and uniform.
    """
    stages, pitch, b_offset = tile.stages, tile.stage_bytes // 16, tile.rows * DEPTH
    multiply_add, finish = ptx.wgmma_mma_async(tile.cols), ptx.wgmma_wait_all(tile.cols)

    @device_function
    def multiply(sums: Any, ring: int, barriers: Any, group: int, step: int, steps: int) -> None:
        (full, next_turn), leads = barriers, ptx.thread() & 127 == 0
        a, b = (
            ptx.wgmma_descriptor(ring + group * 64 * DEPTH),
            ptx.wgmma_descriptor(ring + b_offset),
        )
        slot, parity = i32(u32(step) % u32(stages)), i32(u32(step) // u32(stages) & 1)
        before, left = i32(0), i32(steps)
        while True:
            ptx.mbarrier_wait(full + 8 * slot, parity)
            ptx.wgmma_fence()
            for at in range(0, DEPTH // 16, ptx.WGMMA_K_BYTES // 16):
                multiply_add(sums, 0, a + slot * pitch + at, b + slot * pitch + at)
            ptx.wgmma_commit_and_wait_previous()
            ptx.mbarrier_arrive(full + 8 * (stages + before), leads and left != i32(steps))
            before, left = slot, i32(left - 1)
            slot, parity = advance(slot, parity, stages)
            if left == 0:
                break
        ptx.mbarrier_arrive(next_turn, ptx.thread() & 31 == 0)
        finish(sums, 0)
        ptx.mbarrier_arrive(full + 8 * (stages + before), leads)

    return multiply


@functools.cache
def writer(cols: int, boxed: bool, by_column: bool, number: int = 0) -> Any:
    """A warp scales its 16 rows into its box in shared memory, sends that off, and goes on to the
    next columns. That is by recursion, because the compiler would not unroll a loop of this size.

    Where the copy engine cannot address the output, the warp writes the box out itself.
    """
    more = (number + 1) * OUT_COLS < cols
    write_next: Any = writer(cols, boxed, by_column, number + 1) if more else None

    @device_function
    def write(sums: Any, box: int, out_boxes: Any, result: Any, top: int, left: int) -> None:
        out, column_scales, scale, m, n, pitch = result
        lane, own = ptx.thread() & 31, cuda.local.array(16, f32)
        g, t = lane >> 2, lane & 3
        for i in range(16):
            col = min(left + 8 * (i >> 2) + 2 * t + (i & 1), n - 1)
            own[i] = f32(sums[16 * number + i]) * (
                scale * column_scales[col] if by_column else scale
            )
        ptx.tma_store_wait_read()
        ptx.bar_warp_sync()  # The box is free again.
        for j in range(4):
            to = box + 128 * g + (32 * j + 8 * t ^ g << 4)
            ptx.st_shared_v2_f32(to, own[4 * j], own[4 * j + 1])
            ptx.st_shared_v2_f32(to + 1024, own[4 * j + 2], own[4 * j + 3])
        ptx.fence_proxy_async()
        ptx.bar_warp_sync()
        if boxed and ptx.elect_sync():
            ptx.tma_store_2d(box, out_boxes, top, left)
        for row in range(0 if boxed else min(OUT_ROWS, m - top)):
            if left + lane < n:
                value = ptx.ld_shared_f32(box + 128 * row + (4 * lane ^ (row & 7) << 4))
                out[(top + row) * pitch + left + lane] = value
        if more:
            write_next(sums, box, out_boxes, result, top, left + OUT_COLS)

    return write


@specialized
def wgmma_gemm(tile: Tile, boxed: bool, by_column: bool, pdl: bool) -> Kernel:
    """Each 16 rows of a team's tile have a warp. One more warp, the last, only starts copies.

    The barriers are the stages' `full` ones, their `empty` ones, and each team's turn.
    """
    rows, cols, stages, teams = tile
    fill, multiply, write = producer(tile), consumer(tile), writer(cols, boxed, by_column)
    warps, count, ring_bytes = rows // OUT_ROWS, cols // 2, stages * tile.stage_bytes
    workers, memory = warps * teams, ring_bytes + warps * teams * OUT_BYTES

    def kernel(
        a: TensorMap,
        b_t: TensorMap,
        out_boxes: TensorMap,
        k: int,
        tiles: int,
        out: Floats,
        column_scales: Floats,
        scale: float,
        m: int,
        n: int,
        pitch: int,
        down: int,
    ) -> None:
        sums, warp = cuda.local.array(count, i32), u32(ptx.shfl_lane_0(ptx.thread() >> 5))
        ring = ptx.cvta_shared(cuda.shared.array(0, u8), 0) + 1023 & -1024
        full, turns = ring + memory, ring + memory + 16 * stages
        if warp == workers:
            ptx.prefetch_tensormap(a)
            ptx.prefetch_tensormap(b_t)
            if ptx.elect_sync():  # With a lane for each barrier, they would take far longer.
                for slot in range(stages):
                    ptx.mbarrier_init(full + 8 * slot, 1)
                    ptx.mbarrier_init(full + 8 * (stages + slot), warps // 4)
                for team in range(teams):
                    ptx.mbarrier_init(turns + 8 * team, warps)
                ptx.fence_proxy_async()
        cuda.syncthreads()  # Every barrier exists before anybody waits at it.
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            ptx.griddepcontrol_wait()
        if warp == workers:
            fill(ring, full, a, b_t, k, down, tiles)
            return
        if warp == 0:
            ptx.prefetch_tensormap(out_boxes)
        team, place, steps = i64(warp) // warps, i64(warp) % warps, (k + DEPTH - 1) >> 7
        barriers, own = (full, turns + 8 * ((team + 1) % teams)), team
        while ptx.block() + own * cuda.gridDim.x < tiles:
            top, left = corner(ptx.block() + own * cuda.gridDim.x, down, rows, cols)
            for i in range(count):
                sums[i] = 0
            if teams > 1 and own > 0:
                ptx.mbarrier_wait(turns + 8 * team, (own - 1) // teams & 1)
            multiply(sums, ring, barriers, place >> 2, own * steps, steps)
            result, box = (
                (out, column_scales, scale, m, n, pitch),
                ring + ring_bytes + warp * OUT_BYTES,
            )
            write(sums, box, out_boxes, result, top + OUT_ROWS * place, left)
            own += teams
        ptx.tma_store_wait_read()  # Shared memory must outlast the copies.

    shared_bytes = 1024 + memory + 16 * stages + 8 * teams
    return Kernel(
        kernel,
        32 * workers + 32,
        min_arch=90,
        arch_specific=True,
        shared_bytes=shared_bytes,
        pdl=pdl,
    )


def grid(tiles: int) -> int:
    """At most a block for each multiprocessor, with equal shares."""
    return ceil_div(tiles, ceil_div(tiles, driver.processors())) if tiles else 0


def choose(m: int, n: int) -> Tile:
    """The largest tile that still gives most multiprocessors one."""
    for tile in (Tile(128, 128, 6, 2), Tile(64, 128, 6, 2), Tile(64, 64, 8)):
        fits = tile.rows < 2 * m and tile.cols < 2 * n
        if fits and ceil_div(m, tile.rows) * ceil_div(n, tile.cols) > driver.processors() // 2:
            return tile
    return Tile(64, 32, 6)
