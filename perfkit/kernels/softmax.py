"""The softmax of each row of a matrix."""

import math
from typing import Any

import numpy as np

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
    launcher,
    ptx,
    reductions,
    specialized,
)
from perfkit.spec.problem import Problem

LOG2_E = math.log2(math.e)
# Stands in for a maximum of -inf, so that a masked part of a row gives exp(-inf) = 0 and not NaN.
LOWEST = float(np.finfo(np.float32).min)


def inputs(rng: np.random.Generator, rows: int, cols: int) -> dict[str, np.ndarray]:
    return {"x": rng.standard_normal((rows, cols), dtype=np.float32)}


def reference(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


# Nothing cancels in a softmax, so every output, however small, is held to a relative error.
problem = Problem(
    "softmax", inputs, reference, flops=lambda rows, cols: 5 * rows * cols, magnitude=lambda: 0
)


@specialized
def three_passes(threads: int) -> Kernel:
    """A block owns a row, and thread t its columns t, t + threads and so on."""
    row_max, row_sum = (
        reductions.block_reduce("max", threads),
        reductions.block_reduce("sum", threads),
    )

    def kernel(x: Floats, out: Floats, rows: int, cols: int, x_pitch: int, out_pitch: int) -> None:
        maxima, sums = (
            cuda.shared.array(32, f32, alignment=16),
            cuda.shared.array(32, f32, alignment=16),
        )
        source, target = ptx.block() * x_pitch, ptx.block() * out_pitch
        top, total = f32(LOWEST), f32(0)
        for col in range(ptx.thread(), cols, threads):
            top = ptx.maximum(top, x[source + col])
        top = row_max(top, maxima)
        for col in range(ptx.thread(), cols, threads):
            total += ptx.exp(x[source + col] - top)
        total = row_sum(total, sums)
        for col in range(ptx.thread(), cols, threads):
            out[target + col] = ptx.exp(x[source + col] - top) / total

    return Kernel(kernel, threads, min_arch=80)


@device_function
def fast_exp(x: float) -> float:
    return ptx.exp2(x * f32(LOG2_E))


def row_scale(lanes: int) -> Any:
    """Joins the warps' sums, each taken against its own maximum, behind a single barrier.

    Gives what exp(x - top) is to be multiplied by. `slots` is 64 floats of shared memory.
    """
    warps = max(lanes // 32, 1)
    few = warps <= reductions.FEW_WARPS
    warp_sum, sum_of_warps = (reductions.warp_reduce("sum", n, few) for n in (lanes, warps))
    max_of_few = reductions.thread_reduce("max", warps)

    @device_function
    def scale(top: float, total: float, slots: Any) -> float:
        whole = warp_sum(total)
        if warps == 1:
            return ptx.reciprocal(whole)
        reductions.store_warp_result(slots, 0, top)
        reductions.store_warp_result(slots, 32, whole)
        cuda.syncthreads()  # Every warp's pair is in place before any is read.
        if few:
            highest, whole = max_of_few(slots), f32(0)
            for other in range(warps):
                whole = ptx.fma(slots[32 + other], fast_exp(slots[other] - highest), whole)
        else:
            other = ptx.thread() & (warps - 1)
            highest = ptx.redux_max_f32(slots[other])
            whole = sum_of_warps(slots[32 + other] * fast_exp(slots[other] - highest))
        return fast_exp(top - highest) * ptx.reciprocal(whole)

    return scale


@specialized
def two_passes(shape: Tiling, pdl: bool) -> Kernel:
    """Keeps a running maximum, and rescales the running sum whenever that rises."""
    count, span = shape.per * shape.width, shape.span
    place, start, load, store, _ = rowwise.access(shape)
    wait, join = rowwise.after_previous(shape, pdl), row_scale(shape.lanes)
    warp_max = reductions.warp_reduce("max", shape.lanes)

    def kernel(x: Floats, out: Floats, rows: int, cols: int, x_pitch: int, out_pitch: int) -> None:
        values, slots = cuda.local.array(count, f32), cuda.shared.array(64, f32, alignment=16)
        row, col, length = place(rows, cols)
        wait(x, start(row, x_pitch), col, length)
        own, total = f32(LOWEST), f32(0)
        for at in range(col, length, span):
            load(values, x, start(row, x_pitch), at, length, -math.inf)
            before, part = own, f32(0)
            for i in range(count):
                own = ptx.maximum(own, values[i])
            for i in range(count):
                part += fast_exp(values[i] - own)
            total = total * fast_exp(before - own) + part
        top = warp_max(own)
        scale = join(top, total * fast_exp(own - top), slots)
        for at in range(col, length, span):
            load(values, x, start(row, x_pitch), at, length, 0)
            for i in range(count):
                values[i] = fast_exp(values[i] - top) * scale
            store(out, start(row, out_pitch), at, length, values)

    return Kernel(kernel, shape.threads, min_arch=80, pdl=pdl)


@specialized
def in_registers(shape: Tiling, pdl: bool) -> Kernel:
    """The lanes hold the whole row, so it may be no longer than their span."""
    count, look_ahead = shape.per * shape.width, rowwise.looking_ahead(shape)
    place, start, load, store, _ = rowwise.access(shape)
    wait, join = rowwise.after_previous(shape, pdl), row_scale(shape.lanes)
    warp_max = reductions.warp_reduce("max", shape.lanes)
    own_max, own_sum = (
        reductions.thread_reduce("max", count),
        reductions.thread_reduce("sum", count),
    )

    def kernel(x: Floats, out: Floats, rows: int, cols: int, x_pitch: int, out_pitch: int) -> None:
        values, slots = cuda.local.array(count, f32), cuda.shared.array(64, f32, alignment=16)
        row, col, length = place(rows, cols)
        wait(x, start(row, x_pitch), col, length)
        look_ahead(x, row, rows, cols, x_pitch)
        load(values, x, start(row, x_pitch), col, length, -math.inf)
        top = warp_max(ptx.maximum(own_max(values), f32(LOWEST)))
        for i in range(count):
            values[i] = fast_exp(values[i] - top)
        scale = join(top, own_sum(values), slots)
        for i in range(count):
            values[i] *= scale
        store(out, start(row, out_pitch), col, length, values)

    return Kernel(kernel, shape.threads, min_arch=80, pdl=pdl)


def launch(kernel: Kernel, grid: int, x: View, out: View) -> Launch:
    return kernel.over(grid, x, out, *x.shape, operands.pitch(x), operands.pitch(out))


def fitted(x: View, out: View, pdl: bool) -> Launch:
    rows, cols = operands.matrices(x=x, out=out)
    shape = rowwise.tiling(2, 8, x, out)
    if cols > shape.span:
        return launch(two_passes(shape, pdl), shape.grid(rows), x, out)
    # In a long job, streamed lines make way for written ones, and L2 writes back less evenly.
    shape = shape._replace(streaming=not (shape.many or pdl))
    return launch(in_registers(shape, pdl), shape.grid(rows), x, out)


@launcher
def three_pass(x: View, out: View) -> Launch:
    """A block reads its row three times: for the maximum, for the sum, and to write the result."""
    rows, _ = operands.matrices(x=x, out=out)
    return launch(three_passes(256), rows, x, out)


@launcher
def online(x: View, out: View) -> Launch:
    """Finds the maximum and the sum in one pass, 16 bytes at a time: one read fewer."""
    rows, _ = operands.matrices(x=x, out=out)
    return launch(two_passes(Tiling(256, 1, operands.width(x, out)), False), rows, x, out)


@launcher
def tuned(x: View, out: View) -> Launch:
    """Keeps the row in registers: one read, one exp an element, and one barrier."""
    return fitted(x, out, pdl=False)


@launcher
def tuned_pdl(x: View, out: View) -> Launch:
    """The tuned kernel, started while the launch before it ends."""
    return fitted(x, out, pdl=True)


def example_arguments(rows: int, cols: int) -> dict[str, View]:
    return {"x": placeholder(rows, cols), "out": placeholder(rows, cols)}


variants = [
    *planned_variants(example_arguments, three_pass, online, tuned, tuned_pdl),
    traffic.copies,
]
