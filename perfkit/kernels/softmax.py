"""The softmax along the last dimension: out = exp(x - max(x)) / sum(exp(x - max(x))).

three_pass  A block reads its row three times: for the maximum, for the sum, and to write.
online      One pass finds both the maximum and the sum (online softmax), 16 bytes at a time.
tuned       The row stays in registers, so it is read once. Several blocks share a long one.
tuned_pdl   The tuned kernel starts while the previous launch ends.
moves_only  This probe copies the matrix, and computes nothing.
"""

import math
from functools import partial

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import (
    across_blocks,
    edge_cases,
    launch_rule,
    operands,
    row_kernels,
    rowwise,
    tiling,
    traffic,
    typed,
)
from perfkit.kernels.parts.fast_math import fast_exp
from perfkit.kernels.parts.rowwise import Cursor, Row
from perfkit.kernels.parts.tiling import Tiling
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import (
    Array,
    Bytes,
    DeviceFunction,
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

# This replaces a maximum of -inf, so that a masked part of a row gives exp(-inf) = 0 and not NaN.
LOWEST = float(np.finfo(np.float32).min)


def inputs(
    rng: np.random.Generator, rows: int, cols: int, dtype: str = "float32"
) -> dict[str, np.ndarray]:
    return {"x": operands.normal(rng, (rows, cols), dtype)}


def reference(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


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
def three_passes(dtype: str, threads: int) -> Kernel:
    """A block owns a row, and thread t its columns t, t + threads and so on."""
    row_max = reductions.block_reduce("max", threads)
    row_sum = reductions.block_reduce("sum", threads)
    load = typed.element_load(dtype)
    store = typed.element_store(dtype)

    def kernel(x: Bytes, out: Bytes, cols: int, x_pitch: int, out_pitch: int) -> None:
        maxima = cuda.shared.array(32, f32, alignment=16)
        sums = cuda.shared.array(32, f32, alignment=16)
        source, target = ptx.block() * x_pitch, ptx.block() * out_pitch
        top, total = f32(LOWEST), f32(0)
        for col in range(ptx.thread(), cols, threads):
            top = ptx.maximum(top, load(x, source + col))
        top = row_max(top, maxima)
        for col in range(ptx.thread(), cols, threads):
            total += ptx.exp(load(x, source + col) - top)
        total = row_sum(total, sums)
        for col in range(ptx.thread(), cols, threads):
            store(out, target + col, ptx.exp(load(x, source + col) - top) / total)

    return Kernel(kernel, threads, min_arch=typed.min_arch(dtype))


def row_scale(config: Tiling) -> DeviceFunction:
    """Reduces the warps' sums, each taken relative to its warp's maximum, with a single barrier.

    The device function takes the warp's maximum `top` and the thread's sum of exp(x - top). It
    returns the factor that turns exp(x - top) into the softmax. `slots` is 64 floats.
    """
    blocks = config.blocks_per_row
    warps = max(config.threads_per_row // blocks // 32, 1)
    few = warps <= reductions.FEW_WARPS
    warp_sum = reductions.warp_reduce("sum", config.threads_per_row, radix_4=few)
    sum_of_warps = reductions.warp_reduce("sum", warps, radix_4=few)
    sum_of_blocks = reductions.warp_reduce("sum", blocks)
    max_of_few = reductions.thread_reduce("max", warps)
    _, exchange, parts, received = across_blocks.all_gather(config)

    @device_function
    def within_warp(
        top: float, total: float, slots: SharedArray, target: Row, cursor: Cursor
    ) -> float:
        return ptx.reciprocal(warp_sum(total))

    @device_function
    def block_sum(top: float, total: float, slots: SharedArray) -> tuple[float, float]:
        """Returns the block's maximum, and its sum relative to that."""
        whole = warp_sum(total)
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
        return highest, whole

    @device_function
    def within_block(
        top: float, total: float, slots: SharedArray, target: Row, cursor: Cursor
    ) -> float:
        highest, whole = block_sum(top, total, slots)
        return fast_exp(top - highest) * ptx.reciprocal(whole)

    @device_function
    def across_all_blocks(
        top: float, total: float, slots: SharedArray, target: Row, cursor: Cursor
    ) -> float:
        highest, whole = block_sum(top, total, slots)
        exchange(highest, whole, target, cursor)
        for part in range(parts):
            highest = ptx.maximum(highest, received(0, part))
        highest, whole = ptx.redux_max_f32(highest), f32(0)
        for part in range(parts):
            whole = ptx.fma(received(1, part), fast_exp(received(0, part) - highest), whole)
        whole = sum_of_blocks(whole)
        return fast_exp(top - highest) * ptx.reciprocal(whole)

    if blocks > 1:
        return across_all_blocks
    return within_block if warps > 1 else within_warp


@specialized
def online_softmax(config: Tiling, pdl: bool) -> Kernel:
    """The first pass keeps a running maximum, and rescales the running sum when that rises.

    The second pass runs backwards. It starts with the tile that is still in registers, so a row of
    one tile is read only once, and goes on to those that a cache is likeliest to hold.
    """
    count = config.values_per_thread
    tile_width = config.tile_width
    one_tile = config.one_tile
    load = rowwise.access(config, -math.inf).load
    _, _, _, load_own, store = rowwise.access(config, -math.inf, own_share=True)
    own_share_first = rowwise.own_share_first(config)
    scale_of = row_scale(config)
    warp_max = reductions.warp_reduce("max", config.threads_per_row)
    thread_max = reductions.thread_reduce("max", count)
    thread_sum = reductions.thread_reduce("sum", count)

    @device_function
    def softmax(source: Row, target: Row, cursor: Cursor, extras: tuple[()]) -> None:
        values, slots = cuda.local.array(count, f32), cuda.shared.array(64, f32, alignment=16)
        top, total, done = f32(LOWEST), f32(0), 0
        while True:
            load(values, source, cursor, done)
            before = top
            top = warp_max(ptx.maximum(thread_max(values), top))
            for i in range(count):
                values[i] = fast_exp(values[i] - top)
            part = thread_sum(values)
            total = part if one_tile else ptx.fma(total, fast_exp(before - top), part)
            if one_tile or done + tile_width >= cursor[2]:
                break
            done += tile_width
        own_share_first(values)
        scale = scale_of(top, total, slots, target, cursor)
        while True:
            for i in range(count):
                values[i] *= scale
            store(target, cursor, done, values)
            if one_tile or done == 0:
                break
            done -= tile_width
            load_own(values, source, cursor, done)
            for i in range(count):
                values[i] = fast_exp(values[i] - top)

    run = row_kernels.over_rows(config, softmax, pdl)

    def kernel(
        x: Bytes, out: Bytes, rows: int, cols: int, x_pitch: int, out_pitch: int, at_once: int
    ) -> None:
        run(x, out, (rows, cols, x_pitch, out_pitch, at_once), ())

    return row_kernels.kernel(kernel, config, pdl)


def launches(x: View, out: View, config: Tiling, pdl: bool = False) -> list[Launch]:
    return row_kernels.launches(partial(online_softmax, pdl=pdl), config, x, out)


def fitted(x: View, out: View, pdl: bool) -> list[Launch]:
    x, out = operands.rows(x=x, out=out)
    return launches(x, out, launch_rule.for_rewriting(x, out, pdl=pdl), pdl)


@launcher
def three_pass(x: Array, out: Array, stream: Stream = None) -> list[Launch]:
    """A block reads its row three times: for the maximum, for the sum, and to write the result."""
    x, out = operands.rows(x=x, out=out)
    rows, cols = x.shape
    kernel = three_passes(x.dtype.name, threads=256)
    return [kernel.over(rows, x, out, cols, operands.pitch(x), operands.pitch(out))]


@launcher
def online(x: Array, out: Array, stream: Stream = None) -> list[Launch]:
    """Finds the maximum and the sum in one pass, 16 bytes at a time: one read fewer."""
    x, out = operands.rows(x=x, out=out)
    return launches(x, out, tiling.plain(x, tiling.widest_layout(x, out)))


@launcher
def tuned(x: Array, out: Array, stream: Stream = None) -> list[Launch]:
    """Keeps the row in registers: one read, one exp an element, and one barrier."""
    return fitted(x, out, pdl=False)


@launcher
def tuned_pdl(x: Array, out: Array, stream: Stream = None) -> list[Launch]:
    """The tuned kernel, started while the launch before it ends."""
    return fitted(x, out, pdl=True)


def example_arguments(rows: int, cols: int, dtype: str = "float32") -> dict[str, View]:
    return dict.fromkeys(("x", "out"), placeholder(rows, cols, dtype=dtype))


variants = [
    *planned_variants(example_arguments, three_pass, online, tuned, tuned_pdl),
    traffic.copies,
]
