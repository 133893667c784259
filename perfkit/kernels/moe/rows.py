"""Copies the routes' rows, for both kinds of grouping.

In one turn, a block copies 32 routes by 64 columns, and a thread 8 columns of one route.
"""

import functools
import math

from perfkit import driver
from perfkit.lang import (
    DeviceFunction,
    LocalArray,
    Pointer,
    ceil_div,
    cuda,
    device_function,
    i64,
    ptx,
    u32,
)

THREADS = 256
ROUTES, COLS = 32, 64
# Rows for the tensor cores are bf16, and are padded to whole k-tiles of this many columns.
TILE_K = 256


def grid(routes: int, hidden: int, turns: int = 1) -> tuple[int, int]:
    return ceil_div(routes, ROUTES), ceil_div(hidden, turns * COLS)


def turns_for(routes: int, hidden: int) -> int:
    """A block takes a whole k-tile if that still leaves a block for every SM."""
    turns = TILE_K // COLS
    fills_card = math.prod(grid(routes, hidden, turns)) >= driver.processors()
    return turns if hidden >= TILE_K and fills_card else 1


@device_function
def own_column(turn: int, turns: int) -> int:
    """Returns the first of a thread's eight columns.

    Over a whole k-tile, the threads go in the order of `bf16_offset`, which coalesces bf16 stores.
    """
    vector = 8 * turn + (ptx.thread() & 7)
    in_bf16_order = COLS * (vector & 3) + 8 * (vector >> 2)
    return cuda.blockIdx.y * turns * COLS + (in_bf16_order if turns > 1 else 8 * vector)


def bf16_words(cols: int) -> int:
    """The 32-bit words in a padded bf16 row."""
    return ceil_div(cols, TILE_K) * TILE_K // 2


@device_function
def bf16_offset(col: int) -> int:
    """Returns where in a bf16 row the eight columns from `col` lie, as the first of four words.

    Word i holds columns i and i + 4, because one shift and one mask take that pair of codes out of
    a word of weights. A k-tile's four groups of 64 columns are interleaved 16 bytes at a time, so
    that four lanes with one group each read 64 contiguous bytes.
    """
    return (col >> 8 << 7) + 16 * (col >> 3 & 7) + 4 * (col >> 6 & 3)


@device_function
def load_eight(
    values: LocalArray,
    start: int,
    x: Pointer,
    route: int,
    top: int,
    col: int,
    hidden: int,
    inside: bool,
) -> None:
    """Loads eight columns from the row of the route's token, into `values` from `start` on."""
    first = i64(u32(route) // u32(top)) * hidden + col
    for i in range(start, start + 8, 4):
        loaded = ptx.ld_v4_f32(x, first + i - start, inside, 0)
        values[i], values[i + 1], values[i + 2], values[i + 3] = loaded


@functools.cache
def row_store(bf16: bool) -> DeviceFunction:
    """Stores eight columns in the row that starts at word `first`, as float32 or as bf16."""

    @device_function
    def word(values: LocalArray, i: int) -> int:
        return ptx.cvt_bf16x2(values[i], values[i + 4]) if bf16 else ptx.as_word(values[i])

    @device_function
    def store(gathered: Pointer, first: int, col: int, values: LocalArray, start: int) -> None:
        at = first + (bf16_offset(col) if bf16 else col)
        for i in range(start, start + (4 if bf16 else 8), 4):
            a, b = word(values, i), word(values, i + 1)
            ptx.st_v4_b32(gathered, at + i - start, a, b, word(values, i + 2), word(values, i + 3))

    return store
