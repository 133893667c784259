"""Grouping by a general sort: a bitonic network over keys of (expert, route), and then a gather.

Every comparator puts the smaller key first, so keys past the end count as infinite and never move.
"""

from typing import Any

from perfkit.driver.views import View
from perfkit.kernels.moe import rows
from perfkit.kernels.moe.routing import bin_of, report_unless_valid
from perfkit.kernels.parts.rowwise import power_of_two
from perfkit.lang import (
    Floats,
    Kernel,
    Launch,
    Longs,
    Words,
    ceil_div,
    cuda,
    device_function,
    f32,
    i64,
    ptx,
    specialized,
)

# Keys that a block sorts in shared memory.
TILE = 2048
THREADS = 256
INFINITE = 2**62


@device_function
def compare(keys: Any, pair: int, gap: int, mirrored: bool, count: int) -> None:
    """A merge's first step compares mirror images, and its others keys that lie `gap` apart."""
    low = pair + (pair & -gap)
    high = low ^ (2 * gap - 1 if mirrored else gap)
    if high < count:
        first, second = keys[low], keys[high]
        keys[low], keys[high] = min(first, second), max(first, second)


@specialized
def sort_tiles(size: int, fresh: bool) -> Kernel:
    """Makes a tile's keys and sorts them, or else does the steps of a merge that fit a tile."""
    half = size // 2

    def kernel(ids: Words, keys: Longs, errors: Words, routes: int, experts: int) -> None:
        tile, first = cuda.shared.array(size, i64), ptx.block() * size
        for at in (ptx.thread(), ptx.thread() + half):
            route, key = first + at, INFINITE
            if route < routes and fresh:
                key = i64(bin_of(ids[route], experts)) << 32 | route
                report_unless_valid(errors, ids[route], experts)
            elif route < routes:
                key = keys[route]
            tile[at] = key
        widest = 1 if fresh else half
        while widest <= half:
            gap = widest
            while gap > 0:
                cuda.syncthreads()  # Each step reads what other threads wrote in the last.
                compare(tile, ptx.thread(), gap, fresh and gap == widest, size)
                gap >>= 1
            widest <<= 1
        cuda.syncthreads()
        for at in (ptx.thread(), ptx.thread() + half):
            if first + at < routes:
                keys[first + at] = tile[at]

    return Kernel(kernel, half)


@specialized
def merge_step() -> Kernel:
    def kernel(keys: Longs, routes: int, gap: int, widest: int) -> None:
        compare(keys, ptx.block() * THREADS + ptx.thread(), gap, gap == widest, routes)

    return Kernel(kernel, THREADS)


@specialized
def gather(narrow: bool) -> Kernel:
    """Eight threads own a place. They also write the offsets of the experts that start there."""
    store = rows.eight_storer(narrow)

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
        values, member = cuda.local.array(8, f32), ptx.thread() & 7
        place = ptx.block() * rows.ROUTES + (ptx.thread() >> 3)
        col = cuda.blockIdx.y * rows.COLS + 8 * member
        if place >= routes:
            return
        key, before = keys[place], keys[max(place - 1, 0)] >> 32
        expert, route = key >> 32, key & 0xFFFFFFFF
        rows.load_eight(values, x, route, top, col, hidden, col < hidden)
        if col < hidden:
            store(gathered, place * pitch, col, values)
        if cuda.blockIdx.y > 0:
            return
        if member == 0:
            sorted_ids[place], places[route] = (expert, place) if expert < experts else (-1, -1)
        for each in range((before + 1 if place > 0 else 0) + member, expert + 1, 8):
            offsets[each] = place
        if place == routes - 1:
            for each in range(expert + 1 + member, experts + 1, 8):
                offsets[each] = routes

    return Kernel(kernel, rows.THREADS, min_arch=80 if narrow else 75)


def sort(ids: View, keys: View, errors: View, experts: int) -> list[Launch]:
    routes = ids.size
    whole = power_of_two(max(routes, 64))
    size = min(whole, TILE)

    def in_tiles(fresh: bool) -> Launch:
        return sort_tiles(size, fresh).over(
            ceil_div(routes, size), ids, keys, errors, routes, experts
        )

    launches = [in_tiles(True)]
    gaps: list[int] = []
    while (widest := size << len(gaps)) < whole:
        gaps.insert(0, widest)
        grid = ceil_div(whole // 2, THREADS)
        launches += [merge_step().over(grid, keys, routes, gap, widest) for gap in gaps]
        launches.append(in_tiles(False))
    return launches
