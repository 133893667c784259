"""GGUF's block layouts, on the host: random blocks, their fields, and aligned units of 256."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from perfkit.errors import UsageError
from perfkit.threads import thread_map

UNIT = 256
# A slice of a matrix this large stays in a core's cache through NumPy's many passes over it.
SLICE_BYTES = 1 << 19


class Format(NamedTuple):
    """A block is `block` weights in `block_bytes`. `halves` are the offsets of its float16 scales.

    q4_k: d, dmin, 12 bytes of 6-bit scales and minima, 128 of nibbles. w = d·scale·code - dmin·min.
    q5_k: the same, with 32 bytes of fifth bits ahead of the nibbles.
    q6_k: 128 of nibbles, 64 of high bit pairs, 16 int8 scales, d. w = d·scale·(code - 32).
    q8_0: d, and 32 int8 codes. w = d·code.
    """

    name: str
    bits: int
    block: int
    block_bytes: int
    unit_bytes: int
    halves: tuple[int, ...]

    def __str__(self) -> str:
        return self.name

    def row_bytes(self, k: int) -> int:
        return k // self.block * self.block_bytes


FORMATS = {
    form.name: form
    for form in (
        Format("q4_k", 4, 256, 144, 144, (0, 2)),
        Format("q5_k", 5, 256, 176, 176, (0, 2)),
        Format("q6_k", 6, 256, 210, 224, (208,)),
        Format("q8_0", 8, 32, 34, 272, (0,)),
    )
}


def units_in(k: int) -> int:
    return -(-k // UNIT)


def in_slices(fn: Callable[[np.ndarray], np.ndarray], matrix: np.ndarray) -> np.ndarray:
    """`fn` of a matrix, worked out on all cores, a multiple of 16 rows at a time."""
    rows = max(SLICE_BYTES // max(matrix[:16].nbytes, 1), 1) * 16
    slices = [matrix[at : at + rows] for at in range(0, len(matrix), rows)]
    return np.concatenate(thread_map(fn, slices))


@functools.cache
def repacker(
    name: str, repack: Callable[[Format, np.ndarray], np.ndarray], form: Format
) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """A variant's `prepare`. There is one for each layout, so that its variants share buffers."""

    def prepare(weights: np.ndarray) -> dict[str, np.ndarray]:
        usable = isinstance(weights, np.ndarray) and weights.dtype == np.uint8 and weights.ndim == 2
        if not usable or not weights.size or weights.shape[1] % form.block_bytes:
            rows = f"uint8 rows of whole {form.block_bytes}-byte blocks"
            raise UsageError(f"{form} weights must be a NumPy array of {rows}.")
        return {name: in_slices(functools.partial(repack, form), weights)}

    return prepare


def random_weights(form: Format, rng: np.random.Generator, n: int, k: int) -> np.ndarray:
    """Random codes, packed scales and high bits, under float16 scales of both signs near 1e-3."""
    count = n * k // form.block
    words = rng.integers(0, 2**64, -(-count * form.block_bytes // 8), np.uint64)
    blocks = words.view(np.uint16)[: count * form.block_bytes // 2].reshape(count, -1)
    for at in form.halves:  # A random sign and fraction, times 2^-10.
        blocks[:, at // 2] = blocks[:, at // 2] & 0x83FF | 0x1400
    return blocks.view(np.uint8).reshape(n, -1)


def aligned_units(form: Format, weights: np.ndarray) -> np.ndarray:
    """GGUF rows as [row, unit, byte], with every unit a multiple of 16 bytes.

    q6_k is padded. Eight q8_0 blocks become their eight scales and then their codes, and a row's
    last unit is filled up with zeros.
    """
    blocks = weights.reshape(len(weights), -1, form.block_bytes)
    if form.block_bytes == form.unit_bytes:
        return blocks
    if form.block == UNIT:
        return np.pad(blocks, [(0, 0), (0, 0), (0, form.unit_bytes - form.block_bytes)])
    eights = np.pad(blocks, [(0, 0), (0, -blocks.shape[1] % 8), (0, 0)]).reshape(
        len(weights), -1, 8, 34
    )
    parts = [part.reshape(*eights.shape[:2], -1) for part in (eights[..., :2], eights[..., 2:])]
    return np.concatenate(parts, axis=2)


class Fields(NamedTuple):
    """Of each unit, as bytes: 256 codes in order, two bytes for each run of 32, and its halves.

    A run's two bytes are its scale and minimum; for q6_k the scales of its two halves; and for
    q8_0 its float16 scale.
    """

    codes: np.ndarray
    runs: np.ndarray
    halves: np.ndarray


def fields(form: Format, units: np.ndarray) -> Fields:
    lead = units.shape[:-1]

    def spread(packed: np.ndarray, groups: int, bits: int) -> np.ndarray:
        """GGUF fills a group of bytes with one run of values in the lowest bits, then the next."""
        shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
        return (packed.reshape(*lead, groups, 1, -1) >> shifts & 2**bits - 1).reshape(*lead, UNIT)

    if form.bits == 8:
        return Fields(units[..., 16:], units[..., :16].reshape(*lead, 8, 2), units[..., :0])
    if form.bits == 6:
        codes = spread(units[..., :128], 2, 4) | spread(units[..., 128:192], 2, 2) << 4
        return Fields(codes, units[..., 192:208].reshape(*lead, 8, 2), units[..., 208:210])
    codes = spread(units[..., -128:], 4, 4)
    if form.bits == 5:
        codes |= spread(units[..., 16:48], 1, 1) << 4
    first, second, last = units[..., 4:8], units[..., 8:12], units[..., 12:16]
    scales = np.concatenate([first & 63, last & 15 | first >> 6 << 4], axis=-1)
    minima = np.concatenate([second & 63, last >> 4 | second >> 6 << 4], axis=-1)
    return Fields(codes, np.stack([scales, minima], axis=-1), units[..., :4])
