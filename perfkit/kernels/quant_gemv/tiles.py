"""The tuned kernel's layout: weight tiles of 16 rows by one super-block, in the order of its loads.

As in the fragments of `mma`, lane 4g + t owns rows g and g + 8. Every part of a tile is stored lane
after lane, so that each load of a warp is coalesced. A tile loses no bit of GGUF's, and holds:

- Four vectors of 16 bytes for each lane. Vector j is the A fragment for sub-blocks 2j and 2j + 1,
  and its word i belongs to row g + 8 (i % 2) and sub-block 2j + i // 2. The low nibbles are weights
  4t to 4t + 3 of the sub-block's first half, and the high nibbles those of its second half.
  For q8_0 there are eight vectors, and the last four hold the second halves.
- One more vector for each bit of a code beyond four. Rotated right, its bits lie just above the low
  nibble and just below the high one. A high nibble holds the top four bits of its code, so a mask
  with no shift yields that code times 2^(8 - bits).
- Eight bytes for each lane: the `sub_scales` of sub-blocks 2t and 2t + 1, for each of its rows.
- For each g, the `super_scales` of its two rows.
"""

import numpy as np

from perfkit.kernels.parts.split_k import TILE_ROWS
from perfkit.kernels.quant_gemv.formats import Format, aligned_super_blocks, fields, super_blocks_in
from perfkit.lang import ceil_div

# A warp's vectors take this many words, and its `sub_scales` this many.
VECTOR_WORDS = 4 * 32
SUB_SCALE_WORDS = 2 * 32
# For each width of code, the `super_scales` of two rows take this many words.
SUPER_SCALE_WORDS = {4: 2, 5: 2, 6: 1, 8: 0}


def tile_words(form: Format) -> int:
    return VECTOR_WORDS * form.bits + SUB_SCALE_WORDS + 8 * SUPER_SCALE_WORDS[form.bits]


def packed_shape(form: Format, n: int, k: int) -> tuple[int, int, int]:
    return ceil_div(n, TILE_ROWS), super_blocks_in(k), 4 * tile_words(form)


def pack(form: Format, weights: np.ndarray) -> np.ndarray:
    """Returns GGUF rows as [output tile, super-block, byte]. Rows past the end are zeros."""
    padding = [(0, -len(weights) % TILE_ROWS), (0, 0), (0, 0)]
    blocks = np.pad(aligned_super_blocks(form, weights), padding)
    codes, sub_scales, super_scales = fields(form, blocks)
    output_tiles = len(blocks) // TILE_ROWS
    k_tiles = blocks.shape[1]
    # The leading axes are the output tile, row g or g + 8, g, and the super-block.
    lead = output_tiles, 2, 8, k_tiles
    # A word is four codes. The axes after those are j, sub-block 2j or 2j + 1, its half, and t.
    words = np.ascontiguousarray(codes).view(np.uint32).reshape(*lead, 4, 2, 2, 4)
    # Each half gets the axes output tile, super-block, j, g, t, sub-block, and row.
    first, second = np.ascontiguousarray(words.transpose(6, 0, 3, 4, 2, 7, 5, 1))
    parts = [first, second] if form.bits == 8 else _split_bits(first, second, form.bits - 4)
    parts.append(sub_scales.reshape(*lead, 4, 4).transpose(0, 3, 2, 4, 1, 5))
    parts.append(super_scales.reshape(*lead, super_scales.shape[-1]).transpose(0, 3, 2, 1, 4))
    flat = [np.ascontiguousarray(p).reshape(output_tiles, k_tiles, -1) for p in parts if p.size]
    return np.concatenate([part.view(np.uint8) for part in flat], axis=2)


def _split_bits(first: np.ndarray, second: np.ndarray, extra: int) -> list[np.ndarray]:
    """Packs two halves' codes of 4 + `extra` bits into vectors of nibbles and of extra bits."""
    nibbles = first & 0x0F0F0F0F | second << (4 - extra) & 0xF0F0F0F0
    if not extra:
        return [nibbles]
    mask = 0x01010101 * (2**extra - 1)
    bits = first & mask << 4 | (second & mask) << (4 - extra)
    # 4 // extra vectors share one vector of extra bits. Each is rotated left into unused bits.
    bits = bits.reshape(*bits.shape[:2], extra, 4 // extra, -1)
    rotations = (2 * extra * np.arange(4 // extra, dtype=np.uint32))[:, None]
    rotated = bits << rotations | bits >> (32 - rotations & 31)
    return [nibbles, np.bitwise_or.reduce(rotated, axis=3)]
