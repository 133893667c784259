"""Multiplies a weight tile by one column of activations.

`mma` (m16n8k32) multiplies by eight columns. So column g of B takes the 32 activations of sub-block
g, and is zero elsewhere. The result then holds each row's dot product with each sub-block
separately, as the sub-blocks' scales require, and no element of it is wasted.

Lane 4g + t supplies column g of B. It gets four dot products: number i is that of row
g + 8 (i // 2) with sub-block 2t + i % 2.
"""

import functools

from perfkit.kernels.quant_gemv.formats import Format
from perfkit.kernels.quant_gemv.fragments import Activations, half_product, offset_product
from perfkit.lang import DeviceFunction, LocalArray, cuda, device_function, f32, i32, ptx


@functools.cache
def activation_loader(form: Format, ragged: bool) -> DeviceFunction:
    """The function loads what lane 4g + t needs of the activations, for one weight tile.

    `x` gets two words: codes 4t to 4t + 3 of each half of sub-block g.
    `x_scales` gets four floats: the scales of sub-blocks 2t and 2t + 1, and then their sums.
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
        sub_block = 8 * k_tile + (lane >> 2)
        pair = 8 * k_tile + 2 * (lane & 3)
        for i in range(2):
            word = 8 * sub_block + 4 * i + (lane & 3)
            x[i] = ptx.ld_b32(codes, word, not ragged or sub_block < sub_blocks)
            if ragged:  # Only q8_0 can be ragged, and it needs no sums.
                x_scales[i] = ptx.ld_f32(scales, pair + i, pair + i < sub_blocks, 0)
        if not ragged:
            x_scales[0], x_scales[1] = ptx.ld_v2_f32(scales, pair)
        if has_minima:
            x_scales[2], x_scales[3] = ptx.ld_v2_f32(sums, pair)

    return load


@functools.cache
def scale_decoder(form: Format) -> DeviceFunction:
    """The function returns the weights' scale and minimum for a lane's dot product i.

    For q6_k it returns the scales of the sub-block's two halves.
    """
    bits = form.bits
    sub_at = 4 * bits
    super_at = sub_at + 2
    scale_down = 1 / 2 ** (8 - bits)  # This undoes the factor that `a_fragment` leaves.

    @device_function
    def decode(weights: LocalArray, i: int) -> tuple[float, float]:
        word = weights[sub_at + (i >> 1)]
        row, sub_block = i >> 1, i & 1
        if bits == 8:
            return ptx.unpack_f16x2(word)[sub_block], f32(0)
        first = f32(ptx.signed_byte(word, 2 * sub_block))
        second = f32(ptx.signed_byte(word, 2 * sub_block + 1))
        if bits == 6:
            d = ptx.unpack_f16x2(weights[super_at])[row]
            return d * first, d * f32(scale_down) * second
        d, dmin = ptx.unpack_f16x2(weights[super_at + row])
        return d * f32(scale_down) * first, dmin * second

    return decode


@functools.cache
def tile_product(form: Format) -> DeviceFunction:
    """The function adds a weight tile's products to a lane's accumulators, one for each row.

    The two halves have sums of their own, so that few instructions wait for the last load.
    """
    start_first, start_second = offset_product(form, half=0), offset_product(form, half=1)
    add_first, add_second = half_product(form, half=0), half_product(form, half=1)
    decode_scales = scale_decoder(form)
    scale_up = 2 ** (8 - form.bits)  # This brings the first halves to the second ones' scale.
    scale_per_half = form.bits == 6
    has_minima = form.has_minima

    @device_function
    def product(
        accumulators: LocalArray, weights: LocalArray, x: LocalArray, x_scales: LocalArray, g: int
    ) -> None:
        firsts, seconds = cuda.local.array(4, i32), cuda.local.array(4, i32)
        if has_minima:  # This subtracts each minimum times the sum of its activations.
            for i in range(4):
                minimum, x_sum = decode_scales(weights, i)[1], x_scales[2 + (i & 1)]
                accumulators[i >> 1] = ptx.fma(-minimum, x_sum, accumulators[i >> 1])
        start_first(firsts, x[0], 0)
        start_second(seconds, x[1], 0)
        for j in range(4):
            even, odd = g == 2 * j, g == 2 * j + 1
            add_first(firsts, weights, j, x[0] if even else i32(0), x[0] if odd else i32(0))
            add_second(seconds, weights, j, x[1] if even else i32(0), x[1] if odd else i32(0))
        for i in range(4):
            scale, second_scale = decode_scales(weights, i)
            x_scale, total = x_scales[i & 1], accumulators[i >> 1]
            if scale_per_half:
                total = ptx.fma(second_scale * x_scale, f32(seconds[i]), total)
            dot = firsts[i] if scale_per_half else i32(firsts[i] * scale_up + seconds[i])
            accumulators[i >> 1] = ptx.fma(scale * x_scale, f32(dot), total)

    return product
