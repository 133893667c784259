"""The tuned kernel's body, which splits the context across blocks (as in Flash-Decoding).

A block takes the query heads that share a key-value head, so the cache is read once. The context is
cut into chunks of one tile for each warp, and the splits take the chunks round robin. So the grid
does not depend on the context's length, and a split that gets no chunk exits at once.
"""

import functools
import math
from typing import Any, NamedTuple

from perfkit import driver
from perfkit.kernels.decode_attention import combine, exchange, tile
from perfkit.kernels.decode_attention.combine import LOG_SUM, PARTIAL_FLOATS
from perfkit.kernels.decode_attention.tile import MAXIMUM, TOTAL
from perfkit.kernels.parts.across_blocks import shared_address
from perfkit.lang import (
    DeviceFunction,
    LocalArray,
    Pointer,
    ceil_div,
    cuda,
    device_function,
    f32,
    i32,
    i64,
    ptx,
    u32,
)

WARPS = 8
THREADS = 32 * WARPS
CHUNK = WARPS * tile.KEYS
HEAD_SIZES = (64, 128)
# A row of the cache has this many bytes for each dimension.
ELEMENT_BYTES = 2


class Heads(NamedTuple):
    """The query heads share the key-value heads in groups. All have `size` dimensions."""

    query_count: int
    kv_count: int
    size: int

    def __str__(self) -> str:
        return f"{self.query_count} and {self.kv_count} heads of {self.size}"

    @property
    def group(self) -> int:
        return self.query_count // self.kv_count

    @property
    def per_block(self) -> int:
        return max(each for each in range(1, tile.MAX_HEADS + 1) if self.group % each == 0)

    @property
    def blocks_per_split(self) -> int:
        return self.query_count // self.per_block

    @property
    def max_splits(self) -> int:
        """With this many, the grid has a block for each SM."""
        return max(driver.processors() // self.blocks_per_split, 1)

    def splits(self, capacity: int) -> int:
        return min(self.max_splits, ceil_div(capacity, CHUNK))

    @property
    def exchange_words(self) -> int:
        return exchange.words(self.max_splits, self.query_count * self.size)

    @property
    def shared_bytes(self) -> int:
        return combine.shared_bytes(WARPS, self.per_block, self.size)


@device_function
def no_further_key(partial: LocalArray, is_last_split: bool, extra: Any) -> None:
    for i in range(4):
        partial[i] = 0
    partial[LOG_SUM] = -math.inf


@functools.cache
def first_head_of_block(heads: Heads) -> DeviceFunction:
    per_block, blocks_per_split = heads.per_block, heads.blocks_per_split

    @device_function
    def first_head() -> int:
        return i64(u32(ptx.block()) % u32(blocks_per_split)) * per_block

    return first_head


@functools.cache
def attention(
    heads: Heads,
    dtype: str,
    load_query: DeviceFunction,
    store: DeviceFunction,
    further_key: DeviceFunction = no_further_key,
) -> DeviceFunction:
    """Makes the whole kernel from three functions, which all get the caller's `extra`.

    load_query(query, extra): fills a lane's registers. The first tiles are in flight by then.
    store(values, first, inside, extra): takes four elements of the output. Whole warps call it.
    further_key(partial, is_last_split, extra): fills in the partial result of a key that is not
        among the cache's `length` entries. Only the last split may count it.
    """
    vectors, key_place, value_place, weigh, accumulate = tile.tile_functions(heads.size, dtype)
    first_head = first_head_of_block(heads)
    over_warps = combine.over_warps(WARPS, heads.per_block, heads.size)
    begin, send, receive = exchange.exchange(heads.query_count * heads.size, dtype)
    head_size, group, blocks_per_split = heads.size, heads.group, heads.blocks_per_split
    row_bytes = ELEMENT_BYTES * head_size
    tile_words, query_words, accumulator_count = 4 * vectors, 2 * vectors, head_size // 4
    storing_threads = heads.per_block * head_size // 4
    load_vector = ptx.ld_words(16, "global.L1::no_allocate", 0)

    def tile_loader(place: DeviceFunction) -> DeviceFunction:
        @device_function
        def load(registers: LocalArray, cache: Pointer, row: int, present: int) -> None:
            own_key, own_byte = place(0, ptx.thread() & 31)
            start = ptx.opaque((row + own_key) * row_bytes + own_byte)
            left = i32(present - own_key)
            for j in range(vectors):
                key, byte = place(j, 0)
                a, b, c, d = load_vector(cache, start + (key * row_bytes + byte), key < left)
                registers[4 * j], registers[4 * j + 1] = a, b
                registers[4 * j + 2], registers[4 * j + 3] = c, d

        return load

    load_keys, load_values = tile_loader(key_place), tile_loader(value_place)

    @device_function
    def attend(
        cache: tuple[Pointer, Pointer],
        workspace: Pointer,
        capacity: int,
        splits: int,
        length: int,
        extra: Any,
    ) -> None:
        query = cuda.local.array(query_words, i32)
        keys = cuda.local.array(tile_words, i32)
        values = cuda.local.array(tile_words, i32)
        weights = cuda.local.array(2, i32)
        softmax = cuda.local.array(2, f32)
        accumulators = cuda.local.array(accumulator_count, f32)
        partial = cuda.local.array(PARTIAL_FLOATS, f32)
        split = i32(u32(ptx.block()) // u32(blocks_per_split))
        first_row = first_head() // group * capacity
        first_key = i32(split * CHUNK + (ptx.thread() >> 5) * tile.KEYS)
        last_split = i32(min(i32(splits - 1), i32(max(length - 1, 0) // CHUNK)))
        if split > last_split:
            ptx.exit_thread()
        load_keys(keys, cache[0], first_row + first_key, i32(length - first_key))
        load_values(values, cache[1], first_row + first_key, i32(length - first_key))
        first = ptx.opaque(first_head() * head_size + 4 * min(ptx.thread(), storing_threads - 1))
        softmax[MAXIMUM], softmax[TOTAL] = -math.inf, 0
        for i in range(accumulator_count):
            accumulators[i] = 0
        load_query(query, extra)
        last_epoch = begin(workspace, first, split, last_split)
        while first_key < length:
            next_key = i32(first_key + splits * CHUNK)
            weigh(weights, softmax, accumulators, query, keys, i32(length - first_key))
            accumulate(accumulators, weights, values)
            if next_key >= length:  # Without this, ptxas makes the softmax wait for the values.
                break
            load_keys(keys, cache[0], first_row + next_key, i32(length - next_key))
            load_values(values, cache[1], first_row + next_key, i32(length - next_key))
            first_key = next_key
        further_key(partial, split == last_split, extra)
        over_warps(partial, softmax, accumulators, shared_address())
        inside = ptx.thread() < storing_threads
        if split < last_split:
            if inside:
                send(partial, workspace, first, split, last_epoch)
        elif ptx.thread() & -32 < storing_threads:
            if split > 0:
                receive(partial, workspace, first, split, last_epoch)
            store(partial, first, inside, extra)

    return attend
