"""Host work on large arrays, spread over the CPU's cores. NumPy's loops release the GIL."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

MAX_THREADS = 16
# With smaller slices the threads queue for the GIL, and with larger ones they leave the caches.
SLICE_ELEMENTS = 1 << 18

Item = TypeVar("Item")
Result = TypeVar("Result")


@functools.cache
def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its cgroup's quota."""
    from joblib import cpu_count

    return int(cpu_count())


def core_count() -> int:
    return min(usable_cores(), MAX_THREADS)


def thread_map(fn: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if len(items) < 2:
        return list(map(fn, items))
    with ThreadPoolExecutor(core_count()) as pool:
        return list(pool.map(fn, items))


def map_slices(fn: Callable[[slice], Result], size: int) -> list[Result]:
    """Calls `fn` on slices that together cover `size` elements."""
    starts = range(0, size, SLICE_ELEMENTS)
    return thread_map(fn, [slice(start, start + SLICE_ELEMENTS) for start in starts])
