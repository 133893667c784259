"""The experts' tuned product decodes the weights to bfloat16 in registers, for the tensor cores.

The routes' rows are narrow. They go through shared memory, so that a block's warps share them.
"""

import functools
from typing import Any, NamedTuple

from perfkit import driver
from perfkit.kernels.moe.rows import SPAN, narrow_place
from perfkit.kernels.moe.tiles import find_tile
from perfkit.kernels.silu_gate import fast_silu
from perfkit.lang import (
    Floats,
    Kernel,
    Words,
    ceil_div,
    cuda,
    device_function,
    f32,
    i32,
    ptx,
    specialized,
    u8,
)

# In shared memory: floats from one route's 16 sums to the next's, and bytes from one route's span
# to the next's. Both spread the routes over the banks.
PITCH, ROUTE_BYTES = 20, 2 * SPAN + 64


class Split(NamedTuple):
    """A tile has `eights` x 8 routes. A block has `units` of 16 pairs of rows, with `ways` warps
    for each, which share out its spans of 256 columns."""

    eights: int
    units: int
    ways: int

    def __str__(self) -> str:
        return f"{8 * self.eights} routes, {self.units} x {self.ways} warps"


@device_function
def load_weights(words: Any, figures: Any, matrix: Any, first: int, inside: bool) -> None:
    """A lane's group of rows g and g + 8, in both halves. `first` is that of the first of them."""
    codes, scales, biases, groups, half = matrix
    for q in range(4):
        group = first + (8 * (q & 1) + half * (q >> 1)) * groups
        for i in range(8 * q, 8 * q + 8, 4):
            four = ptx.ld_v4_b32(codes, 8 * group + (i & 4), inside)
            words[i], words[i + 1], words[i + 2], words[i + 3] = four
        figures[2 * q] = ptx.ld_f32(scales, group, inside, 0)
        figures[2 * q + 1] = ptx.ld_f32(biases, group, inside, 0)


@functools.cache
def span_product(eights: int, decodes: bool) -> Any:
    """Lane 4g + t gives the span's group t: of its rows, and of route g of every eight.

    A product does not care in which order its columns come, so the weights need no repacking.
    """
    count = 4 * eights

    @device_function
    def multiply(sums: Any, words: Any, figures: Any, at: int) -> None:
        x, a, pairs = (
            cuda.local.array(count, i32),
            cuda.local.array(4, i32),
            cuda.local.array(8, i32),
        )
        for q in range(4):
            scale = figures[2 * q]
            middle = ptx.fma(scale, f32(8), figures[2 * q + 1])
            pairs[2 * q] = ptx.cvt_bf16x2(scale, scale)
            pairs[2 * q + 1] = ptx.cvt_bf16x2(middle, middle)
        for w in range(8):
            for j in range(eights):
                four = ptx.ld_shared_v4_b32(at + 8 * j * ROUTE_BYTES + 64 * w)
                x[4 * j], x[4 * j + 1], x[4 * j + 2], x[4 * j + 3] = four
            for step in range(4):
                h, s = step & 1, step & 2
                for i in range(4):
                    q, shift = 2 * h + (i & 1), 4 * (s + (i >> 1))
                    word, scales, middles = words[8 * q + w], pairs[2 * q], pairs[2 * q + 1]
                    if decodes:
                        a[i] = ptx.dequantize_u4_bf16x2(word, shift, scales, middles)
                    else:  # Every load is still used.
                        a[i] = word if shift == 0 else scales if shift == 4 else middles
                for j in range(eights):
                    b0, b1 = x[4 * j + s], x[4 * j + s + 1]
                    ptx.mma_bf16_into(sums, 8 * j + 4 * h, a[0], a[1], a[2], a[3], b0, b1)

    return multiply


@functools.cache
def result_writer(gated: bool, split: Split) -> Any:
    """Adds up the ways. A thread takes rows i and i + 4 of a route, which share a narrow word."""
    eights, units, ways = split
    plane, threads = 8 * eights * PITCH, 32 * units * ways

    @device_function
    def write(
        shares: int, target: Any, first: int, pitch: int, held: int, top: int, half: int
    ) -> None:
        totals, item = cuda.local.array(4, f32), ptx.thread()
        while item < held * 8 * units:
            route, unit, row = item // (8 * units), (item >> 3) % units, 2 * (item & 4) + (item & 3)
            for i in range(4):
                at = (2 * unit * ways + (i >> 1)) * plane + route * PITCH + row + 4 * (i & 1)
                totals[i] = ptx.ld_shared_f32(shares + 4 * at)
                for way in range(1, ways):
                    totals[i] += ptx.ld_shared_f32(shares + 4 * (at + 2 * way * plane))
            start, col = (first + route) * pitch, top + 16 * unit + row
            if gated:
                low, high = fast_silu(totals[0]) * totals[2], fast_silu(totals[1]) * totals[3]
                target[start + narrow_place(col) + (col & 3)] = ptx.cvt_bf16x2(low, high)
            else:
                for i in range(4):
                    at = start + col + 4 * (i & 1) + half * (i >> 1)
                    target[at] = ptx.as_word(totals[i])
            item += threads

    return write


@functools.cache
def span_copier(split: Split) -> Any:
    """Starts a span of the tile's rows on its way. The warps of one way take the routes in turn.

    The places of missing routes keep what they held, which reaches only sums that nobody reads.
    """
    eights, units, ways = split
    turns = ceil_div(8 * eights, units)

    @device_function
    def copy(to: int, source: Any, first: int, held: int, span: int, groups: int) -> None:
        lane, unit, pitch = ptx.thread() & 31, (ptx.thread() >> 5) // ways, (groups + 3) >> 2 << 7
        nbytes, at = 16 if 4 * span + (lane & 3) < groups else 0, 128 * span + 4 * lane
        for turn in range(turns):
            route = unit + turn * units
            if route < held:
                place = to + route * ROUTE_BYTES + 16 * lane
                ptx.cp_async_16(place, source, (first + route) * pitch + at, nbytes)
        ptx.cp_async_commit_group()

    return copy


@specialized
def product(gated: bool, split: Split, decodes: bool) -> Kernel:
    """Each way has two places for a span of the rows: one is read while the other fills.

    At the end, the ways' sums take over that memory.
    """
    eights, units, ways = split
    multiply, write = span_product(eights, decodes), result_writer(gated, split)
    copy, copied = span_copier(split), ptx.cp_async_wait_group(0)
    count, plane, warps = 8 * eights, 8 * eights * PITCH, units * ways
    stage = ways * count * ROUTE_BYTES

    def kernel(
        codes: Words,
        scales: Floats,
        biases: Floats,
        source: Words,
        target: Words,
        sorted_ids: Words,
        offsets: Words,
        routes: int,
        experts: int,
        half: int,
        cols: int,
        pitch: int,
    ) -> None:
        sums, base = (
            cuda.local.array(count, f32),
            ptx.cvta_shared(cuda.shared.array(0, u8, alignment=16), 0),
        )
        words, figures = cuda.local.array(32, i32), cuda.local.array(8, f32)
        order = sorted_ids, offsets, routes, experts
        piece, expert, first, held = find_tile(order, half // (16 * units), count)
        if held <= 0:
            return
        warp, g, t = ptx.thread() >> 5, ptx.thread() >> 2 & 7, ptx.thread() & 3
        top, way, groups, spans = 16 * units * piece, warp % ways, cols >> 6, (cols + SPAN - 1) >> 8
        matrix, row = (codes, scales, biases, groups, half), top + 16 * (warp // ways) + g
        own = (2 * expert * half + row) * groups + t
        for i in range(count):
            sums[i] = 0
        span, now = way, base + way * count * ROUTE_BYTES  # There are never more ways than spans.
        later = now + stage
        copy(now, source, first, held, span, groups)
        while span - way < spans:
            load_weights(words, figures, matrix, own + 4 * span, 4 * span + t < groups)
            copied()
            if units > 1:  # This span has come whole, and all have read the one before.
                cuda.syncthreads()
            else:
                ptx.bar_warp_sync()
            if span + ways < spans:
                copy(later, source, first, held, span + ways, groups)
            if span < spans:
                multiply(sums, words, figures, now + g * ROUTE_BYTES + 16 * t)
            span, now, later = span + ways, later, now
        cuda.syncthreads()  # All have read their last span.
        for i in range(count):
            route = 8 * (i >> 3) + 2 * t + (i & 1)
            at = (2 * warp + (i >> 2 & 1)) * plane + route * PITCH + g + 4 * (i & 2)
            ptx.st_shared_f32(base + 4 * at, sums[i])
        cuda.syncthreads()  # Every way's sums are in place before any is read.
        write(base, target, first, pitch, held, top, half)

    resident, nbytes = (16 if eights < 4 else 12) // warps, max(2 * stage, 8 * warps * plane)
    return Kernel(kernel, 32 * warps, min_arch=80, min_blocks_per_sm=resident, shared_bytes=nbytes)


def choose(routes: int, experts: int, half: int, cols: int) -> Split:
    """Tiles a little over an expert's mean share, and no more ways than it takes to fill the card.

    A job that leaves the card half empty gets smaller tiles. Each way repeats a warp's start and
    its end, which cost half as much as a span. Large tiles are shared by more units.
    """
    spans, processors = ceil_div(cols, SPAN), driver.processors()
    eights = min(ceil_div(3 * routes, 16 * experts), ceil_div(routes * half, 1280 * processors), 4)
    units = max(min(routes, experts), routes // (8 * eights)) * half // 16
    most = min(ceil_div(40 * processors, units), 4 if eights < 3 else 2)
    ways = ceil_div(spans, ceil_div(spans, most))
    shared = eights > 2 and ways == 1 and half % 64 == 0
    return Split(eights, 4 if shared else 2 if ways < 3 else 1, ways)
