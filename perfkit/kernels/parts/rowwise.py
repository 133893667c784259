"""A thread's accesses to its part of a row, for any tile configuration."""

import functools
from typing import NamedTuple

from perfkit.kernels.parts import typed
from perfkit.kernels.parts.tiling import Tiling
from perfkit.lang import (
    DeviceFunction,
    LocalArray,
    Pointer,
    cuda,
    device_function,
    f32,
    i32,
    i64,
    ptx,
    u8,
)

# A row is an array of bytes, the index of the row's first element, and the elements' stride.
Row = tuple[Pointer, int, int]
# This is the thread's number within its row, the columns at which the row's whole vectors start
# and end, and the row's length. A thread past the last row has the length -1. It must not exit,
# because every lane of a warp takes part in the shuffles.
Cursor = tuple[int, int, int, int]

# Distances within a row are capped at this, so that bounds checks need only 32 bits.
FAR = 1 << 30


@functools.cache
def placement(config: Tiling) -> DeviceFunction:
    """The function returns a thread's row, its number within that row, and the row's length."""
    threads = config.threads
    threads_per_row = config.threads_per_row
    rows_per_block = config.rows_per_block
    row_shift = threads_per_row.bit_length() - 1
    blocks = config.blocks_per_row
    block_shift = blocks.bit_length() - 1
    full = config.layout == "full"

    @device_function
    def in_own_blocks(rows: int, cols: int) -> tuple[int, int, int]:
        rank = ptx.block() & (blocks - 1)
        return ptx.block() >> block_shift, rank * threads + ptx.thread(), cols

    @device_function
    def in_shared_block(rows: int, cols: int) -> tuple[int, int, int]:
        row = ptx.block() * rows_per_block + (ptx.thread() >> row_shift)
        return row, ptx.thread() & (threads_per_row - 1), cols if full or row < rows else -1

    return in_own_blocks if rows_per_block == 1 else in_shared_block


@functools.cache
def cursor_maker(config: Tiling) -> DeviceFunction:
    size = typed.size_of(config.dtype)
    width = config.width

    @device_function
    def whole(row: Row, thread: int, length: int) -> Cursor:
        return thread, 0, length, length

    @device_function
    def ragged(row: Row, thread: int, length: int) -> Cursor:
        columns = max(length, 0)
        start = min(i64(ptx.bytes_to_alignment(row[0], size * row[1])) >> (size >> 1), columns)
        return thread, start, start + ((columns - start) & -width), length

    return ragged if config.layout == "ragged" else whole


class Access(NamedTuple):
    """The device functions for a thread's part of the tile that starts `done` columns into a row.

    Of a thread's values, those of a ragged row's head and tail come last. They belong to the first
    tile.

    words: the size of `raw`, in int32 registers.
    fetch(raw, row, cursor, done): starts the loads.
    unpack(values, raw): converts what was loaded to float32.
    load(values, row, cursor, done): does both.
    store(row, cursor, done, values): rounds and stores.
    """

    words: int
    fetch: DeviceFunction
    unpack: DeviceFunction
    load: DeviceFunction
    store: DeviceFunction


@functools.cache
def access(
    config: Tiling, fill: float = 0, own_share: bool = False, weights: bool = False
) -> Access:
    """Loads give `fill` beyond the row.

    own_share: where the row is `spread`, only the vector that this block writes is accessed. It is
        then the first of a thread's values, which is where `own_share_first` puts it.
    weights: the row is a vector that every row of the matrix reads, at its own columns.
    """
    space: ptx.Space = "global"
    if not weights and config.layout == "staged":
        space = "shared"
    elif not weights and config.streaming:
        space = "global.L1::no_allocate"
    aligned = not (weights and config.layout == "ragged")
    vector = typed.access(config.dtype, config.width, fill, space, aligned)
    if config.layout == "packed" and not weights:
        vector = typed.register_access()
    _, load_vector, unpack_vector, store_vector = vector
    vectors = config.vectors_per_thread
    width = config.width
    step = config.threads_per_row * width
    full = config.layout == "full"
    one_tile = config.one_tile
    spread = config.spread if own_share else 1
    vector_words = vector.words * vectors
    words = vector_words + config.edges_per_thread
    fetch_edges, unpack_edges, store_edges = _edge_access(config, fill, space, vector_words, spread)
    shared_cols = 0 if weights else config.shared_tiles * config.tile_width
    load_shared = _shared_load(config, fill) if shared_cols else _no_shared_load

    @device_function
    def locate(cursor: Cursor, done: int) -> tuple[int, int]:
        """Returns the thread's first column, and the distance from there to the vectors' end."""
        col = cursor[1] + done + cursor[0] * width
        if spread > 1:
            col += step * cuda.blockIdx.y
        return col, i32(cursor[2] - col if one_tile else min(cursor[2] - col, FAR))

    @device_function
    def is_inside(j: int, left: int) -> bool:
        return (full or j * step < left) and (spread == 1 or j == 0)

    @device_function
    def fetch(raw: LocalArray, row: Row, cursor: Cursor, done: int) -> None:
        col, left = locate(cursor, done)
        if shared_cols > 0 and done < shared_cols:
            load_shared(raw, done, left)
        else:
            for j in range(vectors):
                load_vector(raw, j, row[0], row[1] + (col + j * step) * row[2], is_inside(j, left))
        fetch_edges(raw, row, cursor, done)

    @device_function
    def unpack(values: LocalArray, raw: LocalArray) -> None:
        for j in range(vectors):
            unpack_vector(values, raw, j)
        unpack_edges(values, raw)

    @device_function
    def load(values: LocalArray, row: Row, cursor: Cursor, done: int) -> None:
        raw = cuda.local.array(words, i32)
        fetch(raw, row, cursor, done)
        unpack(values, raw)

    @device_function
    def store(row: Row, cursor: Cursor, done: int, values: LocalArray) -> None:
        col, left = locate(cursor, done)
        for j in range(vectors):
            store_vector(row[0], row[1] + (col + j * step) * row[2], values, j, is_inside(j, left))
        store_edges(row, cursor, done, values)

    return Access(words, fetch, unpack, load, store)


@functools.cache
def copy_to_shared(config: Tiling) -> DeviceFunction:
    """The function starts copying a thread's vectors of the `shared_tiles`, all at once.

    Only that thread reads them, so they need no barrier.
    """
    vectors = config.shared_tiles * config.vectors_per_thread
    width, threads = config.width, config.threads
    step = config.threads_per_row * width
    size = typed.size_of(config.dtype)

    @device_function
    def copy(row: Row, cursor: Cursor) -> None:
        tiles = cuda.shared.array(0, u8, alignment=16)
        col = cursor[1] + cursor[0] * width
        for j in range(vectors):
            if col + j * step < cursor[2]:
                at = 16 * (j * threads + ptx.thread())
                ptx.cp_async_up_to_16(tiles, at, row[0], size * (row[1] + col + j * step), 16)
        ptx.cp_async_commit_group()

    return copy if vectors else _no_copy


def _shared_load(config: Tiling, fill: float) -> DeviceFunction:
    """The function loads a copied tile. `left` is the distance to the vectors' end."""
    vectors, width, threads = config.vectors_per_thread, config.width, config.threads
    step = config.threads_per_row * width
    block_shift = config.blocks_per_row.bit_length() - 1
    load_vector = typed.access(config.dtype, width, fill, "shared").load
    wait_for_copies = ptx.cp_async_wait_group(0)

    @device_function
    def load(raw: LocalArray, done: int, left: int) -> None:
        wait_for_copies()
        tiles = cuda.shared.array(0, u8, alignment=16)
        first = i32((done >> block_shift) + ptx.thread() * width)
        for j in range(vectors):
            load_vector(raw, j, tiles, i32(first + j * threads * width), j * step < left)

    return load


@functools.cache
def own_share_first(config: Tiling) -> DeviceFunction:
    """Where the row is `spread`, moves the vector that this block writes to the front of `values`.

    The compiler can then drop all work on the other vectors that would follow the reduction.
    """
    spread, width = config.spread, config.width

    @device_function
    def move(values: LocalArray) -> None:
        for j in range(1, spread):
            for i in range(width):
                values[i] = ptx.selp(values[j * width + i], values[i], cuda.blockIdx.y == j)

    return move


@device_function
def _no_copy(row: Row, cursor: Cursor) -> None:
    pass


@device_function
def _no_shared_load(raw: LocalArray, done: int, left: int) -> None:
    pass


@device_function
def _no_fetch(raw: LocalArray, row: Row, cursor: Cursor, done: int) -> None:
    pass


@device_function
def _no_unpack(values: LocalArray, raw: LocalArray) -> None:
    pass


@device_function
def _no_store(row: Row, cursor: Cursor, done: int, values: LocalArray) -> None:
    pass


def _edge_access(
    config: Tiling, fill: float, space: ptx.Space, first_word: int, spread: int
) -> tuple[DeviceFunction, DeviceFunction, DeviceFunction]:
    """Returns `fetch`, `unpack` and `store` for the head and the tail of a ragged row."""
    edges = config.edges_per_thread
    if not edges:
        return _no_fetch, _no_unpack, _no_store
    _, load_element, unpack_element, store_element = typed.access(config.dtype, 1, fill, space)
    threads_per_row = config.threads_per_row
    first_value = config.vectors_per_thread * config.width

    @device_function
    def locate(cursor: Cursor, done: int, j: int) -> tuple[int, bool]:
        thread, start, end, length = cursor
        col = thread + j * threads_per_row
        if col >= start:
            col += end - start
        return col, done == 0 and col < length and (spread == 1 or cuda.blockIdx.y == 0)

    @device_function
    def fetch(raw: LocalArray, row: Row, cursor: Cursor, done: int) -> None:
        for j in range(edges):
            col, inside = locate(cursor, done, j)
            load_element(raw, first_word + j, row[0], row[1] + col, inside)

    @device_function
    def unpack(values: LocalArray, raw: LocalArray) -> None:
        word, value = cuda.local.array(1, i32), cuda.local.array(1, f32)
        for j in range(edges):
            word[0] = raw[first_word + j]
            unpack_element(value, word, 0)
            values[first_value + j] = value[0]

    @device_function
    def store(row: Row, cursor: Cursor, done: int, values: LocalArray) -> None:
        for j in range(edges):
            col, inside = locate(cursor, done, j)
            store_element(row[0], row[1] + col, values, first_value + j, inside)

    return fetch, unpack, store
