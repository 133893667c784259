"""Each row over its root mean square, times a weight for each column."""

from typing import Any

import numpy as np
from numba import cuda

from perfkit.device import ptx
from perfkit.device.kernel import Floats, Kernel, Launch, launcher, specialized
from perfkit.device.ptx import f32
from perfkit.device.views import View, blank
from perfkit.harness.problem import Problem
from perfkit.kernels.parts import operands, rowwise, traffic
from perfkit.kernels.parts.ladder import ladder
from perfkit.kernels.parts.rowwise import Tiling

EPS = 1e-6


def inputs(rng: np.random.Generator, rows: int, cols: int) -> dict[str, Any]:
    x = rng.standard_normal((rows, cols), dtype=np.float32)
    return {"x": x, "weight": rng.standard_normal(cols, dtype=np.float32), "eps": EPS}


def reference(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + eps) * weight


# Each output is a product, so however small it is, it is held to a relative error.
problem = Problem(
    "rms_norm", inputs, reference, flops=lambda rows, cols: 4 * rows * cols, magnitude=lambda: 0
)


@specialized
def normalize(shape: Tiling, held: bool, pdl: bool) -> Kernel:
    """One pass for the squares and one to write. If one span holds the row, `held` keeps it, and
    its weights, in registers between the two, so that the second pass waits for nothing."""
    count, width, span = shape.per * shape.width, shape.width, shape.span
    place, start, load, store, prefetch = rowwise.access(shape)
    look_ahead = rowwise.looking_ahead(shape)
    wait, row_sum = rowwise.after_previous(shape, pdl), rowwise.across_row("sum", shape.lanes)

    def kernel(
        x: Floats,
        weight: Floats,
        out: Floats,
        rows: int,
        cols: int,
        x_pitch: int,
        out_pitch: int,
        per_col: float,
        eps: float,
    ) -> None:
        values, weights = cuda.local.array(count, f32), cuda.local.array(count, f32)
        slots = cuda.shared.array(32, f32)
        row, col, length = place(rows, cols)
        if pdl and row == 0:
            prefetch(weight, 0, col, length)
        wait(x, start(row, x_pitch), col, length)
        if held:
            look_ahead(x, row, rows, cols, x_pitch)
        squares, at = f32(0), col
        while True:
            load(values, x, start(row, x_pitch), at, length, 0)
            if held:
                load(weights, weight, 0, at, length, 0)
                for i in range(0, count, width):
                    squares = ptx.after(squares, weights[i], rows >> 63)
            for i in range(count):
                squares = ptx.fma(values[i], values[i], squares)
            at += span
            if held or at >= length:
                break
        scale, at = ptx.rsqrt(row_sum(squares, slots) * per_col + eps), col
        while True:
            if not held:
                load(values, x, start(row, x_pitch), at, length, 0)
                load(weights, weight, 0, at, length, 0)
            for i in range(count):
                values[i] = values[i] * scale * weights[i]
            store(out, start(row, out_pitch), at, length, values)
            at += span
            if held or at >= length:
                break

    return Kernel(kernel, shape.threads, pdl=pdl)


def checked_width(x: View, weight: View, out: View) -> int:
    _, cols = operands.matrices(x=x, out=out)
    operands.dense((cols,), weight=weight)
    return operands.width(x, weight, out)


def launch(
    shape: Tiling, held: bool, pdl: bool, x: View, weight: View, out: View, eps: float
) -> Launch:
    rows, cols = x.shape
    sizes = rows, cols, operands.pitch(x), operands.pitch(out), 1 / max(cols, 1)
    return normalize(shape, held, pdl).over(shape.grid(rows), x, weight, out, *sizes, eps)


def fitted(x: View, weight: View, out: View, eps: float, pdl: bool) -> Launch:
    checked_width(x, weight, out)
    shape = rowwise.tiling(2, 4, x, weight, out)
    return launch(shape, x.shape[1] <= shape.span, pdl, x, weight, out, eps)


@launcher
def two_pass(x: View, weight: View, out: View, eps: float = EPS) -> Launch:
    """A block reads its row twice, a float a thread at a time: for the squares, and to write."""
    checked_width(x, weight, out)
    return launch(Tiling(256, 1, 1), False, False, x, weight, out, eps)


@launcher
def wide_loads(x: View, weight: View, out: View, eps: float = EPS) -> Launch:
    """Moves 16 bytes at once, which cuts the instructions and the waits for memory to a quarter."""
    return launch(Tiling(256, 1, checked_width(x, weight, out)), False, False, x, weight, out, eps)


@launcher
def tuned(x: View, weight: View, out: View, eps: float = EPS) -> Launch:
    """Fetches the row and its weights together and keeps them in registers: one wait for memory."""
    return fitted(x, weight, out, eps, pdl=False)


@launcher
def tuned_pdl(x: View, weight: View, out: View, eps: float = EPS) -> Launch:
    """The tuned kernel, started while the launch before it ends."""
    return fitted(x, weight, out, eps, pdl=True)


def blanks(rows: int, cols: int) -> dict[str, View]:
    return {"x": blank(rows, cols), "weight": blank(cols), "out": blank(rows, cols)}


variants = [*ladder(blanks, two_pass, wide_loads, tuned, tuned_pdl), traffic.copies]
