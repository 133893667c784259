"""Divides x by its norm along the last dimension. It takes up to four dimensions, of any strides.

The norm is sqrt(mean(x²) + eps) if `op` is "rms", and max(‖x‖, eps) if it is "l2".

tuned      A row that fits one tile stays in registers, so it is read only once.
tuned_pdl  The tuned kernel starts while the previous launch ends.

The arithmetic is in `parts/normalize.py`, which `rms_norm` shares.
"""

import math
from typing import Any

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import edge_cases, normalize, operands, row_kernels, rowwise, strided
from perfkit.kernels.parts.tiling import MAX_THREADS, Layout, Tiling, power_of_two
from perfkit.kernels.parts.variants import planned_variants
from perfkit.kernels.rms_norm import EPS
from perfkit.lang import (
    Array,
    Bytes,
    Kernel,
    Launch,
    Stream,
    ceil_div,
    launcher,
    reductions,
    specialized,
)
from perfkit.spec.problem import Problem

OPS = ("rms", "l2")
# A row gets enough threads for each to take about this many vectors.
TARGET_VECTORS_PER_THREAD = 3
# A row that would need more than this many takes several tiles, and is read twice.
MAX_VECTORS_PER_THREAD = 4
# Rows that take at most a warp each share blocks of this size.
MULTI_ROW_THREADS = 128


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
def norm(op: str, rank: int, config: Tiling, pdl: bool) -> Kernel:
    """The rows lie along `rank` dimensions, of the sizes `n1` to `n3`.

    `x0` to `x3` are the strides of `x`, from the last dimension to the first, and `y0` to `y3` are
    those of `out`.
    """
    is_strided = config.layout == "scalar"
    place = rowwise.placement(config)
    make_cursor = rowwise.cursor_maker(config)
    locate = strided.locator(rank)
    wait = row_kernels.pdl_wait(config, pdl)
    operation = normalize.operation(config, op, weighted=False)

    # fmt: off
    def kernel(
        x: Bytes, out: Bytes, rows: int, inverse_cols: float, eps: float,
        cols: int, n1: int, n2: int, n3: int,
        x0: int, x1: int, x2: int, x3: int,
        y0: int, y1: int, y2: int, y3: int,
    ) -> None:
        row, thread, length = place(rows, cols)
        sizes = n1, n2, n3
        source = x, locate(row, sizes, (x1, x2, x3)), x0 if is_strided else 1
        target = out, locate(row, sizes, (y1, y2, y3)), y0 if is_strided else 1
        cursor = make_cursor(source, thread, length)
        wait(source, cursor)
        operation(source, target, cursor, (x, inverse_cols, eps))

    # fmt: on
    return Kernel(kernel, config.threads, pdl=pdl)


def tiling(cols: int, width: int) -> Tiling:
    vectors = max(ceil_div(cols, width), 1)
    threads = power_of_two(ceil_div(vectors, TARGET_VECTORS_PER_THREAD))
    # A short row gets a thread for each vector, up to a warp, which still needs no barrier.
    min_threads = min(power_of_two(vectors), reductions.WARP)
    threads_per_row = min(max(threads, min_threads), MAX_THREADS)
    vectors_per_thread = min(ceil_div(vectors, threads_per_row), MAX_VECTORS_PER_THREAD)
    block = threads_per_row if threads_per_row > reductions.WARP else MULTI_ROW_THREADS
    layout: Layout = "scalar" if width == 1 else "aligned"
    config = Tiling("float32", layout, threads_per_row, vectors_per_thread, block)
    return config._replace(one_tile=cols <= config.tile_width)


def plan(x: View, out: View, op: str, eps: float, pdl: bool) -> Launch:
    operands.choice("op", op, OPS)
    strided.check(x=x)
    strided.check_output(out, x=x)
    rows, cols = math.prod(x.shape[:-1]), x.shape[-1]
    axes = strided.axes((x, out), keep_last=True)
    config = tiling(cols, strided.width((x, out), axes))
    kernel = norm(op, len(axes) - 1, config, pdl)
    scalars = normalize.scalars(config, op, cols, eps)
    layout = strided.arguments(axes, strided.RANK, tensors=2)
    return kernel.over(config.grid(rows, cols), x, out, rows, *scalars, *layout)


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
