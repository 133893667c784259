"""Operations on values that are packed into 32-bit words, with the lowest value first."""

import numpy as np

from perfkit.dtypes import BFLOAT16
from perfkit.lang.primitives import instruction
from perfkit.lang.ptx.arithmetic import cvt_rni_s32
from perfkit.lang.ptx.elements import pack_pair, unpack_pair
from perfkit.lang.simulator import words_as
from perfkit.lang.types import f32, i32


@instruction("mov.b32 $0, $1;", "f", "r", pure=True)
def as_float(word: int) -> float:
    return words_as("f4", word)[0]


@instruction("mov.b32 $0, $1;", "r", "f", pure=True)
def as_word(x: float) -> int:
    return f32(x).view(i32)


@instruction("shf.r.wrap.b32 $0, $1, $1, $2;", "r", "rr", pure=True)
def rotate_right(word: int, count: int) -> int:
    bits, count = int(word) & 0xFFFFFFFF, int(count)
    return words_as("i4", bits >> count | bits << (32 - count))[0]


@instruction("bfe.s32 $0, $1, $2, $3;", "r", "rrr", pure=True)
def bfe_s32(word: int, first: int, count: int) -> int:
    return words_as("i4", int(word) << 32 - first - count)[0] >> 32 - count


@instruction(
    "{.reg .b32 s; mad.lo.s32 s, $2, 0x1111, 0x8880; prmt.b32 $0, $1, 0, s;}", "r", "rr", pure=True
)
def signed_byte(word: int, index: int) -> int:
    return i32(words_as("i1", word)[index])


@instruction("prmt.b32 $0, $1, $2, 0x4321;", "r", "rr", pure=True)
def shift_in_byte(word: int, byte: int) -> int:
    """Drops the lowest byte, and puts this one on top."""
    return words_as("i4", int(word) >> 8 & 0xFFFFFF | int(byte) << 24)[0]


@instruction(
    "{.reg .b32 a, b, c, d; prmt.b32 a, $4, $5, 0x5140; prmt.b32 b, $4, $5, 0x7362;"
    " prmt.b32 c, $6, $7, 0x5140; prmt.b32 d, $6, $7, 0x7362; prmt.b32 $0, a, c, 0x5410;"
    " prmt.b32 $1, a, c, 0x7632; prmt.b32 $2, b, d, 0x5410; prmt.b32 $3, b, d, 0x7632;}",
    "rrrr",
    "rrrr",
    pure=True,
)
def transposed_bytes(a: int, b: int, c: int, d: int) -> tuple[int, ...]:
    """Transposes 4 x 4 bytes: result i holds byte i of each argument."""
    return tuple(words_as("i1", a, b, c, d).reshape(4, 4).T.ravel().view(i32))


@instruction(
    "{.reg .b32 low; prmt.b32 low, $2, $3, 0x5410; prmt.b32 $1, $2, $3, 0x7632; mov.b32 $0, low;}",
    "rr",
    "rr",
    pure=True,
)
def transposed_halves(a: int, b: int) -> tuple[int, ...]:
    """Transposes 2 x 2 values of 16 bits: result i holds half i of each argument."""
    return tuple(words_as("i2", a, b).reshape(2, 2).T.ravel().view(i32))


@instruction(
    "{.reg .b32 v; cvt.rni.s32.f32 v, $1; add.s32 v, v, 0x808080; xor.b32 $0, v, 0x808080;}",
    "r",
    "f",
    pure=True,
)
def signed_digits(x: float) -> int:
    """The integer nearest to x, for |x| up to 2^30, as four signed digits in base 256."""
    return words_as("i4", int(cvt_rni_s32(x)) + 0x808080 ^ 0x808080)[0]


# Adding 96 to a byte under 64 cannot carry, and flipping its top bit then subtracts 128.
@instruction(
    "{.reg .b32 s; add.s32 s, $1, 0x60606060; xor.b32 $0, s, 0x80808080;}", "r", "r", pure=True
)
def subtract_32_from_bytes(word: int) -> int:
    """Subtracts 32 from each of four bytes, which must lie from 0 to 63."""
    return (words_as("i1", word) - 32).view(i32)[0]


@instruction("dp4a.s32.s32 $0, $1, $2, $3;", "r", "rrr", pure=True)
def dp4a(a: int, b: int, c: int) -> int:
    """c plus the dot product of two words of four signed bytes."""
    return i32(c + words_as("i1", a).astype(int) @ words_as("i1", b))


unpack_f16x2 = unpack_pair("float16")
cvt_bf16x2 = pack_pair("bfloat16")


# With the nibble as its fraction, the bfloat16 128 becomes 128 + nibble. Subtracting 136 is exact.
@instruction(
    "{.reg .b32 v, one, less; mov.b32 one, 0x3f803f80; mov.b32 less, 0xc308c308;"
    " shr.b32 v, $1, $2; lop3.b32 v, v, 0x000f000f, 0x43004300, 0xea;"
    " fma.rn.bf16x2 v, v, one, less; fma.rn.bf16x2 $0, v, $3, $4;}",
    "r",
    "rrrr",
    pure=True,
)
def dequantize_u4_bf16x2(word: int, shift: int, scales: int, middles: int) -> int:
    """scale * (nibble - 8) + middle, for the nibbles `shift` bits into each half of the word."""
    nibbles = np.array([int(word) >> shift & 15, int(word) >> shift + 16 & 15])
    scale = words_as(BFLOAT16, scales).astype(np.float64)
    middle = words_as(BFLOAT16, middles).astype(np.float64)
    return cvt_bf16x2(*((nibbles - 8) * scale + middle))
