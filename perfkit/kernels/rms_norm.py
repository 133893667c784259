"""Each row over its root mean square, times a weight for each column."""

from typing import Any

import numpy as np

from perfkit import driver
from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import operands, rowwise, traffic
from perfkit.kernels.parts.rowwise import Tiling
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import (
    Floats,
    Kernel,
    Launch,
    cuda,
    device_function,
    f32,
    i64,
    launcher,
    ptx,
    reductions,
    specialized,
    u32,
)
from perfkit.lang.vectors import vector_access
from perfkit.spec.problem import Problem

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


def sum_of_squares(count: int) -> Any:
    chains = min(count, 4)
    total = reductions.thread_reduce("sum", chains)

    @device_function
    def squares_of(values: Any) -> float:
        sums = cuda.local.array(chains, f32)
        for i in range(chains):
            sums[i] = values[i] * values[i]
        for i in range(chains, count):
            sums[i % chains] = ptx.fma(values[i], values[i], sums[i % chains])
        return total(sums)

    return squares_of


@specialized
def normalize(shape: Tiling, held: bool, pdl: bool) -> Kernel:
    """One pass for the squares and one to write. If one span holds the row, `held` keeps it, and
    its weights, in registers between the two, so that the second pass waits for nothing."""
    count, width, span = shape.per * shape.width, shape.width, shape.span
    place, start, load, store, prefetch = rowwise.access(shape)
    load_weights = rowwise.access(shape._replace(streaming=False)).load  # Every row needs them.
    look_ahead, squares_of = rowwise.looking_ahead(shape), sum_of_squares(count)
    wait, row_sum = rowwise.after_previous(shape, pdl), reductions.block_reduce("sum", shape.lanes)

    def kernel(
        x: Floats,
        weight: Floats,
        out: Floats,
        per_col: float,
        eps_share: float,
        rows: int,
        cols: int,
        x_pitch: int,
        out_pitch: int,
    ) -> None:
        values, weights = cuda.local.array(count, f32), cuda.local.array(count, f32)
        slots = cuda.shared.array(32, f32, alignment=16)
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
                load_weights(weights, weight, 0, at, length, 0)
            squares = squares_of(values) if held else squares + squares_of(values)
            if held:
                for i in range(0, count, width):
                    squares = ptx.depend_on(squares, weights[i], rows >> 63)
            at += span
            if held or at >= length:
                break
        scale, at = ptx.rsqrt(row_sum(squares + eps_share, slots) * per_col), col
        while True:
            if not held:
                load(values, x, start(row, x_pitch), at, length, 0)
                load_weights(weights, weight, 0, at, length, 0)
            for i in range(count):
                values[i] = values[i] * scale * weights[i]
            store(out, start(row, out_pitch), at, length, values)
            at += span
            if held or at >= length:
                break

    return Kernel(kernel, shape.threads, pdl=pdl)


@specialized
def spread(shape: Tiling, pdl: bool) -> Kernel:
    """Block (row, j) adds up the whole row's squares, but writes only each lane's chunk j.

    So `out` must not be `x`: other blocks may still have to read it.
    """
    count, step, full = 4 * shape.per, 4 * shape.lanes, shape.full
    place, start, load, _, _ = rowwise.access(shape)
    (load_chunk, store_chunk), squares_of = vector_access(4), sum_of_squares(count)
    wait, row_sum = rowwise.after_previous(shape, pdl), reductions.block_reduce("sum", shape.lanes)

    def kernel(
        x: Floats,
        weight: Floats,
        out: Floats,
        per_col: float,
        eps_share: float,
        rows: int,
        cols: int,
        x_pitch: int,
        out_pitch: int,
    ) -> None:
        values, own = cuda.local.array(count, f32), cuda.local.array(8, f32)
        slots = cuda.shared.array(32, f32, alignment=16)
        row, col, length = place(rows, cols)
        at = col + step * i64(u32(cuda.blockIdx.y))
        inside = full or at < length
        if pdl and inside:
            ptx.prefetch_l2(weight, at)
        wait(x, start(row, x_pitch), col, length)
        load(values, x, start(row, x_pitch), col, length, 0)
        load_chunk(own, 0, x, start(row, x_pitch) + at, inside, 0)
        load_chunk(own, 4, weight, at, inside, 0)
        squares = ptx.depend_on(squares_of(values), own[0] * own[4], rows >> 63)
        scale = ptx.rsqrt(row_sum(squares + eps_share, slots) * per_col)
        for i in range(4):
            own[i] = own[i] * scale * own[4 + i]
        if inside:
            store_chunk(out, start(row, out_pitch) + at, own, 0)

    return Kernel(kernel, shape.threads, pdl=pdl)


def checked_width(x: View, weight: View, out: View) -> int:
    _, cols = operands.matrices(x=x, out=out)
    operands.dense((cols,), weight=weight)
    return operands.width(x, weight, out)


def arguments(shape: Tiling, x: View, weight: View, out: View, eps: float) -> tuple[Any, ...]:
    """Each lane adds a share of eps to its squares, which leaves less to do behind the barrier."""
    rows, cols = x.shape
    figures = 1 / max(cols, 1), float(eps) * cols / shape.lanes
    return x, weight, out, *figures, rows, cols, operands.pitch(x), operands.pitch(out)


def plain(width: int, x: View, weight: View, out: View, eps: float) -> Launch:
    shape = Tiling(256, 1, width)
    return normalize(shape, False, False).over(x.shape[0], *arguments(shape, x, weight, out, eps))


def fitted(x: View, weight: View, out: View, eps: float, pdl: bool) -> Launch:
    width, (rows, cols) = checked_width(x, weight, out), x.shape
    # One multiprocessor moves a long row more slowly than DRAM answers. With idle ones, share it.
    shape = rowwise.tiling(8, 8, x, weight, out)
    idle = 2 * rows * shape.per <= driver.processors()
    if idle and width == 4 and 1024 < cols <= shape.span and not out.meets(x):
        return spread(shape, pdl).over((rows, shape.per), *arguments(shape, x, weight, out, eps))
    shape = rowwise.tiling(2, 4, x, weight, out)
    held = cols <= shape.span
    kernel = normalize(shape._replace(streaming=held and not (shape.many or pdl)), held, pdl)
    return kernel.over(shape.grid(rows), *arguments(shape, x, weight, out, eps))


@launcher
def two_pass(x: View, weight: View, out: View, eps: float = EPS) -> Launch:
    """A block reads its row twice, a float a thread at a time: for the squares, and to write."""
    checked_width(x, weight, out)
    return plain(1, x, weight, out, eps)


@launcher
def wide_loads(x: View, weight: View, out: View, eps: float = EPS) -> Launch:
    """Moves 16 bytes at once, which cuts the instructions and the waits for memory to a quarter."""
    return plain(checked_width(x, weight, out), x, weight, out, eps)


@launcher
def tuned(x: View, weight: View, out: View, eps: float = EPS) -> Launch:
    """Fetches the row and its weights together and keeps them in registers: one wait for memory.
    Where rows are few, several blocks each write a part of one."""
    return fitted(x, weight, out, eps, pdl=False)


@launcher
def tuned_pdl(x: View, weight: View, out: View, eps: float = EPS) -> Launch:
    """The tuned kernel, started while the launch before it ends."""
    return fitted(x, weight, out, eps, pdl=True)


def example_arguments(rows: int, cols: int) -> dict[str, View]:
    return {
        "x": placeholder(rows, cols),
        "weight": placeholder(cols),
        "out": placeholder(rows, cols),
    }


variants = [
    *planned_variants(example_arguments, two_pass, wide_loads, tuned, tuned_pdl),
    traffic.copies,
]
