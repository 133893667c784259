"""One stage of the `pipelined` GEMM: its layout in shared memory, filling it, and multiplying it.

A stage holds one k-tile. Its codes are a TMA box for each half of the matrix. Then come its inputs,
which wgmma reads as B, and then its scales and its biases.
"""

import functools
from typing import NamedTuple

from perfkit.driver.tensor_maps import TensorMap
from perfkit.kernels.moe import weights
from perfkit.kernels.moe.rows import TILE_K
from perfkit.lang import DeviceFunction, LocalArray, Pointer, cuda, device_function, f32, i32, ptx

# A row's k-tile has this many bytes of codes, and this many of scales or of biases.
CODE_BYTES = TensorMap.WIDTH
SCALE_BYTES = 16


class Layout(NamedTuple):
    """A stage has `rows` rows of each half of the matrix, and room for `routes` routes."""

    rows: int
    routes: int

    @property
    def inputs_at(self) -> int:
        return 2 * self.rows * CODE_BYTES

    @property
    def scales_at(self) -> int:
        return self.inputs_at + self.routes * 2 * TILE_K

    @property
    def nbytes(self) -> int:
        return self.scales_at + 4 * self.rows * SCALE_BYTES


@functools.cache
def weight_copier(layout: Layout, vectors: bool) -> DeviceFunction:
    """A warp starts copying a k-tile of `row_count` rows, from `first_row` on in each half.

    With `vectors`, a k-tile's four scales are aligned to 16 bytes, and one lane copies them.
    """
    rows, code_bytes, scales_at = layout.rows, layout.inputs_at, layout.scales_at
    lanes_per_row = 1 if vectors else 4
    rows_per_turn = 32 // lanes_per_row

    @device_function
    def copy(
        buffer: int,
        barrier: int,
        matrix: tuple[TensorMap, Pointer, Pointer, int, int],
        first_row: int,
        row_count: int,
        k_tile: int,
    ) -> None:
        code_map, scales, biases, groups, half = matrix
        if ptx.elect_sync():
            ptx.mbarrier_arrive_expect_tx(barrier, code_bytes)
            for h in range(2):
                box = buffer + h * rows * CODE_BYTES
                ptx.tma_load_2d(box, code_map, first_row + h * half, k_tile * CODE_BYTES, barrier)
        lane = ptx.thread() & 31
        group = 4 * k_tile + lane % lanes_per_row
        nbytes = 4 if group < groups else 0  # Groups past the end become zeros.
        row = i32(lane // lanes_per_row)
        to = buffer + scales_at + lane * (SCALE_BYTES // lanes_per_row)
        at = (first_row + row) * groups + group
        while row < i32(row_count):
            for i in range(4):  # These are both halves' scales, and then both halves' biases.
                source = biases if i >> 1 else scales
                index = at + (i & 1) * half * groups
                if vectors:
                    ptx.cp_async_16_prefetching(to + i * rows * SCALE_BYTES, source, index)
                else:
                    ptx.cp_async_4(to + i * rows * SCALE_BYTES, source, index, nbytes)
            row = i32(row + rows_per_turn)
            to += rows_per_turn * SCALE_BYTES
            at += rows_per_turn * groups

    return copy


@functools.cache
def input_copier(layout: Layout, warps: int) -> DeviceFunction:
    """`warps` warps take the routes in turn, and start copying a k-tile of their rows.

    The k-tile becomes four swizzled blocks, each with 128 bytes of every route. In the order of
    `rows.bf16_offset`, each 16 words are four words of each group. wgmma wants one word of each
    group side by side, so the copy transposes them. In a tile that is not full, the unused rows
    keep stale data. It reaches only accumulators that are never stored.
    """
    inputs_at, block_bytes = layout.inputs_at, 128 * layout.routes

    @device_function
    def copy(
        buffer: int,
        source: Pointer,
        warp: int,
        first: int,
        route_count: int,
        k_tile: int,
        groups: int,
    ) -> None:
        lane = ptx.thread() & 31
        group = lane >> 2 & 3
        vector = 4 * (lane >> 4) + (lane & 3)
        nbytes = 4 if 4 * k_tile + group < groups else 0  # Groups past the end become zeros.
        pitch = (groups + 3) >> 2 << 7  # A row has 128 words for each k-tile.
        route = i32(warp)
        at = ptx.opaque((first + route) * pitch + 128 * k_tile + lane)
        while route < i32(route_count):
            to = buffer + inputs_at + 128 * route + 16 * (vector ^ (route & 7)) + 4 * group
            for block in range(4):
                ptx.cp_async_4(to + block * block_bytes, source, at + 32 * block, nbytes)
            route = i32(route + warps)
            at += warps * pitch

    return copy


@device_function
def own_row(lower: int, gated: bool) -> int:
    """Returns which of its block's rows this lane has as the mma's upper or `lower` row.

    The gated results are stored in bf16, where rows r and r + 4 share a word. So a lane takes both.
    """
    g = ptx.thread() >> 2 & 7
    in_warp = 2 * (g & 4) + (g & 3) + 4 * lower if gated else g + 8 * lower
    return 16 * (ptx.thread() >> 5) + in_warp


@functools.cache
def multiplier(layout: Layout, gated: bool, decodes: bool) -> DeviceFunction:
    """A warpgroup multiplies a stage. Each half of the matrix has half of the accumulators."""
    rows, routes = layout
    inputs_at, scales_at = layout.inputs_at, layout.scales_at
    wgmma = ptx.wgmma_mma_async_from_registers(routes)
    wait_for_all = ptx.wgmma_wait_all(2 * routes, "bf16")

    @device_function
    def multiply(accumulators: LocalArray, buffer: int) -> None:
        words = cuda.local.array(32, i32)
        scale_bias = cuda.local.array(8, f32)
        packed = cuda.local.array(8, i32)
        a = cuda.local.array(4, i32)
        fragments = cuda.local.array(16, i32)
        t = ptx.thread() & 3
        for q in range(4):
            row = (q >> 1) * rows + own_row(q & 1, gated)
            for i in range(8 * q, 8 * q + 8, 4):
                vector = (2 * t + (i >> 2 & 1)) ^ (row & 7)  # The xor undoes TMA's swizzle.
                loaded = ptx.ld_shared_v4_b32(buffer + row * CODE_BYTES + 16 * vector)
                words[i], words[i + 1], words[i + 2], words[i + 3] = loaded
            at = buffer + scales_at + row * SCALE_BYTES + 4 * t
            scale_bias[2 * q] = ptx.ld_shared_f32(at)
            scale_bias[2 * q + 1] = ptx.ld_shared_f32(at + 2 * rows * SCALE_BYTES)
        weights.pack_scales(packed, scale_bias, 4)
        inputs = ptx.wgmma_descriptor(buffer + inputs_at)  # It counts in units of 16 bytes.
        for w in range(8):
            for step in range(4):
                weights.dequantize(a, words, packed, (step & 1, w, step & 2), decodes)
                for i in range(4):
                    fragments[4 * step + i] = a[i]
            ptx.wgmma_fence()
            for step in range(4):
                for i in range(4):
                    a[i] = fragments[4 * step + i]
                b = inputs + 8 * routes * (w >> 1) + 4 * (w & 1) + (step & 2)
                wgmma(accumulators, (step & 1) * routes // 2, a[0], a[1], a[2], a[3], b)
            ptx.wgmma_commit_and_wait_previous()
        wait_for_all(accumulators, 0)

    return multiply
