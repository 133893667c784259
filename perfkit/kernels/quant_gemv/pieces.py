"""How a thread of the plain kernel decodes its piece of an aligned super-block.

A super-block has 32 words of nibbles. A thread's piece is `words` of them, from word `at` on. Their
low nibbles belong to 4 x `words` consecutive weights, the piece's low half. Their high nibbles
belong to as many weights further on, its high half. For q8_0 the halves are words 128 bytes apart.
"""

import functools

from perfkit.kernels.quant_gemv.formats import Format
from perfkit.lang import DeviceFunction, LocalArray, Pointer, cuda, device_function, f32, i32, ptx

LOW_NIBBLES = 0x0F0F0F0F
# For each width of code, a piece's high half lies this many weights after its low half.
HALF_DISTANCE = {4: 32, 5: 32, 6: 64, 8: 128}

# A decoder returns the scales of the low and the high half, and then their minima.
ScalesAndMinima = tuple[float, float, float, float]


@functools.cache
def word_loader(words: int) -> DeviceFunction:
    """The function loads one word or four into `registers`, from index `to` on."""

    @device_function
    def load(registers: LocalArray, to: int, source: Pointer, index: int, inside: bool) -> None:
        if words == 1:
            registers[to] = ptx.ld_b32(source, index, inside)
        else:
            a, b, c, d = ptx.ld_v4_b32(source, index, inside)
            registers[to], registers[to + 1], registers[to + 2], registers[to + 3] = a, b, c, d

    return load


@functools.cache
def half_starts(form: Format) -> DeviceFunction:
    """The function returns where a piece's halves start, in words of four activations."""
    distance = HALF_DISTANCE[form.bits] // 4

    @device_function
    def starts(at: int) -> tuple[int, int]:
        low = at + (at & -distance)  # This skips the high halves of the earlier groups of words.
        return low, low + distance

    return starts


@functools.cache
def decoder(form: Format, words: int) -> DeviceFunction:
    """Returns decode(codes, blocks, first, at), for the super-block that starts at word `first`.

    It fills `codes` with the low half and then the high one, a byte for each weight, and returns
    `ScalesAndMinima`. A weight is scale * code - minimum.
    """
    if form.has_minima:
        return _q4_k_or_q5_k(form, words)
    return _q6_k(words) if form.bits == 6 else _q8_0(words)


def _q4_k_or_q5_k(form: Format, words: int) -> DeviceFunction:
    """Word 0 holds d and dmin, and words 1 to 3 the scales. q5_k has fifth bits in 4 to 11."""
    load = word_loader(words)
    has_fifth_bit = form.bits == 5
    nibbles_at = 12 if has_fifth_bit else 4

    @device_function
    def decode(codes: LocalArray, blocks: Pointer, first: int, at: int) -> ScalesAndMinima:
        header = cuda.local.array(4, i32)
        fifth_bits = cuda.local.array(words, i32)
        for word in range(0, 4, words):
            load(header, word, blocks, first + word, True)
        load(codes, 0, blocks, first + nibbles_at + at, True)
        if has_fifth_bit:
            load(fifth_bits, 0, blocks, first + 4 + (at & 7), True)
        pair = i32(at >> 3)  # The halves lie in sub-blocks 2 * pair and 2 * pair + 1.
        for word in range(words):
            low, high = codes[word] & LOW_NIBBLES, codes[word] >> 4 & LOW_NIBBLES
            codes[word], codes[words + word] = low, high
            if has_fifth_bit:  # Bit s of each byte belongs to sub-block s.
                bits = ptx.rotate_right(fifth_bits[word], 2 * pair)
                codes[word] |= bits << 4 & 0x10101010
                codes[words + word] |= bits << 3 & 0x10101010
        # Both sub-blocks' 6-bit fields are unpacked together, a byte each. `formats.fields`
        # explains how those of the last four sub-blocks are split between two words.
        shift = (pair & 1) * 16
        scales, minima = i32(header[1] >> shift), i32(header[2] >> shift)
        low_bits = i32(header[3] >> shift)
        if pair >= 2:
            scales = i32(low_bits & 0x0F0F | scales >> 2 & 0x3030)
            minima = i32(low_bits >> 4 & 0x0F0F | minima >> 2 & 0x3030)
        d, dmin = ptx.unpack_f16x2(header[0])
        return (
            d * f32(i32(scales & 63)),
            d * f32(i32(scales >> 8 & 63)),
            dmin * f32(i32(minima & 63)),
            dmin * f32(i32(minima >> 8 & 63)),
        )

    return decode


def _q6_k(words: int) -> DeviceFunction:
    """Words 0 to 31 hold nibbles, 32 to 47 high bit pairs, 48 to 51 the scales, and 52 holds d."""
    load = word_loader(words)

    @device_function
    def decode(codes: LocalArray, blocks: Pointer, first: int, at: int) -> ScalesAndMinima:
        bit_pairs = cuda.local.array(words, i32)
        group = at >> 4  # Each field has the first 128 weights' part, and then the others'.
        load(codes, 0, blocks, first + at, True)
        load(bit_pairs, 0, blocks, first + 32 + 8 * group + (at & 7), True)
        low_scales = ptx.ld_b32(blocks, first + 48 + 2 * group, True)
        high_scales = ptx.ld_b32(blocks, first + 49 + 2 * group, True)
        d, _ = ptx.unpack_f16x2(ptx.ld_b32(blocks, first + 52, True))
        for word in range(words):
            # This puts the low half's pair into bits 0 and 1, and the high half's into 4 and 5.
            bits = ptx.rotate_right(bit_pairs[word], at >> 2 & 2)
            nibbles = codes[word]
            codes[word] = ptx.subtract_32_from_bytes(nibbles & LOW_NIBBLES | bits << 4 & 0x30303030)
            high = nibbles >> 4 & LOW_NIBBLES | bits & 0x30303030
            codes[words + word] = ptx.subtract_32_from_bytes(high)
        byte = at >> 2 & 3
        low_scale = f32(ptx.signed_byte(low_scales, byte))
        return d * low_scale, d * f32(ptx.signed_byte(high_scales, byte)), f32(0), f32(0)

    return decode


def _q8_0(words: int) -> DeviceFunction:
    """Words 0 to 3 hold the eight float16 scales, and words 4 to 67 the codes."""
    load = word_loader(words)

    @device_function
    def decode(codes: LocalArray, blocks: Pointer, first: int, at: int) -> ScalesAndMinima:
        load(codes, 0, blocks, first + 4 + at, True)
        load(codes, words, blocks, first + 36 + at, True)
        low = ptx.unpack_f16x2(ptx.ld_b32(blocks, first + (at >> 4), True))
        high = ptx.unpack_f16x2(ptx.ld_b32(blocks, first + 2 + (at >> 4), True))
        odd = at & 8 != 0  # An odd sub-block has the second scale of its word.
        return low[1] if odd else low[0], high[1] if odd else high[0], f32(0), f32(0)

    return decode
