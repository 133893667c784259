"""How both ways of grouping copy rows: a block takes 32 routes by 64 columns, and a thread 8."""

import functools
from typing import Any

from perfkit.lang import ceil_div, device_function, i64, ptx, u32

THREADS, ROUTES, COLS = 256, 32, 64
# Rows for the tensor cores are bfloat16, in spans of this many columns.
SPAN = 256


def grid(routes: int, hidden: int) -> tuple[int, int]:
    return ceil_div(routes, ROUTES), ceil_div(hidden, COLS)


def narrow_words(cols: int) -> int:
    return ceil_div(cols, SPAN) * SPAN // 2


@device_function
def narrow_place(col: int) -> int:
    """The first of the four words for the eight columns from `col`. Word i has i and i + 4.

    Those pairs are how nibbles come out of a word most cheaply. A span's four groups of 64 columns
    take turns, so that four lanes with a group each read 64 bytes in a row.
    """
    return (col >> 8 << 7) + 16 * (col >> 3 & 7) + 4 * (col >> 6 & 3)


@device_function
def load_eight(
    values: Any, x: Any, route: int, top: int, col: int, hidden: int, inside: bool
) -> None:
    first = i64(u32(route) // u32(top)) * hidden + col
    for i in range(0, 8, 4):
        values[i], values[i + 1], values[i + 2], values[i + 3] = ptx.ld_v4_f32(
            x, first + i, inside, 0
        )


@functools.cache
def eight_storer(narrow: bool) -> Any:
    @device_function
    def word(values: Any, i: int) -> int:
        return ptx.cvt_bf16x2(values[i], values[i + 4]) if narrow else ptx.as_word(values[i])

    @device_function
    def store(gathered: Any, first: int, col: int, values: Any) -> None:
        at = first + (narrow_place(col) if narrow else col)
        for i in range(0, 4 if narrow else 8, 4):
            a, b = word(values, i), word(values, i + 1)
            ptx.st_v4_b32(gathered, at + i, a, b, word(values, i + 2), word(values, i + 3))

    return store
