"""Multiplies a weight tile by two to four columns of activations, with as many `mma`s as for one.

Each `mma` covers sub-blocks 2j and 2j + 1. Columns 2c and 2c + 1 of B take those two sub-blocks of
activation column c, and are zero elsewhere. Lane 4g + t then gets four dot products with activation
column t: number i is that of row g + 8 (i // 2) with sub-block 2j + i % 2.

With fewer than four columns, the spare lanes repeat the last one.
"""

import functools

from perfkit.kernels.quant_gemv.formats import Format
from perfkit.kernels.quant_gemv.fragments import Activations, half_product, offset_product
from perfkit.lang import DeviceFunction, LocalArray, cuda, device_function, f32, i32, ptx

# These are the bits of a float32 that TF32 keeps, as an int32.
TF32_BITS = 0xFFFFE000 - 2**32


@functools.cache
def activation_loader(form: Format, m: int, ragged: bool) -> DeviceFunction:
    """The function loads what lane 4g + t needs of the activations, for one weight tile.

    `x` gets eight words of column g // 2: for each j, codes 4t to 4t + 3 of each half of sub-block
    2j + g % 2. `x_scales` gets the eight scales of column t, and then the sums of sub-blocks 2t and
    2t + 1 of column g // 2.
    """
    has_minima = form.has_minima

    @device_function
    def load(
        x: LocalArray,
        x_scales: LocalArray,
        activations: Activations,
        k_tile: int,
        sub_blocks: int,
        lane: int,
    ) -> None:
        codes, scales, sums = activations
        g, t = lane >> 2, lane & 3
        # These are the tile's first sub-block in the column that the lane supplies, and in its own.
        supplied = min(g >> 1, m - 1) * sub_blocks + 8 * k_tile
        own = min(t, m - 1) * sub_blocks + 8 * k_tile
        remaining = sub_blocks - 8 * k_tile
        first_word = 8 * (supplied + (g & 1)) + t
        for j in range(4):
            inside = not ragged or 2 * j + (g & 1) < remaining
            for i in range(2):
                x[2 * j + i] = ptx.ld_b32(codes, first_word + 16 * j + 4 * i, inside)
            if ragged:  # Only q8_0 can be ragged, and it needs no sums.
                for i in range(2):
                    at = 2 * j + i
                    x_scales[at] = ptx.ld_f32(scales, own + at, at < remaining, 0)
            else:
                x_scales[2 * j], x_scales[2 * j + 1] = ptx.ld_v2_f32(scales, own + 2 * j)
        if has_minima:
            x_scales[8], x_scales[9] = ptx.ld_v2_f32(sums, supplied + 2 * t)

    return load


@functools.cache
def minima_subtractor(form: Format) -> DeviceFunction:
    """The function subtracts each sub-block's minimum times the sum of its activations.

    That is one `mma` in TF32, which holds the six-bit minima exactly. Even columns of B take the
    leading 11 bits of each sum, and odd ones the next 11.
    """
    sub_at = 4 * form.bits
    super_at = sub_at + 2

    @device_function
    def minimum(word: int, sub_block: int) -> int:
        return ptx.as_word(f32(ptx.signed_byte(word, 2 * sub_block + 1)))

    @device_function
    def part_of(x_sum: float, g: int) -> int:
        leading = i32(ptx.as_word(x_sum) & TF32_BITS)
        return ptx.as_word(x_sum - ptx.as_float(leading)) if g & 1 else leading

    @device_function
    def subtract(
        accumulators: LocalArray, weights: LocalArray, x_scales: LocalArray, g: int
    ) -> None:
        a0, a1 = minimum(weights[sub_at], 0), minimum(weights[sub_at + 1], 0)
        a2, a3 = minimum(weights[sub_at], 1), minimum(weights[sub_at + 1], 1)
        b0, b1 = part_of(x_scales[8], g), part_of(x_scales[9], g)
        parts = ptx.mma_tf32(a0, a1, a2, a3, b0, b1, f32(0), f32(0), f32(0), f32(0))
        for row in range(2):
            dmin = ptx.unpack_f16x2(weights[super_at + row])[1]
            total = parts[2 * row] + parts[2 * row + 1]
            accumulators[row] = ptx.fma(-dmin, total, accumulators[row])

    return subtract


@functools.cache
def sub_block_scaler(form: Format) -> DeviceFunction:
    """The function returns a dot product times its sub-block's scale, given the halves' sums.

    `word` has the `sub_scales` of two sub-blocks. `dp4a` picks a byte out of it, because the pipe
    that does shifts and masks is the busiest.
    """
    bits = form.bits
    scale_up = 2 ** (8 - bits)  # This brings the first halves to the second ones' scale.

    @device_function
    def scaled(first: int, second: int, word: int, sub_block: int) -> float:
        if bits == 8:
            return f32(i32(first + second)) * ptx.unpack_f16x2(word)[sub_block]
        if bits == 6:
            first_scale = ptx.dp4a(word, scale_up << 16 * sub_block, 0)
            second_scale = ptx.signed_byte(word, 2 * sub_block + 1)
            return f32(i32(first * first_scale + second * second_scale))
        return f32(i32((first * scale_up + second) * ptx.dp4a(word, 1 << 16 * sub_block, 0)))

    return scaled


@functools.cache
def tile_product(form: Format) -> DeviceFunction:
    """The function adds a weight tile's products to a lane's accumulators, one for each row."""
    start_first, start_second = offset_product(form, half=0), offset_product(form, half=1)
    add_first, add_second = half_product(form, half=0), half_product(form, half=1)
    subtract_minima = minima_subtractor(form)
    scaled = sub_block_scaler(form)
    bits, has_minima = form.bits, form.has_minima
    sub_at = 4 * bits
    super_at = sub_at + 2
    scale_down = 1 / 2 ** (8 - bits)  # This undoes the factor that `a_fragment` leaves.

    @device_function
    def super_scale(weights: LocalArray, row: int) -> float:
        if bits == 8:
            return f32(1)
        if bits == 6:
            return ptx.unpack_f16x2(weights[super_at])[row] * f32(scale_down)
        return ptx.unpack_f16x2(weights[super_at + row])[0] * f32(scale_down)

    @device_function
    def product(
        accumulators: LocalArray, weights: LocalArray, x: LocalArray, x_scales: LocalArray, g: int
    ) -> None:
        firsts, seconds = cuda.local.array(4, i32), cuda.local.array(4, i32)
        totals = cuda.local.array(2, f32)
        totals[0], totals[1] = 0, 0
        if has_minima:
            subtract_minima(accumulators, weights, x_scales, g)
        for j in range(4):
            b0, b1 = (i32(0), x[2 * j]) if g & 1 else (x[2 * j], i32(0))
            start_first(firsts, b0, b1)
            add_first(firsts, weights, j, b0, b1)
            b0, b1 = (i32(0), x[2 * j + 1]) if g & 1 else (x[2 * j + 1], i32(0))
            start_second(seconds, b0, b1)
            add_second(seconds, weights, j, b0, b1)
            for row in range(2):
                word = ptx.shfl_in_quad(weights[sub_at + row], j)  # Lane 4g + j has these scales.
                for i in range(2):
                    dot = scaled(firsts[2 * row + i], seconds[2 * row + i], word, i)
                    totals[row] = ptx.fma(dot, x_scales[2 * j + i], totals[row])
        for row in range(2):
            accumulators[row] = ptx.fma(super_scale(weights, row), totals[row], accumulators[row])

    return product
