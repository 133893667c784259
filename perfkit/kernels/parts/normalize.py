"""Divides a row by its norm: the arithmetic behind `rms_norm` and `norm`."""

import functools

from perfkit.kernels.parts import across_blocks, rowwise
from perfkit.kernels.parts.rowwise import Cursor, Row
from perfkit.kernels.parts.tiling import Tiling
from perfkit.lang import (
    DeviceFunction,
    LocalArray,
    Pointer,
    cuda,
    device_function,
    f32,
    i32,
    ptx,
    reductions,
)


def sum_of_squares(count: int) -> DeviceFunction:
    """Sums the squares of a thread's values in up to four FMA chains, which can overlap."""
    chains = min(count, 4)
    total = reductions.thread_reduce("sum", chains)

    @device_function
    def squares_of(values: LocalArray) -> float:
        accumulators = cuda.local.array(chains, f32)
        for i in range(chains):
            accumulators[i] = values[i] * values[i]
        for i in range(chains, count):
            accumulators[i % chains] = ptx.fma(values[i], values[i], accumulators[i % chains])
        return total(accumulators)

    return squares_of


def scalars(config: Tiling, norm: str, cols: int, eps: float) -> tuple[float, float]:
    """Returns 1 / cols, and eps as the operation takes it.

    For "rms", each thread adds a share of eps to its squares, which leaves less to do after the
    barrier.
    """
    share = cols / config.threads_per_row if norm == "rms" else 1
    return 1 / max(cols, 1), float(eps) * share


@functools.cache
def operation(config: Tiling, norm: str, weighted: bool) -> DeviceFunction:
    """The first pass sums the squares, and the second scales and writes the row.

    The second pass runs backwards. It starts with the tile that is still in registers, so a row of
    one tile is read only once, and goes on to those that a cache is likeliest to hold. `norm` is
    "rms" or "l2". The extras are the weights, which are read only if `weighted`, and the `scalars`.
    """
    count = config.values_per_thread
    tile_width = config.tile_width
    one_tile = config.one_tile
    is_rms = norm == "rms"
    words, fetch, unpack, _, _ = rowwise.access(config)
    _, fetch_own, _, _, store = rowwise.access(config, own_share=True)
    _, fetch_weights, unpack_weights, _, _ = rowwise.access(config, own_share=True, weights=True)
    # Every load of the weights fills one of these registers.
    words_per_load = 1 if config.layout in ("scalar", "ragged") else 4
    hides_latency = weighted and config.layout not in ("staged", "packed")
    own_share_first = rowwise.own_share_first(config)
    # Only one vector of a spread row's weights is loaded.
    loaded_words = words_per_load if config.spread > 1 else words
    squares_of = sum_of_squares(count)
    row_sum = across_blocks.row_reduce("sum", config)

    @device_function
    def normalize(
        source: Row, target: Row, cursor: Cursor, extras: tuple[Pointer, float, float]
    ) -> None:
        weight, inverse_cols, eps = extras
        values, weights = cuda.local.array(count, f32), cuda.local.array(count, f32)
        raw, raw_weights = cuda.local.array(words, i32), cuda.local.array(words, i32)
        slots = cuda.shared.array(32, f32, alignment=16)
        squares, done = eps if is_rms else f32(0), 0
        while True:
            is_last = one_tile or done + tile_width >= cursor[2]
            fetch(raw, source, cursor, done)
            if weighted and is_last:
                fetch_weights(raw_weights, (weight, 0, 1), cursor, done)
            unpack(values, raw)
            squares += squares_of(values)
            if is_last:
                break
            done += tile_width
        own_share_first(values)
        if hides_latency:
            # This keeps ptxas from sinking the weights' loads to after the reduction. The shift
            # gives 0, except in a thread past the last row, which stores nothing.
            for i in range(0, loaded_words, words_per_load):
                squares = ptx.depend_on(squares, ptx.as_float(raw_weights[i]), cursor[3] >> 63)
        squares = row_sum(squares, slots, target, cursor)
        if is_rms:
            scale = ptx.rsqrt(squares * inverse_cols)
        else:
            scale = ptx.reciprocal(ptx.maximum(ptx.sqrt(squares), eps))
        while True:
            if weighted:
                unpack_weights(weights, raw_weights)
            for i in range(count):
                values[i] = values[i] * scale * weights[i] if weighted else values[i] * scale
            store(target, cursor, done, values)
            if one_tile or done == 0:
                break
            done -= tile_width
            fetch_own(raw, source, cursor, done)
            if weighted:
                fetch_weights(raw_weights, (weight, 0, 1), cursor, done)
            unpack(values, raw)

    return normalize
