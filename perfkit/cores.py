"""Host work on large arrays, spread over the cores. NumPy's loops let other threads run."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

MOST = 16
# Small enough for a piece's temporary arrays to stay in a core's cache.
PIECE = 1 << 17

Item = TypeVar("Item")
Result = TypeVar("Result")


def count() -> int:
    return min(len(os.sched_getaffinity(0)), MOST)


def each(fn: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if len(items) < 2:
        return list(map(fn, items))
    with ThreadPoolExecutor(count()) as pool:
        return list(pool.map(fn, items))


def in_pieces(fn: Callable[[slice], Result], size: int) -> list[Result]:
    """`fn` of slices that together cover `size` elements."""
    return each(fn, [slice(at, at + PIECE) for at in range(0, size, PIECE)])
