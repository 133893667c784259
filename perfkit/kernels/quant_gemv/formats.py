"""GGUF's quantised formats, on the host: random weights, aligned super-blocks, and their fields.

A super-block is 256 consecutive weights of a row, and has eight sub-blocks of 32. For the K-quants
it is one GGUF block. For q8_0 it is eight GGUF blocks. A weight's code is its quantised integer.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from perfkit.errors import UsageError
from perfkit.lang import ceil_div
from perfkit.threads import core_count, thread_map

SUPER_BLOCK = 256
# On smaller slices of a matrix the threads queue for the GIL, and larger ones leave the caches.
MIN_SLICE_BYTES = 1 << 19
MAX_SLICE_BYTES = 1 << 21


class Format(NamedTuple):
    """A GGUF block holds `block` weights in `block_bytes`, in this order:

    q4_k: d, dmin, 12 bytes of 6-bit scales and minima, 128 of nibbles. w = d·scale·code - dmin·min.
    q5_k: the same, with 32 bytes of fifth bits ahead of the nibbles.
    q6_k: 128 of nibbles, 64 of high bit pairs, 16 int8 scales, d. w = d·scale·(code - 32).
    q8_0: d, and 32 int8 codes. w = d·code.

    d and dmin are float16, and lie at the bytes `f16_offsets`. `aligned_bytes` is the size of a
    super-block once `aligned_super_blocks` has made it a multiple of 16.
    """

    name: str
    bits: int
    block: int
    block_bytes: int
    aligned_bytes: int
    f16_offsets: tuple[int, ...]

    def __str__(self) -> str:
        return self.name

    @property
    def has_minima(self) -> bool:
        return self.bits < 6

    def row_bytes(self, k: int) -> int:
        return k // self.block * self.block_bytes


FORMATS = {
    form.name: form
    for form in (
        Format("q4_k", bits=4, block=256, block_bytes=144, aligned_bytes=144, f16_offsets=(0, 2)),
        Format("q5_k", bits=5, block=256, block_bytes=176, aligned_bytes=176, f16_offsets=(0, 2)),
        Format("q6_k", bits=6, block=256, block_bytes=210, aligned_bytes=224, f16_offsets=(208,)),
        Format("q8_0", bits=8, block=32, block_bytes=34, aligned_bytes=272, f16_offsets=(0,)),
    )
}


def super_blocks_in(k: int) -> int:
    return ceil_div(k, SUPER_BLOCK)


def in_slices(fn: Callable[[np.ndarray], np.ndarray], matrix: np.ndarray) -> np.ndarray:
    """Applies `fn` to a matrix on all cores, a multiple of 16 rows at a time."""
    slice_bytes = min(max(matrix.nbytes // core_count(), MIN_SLICE_BYTES), MAX_SLICE_BYTES)
    rows = max(slice_bytes // max(matrix[:16].nbytes, 1), 1) * 16
    parts = thread_map(fn, [matrix[at : at + rows] for at in range(0, len(matrix), rows)])
    whole = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    places = np.split(whole, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
    thread_map(lambda at: np.copyto(places[at], parts[at]), range(len(parts)))
    return whole


@functools.cache
def repacker(
    name: str, repack: Callable[[Format, np.ndarray], np.ndarray], form: Format
) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """Makes a variant's `prepare`. It is cached, so that variants of one layout share buffers."""

    def prepare(weights: np.ndarray) -> dict[str, np.ndarray]:
        usable = isinstance(weights, np.ndarray) and weights.dtype == np.uint8 and weights.ndim == 2
        if not usable or not weights.size or weights.shape[1] % form.block_bytes:
            rows = f"uint8 rows of whole {form.block_bytes}-byte blocks"
            raise UsageError(f"{form} weights must be a NumPy array of {rows}.")
        return {name: in_slices(functools.partial(repack, form), weights)}

    return prepare


def random_weights(form: Format, rng: np.random.Generator, n: int, k: int) -> np.ndarray:
    """Returns GGUF rows of random bits, except that the float16 scales are near ±1e-3."""
    count = n * k // form.block
    words = rng.integers(0, 2**64, ceil_div(count * form.block_bytes, 8), np.uint64)
    blocks = words.view(np.uint16)[: count * form.block_bytes // 2].reshape(count, -1)
    for at in form.f16_offsets:  # Each keeps its sign and fraction, and gets the exponent -10.
        blocks[:, at // 2] = blocks[:, at // 2] & 0x83FF | 0x1400
    return blocks.view(np.uint8).reshape(n, -1)


def dequantized(form: Format, weights: np.ndarray) -> np.ndarray:
    """Returns GGUF rows as float32, by the gguf package's own decoder."""
    import gguf

    kind = gguf.GGMLQuantizationType[form.name.upper()]
    # gguf gets one long row, because its own steps of 16 rows are too short for threads.
    return gguf.dequantize(weights.reshape(1, -1), kind).reshape(len(weights), -1)


def aligned_super_blocks(form: Format, weights: np.ndarray) -> np.ndarray:
    """Returns GGUF rows as [row, super-block, byte], with each a multiple of 16 bytes.

    q6_k is padded. Eight q8_0 blocks become their eight scales and then their codes, and a row's
    last super-block is padded with zeros.
    """
    blocks = weights.reshape(len(weights), -1, form.block_bytes)
    if form.block_bytes == form.aligned_bytes:
        return blocks
    if form.block == SUPER_BLOCK:
        return np.pad(blocks, [(0, 0), (0, 0), (0, form.aligned_bytes - form.block_bytes)])
    padded = np.pad(blocks, [(0, 0), (0, -blocks.shape[1] % 8), (0, 0)])
    eights = padded.reshape(len(weights), -1, 8, form.block_bytes)
    scales = eights[..., :2].reshape(*eights.shape[:2], -1)
    codes = eights[..., 2:].reshape(*eights.shape[:2], -1)
    return np.concatenate([scales, codes], axis=2)


class Fields(NamedTuple):
    """The parts of each super-block, unpacked into bytes.

    codes: the 256 codes, in order.
    sub_scales: two bytes for each sub-block. They are its scale and minimum; for q6_k the scales of
        its two halves; and for q8_0 its float16 scale.
    super_scales: the float16 d and dmin. q6_k has only d, and q8_0 neither.
    """

    codes: np.ndarray
    sub_scales: np.ndarray
    super_scales: np.ndarray


def fields(form: Format, blocks: np.ndarray) -> Fields:
    """Unpacks what `aligned_super_blocks` returns."""
    lead = blocks.shape[:-1]

    def spread(packed: np.ndarray, groups: int, bits: int) -> np.ndarray:
        """GGUF fills the lowest bits of a whole group of bytes first, and then the next bits."""
        shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
        values = packed.reshape(*lead, groups, 1, -1) >> shifts & 2**bits - 1
        return values.reshape(*lead, SUPER_BLOCK)

    if form.bits == 8:
        return Fields(blocks[..., 16:], blocks[..., :16].reshape(*lead, 8, 2), blocks[..., :0])
    if form.bits == 6:
        codes = spread(blocks[..., :128], groups=2, bits=4)
        codes |= spread(blocks[..., 128:192], groups=2, bits=2) << 4
        return Fields(codes, blocks[..., 192:208].reshape(*lead, 8, 2), blocks[..., 208:210])
    codes = spread(blocks[..., -128:], groups=4, bits=4)
    if form.bits == 5:
        codes |= spread(blocks[..., 16:48], groups=1, bits=1) << 4
    # Sub-blocks 0 to 3 have their scales in the low six bits of `first`, and their minima in those
    # of `second`. Sub-blocks 4 to 7 have a nibble of `last`, under the two bits that are left over.
    first, second, last = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    scales = np.concatenate([first & 63, last & 15 | first >> 6 << 4], axis=-1)
    minima = np.concatenate([second & 63, last >> 4 | second >> 6 << 4], axis=-1)
    return Fields(codes, np.stack([scales, minima], axis=-1), blocks[..., :4])
