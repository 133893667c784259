"""Grouping by counting: a histogram, a scan and a scatter.

Every block counts its whole chunk of routes for itself, which is cheaper than waiting for another
launch. So one chunk needs only `scatter`. With more, two launches ahead of it make a table of how
many routes each expert has before each chunk, and in its last row how many in all.
"""

import functools
from typing import Any

from perfkit.driver.views import View
from perfkit.kernels.moe import rows
from perfkit.kernels.moe.routing import bin_of, report_unless_valid
from perfkit.kernels.moe.rows import ROUTES, THREADS
from perfkit.lang import (
    Floats,
    Kernel,
    Launch,
    Words,
    ceil_div,
    cuda,
    device_function,
    f32,
    i32,
    ptx,
    specialized,
)

PER = 8
CHUNK = PER * THREADS


def bins_for(experts: int) -> int:
    """Room for the experts and the dropped routes, in a whole number for each lane of a warp."""
    return 32 * ceil_div(experts + 1, 32)


@functools.cache
def histograms(bins: int) -> Any:
    """Counts the chunk's routes ahead of `first`, and from counts[bins] on, the rest of them."""
    passes = ceil_div(2 * bins, THREADS)

    @device_function
    def count(counts: Any, ids: Any, chunk: int, first: int, routes: int, experts: int) -> None:
        held, start = cuda.local.array(PER, i32), chunk * CHUNK + ptx.thread()
        left, ahead = i32(routes - start), i32(first - start)
        for j in range(PER):
            held[j] = ptx.ld_b32(ids, start + j * THREADS, j * THREADS < left)
        for j in range(passes):
            if j * THREADS + ptx.thread() < 2 * bins:
                counts[j * THREADS + ptx.thread()] = 0
        cuda.syncthreads()  # All counts are zero before any grows.
        for j in range(PER):
            at = bin_of(held[j], experts) + (0 if j * THREADS < ahead else bins)
            if j * THREADS < left:
                cuda.atomic.add(counts, at, 1)
        cuda.syncthreads()

    return count


@specialized
def count_chunks(bins: int) -> Kernel:
    histogram, size = histograms(bins), 2 * bins

    def kernel(ids: Words, table: Words, routes: int, experts: int) -> None:
        counts = cuda.shared.array(size, i32)
        histogram(counts, ids, ptx.block(), routes, routes, experts)
        for at in range(ptx.thread(), experts + 1, THREADS):
            table[ptx.block() * (experts + 1) + at] = counts[at]

    return Kernel(kernel, THREADS)


@specialized
def sum_chunks() -> Kernel:
    """A thread for each expert turns its column of counts into running sums."""

    def kernel(table: Words, chunks: int, bins: int) -> None:
        at, total = ptx.block() * 32 + ptx.thread(), 0
        if at < bins:
            for chunk in range(chunks):
                count = table[chunk * bins + at]
                table[chunk * bins + at] = total
                total += count
            table[chunks * bins + at] = total

    return Kernel(kernel, 32)


@functools.cache
def scanner(bins: int) -> Any:
    """One warp replaces the second histogram with the offsets. A lane has a run of bins."""
    each = bins // 32

    @device_function
    def scan(counts: Any) -> None:
        totals, lane, own = cuda.local.array(each, i32), ptx.thread(), i32(0)
        for i in range(each):
            totals[i] = own
            own = i32(own + counts[lane * each + i] + counts[bins + lane * each + i])
        total = own
        for step in range(5):
            below = ptx.shfl_up(total, 1 << step)
            total = i32(total + below) if lane >= 1 << step else total
        for i in range(each):
            counts[bins + lane * each + i] = total - own + totals[i]

    return scan


@specialized
def scatter(bins: int, narrow: bool, chunked: bool) -> Kernel:
    """A block owns 32 routes. Their rows are on their way while it works out where they go."""
    histogram, scan, store = histograms(bins), scanner(bins), rows.eight_storer(narrow)
    size, passes = 2 * bins, ceil_div(bins, THREADS)

    def kernel(
        x: Floats,
        ids: Words,
        table: Words,
        errors: Words,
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
        counts, found = cuda.shared.array(size, i32), cuda.shared.array(ROUTES, i32)
        values, thread, first = cuda.local.array(8, f32), ptx.thread(), ptx.block() * ROUTES
        route, col = first + (thread >> 3), cuda.blockIdx.y * rows.COLS + 8 * (thread & 7)
        copies, placing = route < routes and col < hidden, first + thread
        expert = ptx.ld_b32(ids, placing, thread < ROUTES and placing < routes)
        rows.load_eight(values, x, route, top, col, hidden, copies)
        histogram(counts, ids, first // CHUNK, first, routes, experts)
        if chunked:
            for at in range(thread, experts + 1, THREADS):
                counts[at] += table[first // CHUNK * (experts + 1) + at]
                in_all = table[(routes + CHUNK - 1) // CHUNK * (experts + 1) + at]
                counts[bins + at] = in_all - counts[at]
            cuda.syncthreads()
        if thread < ROUTES:
            scan(counts)
            ptx.bar_warp_sync()  # The offsets are whole.
            own = bin_of(expert, experts)
            place = counts[bins + own] + counts[own] + ptx.match_any_rank(own)
            found[thread] = place
            if placing < routes and cuda.blockIdx.y == 0:
                sorted_ids[place], places[placing] = (own, place) if own < experts else (-1, -1)
                report_unless_valid(errors, expert, experts)
        cuda.syncthreads()  # Every route's place is known.
        if copies:
            store(gathered, found[thread >> 3] * pitch, col, values)
        for j in range(passes):
            if first == 0 and cuda.blockIdx.y == 0 and j * THREADS + thread <= experts:
                offsets[j * THREADS + thread] = counts[bins + j * THREADS + thread]

    return Kernel(kernel, THREADS, min_arch=80 if narrow else 75)


def table_shape(routes: int, experts: int) -> tuple[int, int]:
    return ceil_div(routes, CHUNK) + 1, experts + 1


def tabulate(ids: View, table: View, experts: int) -> list[Launch]:
    if (chunks := ceil_div(ids.size, CHUNK)) == 1:
        return []
    return [
        count_chunks(bins_for(experts)).over(chunks, ids, table, ids.size, experts),
        sum_chunks().over(ceil_div(experts + 1, 32), table, chunks, experts + 1),
    ]
