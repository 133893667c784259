"""The tuned kernel's layout: tiles of 16 rows by 256 weights, in the order of its loads.

Lane 4g + t owns rows g and g + 8. Every part of a tile is lane after lane, so that each load of a
warp is one contiguous run. A tile holds, with nothing lost:

- Four chunks of 16 bytes a lane. Chunk j is the A operand of `mma` for runs 2j and 2j + 1: weights
  4t to 4t + 3 of a run in the low nibbles, and the four that lie 16 further on in the high ones.
  For q8_0 there are eight chunks, and the second four hold what the high nibbles would.
- A chunk for each bit beyond four. Rotated right, its bits lie just above the low nibble and just
  below the high one. So the high nibble holds a code's top four bits, and yields it scaled up.
- Eight bytes a lane: the two bytes of each of its rows' runs 2t and 2t + 1.
- For each g, the float16 scales of its two rows.
"""

import numpy as np

from perfkit.kernels.parts.split_k import ROWS
from perfkit.kernels.quant_gemv.formats import Format, aligned_units, fields, units_in


def half_words(form: Format) -> int:
    """The words of float16 scales for each pair of rows."""
    return {4: 2, 5: 2, 6: 1, 8: 0}[form.bits]


def tile_words(form: Format) -> int:
    return 128 * form.bits + 64 + 8 * half_words(form)


def packed_shape(form: Format, n: int, k: int) -> tuple[int, int, int]:
    return -(-n // ROWS), units_in(k), 4 * tile_words(form)


def pack(form: Format, weights: np.ndarray) -> np.ndarray:
    """GGUF rows as [tile row, unit, byte]. Spare rows are zeros."""
    units = np.pad(aligned_units(form, weights), [(0, -len(weights) % ROWS), (0, 0), (0, 0)])
    codes, runs, halves = fields(form, units)
    lead = len(units) // ROWS, 2, 8, units.shape[1]  # tile row, upper or lower rows, g, unit
    # A word is four weights. Its place in the unit is (j, run of the pair, half of the run, t).
    words = np.ascontiguousarray(codes).view(np.uint32).reshape(*lead, 4, 2, 2, 4)
    first, second = np.ascontiguousarray(words.transpose(6, 0, 3, 4, 2, 7, 5, 1))
    parts = [first, second] if form.bits == 8 else _split_bits(first, second, form.bits - 4)
    parts.append(runs.reshape(*lead, 4, 4).transpose(0, 3, 2, 4, 1, 5))
    parts.append(halves.reshape(*lead, halves.shape[-1]).transpose(0, 3, 2, 1, 4))
    flat = [np.ascontiguousarray(part).reshape(lead[0], lead[3], -1) for part in parts if part.size]
    return np.concatenate([part.view(np.uint8) for part in flat], axis=2)


def _split_bits(first: np.ndarray, second: np.ndarray, extra: int) -> list[np.ndarray]:
    nibbles = first & 0x0F0F0F0F | second << (4 - extra) & 0xF0F0F0F0
    if not extra:
        return [nibbles]
    mask = 0x01010101 * (2**extra - 1)
    bits = first & mask << 4 | (second & mask) << (4 - extra)
    bits = bits.reshape(*bits.shape[:2], extra, 4 // extra, -1)
    turns = (2 * extra * np.arange(4 // extra, dtype=np.uint32))[:, None]
    return [nibbles, np.bitwise_or.reduce(bits << turns | bits >> (32 - turns & 31), axis=3)]
