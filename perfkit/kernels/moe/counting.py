"""Grouping by counting: a histogram, a scan and a scatter.

The routes are cut into segments of 2,048. Each block of `scatter` builds its segment's histogram
for itself, which is cheaper than waiting for another launch, so one segment needs only that kernel.
With more segments, two earlier launches fill a table. Its row s holds each expert's number of
routes before segment s, and its last row holds the totals.
"""

import functools

from perfkit.driver.views import View
from perfkit.kernels.moe import rows
from perfkit.kernels.moe.routing import bin_of, report_unless_valid
from perfkit.kernels.moe.rows import ROUTES, THREADS
from perfkit.lang import (
    DeviceFunction,
    Floats,
    Kernel,
    Launch,
    Pointer,
    SharedArray,
    Words,
    ceil_div,
    cuda,
    device_function,
    f32,
    i32,
    ptx,
    specialized,
)

IDS_PER_THREAD = 8
SEGMENT = IDS_PER_THREAD * THREADS


def bins_for(experts: int) -> int:
    """A histogram has a bin for each expert and one for dropped routes, padded to whole warps."""
    return 32 * ceil_div(experts + 1, 32)


@functools.cache
def histograms(bins: int) -> DeviceFunction:
    """The block counts a segment's routes into two histograms.

    Routes before `first` go into counts[:bins], and the others into counts[bins:].
    """
    passes = ceil_div(2 * bins, THREADS)

    @device_function
    def count(
        counts: SharedArray, ids: Pointer, segment: int, first: int, routes: int, experts: int
    ) -> None:
        loaded = cuda.local.array(IDS_PER_THREAD, i32)
        start = segment * SEGMENT + ptx.thread()
        remaining = i32(routes - start)
        ahead = i32(first - start)
        for j in range(IDS_PER_THREAD):
            loaded[j] = ptx.ld_b32(ids, start + j * THREADS, j * THREADS < remaining)
        for j in range(passes):
            if j * THREADS + ptx.thread() < 2 * bins:
                counts[j * THREADS + ptx.thread()] = 0
        cuda.syncthreads()  # All counts are zero before any grows.
        for j in range(IDS_PER_THREAD):
            at = bin_of(loaded[j], experts) + (0 if j * THREADS < ahead else bins)
            if j * THREADS < remaining:
                cuda.atomic.add(counts, at, 1)
        cuda.syncthreads()

    return count


@specialized
def count_segments(bins: int) -> Kernel:
    """Each block writes one segment's histogram to its row of the table."""
    histogram = histograms(bins)
    size = 2 * bins

    def kernel(ids: Words, table: Words, routes: int, experts: int) -> None:
        counts = cuda.shared.array(size, i32)
        histogram(counts, ids, ptx.block(), routes, routes, experts)
        for at in range(ptx.thread(), experts + 1, THREADS):
            table[ptx.block() * (experts + 1) + at] = counts[at]

    return Kernel(kernel, THREADS)


@specialized
def scan_segments() -> Kernel:
    """Each thread replaces one expert's column of the table with its exclusive prefix sums."""

    def kernel(table: Words, segments: int, bins: int) -> None:
        at = ptx.block() * 32 + ptx.thread()
        total = 0
        if at < bins:
            for segment in range(segments):
                count = table[segment * bins + at]
                table[segment * bins + at] = total
                total += count
            table[segments * bins + at] = total

    return Kernel(kernel, 32)


@device_function
def sum_of_lower_lanes(own: int) -> int:
    """An exclusive prefix sum over a warp."""
    total = own
    for step in range(5):
        below = ptx.shfl_up(total, 1 << step)
        total = i32(total + below) if ptx.thread() & 31 >= 1 << step else total
    return i32(total - own)


@functools.cache
def warp_scan(bins: int) -> DeviceFunction:
    """One warp replaces the second histogram with the experts' offsets.

    Those are the exclusive prefix sums of both histograms together. Each lane scans adjacent bins,
    and shuffles then scan the lanes' totals.
    """
    per_lane = bins // 32

    @device_function
    def scan(counts: SharedArray) -> None:
        totals = cuda.local.array(per_lane, i32)
        lane = ptx.thread()
        own = i32(0)
        for i in range(per_lane):
            totals[i] = own
            own = i32(own + counts[lane * per_lane + i] + counts[bins + lane * per_lane + i])
        before = sum_of_lower_lanes(own)
        for i in range(per_lane):
            counts[bins + lane * per_lane + i] = before + totals[i]

    return scan


@specialized
def scatter(bins: int, bf16: bool, segmented: bool, turns: int = 1) -> Kernel:
    """A block moves 32 routes. It starts loading their rows, and meanwhile finds their places.

    It moves `turns` times 64 columns. With more turns, fewer blocks repeat the histogram.
    """
    value_count = 8 * turns
    histogram = histograms(bins)
    scan = warp_scan(bins)
    store = rows.row_store(bf16)
    size = 2 * bins
    passes = ceil_div(bins, THREADS)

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
        counts = cuda.shared.array(size, i32)
        block_places = cuda.shared.array(ROUTES, i32)
        values = cuda.local.array(value_count, f32)
        thread = ptx.thread()
        first = ptx.block() * ROUTES
        route = first + (thread >> 3)
        placing = first + thread  # Each lane of the first warp finds this route's place.
        expert = ptx.ld_b32(ids, placing, thread < ROUTES and placing < routes)
        for turn in range(turns):
            col = rows.own_column(turn, turns)
            copies = route < routes and col < hidden
            rows.load_eight(values, 8 * turn, x, route, top, col, hidden, copies)
        histogram(counts, ids, first // SEGMENT, first, routes, experts)
        if segmented:
            for at in range(thread, experts + 1, THREADS):
                counts[at] += table[first // SEGMENT * (experts + 1) + at]
                in_all = table[(routes + SEGMENT - 1) // SEGMENT * (experts + 1) + at]
                counts[bins + at] = in_all - counts[at]
            cuda.syncthreads()
        if thread < ROUTES:
            scan(counts)
            ptx.bar_warp_sync()  # Every lane has written its offsets.
            own = bin_of(expert, experts)
            # The expert's routes in earlier blocks come first, and then those of lower lanes.
            place = counts[bins + own] + counts[own] + ptx.match_any_rank(own)
            block_places[thread] = place
            if placing < routes and cuda.blockIdx.y == 0:
                sorted_ids[place], places[placing] = (own, place) if own < experts else (-1, -1)
                report_unless_valid(errors, expert, experts)
        cuda.syncthreads()  # Every route's place is known.
        for turn in range(turns):
            col = rows.own_column(turn, turns)
            if route < routes and col < hidden:
                store(gathered, block_places[thread >> 3] * pitch, col, values, 8 * turn)
        for j in range(passes):
            if first == 0 and cuda.blockIdx.y == 0 and j * THREADS + thread <= experts:
                offsets[j * THREADS + thread] = counts[bins + j * THREADS + thread]

    return Kernel(
        kernel, THREADS, min_arch=80 if bf16 else 75, min_blocks_per_sm=4 if turns > 1 else None
    )


def table_shape(routes: int, experts: int) -> tuple[int, int]:
    return ceil_div(routes, SEGMENT) + 1, experts + 1


def tabulate(ids: View, table: View, experts: int) -> list[Launch]:
    """Returns the launches that fill the table. A single segment needs none."""
    segments = ceil_div(ids.size, SEGMENT)
    if segments == 1:
        return []
    return [
        count_segments(bins_for(experts)).over(segments, ids, table, ids.size, experts),
        scan_segments().over(ceil_div(experts + 1, 32), table, segments, experts + 1),
    ]
