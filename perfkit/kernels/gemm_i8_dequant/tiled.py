"""The three kernels that need no sm_90. Each serves any size and any alignment."""

import functools
from typing import Any

from perfkit.kernels.gemm_i8_dequant.product import corner, scaled_store
from perfkit.lang import Bytes, Floats, Kernel, cuda, device_function, i32, ptx, specialized, u8

THREADS = 256
PLAIN_TILE, DP4A_TILE, MMA_TILE = (8, 32), (64, 64), (128, 128)
# A slab is this many bytes of k, in four pieces of 16, for each row of a tile of A or of B.
DEPTH = 64
STAGES = 4


@specialized
def per_output(by_column: bool) -> Kernel:
    store = scaled_store(by_column)

    def kernel(
        a: Bytes,
        b: Bytes,
        k: int,
        out: Floats,
        column_scales: Floats,
        scale: float,
        m: int,
        n: int,
        pitch: int,
        down: int,
    ) -> None:
        top, left = corner(ptx.block(), down, 8, 32)
        row, col, total = top + (ptx.thread() >> 5), left + (ptx.thread() & 31), i32(0)
        for i in range(k if row < m and col < n else 0):
            total = i32(total + i32(a[row * k + i]) * i32(b[i * n + col]))
        store((out, column_scales, scale, m, n, pitch), row, col, total)

    return Kernel(kernel, THREADS)


@device_function
def place(row: int, piece: int) -> int:
    """Where a piece lies in a slab. One piece of eight rows in a run then meets every bank once."""
    return row * DEPTH + ((piece ^ row >> 1 & 3) << 4)


@functools.cache
def slab_loader(rows: int, aligned: bool, waits: bool) -> Any:
    """Puts a slab into shared memory, with zeros outside the matrix. Four threads share a row.

    Unless it `waits`, it only starts the copies. Rows that are not `aligned` go byte by byte.
    """

    @device_function
    def load(slab: int, matrix: Any, top: int, count: int, k: int, step: int) -> None:
        words = cuda.local.array(4, i32)
        for turn in range(rows * 4 // THREADS):
            row, piece = turn * (THREADS // 4) + (ptx.thread() >> 2), ptx.thread() & 3
            col = step * DEPTH + 16 * piece
            inside = top + row < count and col < k
            index, to = (top + row) * k + col if inside else 0, slab + place(row, piece)
            if aligned and not waits:
                ptx.cp_async_16(to, matrix, index, 16 if inside else 0)
                continue
            if aligned:
                words[0], words[1], words[2], words[3] = ptx.ld_v4_b32_from_bytes(
                    matrix, index, inside
                )
            for i in range(0 if aligned else 16):
                byte = i32(matrix[index + i]) if inside and col + i < k else i32(0)
                words[i >> 2] = ptx.shift_in_byte(words[i >> 2] if i & 3 else 0, byte)
            ptx.st_shared_v4_b32(to, words[0], words[1], words[2], words[3])

    return load


@specialized
def shared_dp4a(aligned: bool, by_column: bool) -> Kernel:
    """Thread 16y + x owns rows y, y + 16 and so on, and columns x, x + 16 and so on: 4 by 4."""
    load, store = slab_loader(64, aligned, True), scaled_store(by_column)

    def kernel(
        a: Bytes,
        b_t: Bytes,
        k: int,
        out: Floats,
        column_scales: Floats,
        scale: float,
        m: int,
        n: int,
        pitch: int,
        down: int,
    ) -> None:
        sums, ours = cuda.local.array(16, i32), cuda.local.array(16, i32)
        a_slab = ptx.cvta_shared(cuda.shared.array(0, u8), 0) + 15 & -16
        b_slab, y, x = a_slab + 64 * DEPTH, ptx.thread() >> 4, ptx.thread() & 15
        top, left = corner(ptx.block(), down, 64, 64)
        for i in range(16):
            sums[i] = 0
        for step in range((k + DEPTH - 1) // DEPTH):
            load(a_slab, a, top, m, k, step)
            load(b_slab, b_t, left, n, k, step)
            cuda.syncthreads()  # The slabs are whole.
            for piece in range(4):
                for i in range(4):
                    four = ptx.ld_shared_v4_b32(a_slab + place(y + 16 * i, piece))
                    ours[4 * i], ours[4 * i + 1], ours[4 * i + 2], ours[4 * i + 3] = four
                for j in range(4):
                    theirs = ptx.ld_shared_v4_b32(b_slab + place(x + 16 * j, piece))
                    for i in range(16):
                        at = (i & 12) + j
                        sums[at] = ptx.dp4a(ours[i], theirs[i & 3], sums[at])
            cuda.syncthreads()  # All have read them, before any thread loads the next.
        result = out, column_scales, scale, m, n, pitch
        for i in range(16):
            store(result, top + y + 16 * (i >> 2), left + x + 16 * (i & 3), sums[i])

    return Kernel(kernel, THREADS, shared_bytes=2 * 64 * DEPTH + 16)


@device_function
def slab_product(sums: Any, a_slab: int, b_slab: int, lane: int) -> None:
    """Adds 64 rows of one slab times 32 of another to a warp's 4 by 4 results of `mma`."""
    b = cuda.local.array(8, i32)
    for half in range(2):
        for j in range(2):
            row, piece = 16 * j + (lane >> 4 << 3) + (lane & 7), 2 * half + (lane >> 3 & 1)
            four = ptx.ldmatrix_x4(b_slab + place(row, piece))
            b[4 * j], b[4 * j + 1], b[4 * j + 2], b[4 * j + 3] = four
        for i in range(4):
            address = a_slab + place(16 * i + (lane & 15), 2 * half + (lane >> 4))
            a0, a1, a2, a3 = ptx.ldmatrix_x4(address)
            for j in range(4):
                ptx.mma_s8_into(sums, 16 * i + 4 * j, a0, a1, a2, a3, b[2 * j], b[2 * j + 1])


@specialized
def mma_async(aligned: bool, by_column: bool) -> Kernel:
    """Warp 4y + x owns 64 rows by 32 columns. The slabs of three later steps are on their way."""
    load, store = slab_loader(128, aligned, False), scaled_store(by_column)
    oldest_arrived, slab = ptx.cp_async_wait_group(STAGES - 2), 128 * DEPTH

    def kernel(
        a: Bytes,
        b_t: Bytes,
        k: int,
        out: Floats,
        column_scales: Floats,
        scale: float,
        m: int,
        n: int,
        pitch: int,
        down: int,
    ) -> None:
        sums = cuda.local.array(64, i32)
        ring = ptx.cvta_shared(cuda.shared.array(0, u8), 0) + 15 & -16
        lane, y, x = ptx.thread() & 31, ptx.thread() >> 7, ptx.thread() >> 5 & 3
        top, left = corner(ptx.block(), down, 128, 128)
        steps = (k + DEPTH - 1) // DEPTH
        for i in range(64):
            sums[i] = 0
        for step in range(1 - STAGES, steps):
            if step >= 0:
                oldest_arrived()
                cuda.syncthreads()  # This step's slabs are whole, and all have read the last one's.
            ahead = step + STAGES - 1
            if ahead < steps:
                stage = ring + (ahead & STAGES - 1) * 2 * slab
                load(stage, a, top, m, k, ahead)
                load(stage + slab, b_t, left, n, k, ahead)
            ptx.cp_async_commit_group()
            if step >= 0:
                stage = ring + (step & STAGES - 1) * 2 * slab
                slab_product(sums, stage + 64 * y * DEPTH, stage + slab + 32 * x * DEPTH, lane)
        result = out, column_scales, scale, m, n, pitch
        top, left = top + 64 * y + (lane >> 2), left + 32 * x + 2 * (lane & 3)
        for i in range(64):
            store(result, top + (i & 48) + 4 * (i & 2), left + 2 * (i & 12) + (i & 1), sums[i])

    return Kernel(
        kernel, THREADS, min_arch=80, min_blocks_per_sm=2, shared_bytes=2 * STAGES * slab + 16
    )
