"""What all row kernels do around their arithmetic: find the row, prefetch it, or stage it.

An operation is a device function `operation(source, target, cursor, extras)` of two `Row`s, a
`Cursor`, and a tuple of its own arguments. `over_rows` applies it to a matrix.
"""

import functools
from collections.abc import Callable
from typing import Any

from perfkit.driver.views import View
from perfkit.kernels.parts import across_blocks, operands, packed_rows, rowwise, typed
from perfkit.kernels.parts.rowwise import Cursor, Row
from perfkit.kernels.parts.tiling import MAX_THREADS, STAGE_BYTES, WAVE_BYTES, Tiling
from perfkit.lang import (
    DeviceFunction,
    Kernel,
    Launch,
    Pointer,
    SharedArray,
    cuda,
    device_function,
    i32,
    ptx,
    u8,
)
from perfkit.lang.reductions import WARP
from perfkit.lang.vectors import WAVE_THREADS

# These are the rows, the columns, the pitches of x and out in elements, and `Tiling.rows_at_once`.
Sizes = tuple[int, int, int, int, int]


def over_rows(
    config: Tiling, operation: DeviceFunction, pdl: bool, reduces: bool = False
) -> DeviceFunction:
    """Returns `run(x, out, sizes, extras)`, which is a kernel's whole body.

    If the operation `reduces`, `out` has one element for each row.
    """
    if config.layout == "staged":
        return _through_shared_memory(config, operation, pdl, reduces)
    if config.layout == "packed":
        return packed_rows.in_registers(config, operation, pdl, reduces)
    place = rowwise.placement(config)
    make_cursor = rowwise.cursor_maker(config)
    wait = pdl_wait(config, pdl)
    prefetch = _bulk_prefetch(config, wanted=not reduces)
    copy_to_shared = rowwise.copy_to_shared(config)
    init_cluster = across_blocks.all_gather(config).init
    full = config.layout == "full"
    tile_width = config.tile_width

    @device_function
    def run(x: Pointer, out: Pointer, sizes: Sizes, extras: Any) -> None:
        rows, cols, x_pitch, out_pitch, _ = sizes
        row, thread, length = place(rows, cols)
        source = x, row * (tile_width if full else x_pitch), 1
        target = out, row if reduces else row * (tile_width if full else out_pitch), 1
        cursor = make_cursor(source, thread, length)
        init_cluster()
        wait(source, cursor)
        copy_to_shared(source, cursor)
        prefetch(x, row, sizes)
        operation(source, target, cursor, extras)

    return run


@functools.cache
def pdl_wait(config: Tiling, pdl: bool) -> DeviceFunction:
    """Under PDL, lets the next launch start, and waits for the previous one.

    Unless the rows are `many`, it prefetches the row's first tile into L2 before it waits.
    """
    vectors = 0 if config.many else config.vectors_per_thread
    size = typed.size_of(config.dtype)
    width = config.width
    step = config.threads_per_row * width
    full = config.layout == "full"

    @device_function
    def wait(row: Row, cursor: Cursor) -> None:
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            for j in range(vectors):
                col = cursor[0] * width + j * step
                if full or col < cursor[3]:
                    ptx.prefetch_l2(row[0], size * (row[1] + col * row[2]))
            ptx.griddepcontrol_wait()

    return wait


def _bulk_prefetch(config: Tiling, wanted: bool) -> DeviceFunction:
    """Prefetches a later row into L2, so that DRAM stays busy while blocks compute.

    It is an eighth of a wave ahead. At a greater distance, rows are evicted before their use. Rows
    of several tiles gain nothing by it.
    """
    wanted &= config.many and config.one_tile and config.threads_per_row > WARP
    size = typed.size_of(config.dtype)
    tile_bytes = size * config.tile_width
    rows_in_wave = min(WAVE_THREADS // config.threads_per_row, WAVE_BYTES // tile_bytes)
    ahead = max(rows_in_wave // 8, 1)
    blocks = config.blocks_per_row
    share = tile_bytes // blocks
    aligned = config.layout in ("full", "aligned")

    @device_function
    def prefetch(x: Pointer, row: int, sizes: Sizes) -> None:
        rows, cols, pitch, _, _ = sizes
        if wanted and ptx.thread() == 0 and row + ahead < rows:
            first = size * (row + ahead) * pitch
            skipped = share * (ptx.block() & (blocks - 1))
            if not aligned:
                skipped += ptx.bytes_to_alignment(x, first)
            count = min(size * cols - skipped, share) & -16
            if count > 0:
                ptx.cp_async_bulk_prefetch(x, first + skipped, count)

    return prefetch


def _through_shared_memory(
    config: Tiling, operation: DeviceFunction, pdl: bool, reduces: bool
) -> DeviceFunction:
    """A block's rows lie back to back, so it moves them in vectors, however short each one is."""
    size = typed.size_of(config.dtype)
    step = 16 * config.threads
    threads_per_row = config.threads_per_row
    row_shift = threads_per_row.bit_length() - 1
    rows_per_turn = config.rows_per_block
    wait_for_copies = ptx.cp_async_wait_group(0)
    load_vector, store_vector = ptx.ld_words(16, "shared", 0), ptx.st_vector("global")
    load_element, store_element = ptx.ld_words(size, "shared", 0), ptx.st_element(size, "global")

    @device_function
    def own_element(source: Row, out: Pointer, row: int) -> Row:
        return out, row, 1

    @device_function
    def in_place(source: Row, out: Pointer, row: int) -> Row:
        return source

    target_of = own_element if reduces else in_place

    @device_function
    def write_back(out: Pointer, origin: int, stage: SharedArray, nbytes: int) -> None:
        at = 16 * ptx.thread()
        while at + 16 <= nbytes:
            a, b, c, d = load_vector(stage, at, True)
            store_vector(out, origin + at, a, b, c, d)
            at += step
        at = (nbytes & -16) + size * ptx.thread()
        store_element(out, origin + at, load_element(stage, at, at < nbytes), at < nbytes)

    @device_function
    def run(x: Pointer, out: Pointer, sizes: Sizes, extras: Any) -> None:
        rows, cols, _, _, at_once = sizes
        stage = cuda.shared.array(0, u8, alignment=16)
        first_row = ptx.block() * at_once
        own_rows = i32(min(rows - first_row, at_once))
        origin = size * first_row * cols
        nbytes = i32(size * own_rows * cols)
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            ptx.griddepcontrol_wait()
        at = 16 * ptx.thread()
        while at < nbytes:
            ptx.cp_async_up_to_16(stage, at, x, origin + at, min(nbytes - at, 16))
            at += step
        ptx.cp_async_commit_group()
        wait_for_copies()
        cuda.syncthreads()  # Every thread's copies have arrived before any row is read.
        # Rows past the last are computed from whatever the stage holds, and are never written.
        done = i32(0)
        while done < own_rows:
            row = i32(done + (ptx.thread() >> row_shift))
            source = stage, i32(row * cols), 1
            cursor = ptx.thread() & (threads_per_row - 1), 0, cols, cols if row < own_rows else -1
            operation(source, target_of(source, out, first_row + row), cursor, extras)
            done = i32(done + rows_per_turn)
        if not reduces:
            cuda.syncthreads()  # Every row is finished before any is written back.
            write_back(out, origin, stage, nbytes)

    return run


def kernel(fn: Callable[..., None], config: Tiling, pdl: bool) -> Kernel:
    """Makes a kernel of `fn`, with the launch settings that `over_rows` needs."""
    staged = config.layout == "staged"
    # Left alone, such kernels take over 64 registers, and too few warps then fit on an SM.
    needs_cap = staged or config.values_per_thread > 16
    return Kernel(
        fn,
        config.threads,
        min_arch=80 if staged else typed.min_arch(config.dtype),
        min_blocks_per_sm=MAX_THREADS // config.threads if needs_cap else None,
        shared_bytes=STAGE_BYTES if staged else across_blocks.shared_bytes(config),
        pdl=pdl,
        cluster=config.cluster,
    )


def launches(
    make: Callable[[Tiling], Kernel], config: Tiling, x: View, out: View, *extras: object
) -> list[Launch]:
    """The kernel's parameters must be x, out, its extras, and the five `Sizes`."""
    rows, cols = x.shape
    out_pitch = operands.pitch(out) if len(out.shape) == 2 else 1
    sizes = rows, cols, operands.pitch(x), out_pitch, config.rows_at_once(rows, cols)
    configs = [config._replace(launch="first"), config] if config.launch == "second" else [config]
    return [make(each).over(config.grid(rows, cols), x, out, *extras, *sizes) for each in configs]
