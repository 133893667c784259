"""Divides x by its norm along the last dimension. It takes up to four dimensions, of any strides.

The norm is sqrt(mean(x²) + eps) if `op` is "rms", and max(‖x‖, eps) if it is "l2".

tuned      A row that fits one tile stays in registers, so it is read only once.
tuned_pdl  The tuned kernel starts while the previous launch ends.
"""

import math
from typing import Any

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import edge_cases, operands, rowwise, strided
from perfkit.kernels.parts.rowwise import Tiling
from perfkit.kernels.parts.variants import planned_variants
from perfkit.kernels.rms_norm import EPS
from perfkit.lang import (
    Array,
    Floats,
    Kernel,
    Launch,
    Stream,
    ceil_div,
    cuda,
    f32,
    launcher,
    ptx,
    reductions,
    specialized,
)
from perfkit.lang.vectors import vector_access
from perfkit.spec.problem import Problem

OPS = ("rms", "l2")
# A row gets enough threads for each to take about this many vectors.
TARGET_VECTORS_PER_THREAD = 3
# A row that would need more than this many takes several tiles, and is read twice.
MAX_VECTORS_PER_THREAD = 4


def inputs(rng: np.random.Generator, op: str, n: int, rows: int = 1) -> dict[str, Any]:
    operands.choice("op", op, OPS)
    return {"x": rng.standard_normal((rows, n), np.float32), "eps": EPS}


def reference(x: np.ndarray, eps: float, op: str) -> np.ndarray:
    squares = np.sum(x * x, axis=-1, keepdims=True)
    if op == "rms":
        return x / np.sqrt(squares / x.shape[-1] + eps)
    return x / np.sqrt(squares).clip(eps)


problem = Problem(
    "norm",
    inputs,
    reference,
    flops=lambda n, rows: 3 * n * rows,
    magnitude=lambda: 0,
    edge_cases=edge_cases.OF_NORMS,
)


@specialized
def norm(op: str, rank: int, config: Tiling, in_registers: bool, pdl: bool) -> Kernel:
    """The first pass sums the squares, and the second scales and writes the row.

    `in_registers` needs a row that fits one tile, which is then read only once. The rows lie along
    `rank` dimensions, of the sizes `n1` to `n3`. `x0` to `x3` are the strides of `x`, from the last
    dimension to the first, and `y0` to `y3` are those of `out`.
    """
    threads_per_row, vectors_per_thread, width = config[:3]
    count = vectors_per_thread * width
    step = threads_per_row * width
    tile_width = config.tile_width
    is_rms = op == "rms"
    place = rowwise.access(config).place
    locate = strided.locator(rank)
    load, store = vector_access(width)
    row_sum = reductions.block_reduce("sum", threads_per_row)

    # fmt: off
    def kernel(
        x: Floats, out: Floats, rows: int, inverse_cols: float, eps: float,
        cols: int, n1: int, n2: int, n3: int,
        x0: int, x1: int, x2: int, x3: int,
        y0: int, y1: int, y2: int, y3: int,
    ) -> None:
        values = cuda.local.array(count, f32)
        slots = cuda.shared.array(32, f32, alignment=16)
        row, col, length = place(rows, cols)
        sizes = n1, n2, n3
        source = locate(row, sizes, (x1, x2, x3))
        target = locate(row, sizes, (y1, y2, y3))
        x_stride, y_stride = (x0, y0) if width == 1 else (1, 1)
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            for j in range(vectors_per_thread):
                if col + j * step < length:
                    ptx.prefetch_l2(x, source + (col + j * step) * x_stride)
            ptx.griddepcontrol_wait()
        squares = f32(0)
        first = col
        while True:
            for j in range(vectors_per_thread):
                at = first + j * step
                load(values, j * width, x, source + at * x_stride, at < length, 0)
            for i in range(count):
                squares = ptx.fma(values[i], values[i], squares)
            first += tile_width
            if in_registers or first >= length:
                break
        squares = row_sum(squares, slots)
        first = col
        if is_rms:
            scale = ptx.rsqrt(squares * inverse_cols + eps)
        else:
            scale = ptx.reciprocal(ptx.maximum(ptx.sqrt(squares), eps))
        while True:
            for j in range(vectors_per_thread):
                at = first + j * step
                if not in_registers:
                    load(values, j * width, x, source + at * x_stride, at < length, 0)
                for i in range(width):
                    values[j * width + i] *= scale
                if at < length:
                    store(out, target + at * y_stride, values, j * width)
            first += tile_width
            if in_registers or first >= length:
                break

    # fmt: on
    return Kernel(kernel, config.threads, min_arch=80, pdl=pdl)


def tiling(cols: int, width: int) -> Tiling:
    vectors = max(ceil_div(cols, width), 1)
    threads = rowwise.power_of_two(ceil_div(vectors, TARGET_VECTORS_PER_THREAD))
    # A short row gets a thread for each vector, up to a warp, which still needs no barrier.
    min_threads = min(rowwise.power_of_two(vectors), reductions.WARP)
    threads_per_row = min(max(threads, min_threads), rowwise.MAX_THREADS_PER_ROW)
    vectors_per_thread = min(ceil_div(vectors, threads_per_row), MAX_VECTORS_PER_THREAD)
    return Tiling(threads_per_row, vectors_per_thread, width)


def plan(x: View, out: View, op: str, eps: float, pdl: bool) -> Launch:
    operands.choice("op", op, OPS)
    strided.check(x=x)
    strided.check_output(out, x=x)
    rows, cols = math.prod(x.shape[:-1]), x.shape[-1]
    axes = strided.axes((x, out), keep_last=True)
    config = tiling(cols, strided.width((x, out), axes))
    kernel = norm(op, len(axes) - 1, config, in_registers=cols <= config.tile_width, pdl=pdl)
    layout = strided.arguments(axes, strided.RANK, tensors=2)
    return kernel.over(config.grid(rows), x, out, rows, 1 / max(cols, 1), eps, *layout)


@launcher
def tuned(x: Array, out: Array, op: str = "rms", eps: float = EPS, stream: Stream = None) -> Launch:
    """Keeps the row in registers between its squares and its scaling: one wait for memory."""
    return plan(x, out, op, eps, pdl=False)


@launcher
def tuned_pdl(
    x: Array, out: Array, op: str = "rms", eps: float = EPS, stream: Stream = None
) -> Launch:
    """The tuned kernel, started while the launch before it ends."""
    return plan(x, out, op, eps, pdl=True)


def example_arguments(op: str, n: int, rows: int = 1) -> dict[str, object]:
    return {"x": placeholder(rows, n), "out": placeholder(rows, n), "op": op}


variants = planned_variants(example_arguments, tuned, tuned_pdl)
