"""x over its size along the last dimension: "rms" is sqrt(mean x² + eps), "l2" max(‖x‖, eps)."""

import math
from typing import Any

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import operands, rowwise, strided
from perfkit.kernels.parts.rowwise import Tiling
from perfkit.kernels.parts.variants import planned_variants
from perfkit.kernels.rms_norm import EPS
from perfkit.lang import (
    Floats,
    Kernel,
    Launch,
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
MOST_CHUNKS = 4


def inputs(rng: np.random.Generator, op: str, n: int, rows: int = 1) -> dict[str, Any]:
    operands.choice("op", op, OPS)
    return {"x": rng.standard_normal((rows, n), np.float32), "eps": EPS}


def reference(x: np.ndarray, eps: float, op: str) -> np.ndarray:
    squares = np.sum(x * x, axis=-1, keepdims=True)
    return x / (np.sqrt(squares / x.shape[-1] + eps) if op == "rms" else np.sqrt(squares).clip(eps))


problem = Problem(
    "norm", inputs, reference, flops=lambda n, rows: 3 * n * rows, magnitude=lambda: 0
)


@specialized
def norm(op: str, rank: int, shape: Tiling, held: bool, pdl: bool) -> Kernel:
    """Rows are found in `rank` dimensions. If one span holds a row, `held` reads it only once."""
    lanes, per, width = shape[:3]
    place, locate = rowwise.access(shape).place, strided.locator(rank)
    (load, store), row_sum = vector_access(width), reductions.block_reduce("sum", lanes)
    count, step, span, mean = per * width, lanes * width, shape.span, op == "rms"

    # fmt: off
    def kernel(
        x: Floats, out: Floats, rows: int, per_col: float, eps: float,
        cols: int, n1: int, n2: int, n3: int,
        x0: int, x1: int, x2: int, x3: int,
        y0: int, y1: int, y2: int, y3: int,
    ) -> None:
        values, slots = cuda.local.array(count, f32), cuda.shared.array(32, f32, alignment=16)
        row, col, length = place(rows, cols)
        sizes = n1, n2, n3
        source, target = locate(row, sizes, (x1, x2, x3)), locate(row, sizes, (y1, y2, y3))
        x_step, y_step = (x0, y0) if width == 1 else (1, 1)
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            for j in range(per):
                if col + j * step < length:
                    ptx.prefetch_l2(x, source + (col + j * step) * x_step)
            ptx.griddepcontrol_wait()
        squares, first = f32(0), col
        while True:
            for j in range(per):
                at = first + j * step
                load(values, j * width, x, source + at * x_step, at < length, 0)
            for i in range(count):
                squares = ptx.fma(values[i], values[i], squares)
            first += span
            if held or first >= length:
                break
        squares, first = row_sum(squares, slots), col
        if mean:
            scale = ptx.rsqrt(squares * per_col + eps)
        else:
            scale = ptx.reciprocal(ptx.maximum(ptx.sqrt(squares), eps))
        while True:
            for j in range(per):
                at = first + j * step
                if not held:
                    load(values, j * width, x, source + at * x_step, at < length, 0)
                for i in range(width):
                    values[j * width + i] *= scale
                if at < length:
                    store(out, target + at * y_step, values, j * width)
            first += span
            if held or first >= length:
                break

    # fmt: on
    return Kernel(kernel, shape.threads, min_arch=80, pdl=pdl)


def plan(x: View, out: View, op: str, eps: float, pdl: bool) -> Launch:
    operands.choice("op", op, OPS)
    strided.check(x=x)
    strided.check_output(out, x=x)
    axes, rows, cols = strided.axes((x, out), keep_last=True), math.prod(x.shape[:-1]), x.shape[-1]
    width = strided.width((x, out), axes)
    chunks = max(ceil_div(cols, width), 1)
    lanes = max(rowwise.power_of_two(ceil_div(chunks, 3)), min(rowwise.power_of_two(chunks), 32))
    lanes = min(lanes, rowwise.MOST_LANES)
    shape = Tiling(lanes, min(ceil_div(chunks, lanes), MOST_CHUNKS), width)
    kernel = norm(op, len(axes) - 1, shape, cols <= shape.span, pdl)
    layout = strided.arguments(axes, strided.RANK, 2)
    return kernel.over(shape.grid(rows), x, out, rows, 1 / max(cols, 1), eps, *layout)


@launcher
def tuned(x: View, out: View, op: str = "rms", eps: float = EPS) -> Launch:
    """Keeps the row in registers between its squares and its scaling: one wait for memory."""
    return plan(x, out, op, eps, pdl=False)


@launcher
def tuned_pdl(x: View, out: View, op: str = "rms", eps: float = EPS) -> Launch:
    """The tuned kernel, started while the launch before it ends."""
    return plan(x, out, op, eps, pdl=True)


def example_arguments(op: str, n: int, rows: int = 1) -> dict[str, Any]:
    return {"x": placeholder(rows, n), "out": placeholder(rows, n), "op": op}


variants = planned_variants(example_arguments, tuned, tuned_pdl)
