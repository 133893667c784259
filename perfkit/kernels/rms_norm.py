"""RMS norm: out = x / sqrt(mean(x²) + eps) * weight, with a mean for each row.

two_pass    A block reads its row twice with scalar loads: to sum the squares, and to scale it.
wide_loads  Each thread moves 16 bytes at once.
tuned       The row and its weights stay in registers. If SMs would idle, blocks share a row.
tuned_pdl   The tuned kernel starts while the previous launch ends.
moves_only  This probe copies the matrix, and computes nothing.
"""

from typing import Any

import numpy as np

from perfkit import driver
from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import edge_cases, operands, rowwise, traffic
from perfkit.kernels.parts.rowwise import Tiling
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import (
    Array,
    DeviceFunction,
    Floats,
    Kernel,
    Launch,
    LocalArray,
    Stream,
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


# Each output is a product, so its error is judged relative to it, however small it is.
problem = Problem(
    "rms_norm",
    inputs,
    reference,
    flops=lambda rows, cols: 4 * rows * cols,
    magnitude=lambda: 0,
    edge_cases=edge_cases.OF_NORMS,
)


def sum_of_squares(count: int) -> DeviceFunction:
    """Sums the squares of a thread's values in up to four FMA chains, which can overlap."""
    chains = min(count, 4)
    total = reductions.thread_reduce("sum", chains)

    @device_function
    def squares_of(values: LocalArray) -> float:
        accumulators = cuda.local.array(chains, f32)
        for i in range(chains):
            accumulators[i] = values[i] * values[i]
        for i in range(chains, count):
            accumulators[i % chains] = ptx.fma(values[i], values[i], accumulators[i % chains])
        return total(accumulators)

    return squares_of


@specialized
def normalize(config: Tiling, in_registers: bool, pdl: bool) -> Kernel:
    """The first pass sums the squares, and the second scales and writes the row.

    `in_registers` needs a row that fits one tile. The row and its weights then stay in registers
    between the passes, so that the second one does not wait for memory.
    """
    width = config.width
    count = config.vectors_per_thread * width
    tile_width = config.tile_width
    place, start, load, store, prefetch = rowwise.access(config)
    # Every row reads the weights, so they should stay in the cache.
    load_weights = rowwise.access(config._replace(streaming=False)).load
    prefetch_later_row = rowwise.later_row_prefetch(config)
    wait = rowwise.pdl_wait(config, pdl)
    squares_of = sum_of_squares(count)
    row_sum = reductions.block_reduce("sum", config.threads_per_row)

    def kernel(
        x: Floats,
        weight: Floats,
        out: Floats,
        inverse_cols: float,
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
        if in_registers:
            prefetch_later_row(x, row, rows, cols, x_pitch)
        squares, at = f32(0), col
        while True:
            load(values, x, start(row, x_pitch), at, length, 0)
            if in_registers:
                load_weights(weights, weight, 0, at, length, 0)
            squares = squares_of(values) if in_registers else squares + squares_of(values)
            if in_registers:
                # This keeps ptxas from sinking the weights' loads to after the reduction.
                for i in range(0, count, width):
                    squares = ptx.depend_on(squares, weights[i], rows >> 63)
            at += tile_width
            if in_registers or at >= length:
                break
        scale, at = ptx.rsqrt(row_sum(squares + eps_share, slots) * inverse_cols), col
        while True:
            if not in_registers:
                load(values, x, start(row, x_pitch), at, length, 0)
                load_weights(weights, weight, 0, at, length, 0)
            for i in range(count):
                values[i] = values[i] * scale * weights[i]
            store(out, start(row, out_pitch), at, length, values)
            at += tile_width
            if in_registers or at >= length:
                break

    return Kernel(kernel, config.threads, pdl=pdl)


@specialized
def spread(config: Tiling, pdl: bool) -> Kernel:
    """Block (row, j) sums the whole row's squares, but writes only each thread's vector j.

    So `out` must not be `x`: other blocks may still have to read it.
    """
    count = 4 * config.vectors_per_thread
    step = 4 * config.threads_per_row
    full = config.full
    place, start, load, _, _ = rowwise.access(config)
    load_vector, store_vector = vector_access(4)
    wait = rowwise.pdl_wait(config, pdl)
    squares_of = sum_of_squares(count)
    row_sum = reductions.block_reduce("sum", config.threads_per_row)

    def kernel(
        x: Floats,
        weight: Floats,
        out: Floats,
        inverse_cols: float,
        eps_share: float,
        rows: int,
        cols: int,
        x_pitch: int,
        out_pitch: int,
    ) -> None:
        # `own` has the vector of x that this thread writes, and then that vector's weights.
        values, own = cuda.local.array(count, f32), cuda.local.array(8, f32)
        slots = cuda.shared.array(32, f32, alignment=16)
        row, col, length = place(rows, cols)
        at = col + step * i64(u32(cuda.blockIdx.y))
        inside = full or at < length
        if pdl and inside:
            ptx.prefetch_l2(weight, at)
        wait(x, start(row, x_pitch), col, length)
        load(values, x, start(row, x_pitch), col, length, 0)
        load_vector(own, 0, x, start(row, x_pitch) + at, inside, 0)
        load_vector(own, 4, weight, at, inside, 0)
        # This keeps ptxas from sinking the two loads above to after the reduction.
        squares = ptx.depend_on(squares_of(values), own[0] * own[4], rows >> 63)
        scale = ptx.rsqrt(row_sum(squares + eps_share, slots) * inverse_cols)
        for i in range(4):
            own[i] = own[i] * scale * own[4 + i]
        if inside:
            store_vector(out, start(row, out_pitch) + at, own, 0)

    return Kernel(kernel, config.threads, pdl=pdl)


def checked_width(x: View, weight: View, out: View) -> int:
    _, cols = operands.matrices(x=x, out=out)
    operands.dense((cols,), weight=weight)
    return operands.width(x, weight, out)


def arguments(config: Tiling, x: View, weight: View, out: View, eps: float) -> tuple[object, ...]:
    """Each thread adds a share of eps to its squares, which leaves less to do after the barrier."""
    rows, cols = x.shape
    inverse_cols = 1 / max(cols, 1)
    eps_share = float(eps) * cols / config.threads_per_row
    pitches = operands.pitch(x), operands.pitch(out)
    return x, weight, out, inverse_cols, eps_share, rows, cols, *pitches


def plain(x: View, weight: View, out: View, eps: float, width: int) -> Launch:
    config = Tiling(threads_per_row=256, vectors_per_thread=1, width=width)
    kernel = normalize(config, in_registers=False, pdl=False)
    return kernel.over(x.shape[0], *arguments(config, x, weight, out, eps))


def fitted(x: View, weight: View, out: View, eps: float, pdl: bool) -> Launch:
    width, (rows, cols) = checked_width(x, weight, out), x.shape
    # One SM takes longer to move a long row than DRAM takes to answer. So if other SMs would
    # idle, several blocks share each row.
    config = rowwise.tiling(x, weight, out, target_vectors=8, max_vectors=8)
    idle = 2 * rows * config.vectors_per_thread <= driver.processors()
    if idle and width == 4 and 1024 < cols <= config.tile_width and not out.meets(x):
        grid = rows, config.vectors_per_thread
        return spread(config, pdl).over(grid, *arguments(config, x, weight, out, eps))
    config = rowwise.tiling(x, weight, out, target_vectors=2, max_vectors=4)
    in_registers = cols <= config.tile_width
    streaming = in_registers and not (config.many or pdl)
    kernel = normalize(config._replace(streaming=streaming), in_registers, pdl)
    return kernel.over(config.grid(rows), *arguments(config, x, weight, out, eps))


@launcher
def two_pass(
    x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None
) -> Launch:
    """A block reads its row twice with scalar loads: to sum the squares, and to scale it."""
    checked_width(x, weight, out)
    return plain(x, weight, out, eps, width=1)


@launcher
def wide_loads(
    x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None
) -> Launch:
    """Moves 16 bytes at once, which cuts the instructions and the waits for memory to a quarter."""
    return plain(x, weight, out, eps, width=checked_width(x, weight, out))


@launcher
def tuned(x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None) -> Launch:
    """Fetches the row and its weights together and keeps them in registers: one wait for memory.
    Where rows are few, several blocks each write a part of one."""
    return fitted(x, weight, out, eps, pdl=False)


@launcher
def tuned_pdl(
    x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None
) -> Launch:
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
