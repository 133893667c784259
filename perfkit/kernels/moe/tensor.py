"""The experts' GEMM on the tensor cores, with the weights loaded straight into registers.

In each m16n8k16 mma, A is 16 rows of weights and B is 8 routes. A warp computes 16 pairs of rows,
r and r + half, for all routes of a tile. It loads its weights straight from global memory. The
routes' bf16 rows go through shared memory, so that a block's warps share them. `weights` explains
the k-tiles.
"""

import functools
from typing import NamedTuple

from perfkit import driver
from perfkit.kernels.moe import weights
from perfkit.kernels.moe.rows import TILE_K, bf16_offset
from perfkit.kernels.moe.tiles import find_tile, fragments_for
from perfkit.kernels.silu_gate import fast_silu
from perfkit.lang import (
    DeviceFunction,
    Floats,
    Kernel,
    LocalArray,
    Pointer,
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

# These strides between routes in shared memory are padded, to avoid bank conflicts.
ROUTE_BYTES = 2 * TILE_K + 64  # It holds a route's k-tile of inputs.
PARTIAL_PITCH = 20  # This many floats hold a route's 16 partial sums.

MAX_FRAGMENTS = 4
# `choose` shrinks the tiles if an SM would get fewer warps than the first of these. It then splits
# k until an SM gets the second.
MIN_WARPS_PER_SM = 10
TARGET_WARPS_PER_SM = 40


class TileConfig(NamedTuple):
    """How a block divides its work. It has row_warps x split_k warps.

    fragments: a tile has this many mma fragments of 8 routes.
    row_warps: a block computes this many times 16 pairs of rows.
    split_k: this many warps take the k-tiles of the same rows in turn.
    """

    fragments: int
    row_warps: int
    split_k: int

    def __str__(self) -> str:
        return f"{8 * self.fragments} routes, {self.row_warps} x {self.split_k} warps"


@functools.cache
def k_tile_mma(fragments: int, decodes: bool) -> DeviceFunction:
    """A warp multiplies one k-tile. Lane 4g + t supplies route g of each fragment, at `address`."""
    input_words = 4 * fragments

    @device_function
    def multiply(
        accumulators: LocalArray, words: LocalArray, scale_bias: LocalArray, address: int
    ) -> None:
        x = cuda.local.array(input_words, i32)
        a = cuda.local.array(4, i32)
        packed = cuda.local.array(8, i32)
        weights.pack_scales(packed, scale_bias, 4)
        for w in range(8):
            for j in range(fragments):
                loaded = ptx.ld_shared_v4_b32(address + 8 * j * ROUTE_BYTES + 64 * w)
                x[4 * j], x[4 * j + 1], x[4 * j + 2], x[4 * j + 3] = loaded
            for step in range(4):
                h, s = step & 1, step & 2
                weights.dequantize(a, words, packed, (h, w, s), decodes)
                for j in range(fragments):
                    b0, b1 = x[4 * j + s], x[4 * j + s + 1]
                    ptx.mma_bf16_into(accumulators, 8 * j + 4 * h, a[0], a[1], a[2], a[3], b0, b1)

    return multiply


@functools.cache
def epilogue(gated: bool, config: TileConfig) -> DeviceFunction:
    """The block adds up its split-K partial sums, and stores the results.

    `partials` is the shared address of floats laid out as [warp, matrix half, route, row]. A thread
    takes rows r and r + 4 of a route, because those share a word of the bf16 layout.
    """
    fragments, row_warps, split_k = config
    plane = 8 * fragments * PARTIAL_PITCH
    threads = 32 * row_warps * split_k

    @device_function
    def store(
        partials: int,
        target: Pointer,
        first: int,
        pitch: int,
        route_count: int,
        first_row: int,
        half: int,
    ) -> None:
        totals = cuda.local.array(4, f32)
        item = ptx.thread()
        while item < route_count * 8 * row_warps:
            route = item // (8 * row_warps)
            row_warp = (item >> 3) % row_warps
            row = 2 * (item & 4) + (item & 3)  # This is 0 to 3, or 8 to 11.
            for i in range(4):
                at = (
                    (2 * row_warp * split_k + (i >> 1)) * plane
                    + route * PARTIAL_PITCH
                    + row
                    + 4 * (i & 1)
                )
                totals[i] = ptx.ld_shared_f32(partials + 4 * at)
                for split in range(1, split_k):
                    totals[i] += ptx.ld_shared_f32(partials + 4 * (at + 2 * split * plane))
            start = (first + route) * pitch
            col = first_row + 16 * row_warp + row
            if gated:
                low = fast_silu(totals[0]) * totals[2]
                high = fast_silu(totals[1]) * totals[3]
                target[start + bf16_offset(col) + (col & 3)] = ptx.cvt_bf16x2(low, high)
            else:
                for i in range(4):
                    at = start + col + 4 * (i & 1) + half * (i >> 1)
                    target[at] = ptx.as_word(totals[i])
            item += threads

    return store


@functools.cache
def input_loader(config: TileConfig) -> DeviceFunction:
    """Starts copying a k-tile of the routes' rows. The warps that share it take the routes in turn.

    In a tile that is not full, the unused rows keep stale data. It reaches only accumulators that
    are never stored.
    """
    fragments, row_warps, split_k = config
    turns = ceil_div(8 * fragments, row_warps)

    @device_function
    def load(
        buffer: int, source: Pointer, first: int, route_count: int, k_tile: int, groups: int
    ) -> None:
        lane = ptx.thread() & 31
        row_warp = (ptx.thread() >> 5) // split_k
        pitch = (groups + 3) >> 2 << 7  # A row has 128 words for each k-tile.
        nbytes = 16 if 4 * k_tile + (lane & 3) < groups else 0  # Groups past the end become zeros.
        at = 128 * k_tile + 4 * lane
        for turn in range(turns):
            route = row_warp + turn * row_warps
            if route < route_count:
                to = buffer + route * ROUTE_BYTES + 16 * lane
                ptx.cp_async_16(to, source, (first + route) * pitch + at, nbytes)
        ptx.cp_async_commit_group()

    return load


@specialized
def tensor_core_experts(gated: bool, config: TileConfig, decodes: bool) -> Kernel:
    """Each split of k double-buffers its inputs. At the end, the partial sums reuse that memory."""
    fragments, row_warps, split_k = config
    multiply = k_tile_mma(fragments, decodes)
    store = epilogue(gated, config)
    load_inputs = input_loader(config)
    wait_for_inputs = ptx.cp_async_wait_group(0)
    tile_routes = 8 * fragments  # A thread also has this many accumulators.
    plane = tile_routes * PARTIAL_PITCH
    warps = row_warps * split_k
    stage_bytes = split_k * tile_routes * ROUTE_BYTES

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
        accumulators = cuda.local.array(tile_routes, f32)
        shared = ptx.cvta_shared(cuda.shared.array(0, u8, alignment=16), 0)
        words = cuda.local.array(32, i32)
        scale_bias = cuda.local.array(8, f32)
        order = sorted_ids, offsets, routes, experts
        row_block, expert, first, route_count = find_tile(
            order, half // (16 * row_warps), tile_routes
        )
        if route_count <= 0:
            return
        warp = ptx.thread() >> 5
        g, t = ptx.thread() >> 2 & 7, ptx.thread() & 3
        first_row = 16 * row_warps * row_block
        split = warp % split_k
        groups = cols >> 6
        k_tiles = (cols + TILE_K - 1) >> 8
        matrix = codes, scales, biases, groups, half
        row = first_row + 16 * (warp // split_k) + g
        first_group = (2 * expert * half + row) * groups + t
        for i in range(tile_routes):
            accumulators[i] = 0
        k_tile = split  # This k-tile exists, because split_k never exceeds k_tiles.
        current = shared + split * tile_routes * ROUTE_BYTES
        following = current + stage_bytes
        load_inputs(current, source, first, route_count, k_tile, groups)
        while k_tile - split < k_tiles:  # Every warp loops equally often, for the barrier's sake.
            inside = 4 * k_tile + t < groups
            weights.load(words, scale_bias, 4, matrix, first_group + 4 * k_tile, inside)
            wait_for_inputs()
            # This k-tile's inputs have all arrived, and every warp has read the previous ones.
            if row_warps > 1:
                cuda.syncthreads()
            else:
                ptx.bar_warp_sync()
            if k_tile + split_k < k_tiles:
                load_inputs(following, source, first, route_count, k_tile + split_k, groups)
            if k_tile < k_tiles:
                multiply(accumulators, words, scale_bias, current + g * ROUTE_BYTES + 16 * t)
            k_tile = k_tile + split_k
            current, following = following, current
        cuda.syncthreads()  # Every warp has read its last inputs.
        for i in range(tile_routes):
            # Bit 0 of i picks route 2t or 2t + 1, bit 1 row g or g + 8, bit 2 the matrix half, and
            # the higher bits the fragment.
            route = 8 * (i >> 3) + 2 * t + (i & 1)
            at = (2 * warp + (i >> 2 & 1)) * plane + route * PARTIAL_PITCH + g + 4 * (i & 2)
            ptx.st_shared_f32(shared + 4 * at, accumulators[i])
        cuda.syncthreads()  # Every partial sum is stored before any is read.
        store(shared, target, first, pitch, route_count, first_row, half)

    warps_per_sm = 16 if fragments < MAX_FRAGMENTS else 12  # The largest tile needs more registers.
    partial_bytes = 4 * warps * 2 * plane
    return Kernel(
        kernel,
        32 * warps,
        min_arch=80,
        min_blocks_per_sm=warps_per_sm // warps,
        shared_bytes=max(2 * stage_bytes, partial_bytes),
    )


def choose(routes: int, experts: int, half: int, cols: int) -> TileConfig:
    """Sizes the tiles by an expert's mean share of routes, and splits k enough to fill the card."""
    sms = driver.processors()

    # The tiles shrink if they would leave the card half empty.
    for_occupancy = ceil_div(routes * half, 8 * 16 * MIN_WARPS_PER_SM * sms)
    fragments = min(fragments_for(routes, experts), for_occupancy, MAX_FRAGMENTS)
    large_tile = fragments > 2

    # Each split repeats a warp's prologue and epilogue, which cost half as much as a k-tile. So of
    # the splits that give a warp the same number of k-tiles, this takes the smallest.
    tiles = max(min(routes, experts), routes // (8 * fragments))
    unsplit_warps = tiles * half // 16
    max_split_k = min(ceil_div(TARGET_WARPS_PER_SM * sms, unsplit_warps), 2 if large_tile else 4)
    k_tiles = ceil_div(cols, TILE_K)
    k_tiles_per_warp = ceil_div(k_tiles, max_split_k)
    split_k = ceil_div(k_tiles, k_tiles_per_warp)

    # A large tile's inputs are shared by more warps.
    if large_tile and split_k == 1 and half % (4 * 16) == 0:
        row_warps = 4
    elif split_k <= 2:
        row_warps = 2
    else:
        row_warps = 1
    return TileConfig(fragments, row_warps, split_k)
