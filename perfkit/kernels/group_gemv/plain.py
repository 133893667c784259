"""The two plain kernels, which decode a word of codes at a time and multiply in float32."""

import functools
from typing import Any

from perfkit.driver.views import View
from perfkit.kernels.group_gemv import problems
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import (
    Floats,
    Kernel,
    Launch,
    Words,
    ceil_div,
    cuda,
    device_function,
    f32,
    launcher,
    ptx,
    reductions,
    specialized,
)
from perfkit.spec.variant import Variant

ROW_THREADS, TILE_THREADS = 64, 256
TILE_ROWS = TILE_THREADS // 32
# The columns of x that a block holds in shared memory at a time.
SPAN = 2048


@functools.cache
def word_product(bits: int, group: int) -> Any:
    """The product of word `at` of the whole matrix with x[first], x[first + step] and so on."""
    each = 32 // bits
    shift = (group // each).bit_length() - 1

    @device_function
    def product(weights: Any, at: int, x: Any, first: int, step: int) -> float:
        codes, scales, zeros = weights
        word, zero, total = codes[at], zeros[at >> shift], f32(0)
        for i in range(each):
            code = f32(ptx.bfe_s32(word, i * bits, bits))
            total = ptx.fma(code - zero, x[first + i * step], total)
        return scales[at >> shift] * total

    return product


@specialized
def thread_per_row(bits: int, group: int) -> Kernel:
    product, each = word_product(bits, group), 32 // bits

    def kernel(
        codes: Words, scales: Floats, zeros: Floats, x: Floats, y: Floats, rows: int, words: int
    ) -> None:
        row, total = ptx.block() * ROW_THREADS + ptx.thread(), f32(0)
        if row < rows:
            for word in range(words):
                total += product((codes, scales, zeros), row * words + word, x, word * each, 1)
            y[row] = total

    return Kernel(kernel, ROW_THREADS)


@specialized
def warp_per_row(bits: int, group: int) -> Kernel:
    """Lane l takes words l, l + 32 and so on. x lies transposed, so lanes read adjacent banks."""
    product, warp_sum = word_product(bits, group), reductions.warp_reduce("sum", 32)
    each = 32 // bits
    span, step = SPAN // each, SPAN // each + 32 // each
    floats = each * step

    def kernel(
        codes: Words, scales: Floats, zeros: Floats, x: Floats, y: Floats, rows: int, words: int
    ) -> None:
        staged, total = cuda.shared.array(floats, f32), f32(0)
        lane, row = ptx.thread() & 31, ptx.block() * TILE_ROWS + (ptx.thread() >> 5)
        for first in range(0, words, span):
            count = min(span, words - first)
            for col in range(ptx.thread(), count * each, TILE_THREADS):
                staged[(col & each - 1) * step + col // each] = x[first * each + col]
            cuda.syncthreads()  # The span is whole.
            for word in range(lane, count if row < rows else 0, 32):
                at = row * words + first + word
                total += product((codes, scales, zeros), at, staged, word, step)
            cuda.syncthreads()  # All have read it, before any thread loads the next.
        total = warp_sum(total)
        if lane == 0 and row < rows:
            y[row] = total

    return Kernel(kernel, TILE_THREADS)


def variants(bits: int) -> list[Variant]:
    def plan(make: Any, per_block: int, *arrays: View) -> Launch:
        rows, cols, group = problems.checked_sizes(bits, *arrays)
        return make(bits, group).over(ceil_div(rows, per_block), *arrays, rows, cols * bits // 32)

    @launcher
    def row(codes: View, scales: View, zeros: View, x: View, y: View) -> Launch:
        """A thread for each row: no sharing, and a warp's loads lie a whole row apart."""
        return plan(thread_per_row, ROW_THREADS, codes, scales, zeros, x, y)

    @launcher
    def tiled(codes: View, scales: View, zeros: View, x: View, y: View) -> Launch:
        """A block for eight rows, which share x in shared memory. A warp's loads are adjacent."""
        return plan(warp_per_row, TILE_ROWS, codes, scales, zeros, x, y)

    return planned_variants(functools.partial(problems.example_arguments, bits), row, tiled)
