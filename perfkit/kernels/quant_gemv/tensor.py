"""The tuned kernel: a warp multiplies a tile of 16 rows by 256 weights on the int8 tensor cores.

`mma` (m16n8k32) multiplies by eight columns, and a GEMV has one. So column g of B takes the 32
activations of sub-block g, and is zero elsewhere. The result then holds each row's dot product with
each sub-block separately, as the sub-blocks' scales require, and no element of it is wasted.

Lane 4g + t supplies rows g and g + 8 of A, and column g of B. It gets four dot products: number i
is that of row g + 8 (i // 2) with sub-block 2t + i % 2. `tiles` describes the weights' layout.
"""

import functools
from typing import NamedTuple

from perfkit.driver.views import View
from perfkit.kernels.parts import operands, split_k
from perfkit.kernels.parts.split_k import SplitKGroup
from perfkit.kernels.parts.variants import planned_variant
from perfkit.kernels.quant_gemv import problems, tiles
from perfkit.kernels.quant_gemv.formats import SUPER_BLOCK, Format, repacker, super_blocks_in
from perfkit.kernels.quant_gemv.tiles import SUB_SCALE_WORDS, SUPER_SCALE_WORDS, VECTOR_WORDS
from perfkit.lang import (
    Array,
    DeviceFunction,
    Floats,
    Kernel,
    Launch,
    LocalArray,
    Pointer,
    Stream,
    Words,
    cuda,
    device_function,
    f32,
    i32,
    launcher,
    ptx,
    specialized,
)
from perfkit.spec.variant import Variant

LOW_NIBBLES = 0x0F0F0F0F
HIGH_NIBBLES = ~LOW_NIBBLES
# Each is an int32 of four equal signed bytes.
BYTES_OF_MINUS_32 = 0xE0E0E0E0 - 2**32
BYTES_OF_MINUS_128 = 0x80808080 - 2**32

# An SM's registers hold this many warps of the kernel with hardly a spill.
WARPS_PER_SM = 32
WARPS_PER_SM_RAGGED = 24
WARPS_PER_SM_SEVERAL_COLUMNS = 20

# These are the activations' codes, scales and sums.
Activations = tuple[Pointer, Pointer, Pointer]


class Schedule(NamedTuple):
    """How the warps of a split-K group cover k.

    single_tile: each warp has exactly one weight tile, so the kernel needs no loop.
    ragged: k ends inside the last weight tile.
    """

    group: SplitKGroup
    single_tile: bool
    ragged: bool

    def __str__(self) -> str:
        parts = [str(self.group)]
        if self.single_tile:
            parts.append("single tile")
        if self.ragged:
            parts.append("ragged")
        return ", ".join(parts)


@functools.cache
def tile_loader(form: Format) -> DeviceFunction:
    """The function loads a lane's part of a weight tile into `weights`.

    That is a vector for each bit of a code, two words of `sub_scales`, and the `super_scales`.
    """
    vectors = form.bits
    super_words = SUPER_SCALE_WORDS[form.bits]
    tile_words = tiles.tile_words(form)
    sub_at = 4 * vectors
    super_at = sub_at + 2

    @device_function
    def load(weights: LocalArray, packed: Pointer, tile: int, lane: int) -> None:
        first = tile * tile_words
        g = lane >> 2
        scales = first + VECTOR_WORDS * vectors
        weights[sub_at], weights[sub_at + 1] = ptx.ld_nc_v2_b32(packed, scales + 2 * lane, True)
        if super_words == 2:
            both = ptx.ld_nc_v2_b32(packed, scales + SUB_SCALE_WORDS + 2 * g, True)
            weights[super_at], weights[super_at + 1] = both
        elif super_words == 1:
            weights[super_at] = ptx.ld_nc_b32(packed, scales + SUB_SCALE_WORDS + g, True)
        for j in range(vectors):
            vector = ptx.ld_nc_v4_b32(packed, first + VECTOR_WORDS * j + 4 * lane, True)
            weights[4 * j], weights[4 * j + 1], weights[4 * j + 2], weights[4 * j + 3] = vector

    return load


@functools.cache
def activation_loader(form: Format, m: int, ragged: bool) -> DeviceFunction:
    """The function loads what lane 4g + t needs of each column's activations, for one weight tile.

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
        for c in range(m):
            for i in range(2):
                word = 8 * (c * sub_blocks + sub_block) + 4 * i + (lane & 3)
                x[2 * c + i] = ptx.ld_b32(codes, word, not ragged or sub_block < sub_blocks)
                if ragged:  # Only q8_0 can be ragged, and it needs no sums.
                    index = c * sub_blocks + pair + i
                    x_scales[4 * c + i] = ptx.ld_f32(scales, index, pair + i < sub_blocks, 0)
            if not ragged:
                x_scales[4 * c], x_scales[4 * c + 1] = ptx.ld_v2_f32(scales, c * sub_blocks + pair)
            if has_minima:
                both = ptx.ld_v2_f32(sums, c * sub_blocks + pair)
                x_scales[4 * c + 2], x_scales[4 * c + 3] = both

    return load


@functools.cache
def a_fragment(form: Format) -> DeviceFunction:
    """The function unpacks register i of the A fragment, for one half of sub-blocks 2j and 2j + 1.

    The second halves stay in the high bits of their bytes, so they are 2^(8 - bits) too large.
    """
    extra = form.bits - 4
    above_low_nibble = 0x10101010 * (2**extra - 1) if extra < 4 else 0
    below_high_nibble = above_low_nibble >> extra
    sharing = 4 // max(extra, 1)  # This many vectors of nibbles share one vector of extra bits.

    @device_function
    def register(weights: LocalArray, half: int, j: int, i: int) -> int:
        if extra == 4:
            return weights[16 * half + 4 * j + i]
        nibbles = i32(weights[4 * j + i] & (HIGH_NIBBLES if half else LOW_NIBBLES))
        if extra == 0:
            return nibbles
        bits = weights[16 + 4 * (j // sharing) + i]
        bits = ptx.rotate_right(bits, 2 * extra * (j % sharing))
        return i32(nibbles | bits & (below_high_nibble if half else above_low_nibble))

    return register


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
def half_product(form: Format, m: int, half: int) -> DeviceFunction:
    """The function multiplies one half of every sub-block into `dots`, four for each column.

    The second half adds to the first, which it scales up to match its own codes. For q6_k each half
    starts afresh, because it has a scale of its own.
    """
    register = a_fragment(form)
    scale_up = 2 ** (8 - form.bits)
    is_q6_k = form.bits == 6
    mma = ptx.mma_s8 if form.bits == 8 else ptx.mma_u8
    # q6_k subtracts 32 from each code. In the second half that is scaled up, as the codes are.
    offset = BYTES_OF_MINUS_128 if half else BYTES_OF_MINUS_32

    @device_function
    def product(dots: LocalArray, weights: LocalArray, x: LocalArray, g: int) -> None:
        for c in range(m):
            if is_q6_k:  # The dot products start as the offset times the sums of the activations.
                x_word = x[2 * c + half]
                start = ptx.mma_s8(offset, offset, 0, 0, x_word, 0, 0, 0, 0, 0)
                dots[4 * c], dots[4 * c + 1], dots[4 * c + 2], dots[4 * c + 3] = start
            else:
                for i in range(4):
                    dots[4 * c + i] = dots[4 * c + i] * scale_up if half else 0
        for j in range(4):
            a0, a1 = register(weights, half, j, 0), register(weights, half, j, 1)
            a2, a3 = register(weights, half, j, 2), register(weights, half, j, 3)
            for c in range(m):
                x_word = x[2 * c + half]
                i = 4 * c
                # b0 meets the 16 weights from sub-block 2j, and b1 those from sub-block 2j + 1.
                b0 = x_word if g == 2 * j else i32(0)
                b1 = x_word if g == 2 * j + 1 else i32(0)
                new = mma(a0, a1, a2, a3, b0, b1, dots[i], dots[i + 1], dots[i + 2], dots[i + 3])
                dots[i], dots[i + 1], dots[i + 2], dots[i + 3] = new

    return product


@functools.cache
def tile_product(form: Format, m: int) -> DeviceFunction:
    """The function adds a weight tile's products to a lane's accumulators: two for each column."""
    first_halves = half_product(form, m, half=0)
    second_halves = half_product(form, m, half=1)
    decode_scales = scale_decoder(form)
    scale_per_half = form.bits == 6
    has_minima = form.has_minima
    dot_count = 4 * m

    @device_function
    def product(
        accumulators: LocalArray, weights: LocalArray, x: LocalArray, x_scales: LocalArray, g: int
    ) -> None:
        dots = cuda.local.array(dot_count, i32)
        first_halves(dots, weights, x, g)
        if scale_per_half:
            for i in range(dot_count):
                scale = decode_scales(weights, i & 3)[0] * x_scales[4 * (i >> 2) + (i & 1)]
                accumulators[i >> 1] = ptx.fma(scale, f32(dots[i]), accumulators[i >> 1])
        second_halves(dots, weights, x, g)
        for i in range(dot_count):
            first, second = decode_scales(weights, i & 3)
            at = 4 * (i >> 2) + (i & 1)
            scale = (second if scale_per_half else first) * x_scales[at]
            accumulators[i >> 1] = ptx.fma(scale, f32(dots[i]), accumulators[i >> 1])
            if has_minima:  # This subtracts the minimum times the sum of the activations.
                accumulators[i >> 1] = ptx.fma(-second, x_scales[at + 2], accumulators[i >> 1])

    return product


@functools.cache
def output_tile_product(form: Format, m: int, schedule: Schedule, pdl: bool) -> DeviceFunction:
    """The function is the whole GEMV for one output tile: the main loop and the epilogue.

    A warp holds one weight tile at a time, because more warps hide the latency better than double
    buffering does.
    """
    group, single_tile, ragged = schedule
    locate, init_cluster, epilogue = split_k.group_functions(group, m)
    load_tile = tile_loader(form)
    load_x = activation_loader(form, m, ragged)
    multiply = tile_product(form, m)
    warps = group.total_warps
    weight_words = 4 * form.bits + 4
    x_words = 2 * m
    x_scale_count = 4 * m
    accumulator_count = 2 * m

    @device_function
    def product(
        packed: Pointer, activations: Activations, out: Pointer, n: int, k: int, pitch: int
    ) -> None:
        weights = cuda.local.array(weight_words, i32)
        x = cuda.local.array(x_words, i32)
        x_scales = cuda.local.array(x_scale_count, f32)
        accumulators = cuda.local.array(accumulator_count, f32)
        output_tile, k_tile = locate()
        lane = ptx.thread() & 31
        sub_blocks = 8 * warps if single_tile else k >> 5
        k_tiles = (sub_blocks + 7) >> 3
        for i in range(accumulator_count):
            accumulators[i] = 0
        if pdl:
            ptx.griddepcontrol_launch_dependents()
        # A warp that has no tile loads the last one, and never uses it.
        first_tile = output_tile * k_tiles + (k_tile if single_tile else min(k_tile, k_tiles - 1))
        load_tile(weights, packed, first_tile, lane)
        init_cluster()
        if pdl:  # The weights are in flight. Earlier launches may still write any other array.
            ptx.griddepcontrol_wait()
        while single_tile or k_tile < k_tiles:
            load_x(x, x_scales, activations, k_tile, sub_blocks, lane)
            multiply(accumulators, weights, x, x_scales, i32(lane >> 2))
            k_tile += warps
            if single_tile or k_tile >= k_tiles:
                break
            load_tile(weights, packed, output_tile * k_tiles + k_tile, lane)
        epilogue(accumulators, out, n, pitch)

    return product


@specialized
def quant_gemv_tensor_cores(form: Format, m: int, schedule: Schedule, pdl: bool) -> Kernel:
    product = output_tile_product(form, m, schedule, pdl)

    def kernel(
        packed: Words,
        codes: Words,
        scales: Floats,
        sums: Floats,
        out: Floats,
        n: int,
        k: int,
        pitch: int,
    ) -> None:
        product(packed, (codes, scales, sums), out, n, k, pitch)

    return split_k.kernel(kernel, schedule.group, m, pdl)


def choose(form: Format, n: int, k: int, m: int, pdl: bool, clusters: bool = True) -> Schedule:
    k_tiles = super_blocks_in(k)
    ragged = k % SUPER_BLOCK != 0
    if m > 1:
        looping = WARPS_PER_SM_SEVERAL_COLUMNS
    elif ragged:
        looping = WARPS_PER_SM_RAGGED
    else:
        looping = WARPS_PER_SM
    # With no loop, the formats that have no extra bits to unpack fit fully at any m.
    loop_free = WARPS_PER_SM if form.bits in (4, 8) and not ragged else looping
    cluster = split_k.choose_cluster(n, k_tiles, m, pdl) if clusters else 1
    group = split_k.choose_group(
        n, k_tiles, cluster, warps_per_sm=looping, single_tile_warps_per_sm=loop_free
    )
    return Schedule(group, single_tile=group.total_warps == k_tiles and not ragged, ragged=ragged)


PDL_RULE = (
    "It loads its weights while earlier launches still run. So a launch without PDL, or a "
    "synchronisation, must lie between it and whatever writes the weights."
)


def variant(form: Format, name: str, about: str, pdl: bool) -> Variant:
    packed_shape = functools.partial(tiles.packed_shape, form)

    @launcher
    def launch(
        tiles: Array, codes: Array, scales: Array, sums: Array, out: Array, stream: Stream = None
    ) -> Launch:
        n, k, m = problems.checked_sizes(form, codes, scales, sums, out)
        problems.check_packed("tiles", tiles, packed_shape(n, k))
        schedule = choose(form, n, k, m, pdl)
        kernel = quant_gemv_tensor_cores(form, m, schedule, pdl)
        arguments = tiles, codes, scales, sums, out, n, k, operands.pitch(out)
        return kernel.over(schedule.group.grid(n), *arguments)

    def example_arguments(n: int, k: int, m: int = 1) -> dict[str, View]:
        return problems.example_arguments(n, k, m, tiles=packed_shape(n, k))

    launch.__doc__ = about
    return planned_variant(
        launch,
        example_arguments,
        name=name,
        about=about,
        pdl=pdl,
        prepare=repacker("tiles", tiles.pack, form),
    )


def variants(form: Format) -> list[Variant]:
    about = "Tiles of 16 rows go straight from coalesced loads into the int8 tensor cores."
    return [
        variant(form, "tuned", about, pdl=False),
        variant(form, "tuned_pdl", f"The same kernel, with PDL. {PDL_RULE}", pdl=True),
    ]
