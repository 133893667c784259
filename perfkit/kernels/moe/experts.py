"""The experts' products: each route's row times its expert's 4-bit matrix.

A matrix's rows go in pairs, r and r + half. For the first product, which is `gated`, a pair is a
gate and its up, and gives silu(gate) * up. Routes go in tiles that each belong to one expert, so
that a weight is decoded once for the whole tile.
"""

import functools
from typing import Any, NamedTuple

from numba import cuda

from perfkit.device import driver, ptx, ptx_bfloat, ptx_integer
from perfkit.device.inline import device_function
from perfkit.device.kernel import Floats, Kernel, Launch, Words, blocks, specialized
from perfkit.device.ptx import f32, i32, i64, u32
from perfkit.device.views import View
from perfkit.kernels.moe.rows import SPAN, narrow_place
from perfkit.kernels.parts import rowwise
from perfkit.kernels.silu_gate import fast_silu, precise_silu

GROUP = 64
PLAIN_TILE, PLAIN_WARPS = 8, 4
# Floats from one route's 16 sums to the next's in shared memory. It spreads them over the banks.
PITCH = 20


def slots(routes: int, experts: int, tile: int) -> int:
    return min(routes, experts) + (routes - 1) // tile


@device_function
def find_tile(order: Any, pieces: int, tile: int) -> tuple[int, int, int, int]:
    """This block's piece of the rows, its expert, and the first and the count of its routes.

    The host does not know the counts, so there is a slot for every tile that could exist. First
    come the experts' first tiles: by expert, or by place where there are fewer of those. Any other
    tile belongs to the slot of the last multiple of `tile` that it starts at or after.
    """
    sorted_ids, offsets, routes, experts = order
    slot, heads = i64(u32(ptx.block()) // u32(pieces)), min(routes, experts)
    piece, place = ptx.block() - slot * pieces, slot if slot < heads else (slot - heads + 1) * tile
    by_expert = slot < heads and experts <= routes
    expert = slot if by_expert else i64(sorted_ids[place])
    start, end = i64(offsets[max(expert, 0)]), i64(offsets[expert + 1])
    if slot < heads:
        first, exists = start, by_expert or place == start
    else:
        first, exists = (
            start + i64(u32(place - start + tile - 1) // u32(tile)) * tile,
            place > start,
        )
    return piece, expert, first, min(end - first, tile) if exists else 0


@specialized
def plain(gated: bool) -> Kernel:
    """A warp owns a pair of rows, and lane l their words l, l + 32 and so on. All is float32."""
    warp_sum, count = rowwise.within_warp("sum", 32), 2 * PLAIN_TILE

    def kernel(
        codes: Words,
        scales: Floats,
        biases: Floats,
        source: Floats,
        target: Floats,
        sorted_ids: Words,
        offsets: Words,
        routes: int,
        experts: int,
        half: int,
        cols: int,
        pitch: int,
    ) -> None:
        sums, weights = cuda.local.array(count, f32), cuda.local.array(16, f32)
        order, lane = (sorted_ids, offsets, routes, experts), ptx.thread() & 31
        piece, expert, first, held = find_tile(order, half // PLAIN_WARPS, PLAIN_TILE)
        if held <= 0:
            return
        row = piece * PLAIN_WARPS + (ptx.thread() >> 5)
        for i in range(count):
            sums[i] = 0
        for col in range(8 * lane, cols, 256):
            for h in range(2):
                at = ((2 * expert + h) * half + row) * cols + col
                word, scale, bias = codes[at >> 3], scales[at >> 6], biases[at >> 6]
                for i in range(8):
                    weights[8 * h + i] = ptx.fma(f32(i32(word >> 4 * i & 15)), scale, bias)
            for j in range(count):
                r, i = j >> 1, 4 * (j & 1)
                four = ptx.load4(source, (first + r) * cols + col + i, r < held, 0)
                for k in range(4):
                    sums[2 * r] = ptx.fma(weights[i + k], four[k], sums[2 * r])
                    sums[2 * r + 1] = ptx.fma(weights[8 + i + k], four[k], sums[2 * r + 1])
        for r in range(PLAIN_TILE):
            if r < held:
                a, b, at = (
                    warp_sum(sums[2 * r]),
                    warp_sum(sums[2 * r + 1]),
                    (first + r) * pitch + row,
                )
                if lane == 0 and gated:
                    target[at] = precise_silu(a) * b
                elif lane == 0:
                    target[at], target[at + half] = a, b

    return Kernel(kernel, 32 * PLAIN_WARPS)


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
            four = ptx_integer.load4(codes, 8 * group + (i & 4), inside)
            words[i], words[i + 1], words[i + 2], words[i + 3] = four
        figures[2 * q] = ptx.load1(scales, group, inside, 0)
        figures[2 * q + 1] = ptx.load1(biases, group, inside, 0)


@functools.cache
def span_product(eights: int) -> Any:
    """Lane 4g + t gives the span's group t: of its rows, and of route g of every eight.

    A product does not care in which order its columns come, so the weights need no repacking.
    """
    count = 4 * eights

    @device_function
    def multiply(
        sums: Any, words: Any, figures: Any, source: Any, at: int, pitch: int, left: int
    ) -> None:
        x, a, pairs = (
            cuda.local.array(count, i32),
            cuda.local.array(4, i32),
            cuda.local.array(8, i32),
        )
        for q in range(4):
            scale = figures[2 * q]
            middle = ptx.fma(scale, f32(8), figures[2 * q + 1])
            pairs[2 * q] = ptx_bfloat.pair(scale, scale)
            pairs[2 * q + 1] = ptx_bfloat.pair(middle, middle)
        for w in range(8):
            for j in range(eights):
                four = ptx_integer.load4(source, at + 8 * j * pitch + 16 * w, 8 * j < left)
                x[4 * j], x[4 * j + 1], x[4 * j + 2], x[4 * j + 3] = four
            for step in range(4):
                h, s = step & 1, step & 2
                for i in range(4):
                    q, shift = 2 * h + (i & 1), 4 * (s + (i >> 1))
                    a[i] = ptx_bfloat.scaled_nibbles(
                        words[8 * q + w], shift, pairs[2 * q], pairs[2 * q + 1]
                    )
                for j in range(eights):
                    b0, b1 = x[4 * j + s], x[4 * j + s + 1]
                    ptx_bfloat.mma_into(sums, 8 * j + 4 * h, a[0], a[1], a[2], a[3], b0, b1)

    return multiply


@functools.cache
def result_writer(gated: bool, split: Split) -> Any:
    """Adds up the ways. A thread takes rows i and i + 4 of a route, which share a narrow word."""
    eights, units, ways = split
    plane, threads = 8 * eights * PITCH, 32 * units * ways

    @device_function
    def write(
        shares: Any, target: Any, first: int, pitch: int, held: int, top: int, half: int
    ) -> None:
        totals, item = cuda.local.array(4, f32), ptx.thread()
        while item < held * 8 * units:
            route, unit, row = item // (8 * units), (item >> 3) % units, 2 * (item & 4) + (item & 3)
            for i in range(4):
                at = (2 * unit * ways + (i >> 1)) * plane + route * PITCH + row + 4 * (i & 1)
                totals[i] = shares[at]
                for way in range(1, ways):
                    totals[i] += shares[at + 2 * way * plane]
            start, col = (first + route) * pitch, top + 16 * unit + row
            if gated:
                low, high = fast_silu(totals[0]) * totals[2], fast_silu(totals[1]) * totals[3]
                target[start + narrow_place(col) + (col & 3)] = ptx_bfloat.pair(low, high)
            else:
                for i in range(4):
                    at = start + col + 4 * (i & 1) + half * (i >> 1)
                    target[at] = ptx_integer.as_word(totals[i])
            item += threads

    return write


@specialized
def tensor(gated: bool, split: Split) -> Kernel:
    """Decodes the weights to bfloat16 in registers, for the tensor cores. `source` is narrow."""
    eights, units, ways = split
    multiply, write = span_product(eights), result_writer(gated, split)
    count, plane, warps = 8 * eights, 8 * eights * PITCH, units * ways
    share_count = 2 * warps * plane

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
        sums, shares = cuda.local.array(count, f32), cuda.shared.array(share_count, f32)
        words, figures = cuda.local.array(32, i32), cuda.local.array(8, f32)
        order = sorted_ids, offsets, routes, experts
        piece, expert, first, held = find_tile(order, half // (16 * units), count)
        if held <= 0:
            return
        warp, g, t = ptx.thread() >> 5, ptx.thread() >> 2 & 7, ptx.thread() & 3
        top, span, groups, spans = (
            16 * units * piece,
            warp % ways,
            cols >> 6,
            (cols + SPAN - 1) >> 8,
        )
        matrix, row = (codes, scales, biases, groups, half), top + 16 * (warp // ways) + g
        for i in range(count):
            sums[i] = 0
        while span < spans:
            group = 4 * span + t
            own = (2 * expert * half + row) * groups + group
            load_weights(words, figures, matrix, own, group < groups)
            at, left = ((first + g) * spans + span) * 128 + 4 * t, held - g if group < groups else 0
            multiply(sums, words, figures, source, at, 128 * spans, left)
            span += ways
        for i in range(count):
            route = 8 * (i >> 3) + 2 * t + (i & 1)
            shares[(2 * warp + (i >> 2 & 1)) * plane + route * PITCH + g + 4 * (i & 2)] = sums[i]
        cuda.syncthreads()  # Every way's sums are in place before any is read.
        write(shares, target, first, pitch, held, top, half)

    return Kernel(kernel, 32 * warps, since=80, resident=(16 if eights == 1 else 12) // warps)


def choose(routes: int, experts: int, half: int, cols: int) -> Split:
    """Tiles a little over an expert's mean share, and no more ways than it takes to fill the card.

    Each way repeats a warp's start and its end, which cost half as much as a span.
    """
    spans, eights = blocks(cols, SPAN), min(blocks(3 * routes, 16 * experts), 4)
    units = max(min(routes, experts), routes // (8 * eights)) * half // 16
    ways = blocks(spans, blocks(spans, min(blocks(40 * driver.processors(), units), 4)))
    return Split(eights, 2 if ways < 3 else 1, ways)


def plan(
    matrix: list[View], source: View, target: View, order: list[View], gated: bool, narrow: bool
) -> Launch:
    """`matrix` is the codes, scales and biases, and `order` the sorted ids and the offsets."""
    (experts, rows, groups), routes = matrix[1].shape, order[0].size
    half, cols = rows // 2, groups * GROUP
    if narrow:
        split = choose(routes, experts, half, cols)
        kernel, tile, pieces = tensor(gated, split), 8 * split.eights, half // (16 * split.units)
    else:
        kernel, tile, pieces = plain(gated), PLAIN_TILE, half // PLAIN_WARPS
    sizes = routes, experts, half, cols, target.shape[1]
    return kernel.over(
        slots(routes, experts, tile) * pieces, *matrix, source, target, *order, *sizes
    )
