"""Reduces each row to one value: the kernel behind `row_sum` and `row_max`."""

import math

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import operands, rowwise
from perfkit.kernels.parts.rowwise import Tiling
from perfkit.lang import Array, Floats, Kernel, Launch, Stream, cuda, f32, reductions, specialized
from perfkit.lang.reductions import Operation


def inputs(rng: np.random.Generator, rows: int, cols: int) -> dict[str, np.ndarray]:
    return {"x": rng.standard_normal((rows, cols), dtype="float32")}


def example_arguments(rows: int, cols: int) -> dict[str, View]:
    return {"x": placeholder(rows, cols), "out": placeholder(rows)}


@specialized
def row_reduce(operation: Operation, config: Tiling, one_tile: bool, pdl: bool) -> Kernel:
    """A row's threads loop over it a tile at a time. `one_tile` says that one tile covers it."""
    count = config.vectors_per_thread * config.width
    tile_width = config.tile_width
    full = config.full
    combine = reductions.combiner(operation)
    neutral = 0.0 if operation == "sum" else -math.inf
    thread_reduce = reductions.thread_reduce(operation, count)
    block_reduce = reductions.block_reduce(operation, config.threads_per_row)
    place, start, load, _, _ = rowwise.access(config)
    wait = rowwise.pdl_wait(config, pdl)

    def kernel(x: Floats, out: Floats, rows: int, cols: int, pitch: int) -> None:
        values, slots = cuda.local.array(count, f32), cuda.shared.array(32, f32, alignment=16)
        row, col, length = place(rows, cols)
        wait(x, start(row, pitch), col, length)
        total, at = f32(neutral), col
        while True:
            load(values, x, start(row, pitch), at, length, neutral)
            total = thread_reduce(values) if one_tile else combine(total, thread_reduce(values))
            at += tile_width
            if one_tile or at >= length:
                break
        total = block_reduce(total, slots)
        if col == 0 and (full or row < rows):
            out[row] = total

    return Kernel(kernel, config.threads, min_arch=80 if operation == "max" else 75, pdl=pdl)


def launch(operation: Operation, x: View, out: View, config: Tiling, pdl: bool = False) -> Launch:
    rows, cols = x.shape
    kernel = row_reduce(operation, config, one_tile=cols <= config.tile_width, pdl=pdl)
    return kernel.over(config.grid(rows), x, out, rows, cols, operands.pitch(x))


def checked_width(x: View, out: View) -> int:
    rows, _ = operands.matrices(x=x)
    operands.dense((rows,), out=out)
    return operands.width(x)


def fitted(operation: Operation, x: View, out: View, pdl: bool) -> Launch:
    # A row that fits one warp's registers needs no barrier. A longer row is spread over many
    # threads, because its loads are then issued soonest.
    one_warp = checked_width(x, out) * 8 * reductions.WARP >= x.shape[1]
    config = rowwise.tiling(x, target_vectors=8 if one_warp else 2, max_vectors=8)
    return launch(operation, x, out, config._replace(streaming=True), pdl)


# `row_sum` and `row_max` make their launchers of these plans, with `partial_launcher`.


def block_per_row(operation: Operation, x: Array, out: Array, stream: Stream = None) -> Launch:
    """A block of 256 threads loops over each row, and each thread loads one float at a time."""
    checked_width(x, out)
    return launch(operation, x, out, Tiling(threads_per_row=256, vectors_per_thread=1, width=1))


def wide_loads(operation: Operation, x: Array, out: Array, stream: Stream = None) -> Launch:
    """Loads 16 bytes at once, which cuts the instructions and the waits to a quarter."""
    config = Tiling(threads_per_row=256, vectors_per_thread=1, width=checked_width(x, out))
    return launch(operation, x, out, config)


def tuned(operation: Operation, x: Array, out: Array, stream: Stream = None) -> Launch:
    """Fits the block to the row and issues all loads before any is used, so it waits once."""
    return fitted(operation, x, out, pdl=False)


def tuned_pdl(operation: Operation, x: Array, out: Array, stream: Stream = None) -> Launch:
    """The tuned kernel, started while the launch before it ends."""
    return fitted(operation, x, out, pdl=True)
