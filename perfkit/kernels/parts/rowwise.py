"""How threads share the rows of a matrix: the tile configuration, and the accesses that use it."""

import functools
from typing import NamedTuple

from perfkit import driver
from perfkit.driver.views import View
from perfkit.kernels.parts import operands
from perfkit.lang import DeviceFunction, LocalArray, Pointer, ceil_div, device_function, ptx
from perfkit.lang.reductions import WARP
from perfkit.lang.vectors import WAVE_FLOATS, WAVE_THREADS, vector_access

# Rows that take at most a warp each share blocks of this size, or of half of it if they are `few`.
MULTI_ROW_THREADS = 128
MAX_THREADS_PER_ROW = 1024


class Tiling(NamedTuple):
    """A tile configuration. A tile is the part of a row that the row's threads take at a time.

    Thread t takes the tile's vectors t, t + threads_per_row and so on, so accesses are coalesced.

    width: the floats in a vector.
    full: the rows are exactly one tile long, lie back to back and fill whole blocks, so that no
        access needs a bounds check.
    many: there are more rows than the card can work on in one wave.
    few: there are fewer rows than the card has SMs.
    streaming: loads are no-allocate ones, because the row will not be read again.
    """

    threads_per_row: int
    vectors_per_thread: int
    width: int
    full: bool = False
    many: bool = False
    few: bool = False
    streaming: bool = False

    def __str__(self) -> str:
        sizes = f"{self.threads_per_row} threads of {self.vectors_per_thread} x {self.width}"
        flags = [name for name in ("full", "many", "few", "streaming") if getattr(self, name)]
        return " ".join([sizes, *flags])

    @property
    def threads(self) -> int:
        """The threads in a block."""
        if self.threads_per_row > WARP:
            return self.threads_per_row
        return MULTI_ROW_THREADS // 2 if self.few else MULTI_ROW_THREADS

    @property
    def tile_width(self) -> int:
        """The columns in a tile."""
        return self.threads_per_row * self.vectors_per_thread * self.width

    def grid(self, rows: int) -> int:
        return ceil_div(rows, self.threads // self.threads_per_row)


def power_of_two(least: int) -> int:
    """The smallest power of two that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()


def tiling(*views: View, target_vectors: int, max_vectors: int) -> Tiling:
    """Chooses enough threads per row for each to take about `target_vectors` vectors.

    No thread takes more than `max_vectors` at a time, so a very long row needs several tiles.
    """
    rows, cols = views[0].shape
    width = operands.width(*views)
    vectors = ceil_div(cols, width)
    threads = max(power_of_two(ceil_div(vectors, target_vectors)), min(power_of_two(vectors), WARP))
    # Only two of the largest blocks fit on an SM, and it idles while both wait at a barrier. So
    # blocks are half that size, if one tile then still covers the row.
    half_is_enough = vectors <= max_vectors * MAX_THREADS_PER_ROW // 2
    threads = min(threads, MAX_THREADS_PER_ROW // 2 if half_is_enough else MAX_THREADS_PER_ROW)
    vectors_per_thread = min(max(ceil_div(vectors, threads), 1), max_vectors)
    few = threads == WARP and rows < driver.processors()
    config = Tiling(threads, vectors_per_thread, width, many=rows * cols > WAVE_FLOATS, few=few)
    whole_blocks = rows % (config.threads // threads) == 0
    full = cols == config.tile_width and whole_blocks and all(view.dense for view in views)
    return config._replace(full=full)


class Access(NamedTuple):
    """The device functions for one tile configuration.

    `first` is the index at which a row starts, and `col` is this thread's first column in a tile.

    place(rows, cols): returns this thread's row, its first column, and the row's length. A thread
        past the last row gets the length 0. It must not exit, because every lane of a warp takes
        part in the shuffles.
    start(row, pitch): returns the index of the row's first element.
    load(values, x, first, col, length, fill): loads this thread's vectors of a tile.
    store(out, first, col, length, values): stores them.
    prefetch(x, first, col, length): prefetches them into L2.
    """

    place: DeviceFunction
    start: DeviceFunction
    load: DeviceFunction
    store: DeviceFunction
    prefetch: DeviceFunction


@functools.cache
def access(config: Tiling) -> Access:
    threads_per_row, vectors_per_thread, width, full = config[:4]
    shift = threads_per_row.bit_length() - 1
    rows_per_block = config.threads // threads_per_row
    step = threads_per_row * width
    tile_width = config.tile_width
    load_vector, store_vector = vector_access(width, no_allocate=config.streaming)

    @device_function
    def place(rows: int, cols: int) -> tuple[int, int, int]:
        if rows_per_block == 1:
            return ptx.block(), ptx.thread() * width, cols
        row = ptx.block() * rows_per_block + (ptx.thread() >> shift)
        return (
            row,
            (ptx.thread() & (threads_per_row - 1)) * width,
            cols if full or row < rows else 0,
        )

    @device_function
    def start(row: int, pitch: int) -> int:
        return row * (tile_width if full else pitch)

    @device_function
    def load(
        values: LocalArray, x: Pointer, first: int, col: int, length: int, fill: float
    ) -> None:
        for j in range(vectors_per_thread):
            at = col + j * step
            load_vector(values, j * width, x, first + at, full or at < length, fill)

    @device_function
    def store(out: Pointer, first: int, col: int, length: int, values: LocalArray) -> None:
        for j in range(vectors_per_thread):
            if full or col + j * step < length:
                store_vector(out, first + col + j * step, values, j * width)

    @device_function
    def prefetch(x: Pointer, first: int, col: int, length: int) -> None:
        for j in range(vectors_per_thread):
            if full or col + j * step < length:
                ptx.prefetch_l2(x, first + col + j * step)

    return Access(place, start, load, store, prefetch)


@functools.cache
def pdl_wait(config: Tiling, pdl: bool) -> DeviceFunction:
    """Under PDL, lets the next launch start, and waits for the previous one.

    Unless the rows are `many`, it prefetches the row's first tile into L2 before it waits.
    """
    prefetch = access(config).prefetch
    early = not config.many

    @device_function
    def wait(x: Pointer, first: int, col: int, length: int) -> None:
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            if early:
                prefetch(x, first, col, length)
            ptx.griddepcontrol_wait()

    return wait


@functools.cache
def later_row_prefetch(config: Tiling) -> DeviceFunction:
    """Prefetches a later block's row into L2, so that DRAM stays busy while this block computes.

    That row is an eighth of a wave ahead. At a greater distance, rows are evicted before their use.
    """
    wanted = config.many and config.width == operands.WIDE and config.threads_per_row > WARP
    ahead = min(WAVE_THREADS // 8 // config.threads, WAVE_FLOATS // 8 // config.tile_width)

    @device_function
    def prefetch_later_row(x: Pointer, row: int, rows: int, cols: int, pitch: int) -> None:
        if wanted and ptx.thread() == 0 and row + ahead < rows:
            ptx.cp_async_bulk_prefetch(x, (row + ahead) * pitch, 4 * cols)

    return prefetch_later_row
