"""The products whose epilogues do the norms, the quantising, the gate and the residual.

An RMS norm is split between two launches. The one that produces x quantises x times the norm's
gains, and stores the sum of x² for each 32 values. Codes do not depend on a common factor, so the
one that consumes them divides its product by the RMS afterwards.
"""

import functools

from perfkit.kernels import quantize_q8
from perfkit.kernels.decode_token.cluster_product import WEIGHT_WORDS, Product, product_functions
from perfkit.kernels.quant_gemv import pieces
from perfkit.kernels.quant_gemv.formats import SUPER_BLOCK, Format, super_blocks_in
from perfkit.kernels.quant_gemv.fragments import Activations
from perfkit.kernels.quantize_q8 import BLOCK
from perfkit.kernels.silu_gate import fast_silu
from perfkit.lang import (
    Bytes,
    DeviceFunction,
    Floats,
    Kernel,
    LocalArray,
    Pointer,
    Words,
    ceil_div,
    cuda,
    device_function,
    f32,
    i32,
    ptx,
    reductions,
    specialized,
)

warp_sum = reductions.warp_reduce("sum", 32, radix_4=True)
store_codes = quantize_q8.quantizer(1, fast=True)


@device_function
def quantize(value: float, activations: Activations, row: int) -> None:
    """A warp quantises the values of its 32 rows."""
    values = cuda.local.array(1, f32)
    values[0] = value
    store_codes(values, activations, row, True)


@device_function
def begin_norm(value: float, gain: float, squares: Pointer, out: Activations, row: int) -> None:
    total = warp_sum(value * value)
    quantize(value * gain, out, row)
    if row & (BLOCK - 1) == 0:
        squares[row >> 5] = total


@functools.cache
def normed_product(product: Product, width: int) -> DeviceFunction:
    """The function returns what `finish` does, divided by the RMS, and then the lane's row."""
    start, finish, place = product_functions(product)
    blocks = width // BLOCK
    per_lane = ceil_div(blocks, 32)

    @device_function
    def run(
        matrices: tuple[Pointer, ...], activations: Activations, squares: Pointer, eps: float
    ) -> tuple[float, float, int]:
        weights: LocalArray = cuda.local.array(WEIGHT_WORDS, i32)
        loaded = cuda.local.array(per_lane, f32)
        row, in_epilogue = place()
        start(weights, matrices)
        for j in range(per_lane):
            at = 32 * j + ptx.thread()
            loaded[j] = ptx.ld_f32(squares, at, in_epilogue and at < blocks, 0)
        first, second = finish(weights, activations)
        total = f32(0)
        for j in range(per_lane):
            total += loaded[j]
        factor = ptx.rsqrt(warp_sum(total) * f32(1 / width) + eps)
        return factor * first, factor * second, row

    return run


@specialized
def projection(product: Product, width: int) -> Kernel:
    """It computes q, k and v together, or the logits."""
    run = normed_product(product, width)
    rows = sum(product.rows)

    def kernel(
        first: Words,
        second: Words,
        third: Words,
        codes: Words,
        scales: Floats,
        sums: Floats,
        squares: Floats,
        out: Floats,
        eps: float,
    ) -> None:
        value, _, row = run((first, second, third), (codes, scales, sums), squares, eps)
        if row < rows:
            out[row] = value

    return product.kernel(kernel)


@specialized
def gate_and_up(product: Product, width: int) -> Kernel:
    run = normed_product(product, width)

    def kernel(
        gate_tiles: Words,
        up_tiles: Words,
        codes: Words,
        scales: Floats,
        sums: Floats,
        squares: Floats,
        out_codes: Bytes,
        out_scales: Floats,
        out_sums: Floats,
        eps: float,
    ) -> None:
        gate, up, row = run((gate_tiles, up_tiles, up_tiles), (codes, scales, sums), squares, eps)
        quantize(fast_silu(gate) * up, (out_codes, out_scales, out_sums), row)

    return product.kernel(kernel)


@specialized
def residual(product: Product) -> Kernel:
    """It adds its product to x, and begins the next norm."""
    start, finish, place = product_functions(product)

    def kernel(
        packed: Words,
        codes: Words,
        scales: Floats,
        sums: Floats,
        x: Floats,
        gains: Floats,
        squares: Floats,
        out_codes: Bytes,
        out_scales: Floats,
        out_sums: Floats,
    ) -> None:
        weights = cuda.local.array(WEIGHT_WORDS, i32)
        row, in_epilogue = place()
        if in_epilogue:
            ptx.prefetch_l2(gains, row)
        start(weights, (packed, packed, packed))
        old, gain = ptx.ld_f32(x, row, in_epilogue, 0), ptx.ld_f32(gains, row, in_epilogue, 0)
        new = old + finish(weights, (codes, scales, sums))[0]
        x[row] = new
        begin_norm(new, gain, squares, (out_codes, out_scales, out_sums), row)

    return product.kernel(kernel)


@specialized
def embedding(form: Format, width: int, begins_norm: bool) -> Kernel:
    """A block looks up one super-block of the token's row, and a thread one value.

    It is launched without PDL, so all that was queued before the token has ended when it starts.
    """
    decode = pieces.decoder(form, words=1)
    distance = pieces.HALF_DISTANCE[form.bits] // 4
    blocks_per_row, block_words = super_blocks_in(width), form.aligned_bytes // 4

    def kernel(
        table: Words,
        token: Words,
        x: Floats,
        gains: Floats,
        squares: Floats,
        out_codes: Bytes,
        out_scales: Floats,
        out_sums: Floats,
        vocabulary: int,
    ) -> None:
        codes = cuda.local.array(2, i32)
        row = ptx.block() * SUPER_BLOCK + ptx.thread()
        if row >= width:
            return
        gain = gains[row]
        first = (max(min(token[0], vocabulary - 1), 0) * blocks_per_row + ptx.block()) * block_words
        word = ptx.thread() >> 2
        is_high = word // distance & 1
        piece = word // (2 * distance) * distance + word % distance
        low_scale, high_scale, low_minimum, high_minimum = decode(codes, table, first, piece)
        code = f32(ptx.signed_byte(codes[1] if is_high else codes[0], ptx.thread() & 3))
        value = high_scale * code - high_minimum if is_high else low_scale * code - low_minimum
        x[row] = value
        if begins_norm:
            begin_norm(value, gain, squares, (out_codes, out_scales, out_sums), row)

    return Kernel(kernel, SUPER_BLOCK)
