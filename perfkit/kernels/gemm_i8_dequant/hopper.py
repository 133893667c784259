"""The tuned kernel: the copy engine feeds a ring of stages, which `wgmma` multiplies in place."""

import functools
from typing import Any, NamedTuple

from numba import cuda

from perfkit.device import ptx, ptx_shared, ptx_wgmma
from perfkit.device.inline import device_function
from perfkit.device.kernel import Floats, Kernel, blocks, specialized
from perfkit.device.ptx import f32, i32
from perfkit.device.views import Boxes
from perfkit.kernels.gemm_i8_dequant.product import corner

DEPTH = Boxes.WIDTH
# A warp's results leave in boxes of 16 rows by 32 floats.
OUT_ROWS, OUT_COLS, OUT_BYTES = 16, 32, 2048
# About those of a large card.
MULTIPROCESSORS = 128


class Tile(NamedTuple):
    """A block's part of the output, and the stages of its ring."""

    rows: int
    cols: int
    stages: int = 4

    def __str__(self) -> str:
        return f"{self.rows} x {self.cols}, {self.stages} stages"

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.cols) * DEPTH


@functools.cache
def producer(tile: Tile) -> Any:
    """One thread fills the ring. It refills a stage once every group has called it `empty`."""
    stages, stage_bytes, a_bytes = tile.stages, tile.stage_bytes, tile.rows * DEPTH

    @device_function
    def fill(ring: int, full: int, empty: int, a: Any, b: Any, top: int, left: int, k: int) -> None:
        slot, parity = 0, 1
        for col in range(0, k, DEPTH):
            stage, barrier = ring + slot * stage_bytes, full + 8 * slot
            if col >= stages * DEPTH:
                ptx_shared.wait(empty + 8 * slot, parity)
            ptx_shared.arrive_expecting(barrier, stage_bytes)
            ptx_shared.load_box(stage, a, top, col, barrier)
            ptx_shared.load_box(stage + a_bytes, b, left, col, barrier)
            slot, parity = (0, parity ^ 1) if slot == stages - 1 else (slot + 1, parity)

    return fill


@functools.cache
def consumer(tile: Tile) -> Any:
    """A group of four warps multiplies its 64 rows of each stage, as soon as that is `full`."""
    stages, stage_bytes = tile.stages, tile.stage_bytes
    multiply_add, finish = ptx_wgmma.multiply_add(tile.cols), ptx_wgmma.finish(tile.cols)
    a_bytes, count = tile.rows * DEPTH, tile.cols // 2

    @device_function
    def multiply(sums: Any, ring: int, full: int, empty: int, k: int) -> None:
        group, member = ptx.thread() >> 7, ptx.thread() & 127
        slot, before, parity = 0, 0, 0
        for i in range(count):
            sums[i] = 0
        for col in range(0, k, DEPTH):
            stage = ring + slot * stage_bytes
            a = ptx_wgmma.operand(stage + group * ptx_wgmma.ROWS * DEPTH)
            b = ptx_wgmma.operand(stage + a_bytes)
            ptx_shared.wait(full + 8 * slot, parity)
            ptx_wgmma.begin()
            for at in range(0, DEPTH // 16, ptx_wgmma.DEPTH // 16):
                multiply_add(sums, 0, a + at, b + at)
            ptx_wgmma.end()
            if col > 0 and member == 0:
                ptx_shared.arrive(empty + 8 * before)
            before = slot
            slot, parity = (0, parity ^ 1) if slot == stages - 1 else (slot + 1, parity)
        finish(sums, 0)

    return multiply


@functools.cache
def writer(cols: int, boxed: bool, by_column: bool) -> Any:
    """A warp scales its 16 rows into boxes in shared memory, and sends each off when it is whole.

    Where the copy engine cannot address the output, the warp writes the boxes out itself.
    """
    count = cols // OUT_COLS

    @device_function
    def write(sums: Any, first: int, out_boxes: Any, result: Any, top: int, left: int) -> None:
        out, column_scales, scale, m, n, pitch = result
        lane = ptx.thread() & 31
        g, t = lane >> 2, lane & 3
        for j in range(4 * count):
            box, col, low, high = first + (j >> 2) * OUT_BYTES, left + 8 * j + 2 * t, scale, scale
            if by_column:
                low = scale * column_scales[min(col, n - 1)]
                high = scale * column_scales[min(col + 1, n - 1)]
            to = box + 128 * g + (32 * (j & 3) + 8 * t ^ g << 4)
            ptx_shared.store_pair(to, f32(sums[4 * j]) * low, f32(sums[4 * j + 1]) * high)
            ptx_shared.store_pair(
                to + 1024, f32(sums[4 * j + 2]) * low, f32(sums[4 * j + 3]) * high
            )
            if j & 3 == 3:
                ptx_shared.publish()
                ptx_shared.sync_warp()
                if boxed and lane == 0:
                    ptx_shared.store_box(box, out_boxes, top, left + (j >> 2) * OUT_COLS)
        if boxed:
            ptx_shared.boxes_read()  # Shared memory must outlast them.
        for line in range(0 if boxed else OUT_ROWS * count):
            row, col = top + (line & 15), left + (line >> 4) * OUT_COLS + lane
            if row < m and col < n:
                address = first + 128 * line + (4 * lane ^ (line & 7) << 4)
                out[row * pitch + col] = ptx_shared.load_float(address)

    return write


@specialized
def wgmma_gemm(tile: Tile, boxed: bool, by_column: bool, pdl: bool) -> Kernel:
    """Each 64 rows have a group of four warps. One more warp, the last, only starts copies."""
    rows, cols, stages = tile
    fill, multiply, write = producer(tile), consumer(tile), writer(cols, boxed, by_column)
    groups, count = rows // ptx_wgmma.ROWS, cols // 2
    workers, ring_bytes = (
        groups * ptx_wgmma.THREADS,
        max(stages * tile.stage_bytes, 4 * rows * cols),
    )

    def kernel(
        a: Boxes,
        b_t: Boxes,
        out_boxes: Boxes,
        k: int,
        out: Floats,
        column_scales: Floats,
        scale: float,
        m: int,
        n: int,
        pitch: int,
        down: int,
    ) -> None:
        sums = cuda.local.array(count, i32)
        ring = ptx_shared.address_of(cuda.shared.array(0, ptx.u8), 0) + 1023 & -1024
        full, empty = ring + ring_bytes, ring + ring_bytes + 8 * stages
        top, left = corner(down, rows, cols)
        if ptx.thread() == workers:
            ptx_shared.prefetch_map(a)
            ptx_shared.prefetch_map(b_t)
            ptx_shared.prefetch_map(out_boxes)
            for slot in range(stages):
                ptx_shared.make_barrier(full + 8 * slot, 1)
                ptx_shared.make_barrier(empty + 8 * slot, groups)
            ptx_shared.publish()
        cuda.syncthreads()  # Every barrier exists before anybody waits at it.
        if pdl:
            ptx.let_next_start()
            ptx.wait_for_previous()
        if ptx.thread() < workers:
            multiply(sums, ring, full, empty, k)
            ptx_shared.sync_first(workers)  # The results go where all groups have been reading.
            warp, result = ptx.thread() >> 5, (out, column_scales, scale, m, n, pitch)
            write(sums, ring + warp * 64 * cols, out_boxes, result, top + 16 * warp, left)
        elif ptx.thread() == workers:
            fill(ring, full, empty, a, b_t, top, left, k)

    return Kernel(
        kernel,
        workers + 32,
        since=90,
        only=True,
        shared_bytes=1024 + ring_bytes + 16 * stages,
        pdl=pdl,
    )


def choose(m: int, n: int) -> Tile:
    """The largest tile that still gives most multiprocessors one."""
    for tile in (Tile(128, 256), Tile(128, 128, 6), Tile(64, 128, 8), Tile(64, 64, 8)):
        fits = tile.rows < 2 * m and tile.cols < 2 * n
        if fits and blocks(m, tile.rows) * blocks(n, tile.cols) > MULTIPROCESSORS // 2:
            return tile
    return Tile(64, 32, 8)
