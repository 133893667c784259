"""The two plain kernels, which decode a word of codes at a time and multiply in float32."""

import functools
from collections.abc import Callable

from perfkit.driver.views import View
from perfkit.kernels.group_gemv import problems
from perfkit.kernels.parts import typed
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import (
    Array,
    Bytes,
    DeviceFunction,
    Floats,
    Kernel,
    Launch,
    Pointer,
    SharedArray,
    Stream,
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

# These are the block sizes of the variants `row` and `tiled`.
ROW_THREADS = 64
TILE_THREADS = 256
TILE_ROWS = TILE_THREADS // 32
# A block of `tiled` stages this many columns of x in shared memory at a time.
TILE_COLS = 2048

# These are the matrix's codes, scales and zeros.
Weights = tuple[Pointer, Pointer, Pointer]


@device_function
def staged_element(x: SharedArray, index: int) -> float:
    return x[index]


@functools.cache
def word_product(bits: int, group: int, load_x: DeviceFunction) -> DeviceFunction:
    """The function multiplies the matrix's word `at` by x[first], x[first + stride] and so on."""
    codes_per_word = 32 // bits
    group_shift = (group // codes_per_word).bit_length() - 1

    @device_function
    def product(
        weights: Weights, at: int, x: Pointer | SharedArray, first: int, stride: int
    ) -> float:
        codes, scales, zeros = weights
        word = codes[at]
        zero = zeros[at >> group_shift]
        total = f32(0)
        for i in range(codes_per_word):
            code = f32(ptx.bfe_s32(word, i * bits, bits))
            total = ptx.fma(code - zero, load_x(x, first + i * stride), total)
        return scales[at >> group_shift] * total

    return product


@specialized
def group_gemv_thread_per_row(bits: int, group: int, dtype: str) -> Kernel:
    product = word_product(bits, group, typed.element_load(dtype, read_only=True))
    store = typed.element_store(dtype)
    codes_per_word = 32 // bits

    def kernel(
        codes: Words, scales: Floats, zeros: Floats, x: Bytes, y: Bytes, rows: int, row_words: int
    ) -> None:
        row = ptx.block() * ROW_THREADS + ptx.thread()
        total = f32(0)
        if row < rows:
            for word in range(row_words):
                at = row * row_words + word
                total += product((codes, scales, zeros), at, x, word * codes_per_word, 1)
            store(y, row, total)

    return Kernel(kernel, ROW_THREADS, min_arch=typed.min_arch(dtype))


@specialized
def group_gemv_warp_per_row(bits: int, group: int, dtype: str) -> Kernel:
    """Lane l takes words l, l + 32 and so on of its warp's row.

    The block stages x transposed, as [code within its word, word], so lanes read adjacent banks.
    """
    product = word_product(bits, group, staged_element)
    load, store = typed.element_load(dtype), typed.element_store(dtype)
    warp_sum = reductions.warp_reduce("sum", 32)
    codes_per_word = 32 // bits
    tile_words = TILE_COLS // codes_per_word
    pitch = tile_words + 32 // codes_per_word  # The padding spreads the stores over all banks.
    staged_floats = codes_per_word * pitch

    def kernel(
        codes: Words, scales: Floats, zeros: Floats, x: Bytes, y: Bytes, rows: int, row_words: int
    ) -> None:
        staged = cuda.shared.array(staged_floats, f32)
        total = f32(0)
        lane = ptx.thread() & 31
        row = ptx.block() * TILE_ROWS + (ptx.thread() >> 5)
        for first in range(0, row_words, tile_words):
            count = min(tile_words, row_words - first)
            for col in range(ptx.thread(), count * codes_per_word, TILE_THREADS):
                value = load(x, first * codes_per_word + col)
                staged[(col & codes_per_word - 1) * pitch + col // codes_per_word] = value
            cuda.syncthreads()  # The whole tile of x is staged before any thread reads it.
            for word in range(lane, count if row < rows else 0, 32):
                at = row * row_words + first + word
                total += product((codes, scales, zeros), at, staged, word, pitch)
            cuda.syncthreads()  # Every thread has read the tile before any stages the next.
        total = warp_sum(total)
        if lane == 0 and row < rows:
            store(y, row, total)

    return Kernel(kernel, TILE_THREADS, min_arch=typed.min_arch(dtype))


def variants(bits: int) -> list[Variant]:
    def plan(make: Callable[..., Kernel], rows_per_block: int, *arrays: View) -> Launch:
        rows, cols, group = problems.checked_sizes(bits, *arrays)
        row_words = cols * bits // 32
        kernel = make(bits, group, arrays[-1].dtype.name)
        return kernel.over(ceil_div(rows, rows_per_block), *arrays, rows, row_words)

    @launcher
    def row(
        codes: Array, scales: Array, zeros: Array, x: Array, y: Array, stream: Stream = None
    ) -> Launch:
        """A thread takes a row. Nothing is shared, and a warp's loads lie a whole row apart."""
        return plan(group_gemv_thread_per_row, ROW_THREADS, codes, scales, zeros, x, y)

    @launcher
    def tiled(
        codes: Array, scales: Array, zeros: Array, x: Array, y: Array, stream: Stream = None
    ) -> Launch:
        """A warp takes a row, with coalesced loads. Eight warps share x in shared memory."""
        return plan(group_gemv_warp_per_row, TILE_ROWS, codes, scales, zeros, x, y)

    return planned_variants(functools.partial(problems.example_arguments, bits), row, tiled)
