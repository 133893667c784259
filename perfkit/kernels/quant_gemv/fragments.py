"""Loads a lane's part of a weight tile, and unpacks it into the A fragments of `mma`.

Lane 4g + t supplies rows g and g + 8. `tiles` describes the weights' layout.
"""

import functools
from typing import Any

from perfkit.kernels.quant_gemv import tiles
from perfkit.kernels.quant_gemv.formats import Format
from perfkit.kernels.quant_gemv.tiles import SUB_SCALE_WORDS, SUPER_SCALE_WORDS, VECTOR_WORDS
from perfkit.lang import DeviceFunction, LocalArray, Pointer, device_function, i32, ptx

LOW_NIBBLES = 0x0F0F0F0F
HIGH_NIBBLES = ~LOW_NIBBLES
# q6_k subtracts 32 from each code, and in a second half that is scaled up as the codes are. Each of
# these is an int32 of four equal signed bytes.
BYTES_OF_MINUS_32 = 0xE0E0E0E0 - 2**32
BYTES_OF_MINUS_128 = 0x80808080 - 2**32

# These are the activations' codes, scales and sums.
Activations = tuple[Pointer, Pointer, Pointer]


def _from_shared(load: DeviceFunction) -> DeviceFunction:
    """Gives a load from shared memory the parameters of a load from global memory."""

    @device_function
    def load_words(address: int, index: int, inside: bool) -> Any:
        return load(i32(address + 4 * index))

    return load_words


@functools.cache
def tile_loader(form: Format, staged: bool = False) -> DeviceFunction:
    """The function loads a lane's part of a weight tile into `weights`.

    That is a vector for each bit of a code, two words of `sub_scales`, and the `super_scales`. If
    the tiles are `staged` in shared memory, `packed` is their address there.
    """
    load1, load2, load4 = ptx.ld_nc_b32, ptx.ld_nc_v2_b32, ptx.ld_nc_v4_b32
    if staged:
        shared_loads = ptx.ld_shared_b32, ptx.ld_shared_v2_b32, ptx.ld_shared_v4_b32
        load1, load2, load4 = map(_from_shared, shared_loads)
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
        weights[sub_at], weights[sub_at + 1] = load2(packed, scales + 2 * lane, True)
        if super_words == 2:
            both = load2(packed, scales + SUB_SCALE_WORDS + 2 * g, True)
            weights[super_at], weights[super_at + 1] = both
        elif super_words == 1:
            weights[super_at] = load1(packed, scales + SUB_SCALE_WORDS + g, True)
        for j in range(vectors):
            vector = load4(packed, first + VECTOR_WORDS * j + 4 * lane, True)
            weights[4 * j], weights[4 * j + 1], weights[4 * j + 2], weights[4 * j + 3] = vector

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
def half_product(form: Format, half: int) -> DeviceFunction:
    """The function adds the product of that fragment with b0 and b1 to four `dots`.

    b0 meets the 16 weights from sub-block 2j, and b1 those from sub-block 2j + 1.
    """
    register = a_fragment(form)
    mma = ptx.mma_s8 if form.bits == 8 else ptx.mma_u8

    @device_function
    def product(dots: LocalArray, weights: LocalArray, j: int, b0: int, b1: int) -> None:
        a0, a1 = register(weights, half, j, 0), register(weights, half, j, 1)
        a2, a3 = register(weights, half, j, 2), register(weights, half, j, 3)
        new = mma(a0, a1, a2, a3, b0, b1, dots[0], dots[1], dots[2], dots[3])
        dots[0], dots[1], dots[2], dots[3] = new

    return product


@functools.cache
def offset_product(form: Format, half: int) -> DeviceFunction:
    """The function starts four `dots` as the codes' offset times b0 and b1. Only q6_k has one."""
    has_offset = form.bits == 6
    offset = BYTES_OF_MINUS_128 if half else BYTES_OF_MINUS_32

    @device_function
    def start(dots: LocalArray, b0: int, b1: int) -> None:
        if has_offset:
            new = ptx.mma_s8(offset, offset, offset, offset, b0, b1, 0, 0, 0, 0)
            dots[0], dots[1], dots[2], dots[3] = new
        else:
            dots[0], dots[1], dots[2], dots[3] = 0, 0, 0, 0

    return start
