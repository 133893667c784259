"""Primitives on words of two bfloat16, the low one first, and their tensor cores (sm_80)."""

from typing import Any

import numpy as np

from perfkit.device import simulator
from perfkit.device.inline import device_function, instruction
from perfkit.device.ptx import f32, i32
from perfkit.device.views import BFLOAT16


def _floats(*words: int) -> np.ndarray:
    return np.array(words, i32).view(BFLOAT16).astype(np.float64)


@instruction("cvt.rn.bf16x2.f32 $0, $2, $1;", "r", "ff", pure=True)
def pair(low: float, high: float) -> int:
    return np.array([low, high], f32).astype(BFLOAT16).view(i32)[0]


# A nibble under the exponent of 128 reads as 128 more than itself, and taking off 136 is exact.
@instruction(
    "{.reg .b32 v, one, less; mov.b32 one, 0x3f803f80; mov.b32 less, 0xc308c308;"
    " shr.b32 v, $1, $2; lop3.b32 v, v, 0x000f000f, 0x43004300, 0xea;"
    " fma.rn.bf16x2 v, v, one, less; fma.rn.bf16x2 $0, v, $3, $4;}",
    "r",
    "rrrr",
    pure=True,
)
def scaled_nibbles(word: int, shift: int, scales: int, middles: int) -> int:
    """scale * (nibble - 8) + middle, for the nibbles `shift` bits into each half of the word."""
    nibbles = np.array([int(word) >> shift & 15, int(word) >> shift + 16 & 15])
    return pair(*((nibbles - 8) * _floats(scales) + _floats(middles)))


@instruction(
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
    " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
    "ffff",
    "rrrrrrffff",
)
def mma(
    a0: int, a1: int, a2: int, a3: int, b0: int, b1: int, c0: float, c1: float, c2: float, c3: float
) -> tuple[float, ...]:
    """C + A @ B for a warp, with A 16 x 16. The words lie as for `ptx_integer.mma_signed`."""
    lane, words = simulator.exchange((a0, a1, a2, a3, b0, b1))
    g, t = divmod(lane, 4)

    def line(group: int, *which: int) -> np.ndarray:
        return _floats(*(words[4 * group + each][at] for at in which for each in range(4)))

    products = [line(g, row, row + 2) @ line(2 * t + col, 4, 5) for row in (0, 1) for col in (0, 1)]
    return tuple(f32(c + more) for c, more in zip((c0, c1, c2, c3), products, strict=True))


@device_function
def mma_into(sums: Any, at: int, a0: int, a1: int, a2: int, a3: int, b0: int, b1: int) -> None:
    """`mma`, on the four sums from `at` on."""
    sums[at], sums[at + 1], sums[at + 2], sums[at + 3] = mma(
        a0, a1, a2, a3, b0, b1, sums[at], sums[at + 1], sums[at + 2], sums[at + 3]
    )
