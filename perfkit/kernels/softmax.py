"""The softmax of each row of a matrix: out = exp(x - max(x)) / sum(exp(x - max(x))).

three_pass  A block reads its row three times: for the maximum, for the sum, and to write.
online      One pass finds both the maximum and the sum (online softmax), 16 bytes at a time.
tuned       The row stays in registers, so it is read once. A row too long for that goes online.
tuned_pdl   The tuned kernel starts while the previous launch ends.
moves_only  This probe copies the matrix, and computes nothing.
"""

import math

import numpy as np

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
    SharedArray,
    Stream,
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
# This replaces a maximum of -inf, so that a masked part of a row gives exp(-inf) = 0 and not NaN.
LOWEST = float(np.finfo(np.float32).min)


def inputs(rng: np.random.Generator, rows: int, cols: int) -> dict[str, np.ndarray]:
    return {"x": rng.standard_normal((rows, cols), dtype=np.float32)}


def reference(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


# Nothing cancels in a softmax, so each output's error is judged relative to it, however small.
problem = Problem(
    "softmax",
    inputs,
    reference,
    flops=lambda rows, cols: 5 * rows * cols,
    magnitude=lambda: 0,
    edge_cases={
        "large": edge_cases.past_exp,
        "negative": edge_cases.negative,
        "constant": edge_cases.constant,
        "masked": edge_cases.masked,
    },
)


@specialized
def three_passes(threads: int) -> Kernel:
    """A block owns a row, and thread t its columns t, t + threads and so on."""
    row_max = reductions.block_reduce("max", threads)
    row_sum = reductions.block_reduce("sum", threads)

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


def row_scale(threads_per_row: int) -> DeviceFunction:
    """Reduces the warps' sums, each taken relative to its warp's maximum, with a single barrier.

    The device function takes the warp's maximum `top` and the thread's sum of exp(x - top). It
    returns the factor that turns exp(x - top) into the softmax. `slots` is 64 floats.
    """
    warps = max(threads_per_row // 32, 1)
    few = warps <= reductions.FEW_WARPS
    warp_sum = reductions.warp_reduce("sum", threads_per_row, radix_4=few)
    sum_of_warps = reductions.warp_reduce("sum", warps, radix_4=few)
    max_of_few = reductions.thread_reduce("max", warps)

    @device_function
    def scale(top: float, total: float, slots: SharedArray) -> float:
        whole = warp_sum(total)
        if warps == 1:
            return ptx.reciprocal(whole)
        reductions.store_warp_result(slots, 0, top)
        reductions.store_warp_result(slots, 32, whole)
        cuda.syncthreads()  # Every warp's maximum and sum are stored before any is read.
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
def two_passes(config: Tiling, pdl: bool) -> Kernel:
    """Online softmax: keeps a running maximum, and rescales the running sum when that rises."""
    count = config.vectors_per_thread * config.width
    tile_width = config.tile_width
    place, start, load, store, _ = rowwise.access(config)
    wait = rowwise.pdl_wait(config, pdl)
    scale_of = row_scale(config.threads_per_row)
    warp_max = reductions.warp_reduce("max", config.threads_per_row)

    def kernel(x: Floats, out: Floats, rows: int, cols: int, x_pitch: int, out_pitch: int) -> None:
        values, slots = cuda.local.array(count, f32), cuda.shared.array(64, f32, alignment=16)
        row, col, length = place(rows, cols)
        wait(x, start(row, x_pitch), col, length)
        running_max, total = f32(LOWEST), f32(0)
        for at in range(col, length, tile_width):
            load(values, x, start(row, x_pitch), at, length, -math.inf)
            before, part = running_max, f32(0)
            for i in range(count):
                running_max = ptx.maximum(running_max, values[i])
            for i in range(count):
                part += fast_exp(values[i] - running_max)
            total = total * fast_exp(before - running_max) + part
        top = warp_max(running_max)
        scale = scale_of(top, total * fast_exp(running_max - top), slots)
        for at in range(col, length, tile_width):
            load(values, x, start(row, x_pitch), at, length, 0)
            for i in range(count):
                values[i] = fast_exp(values[i] - top) * scale
            store(out, start(row, out_pitch), at, length, values)

    return Kernel(kernel, config.threads, min_arch=80, pdl=pdl)


@specialized
def in_registers(config: Tiling, pdl: bool) -> Kernel:
    """The row's threads keep all of it in registers, so it may be no longer than one tile."""
    count = config.vectors_per_thread * config.width
    prefetch_later_row = rowwise.later_row_prefetch(config)
    place, start, load, store, _ = rowwise.access(config)
    wait = rowwise.pdl_wait(config, pdl)
    scale_of = row_scale(config.threads_per_row)
    warp_max = reductions.warp_reduce("max", config.threads_per_row)
    thread_max = reductions.thread_reduce("max", count)
    thread_sum = reductions.thread_reduce("sum", count)

    def kernel(x: Floats, out: Floats, rows: int, cols: int, x_pitch: int, out_pitch: int) -> None:
        values, slots = cuda.local.array(count, f32), cuda.shared.array(64, f32, alignment=16)
        row, col, length = place(rows, cols)
        wait(x, start(row, x_pitch), col, length)
        prefetch_later_row(x, row, rows, cols, x_pitch)
        load(values, x, start(row, x_pitch), col, length, -math.inf)
        top = warp_max(ptx.maximum(thread_max(values), f32(LOWEST)))
        for i in range(count):
            values[i] = fast_exp(values[i] - top)
        scale = scale_of(top, thread_sum(values), slots)
        for i in range(count):
            values[i] *= scale
        store(out, start(row, out_pitch), col, length, values)

    return Kernel(kernel, config.threads, min_arch=80, pdl=pdl)


def launch(kernel: Kernel, grid: int, x: View, out: View) -> Launch:
    return kernel.over(grid, x, out, *x.shape, operands.pitch(x), operands.pitch(out))


def fitted(x: View, out: View, pdl: bool) -> Launch:
    rows, cols = operands.matrices(x=x, out=out)
    config = rowwise.tiling(x, out, target_vectors=2, max_vectors=8)
    if cols > config.tile_width:
        return launch(two_passes(config, pdl), config.grid(rows), x, out)
    # No-allocate loads do not suit `many` rows: L2 evicts their lines in favour of written ones,
    # and then writes back less evenly.
    config = config._replace(streaming=not (config.many or pdl))
    return launch(in_registers(config, pdl), config.grid(rows), x, out)


@launcher
def three_pass(x: Array, out: Array, stream: Stream = None) -> Launch:
    """A block reads its row three times: for the maximum, for the sum, and to write the result."""
    rows, _ = operands.matrices(x=x, out=out)
    return launch(three_passes(threads=256), rows, x, out)


@launcher
def online(x: Array, out: Array, stream: Stream = None) -> Launch:
    """Finds the maximum and the sum in one pass, 16 bytes at a time: one read fewer."""
    rows, _ = operands.matrices(x=x, out=out)
    config = Tiling(threads_per_row=256, vectors_per_thread=1, width=operands.width(x, out))
    return launch(two_passes(config, pdl=False), rows, x, out)


@launcher
def tuned(x: Array, out: Array, stream: Stream = None) -> Launch:
    """Keeps the row in registers: one read, one exp an element, and one barrier."""
    return fitted(x, out, pdl=False)


@launcher
def tuned_pdl(x: Array, out: Array, stream: Stream = None) -> Launch:
    """The tuned kernel, started while the launch before it ends."""
    return fitted(x, out, pdl=True)


def example_arguments(rows: int, cols: int) -> dict[str, View]:
    return {"x": placeholder(rows, cols), "out": placeholder(rows, cols)}


variants = [
    *planned_variants(example_arguments, three_pass, online, tuned, tuned_pdl),
    traffic.copies,
]
