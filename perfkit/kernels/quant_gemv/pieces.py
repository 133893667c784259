"""How a lane of the plain kernels decodes its piece of an aligned unit.

A unit has 32 words of low bits. A piece is `words` of them, from word `at`, and holds two runs of
4 x `words` weights, in its low and its high nibbles. For q8_0 the second run lies 128 weights on.
"""

import functools
from typing import Any

from perfkit.kernels.quant_gemv.formats import Format
from perfkit.lang import cuda, device_function, f32, i32, ptx

NIBBLES = 0x0F0F0F0F


@functools.cache
def word_loader(words: int) -> Any:
    """Loads 4 bytes or 16 into `held`, from place `to` on."""

    @device_function
    def load(held: Any, to: int, source: Any, index: int, inside: bool) -> None:
        if words == 1:
            held[to] = ptx.ld_b32(source, index, inside)
        else:
            a, b, c, d = ptx.ld_v4_b32(source, index, inside)
            held[to], held[to + 1], held[to + 2], held[to + 3] = a, b, c, d

    return load


@functools.cache
def run_starts(form: Format) -> Any:
    """Gives the places in the unit, in words of four weights, of a piece's two runs."""
    group = {4: 8, 5: 8, 6: 16, 8: 32}[form.bits]

    @device_function
    def starts(at: int) -> tuple[int, int]:
        low = at + (at & -group)
        return low, low + group

    return starts


@functools.cache
def decoder(form: Format, words: int) -> Any:
    """decode(codes, units, first, at) fills `codes` with both runs, a byte a weight.

    It gives the runs' scales, and then what is to be taken off each of their weights.
    """
    return {4: _with_minima, 5: _with_minima, 6: _six_bits, 8: _eight_bits}[form.bits](form, words)


def _with_minima(form: Format, words: int) -> Any:
    load, fifth = word_loader(words), form.bits == 5
    nibbles_at = 12 if fifth else 4

    @device_function
    def decode(codes: Any, units: Any, first: int, at: int) -> tuple[float, float, float, float]:
        head, high = cuda.local.array(4, i32), cuda.local.array(words, i32)
        for word in range(0, 4, words):
            load(head, word, units, first + word, True)
        load(codes, 0, units, first + nibbles_at + at, True)
        if fifth:
            load(high, 0, units, first + 4 + (at & 7), True)
        pair = i32(at >> 3)
        for word in range(words):
            codes[word], codes[words + word] = codes[word] & NIBBLES, codes[word] >> 4 & NIBBLES
            if fifth:
                bits = ptx.rotate_right(high[word], 2 * pair)
                codes[word] |= bits << 4 & 0x10101010
                codes[words + word] |= bits << 3 & 0x10101010
        # Both runs' 6-bit fields at once. Those of the last four runs lie in two places each.
        shift = (pair & 1) * 16
        scales, minima, rest = i32(head[1] >> shift), i32(head[2] >> shift), i32(head[3] >> shift)
        if pair >= 2:
            scales = i32(rest & 0x0F0F | scales >> 2 & 0x3030)
            minima = i32(rest >> 4 & 0x0F0F | minima >> 2 & 0x3030)
        d, dmin = ptx.unpack_f16x2(head[0])
        return (
            d * f32(i32(scales & 63)),
            d * f32(i32(scales >> 8 & 63)),
            dmin * f32(i32(minima & 63)),
            dmin * f32(i32(minima >> 8 & 63)),
        )

    return decode


def _six_bits(form: Format, words: int) -> Any:
    load = word_loader(words)

    @device_function
    def decode(codes: Any, units: Any, first: int, at: int) -> tuple[float, float, float, float]:
        high, half = cuda.local.array(words, i32), at >> 4
        load(codes, 0, units, first + at, True)
        load(high, 0, units, first + 32 + 8 * half + (at & 7), True)
        low_scales = ptx.ld_b32(units, first + 48 + 2 * half, True)
        high_scales = ptx.ld_b32(units, first + 49 + 2 * half, True)
        d, _ = ptx.unpack_f16x2(ptx.ld_b32(units, first + 52, True))
        for word in range(words):
            bits, low = ptx.rotate_right(high[word], at >> 2 & 2), codes[word]
            codes[word] = ptx.subtract_32_from_bytes(low & NIBBLES | bits << 4 & 0x30303030)
            codes[words + word] = ptx.subtract_32_from_bytes(low >> 4 & NIBBLES | bits & 0x30303030)
        byte = at >> 2 & 3
        low_scale = f32(ptx.signed_byte(low_scales, byte))
        return d * low_scale, d * f32(ptx.signed_byte(high_scales, byte)), f32(0), f32(0)

    return decode


def _eight_bits(form: Format, words: int) -> Any:
    load = word_loader(words)

    @device_function
    def decode(codes: Any, units: Any, first: int, at: int) -> tuple[float, float, float, float]:
        load(codes, 0, units, first + 4 + at, True)
        load(codes, words, units, first + 36 + at, True)
        low = ptx.unpack_f16x2(ptx.ld_b32(units, first + (at >> 4), True))
        high = ptx.unpack_f16x2(ptx.ld_b32(units, first + 2 + (at >> 4), True))
        odd = at & 8 != 0
        return low[1] if odd else low[0], high[1] if odd else high[0], f32(0), f32(0)

    return decode
