"""Grouping by a general sort: a bitonic network over keys of (expert, route), and then a gather.

A key has the expert in its high 32 bits and the route in its low ones, which makes the sort stable.
Every comparator puts the smaller key first, so keys past the end count as infinite and never move.
"""

from perfkit.driver.views import View
from perfkit.kernels.moe import rows
from perfkit.kernels.moe.routing import bin_of, report_unless_valid
from perfkit.lang import (
    Floats,
    Kernel,
    Launch,
    Longs,
    Pointer,
    Words,
    ceil_div,
    cuda,
    device_function,
    f32,
    i64,
    ptx,
    specialized,
)

# A block sorts up to this many keys in shared memory.
TILE = 2048
THREADS = 256
INFINITE = 2**62


@device_function
def compare_exchange(keys: Pointer, pair: int, gap: int, mirrored: bool, count: int) -> None:
    """Orders one pair of keys. A merge's first step is `mirrored`; others compare `gap` apart."""
    low = pair + (pair & -gap)  # This inserts a zero at the bit that is set in `gap`.
    high = low ^ (2 * gap - 1 if mirrored else gap)
    if high < count:
        first, second = keys[low], keys[high]
        keys[low], keys[high] = min(first, second), max(first, second)


@specialized
def sort_tiles(size: int, from_ids: bool) -> Kernel:
    """A block makes a tile's keys `from_ids` and sorts them, or else finishes a wider merge."""
    half = size // 2

    def kernel(ids: Words, keys: Longs, errors: Words, routes: int, experts: int) -> None:
        tile = cuda.shared.array(size, i64)
        first = ptx.block() * size
        for at in (ptx.thread(), ptx.thread() + half):
            route = first + at
            key = INFINITE
            if route < routes and from_ids:
                key = i64(bin_of(ids[route], experts)) << 32 | route
                report_unless_valid(errors, ids[route], experts)
            elif route < routes:
                key = keys[route]
            tile[at] = key
        widest = 1 if from_ids else half
        while widest <= half:
            gap = widest
            while gap > 0:
                cuda.syncthreads()  # A step reads what other threads wrote in the previous one.
                compare_exchange(tile, ptx.thread(), gap, from_ids and gap == widest, size)
                gap >>= 1
            widest <<= 1
        cuda.syncthreads()
        for at in (ptx.thread(), ptx.thread() + half):
            if first + at < routes:
                keys[first + at] = tile[at]

    return Kernel(kernel, half)


@specialized
def merge_step() -> Kernel:
    """Does one step of a merge in global memory, for gaps too wide for a tile."""

    def kernel(keys: Longs, routes: int, gap: int, widest: int) -> None:
        compare_exchange(keys, ptx.block() * THREADS + ptx.thread(), gap, gap == widest, routes)

    return Kernel(kernel, THREADS)


@specialized
def gather(bf16: bool) -> Kernel:
    """Eight threads copy a place's row. They also write the offsets of experts that start there."""
    store = rows.row_store(bf16)

    def kernel(
        x: Floats,
        keys: Longs,
        gathered: Words,
        sorted_ids: Words,
        offsets: Words,
        places: Words,
        routes: int,
        experts: int,
        top: int,
        hidden: int,
        pitch: int,
    ) -> None:
        values = cuda.local.array(8, f32)
        member = ptx.thread() & 7
        place = ptx.block() * rows.ROUTES + (ptx.thread() >> 3)
        col = cuda.blockIdx.y * rows.COLS + 8 * member
        if place >= routes:
            return
        key = keys[place]
        previous_expert = keys[max(place - 1, 0)] >> 32
        expert, route = key >> 32, key & 0xFFFFFFFF
        rows.load_eight(values, 0, x, route, top, col, hidden, col < hidden)
        if col < hidden:
            store(gathered, place * pitch, col, values, 0)
        if cuda.blockIdx.y > 0:
            return
        if member == 0:
            sorted_ids[place], places[route] = (expert, place) if expert < experts else (-1, -1)
        for each in range((previous_expert + 1 if place > 0 else 0) + member, expert + 1, 8):
            offsets[each] = place
        if place == routes - 1:  # The experts after the last key have no routes.
            for each in range(expert + 1 + member, experts + 1, 8):
                offsets[each] = routes

    return Kernel(kernel, rows.THREADS, min_arch=80 if bf16 else 75)


def sort(ids: View, keys: View, errors: View, experts: int) -> list[Launch]:
    """Sorts each tile, and then merges sorted runs of doubling length."""
    routes = ids.size
    padded = 1 << (max(routes, 64) - 1).bit_length()  # The network's size is a power of two.
    size = min(padded, TILE)

    def in_tiles(from_ids: bool) -> Launch:
        kernel = sort_tiles(size, from_ids)
        return kernel.over(ceil_div(routes, size), ids, keys, errors, routes, experts)

    launches = [in_tiles(from_ids=True)]
    gaps: list[int] = []
    while (widest := size << len(gaps)) < padded:
        gaps.insert(0, widest)
        grid = ceil_div(padded // 2, THREADS)
        launches += [merge_step().over(grid, keys, routes, gap, widest) for gap in gaps]
        launches.append(in_tiles(from_ids=False))
    return launches
