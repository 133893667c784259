"""The three kernels that do not need sm_90. Each handles any size and any alignment."""

import functools

from perfkit.kernels.gemm_i8_dequant.product import scaled_store, tile_origin
from perfkit.lang import (
    Bytes,
    DeviceFunction,
    Floats,
    Kernel,
    LocalArray,
    Pointer,
    cuda,
    device_function,
    i32,
    ptx,
    specialized,
    u8,
)

THREADS = 256
# These are the rows and columns of the output that a block computes.
PLAIN_TILE = 8, 32
DP4A_TILE = 64, 64
MMA_TILE = 128, 128
# A tile of A or B in shared memory has this many bytes of k in each row, as four 16-byte vectors.
TILE_K = 64
STAGES = 4


@specialized
def gemm_thread_per_output(by_column: bool) -> Kernel:
    """A warp computes 32 adjacent outputs of a row, so its loads of B are coalesced."""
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
        tiles_m: int,
    ) -> None:
        top, left = tile_origin(ptx.block(), tiles_m, 8, 32)
        row = top + (ptx.thread() >> 5)
        col = left + (ptx.thread() & 31)
        accumulator = i32(0)
        for i in range(k if row < m and col < n else 0):
            accumulator = i32(accumulator + i32(a[row * k + i]) * i32(b[i * n + col]))
        store((out, column_scales, scale, m, n, pitch), row, col, accumulator)

    return Kernel(kernel, THREADS)


@device_function
def swizzled(row: int, vector: int) -> int:
    """Returns the byte offset of a row's vector in a tile.

    The xor avoids bank conflicts: one vector from each of eight adjacent rows covers all 32 banks.
    """
    return row * TILE_K + ((vector ^ ((row >> 1) & 3)) << 4)


@functools.cache
def tile_loader(rows: int, aligned: bool, asynchronous: bool) -> DeviceFunction:
    """The block copies a tile to shared memory, with zeros outside the matrix.

    Four threads share a row. An `asynchronous` loader only starts the copies, with cp.async. Rows
    that are not `aligned` are loaded byte by byte, and never asynchronously.
    """

    @device_function
    def load(tile: int, matrix: Pointer, top: int, matrix_rows: int, k: int, step: int) -> None:
        words = cuda.local.array(4, i32)
        for j in range(rows * 4 // THREADS):
            row = j * (THREADS // 4) + (ptx.thread() >> 2)
            vector = ptx.thread() & 3
            col = step * TILE_K + 16 * vector
            inside = top + row < matrix_rows and col < k
            index = (top + row) * k + col if inside else 0
            to = tile + swizzled(row, vector)
            if aligned and asynchronous:
                ptx.cp_async_16(to, matrix, index, 16 if inside else 0)
                continue
            if aligned:
                loaded = ptx.ld_v4_b32_from_bytes(matrix, index, inside)
                words[0], words[1], words[2], words[3] = loaded
            for i in range(0 if aligned else 16):
                byte = i32(matrix[index + i]) if inside and col + i < k else i32(0)
                words[i >> 2] = ptx.shift_in_byte(words[i >> 2] if i & 3 else 0, byte)
            ptx.st_shared_v4_b32(to, words[0], words[1], words[2], words[3])

    return load


@specialized
def gemm_dp4a(aligned: bool, by_column: bool) -> Kernel:
    """Thread 16y + x computes 4 x 4 outputs: rows y, y + 16, ... of columns x, x + 16, ..."""
    load = tile_loader(64, aligned, asynchronous=False)
    store = scaled_store(by_column)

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
        tiles_m: int,
    ) -> None:
        accumulators = cuda.local.array(16, i32)
        a_words = cuda.local.array(16, i32)
        a_tile = (ptx.cvta_shared(cuda.shared.array(0, u8), 0) + 15) & -16
        b_tile = a_tile + 64 * TILE_K
        y, x = ptx.thread() >> 4, ptx.thread() & 15
        top, left = tile_origin(ptx.block(), tiles_m, 64, 64)
        for i in range(16):
            accumulators[i] = 0
        for step in range((k + TILE_K - 1) // TILE_K):
            load(a_tile, a, top, m, k, step)
            load(b_tile, b_t, left, n, k, step)
            cuda.syncthreads()  # Both tiles are complete.
            for vector in range(4):
                for i in range(4):
                    loaded = ptx.ld_shared_v4_b32(a_tile + swizzled(y + 16 * i, vector))
                    a_words[4 * i], a_words[4 * i + 1], a_words[4 * i + 2], a_words[4 * i + 3] = (
                        loaded
                    )
                for j in range(4):
                    b_words = ptx.ld_shared_v4_b32(b_tile + swizzled(x + 16 * j, vector))
                    for i in range(16):
                        at = (i & 12) + j  # Word i belongs to the thread's row i // 4.
                        accumulators[at] = ptx.dp4a(a_words[i], b_words[i & 3], accumulators[at])
            cuda.syncthreads()  # Every thread has read the tiles before any overwrites them.
        output = out, column_scales, scale, m, n, pitch
        for i in range(16):
            store(output, top + y + 16 * (i >> 2), left + x + 16 * (i & 3), accumulators[i])

    return Kernel(kernel, THREADS, shared_bytes=2 * 64 * TILE_K + 16)


@device_function
def warp_mma(accumulators: LocalArray, a_tile: int, b_tile: int, lane: int) -> None:
    """A warp multiplies 64 rows of A's tile by 32 rows of B's, as 4 x 4 m16n8k32 fragments.

    For ldmatrix, each eight lanes give the row addresses of one matrix of 8 rows by 16 bytes. Four
    such matrices are one fragment of A, or two fragments of B.
    """
    b = cuda.local.array(8, i32)
    for half in range(2):
        for j in range(2):
            row = 16 * j + (lane >> 4 << 3) + (lane & 7)
            vector = 2 * half + (lane >> 3 & 1)
            loaded = ptx.ldmatrix_x4(b_tile + swizzled(row, vector))
            b[4 * j], b[4 * j + 1], b[4 * j + 2], b[4 * j + 3] = loaded
        for i in range(4):
            address = a_tile + swizzled(16 * i + (lane & 15), 2 * half + (lane >> 4))
            a0, a1, a2, a3 = ptx.ldmatrix_x4(address)
            for j in range(4):
                ptx.mma_s8_into(
                    accumulators, 16 * i + 4 * j, a0, a1, a2, a3, b[2 * j], b[2 * j + 1]
                )


@specialized
def gemm_mma_async(aligned: bool, by_column: bool) -> Kernel:
    """Warp 4y + x computes 64 x 32 outputs, while the tiles of three later steps are loading."""
    load = tile_loader(128, aligned, asynchronous=True)
    store = scaled_store(by_column)
    wait_for_oldest = ptx.cp_async_wait_group(STAGES - 2)
    tile_bytes = 128 * TILE_K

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
        tiles_m: int,
    ) -> None:
        accumulators = cuda.local.array(64, i32)
        pipeline = (ptx.cvta_shared(cuda.shared.array(0, u8), 0) + 15) & -16
        lane = ptx.thread() & 31
        y, x = ptx.thread() >> 7, ptx.thread() >> 5 & 3
        top, left = tile_origin(ptx.block(), tiles_m, 128, 128)
        steps = (k + TILE_K - 1) // TILE_K
        for i in range(64):
            accumulators[i] = 0
        for step in range(1 - STAGES, steps):  # The negative steps only fill the pipeline.
            if step >= 0:
                wait_for_oldest()
                # This step's tiles are complete, and every warp has read the previous step's.
                cuda.syncthreads()
            ahead = step + STAGES - 1
            if ahead < steps:
                stage = pipeline + (ahead & (STAGES - 1)) * 2 * tile_bytes
                load(stage, a, top, m, k, ahead)
                load(stage + tile_bytes, b_t, left, n, k, ahead)
            ptx.cp_async_commit_group()
            if step >= 0:
                stage = pipeline + (step & (STAGES - 1)) * 2 * tile_bytes
                a_rows = stage + 64 * y * TILE_K
                b_rows = stage + tile_bytes + 32 * x * TILE_K
                warp_mma(accumulators, a_rows, b_rows, lane)
        output = out, column_scales, scale, m, n, pitch
        # In a 16 x 8 fragment, lane 4g + t has columns 2t and 2t + 1 of rows g and g + 8. So bit 0
        # of i picks the column, bit 1 the row, bits 2-3 the fragment across, and bits 4-5 down.
        top = top + 64 * y + (lane >> 2)
        left = left + 32 * x + 2 * (lane & 3)
        for i in range(64):
            row = top + (i & 48) + 4 * (i & 2)
            col = left + 2 * (i & 12) + (i & 1)
            store(output, row, col, accumulators[i])

    return Kernel(
        kernel, THREADS, min_arch=80, min_blocks_per_sm=2, shared_bytes=2 * STAGES * tile_bytes + 16
    )
