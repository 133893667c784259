"""RMS norm: out = x / sqrt(mean(x²) + eps) * weight, with the mean along the last dimension.

two_pass    A block reads its row twice with scalar loads: to sum the squares, and to scale it.
wide_loads  Each thread moves 16 bytes at once.
tuned       The row and its weights stay in registers. If SMs would idle, blocks share a row.
tuned_pdl   The tuned kernel starts while the previous launch ends.
moves_only  This probe copies the matrix, and computes nothing.

The tuned kernel's arithmetic is in `parts/normalize.py`.
"""

from functools import partial
from typing import Any

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import (
    edge_cases,
    launch_rule,
    normalize,
    operands,
    row_kernels,
    rowwise,
    tiling,
    traffic,
    typed,
)
from perfkit.kernels.parts.tiling import Tiling
from perfkit.kernels.parts.typed import L2_LINE_BYTES
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import (
    Array,
    Bytes,
    Kernel,
    Launch,
    Stream,
    cuda,
    f32,
    launcher,
    ptx,
    reductions,
    specialized,
)
from perfkit.spec.problem import Problem

EPS = 1e-6


def inputs(
    rng: np.random.Generator, rows: int, cols: int, dtype: str = "float32"
) -> dict[str, Any]:
    x = operands.normal(rng, (rows, cols), dtype)
    return {"x": x, "weight": operands.normal(rng, cols, dtype), "eps": EPS}


def reference(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight


# Each output is a product, so its error is judged relative to it, however small it is.
problem = Problem(
    "rms_norm",
    inputs,
    reference,
    flops=lambda rows, cols: 4 * rows * cols,
    magnitude=lambda: 0,
    edge_cases=edge_cases.OF_NORMS,
)


@specialized
def two_passes(config: Tiling) -> Kernel:
    """A block loops over its row twice, and keeps nothing in between."""
    count = config.values_per_thread
    tile_width = config.tile_width
    make_cursor = rowwise.cursor_maker(config)
    _, _, _, load, store = rowwise.access(config)
    load_weights = rowwise.access(config, weights=True).load
    squares_of = normalize.sum_of_squares(count)
    row_sum = reductions.block_reduce("sum", config.threads)

    def kernel(
        x: Bytes, out: Bytes, weight: Bytes, eps: float, cols: int, x_pitch: int, out_pitch: int
    ) -> None:
        values, weights = cuda.local.array(count, f32), cuda.local.array(count, f32)
        slots = cuda.shared.array(32, f32, alignment=16)
        source = x, ptx.block() * x_pitch, 1
        target = out, ptx.block() * out_pitch, 1
        cursor = make_cursor(source, ptx.thread(), cols)
        squares, done = f32(0), 0
        while done < cols:
            load(values, source, cursor, done)
            squares += squares_of(values)
            done += tile_width
        scale = ptx.rsqrt(ptx.fma(row_sum(squares, slots), ptx.reciprocal(f32(cols)), eps))
        done = 0
        while done < cols:
            load(values, source, cursor, done)
            load_weights(weights, (weight, 0, 1), cursor, done)
            for i in range(count):
                values[i] = values[i] * scale * weights[i]
            store(target, cursor, done, values)
            done += tile_width

    return Kernel(kernel, config.threads, min_arch=typed.min_arch(config.dtype))


@specialized
def rms_norm(config: Tiling, pdl: bool) -> Kernel:
    run = row_kernels.over_rows(config, normalize.operation(config, "rms", weighted=True), pdl)
    threads = config.threads
    size = np.dtype(config.dtype).itemsize
    # Otherwise the weights would be asked for only after a wait: for the last launch, or the rows.
    prefetches = pdl or config.layout == "staged"

    def kernel(
        x: Bytes,
        out: Bytes,
        weight: Bytes,
        inverse_cols: float,
        eps: float,
        rows: int,
        cols: int,
        x_pitch: int,
        out_pitch: int,
        at_once: int,
    ) -> None:
        line = L2_LINE_BYTES * (ptx.block() * threads + ptx.thread())
        if prefetches and line < size * cols:
            ptx.prefetch_l2(weight, line)
        run(x, out, (rows, cols, x_pitch, out_pitch, at_once), (weight, inverse_cols, eps))

    return row_kernels.kernel(kernel, config, pdl)


def checked(x: View, weight: View, out: View) -> tuple[View, View]:
    """Returns x and out as matrices."""
    x, out = operands.rows(x=x, out=out)
    operands.dense(x.shape[1:], operands.element_type(x=x, weight=weight), weight=weight)
    return x, out


def launches(
    x: View, weight: View, out: View, eps: float, config: Tiling, pdl: bool = False
) -> list[Launch]:
    scalars = normalize.scalars(config, "rms", x.shape[1], eps)
    return row_kernels.launches(partial(rms_norm, pdl=pdl), config, x, out, weight, *scalars)


def plain(x: View, weight: View, out: View, eps: float, wide: bool) -> list[Launch]:
    x, out = checked(x, weight, out)
    config = tiling.plain(x, tiling.widest_layout(x, out, weight) if wide else "scalar")
    rows, cols = x.shape
    pitches = operands.pitch(x), operands.pitch(out)
    return [two_passes(config).over(rows, x, out, weight, eps, cols, *pitches)]


def fitted(x: View, weight: View, out: View, eps: float, pdl: bool) -> list[Launch]:
    x, out = checked(x, weight, out)
    return launches(x, weight, out, eps, launch_rule.for_rewriting(x, out, weight, pdl=pdl), pdl)


@launcher
def two_pass(
    x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None
) -> list[Launch]:
    """A block reads its row twice with scalar loads: to sum the squares, and to scale it."""
    return plain(x, weight, out, eps, wide=False)


@launcher
def wide_loads(
    x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None
) -> list[Launch]:
    """Moves 16 bytes at once, which cuts the instructions and the waits to a quarter or less."""
    return plain(x, weight, out, eps, wide=True)


@launcher
def tuned(
    x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None
) -> list[Launch]:
    """Fetches the row and its weights together and keeps them in registers: one wait for memory.
    Where rows are few, several blocks each write a part of one."""
    return fitted(x, weight, out, eps, pdl=False)


@launcher
def tuned_pdl(
    x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None
) -> list[Launch]:
    """The tuned kernel, started while the launch before it ends."""
    return fitted(x, weight, out, eps, pdl=True)


def example_arguments(rows: int, cols: int, dtype: str = "float32") -> dict[str, View]:
    matrix = placeholder(rows, cols, dtype=dtype)
    return {"x": matrix, "weight": placeholder(cols, dtype=dtype), "out": matrix}


variants = [
    *planned_variants(example_arguments, two_pass, wide_loads, tuned, tuned_pdl),
    traffic.copies,
]
