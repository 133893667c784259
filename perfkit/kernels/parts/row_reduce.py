"""Reduces each row to one value: the kernel behind `row_sum` and `row_max`."""

import math
from functools import partial

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import (
    across_blocks,
    launch_rule,
    operands,
    row_kernels,
    rowwise,
    tiling,
    typed,
)
from perfkit.kernels.parts.rowwise import Cursor, Row
from perfkit.kernels.parts.tiling import Tiling
from perfkit.lang import (
    Array,
    Bytes,
    Kernel,
    Launch,
    Stream,
    cuda,
    device_function,
    f32,
    reductions,
    specialized,
)
from perfkit.lang.reductions import Operation


def inputs(
    rng: np.random.Generator, rows: int, cols: int, dtype: str = "float32"
) -> dict[str, np.ndarray]:
    return {"x": operands.normal(rng, (rows, cols), dtype)}


def example_arguments(rows: int, cols: int, dtype: str = "float32") -> dict[str, View]:
    return {"x": placeholder(rows, cols, dtype=dtype), "out": placeholder(rows, dtype=dtype)}


@specialized
def row_reduce(operation: Operation, config: Tiling, pdl: bool) -> Kernel:
    """A row's threads loop over it a tile at a time."""
    count = config.values_per_thread
    tile_width = config.tile_width
    one_tile = config.one_tile
    full = config.layout == "full"
    combine = reductions.combiner(operation)
    neutral = 0.0 if operation == "sum" else -math.inf
    thread_reduce = reductions.thread_reduce(operation, count)
    threads_reduce = across_blocks.row_reduce(operation, config)
    load = rowwise.access(config, neutral).load
    store = typed.element_store(config.dtype, in_registers=config.layout == "packed")

    @device_function
    def reduce(source: Row, target: Row, cursor: Cursor, extras: tuple[()]) -> None:
        values, slots = cuda.local.array(count, f32), cuda.shared.array(32, f32, alignment=16)
        thread, _, end, length = cursor
        total, done = f32(neutral), 0
        while True:
            load(values, source, cursor, done)
            total = thread_reduce(values) if one_tile else combine(total, thread_reduce(values))
            done += tile_width
            if one_tile or done >= end:
                break
        total = threads_reduce(total, slots, target, cursor)
        if thread == 0 and (full or length >= 0):
            store(target[0], target[1], total)

    run = row_kernels.over_rows(config, reduce, pdl, reduces=True)

    def kernel(
        x: Bytes, out: Bytes, rows: int, cols: int, x_pitch: int, out_pitch: int, at_once: int
    ) -> None:
        run(x, out, (rows, cols, x_pitch, out_pitch, at_once), ())

    return row_kernels.kernel(kernel, config, pdl)


def launches(
    operation: Operation, x: View, out: View, config: Tiling, pdl: bool = False
) -> list[Launch]:
    return row_kernels.launches(partial(row_reduce, operation, pdl=pdl), config, x, out)


def checked(x: View, out: View) -> tuple[View, View]:
    """Returns x as a matrix, and out as a vector."""
    (matrix,) = operands.rows(x=x)
    operands.dense(x.shape[:-1], operands.element_type(x=x, out=out), out=out)
    return matrix, out.flat(0, out.size)


def fitted(operation: Operation, x: View, out: View, pdl: bool) -> list[Launch]:
    x, out = checked(x, out)
    return launches(operation, x, out, launch_rule.for_reduction(x, out), pdl)


def plain(operation: Operation, x: View, out: View, wide: bool) -> list[Launch]:
    x, out = checked(x, out)
    config = tiling.plain(x, tiling.widest_layout(x) if wide else "scalar")
    return launches(operation, x, out, config._replace(one_tile=x.shape[1] <= config.tile_width))


# `row_sum` and `row_max` make their launchers of these plans, with `partial_launcher`.


def block_per_row(
    operation: Operation, x: Array, out: Array, stream: Stream = None
) -> list[Launch]:
    """A block of 256 threads loops over each row, and each thread loads an element at a time."""
    return plain(operation, x, out, wide=False)


def wide_loads(operation: Operation, x: Array, out: Array, stream: Stream = None) -> list[Launch]:
    """Loads 16 bytes at once, which cuts the instructions and the waits to a quarter or less."""
    return plain(operation, x, out, wide=True)


def tuned(operation: Operation, x: Array, out: Array, stream: Stream = None) -> list[Launch]:
    """Fits the block to the row and issues all loads before any is used, so it waits once."""
    return fitted(operation, x, out, pdl=False)


def tuned_pdl(operation: Operation, x: Array, out: Array, stream: Stream = None) -> list[Launch]:
    """The tuned kernel, started while the launch before it ends."""
    return fitted(operation, x, out, pdl=True)
