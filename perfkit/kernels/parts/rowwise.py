"""How threads share the rows of a matrix."""

import functools
from typing import Any, NamedTuple

from perfkit import driver
from perfkit.driver.views import View
from perfkit.kernels.parts import operands
from perfkit.lang import ceil_div, device_function, ptx
from perfkit.lang.reductions import WARP
from perfkit.lang.vectors import WAVE_FLOATS, WAVE_THREADS, vector_access

# Rows of at most a warp's lanes share blocks of this size, or of half if they are `few`.
SHARED_BLOCK = 128
MOST_LANES = 1024


class Tiling(NamedTuple):
    """`lanes` threads share a row. Each takes `per` chunks of `width` floats at a time.

    Lane l owns chunks l, l + lanes and so on, so a warp's accesses lie side by side. `full` says
    that the rows are exactly one span long and lie back to back, so that nothing needs a guard.
    `many` says that there are more rows than the card can work on at once, and `few` fewer than it
    has multiprocessors. `streaming` loads tell the caches that the row will not be read again.
    """

    lanes: int
    per: int
    width: int
    full: bool = False
    many: bool = False
    few: bool = False
    streaming: bool = False

    def __str__(self) -> str:
        flags = [name for name in ("full", "many", "few", "streaming") if getattr(self, name)]
        return " ".join([f"{self.lanes} lanes of {self.per} x {self.width}", *flags])

    @property
    def threads(self) -> int:
        return self.lanes if self.lanes > WARP else SHARED_BLOCK >> self.few

    @property
    def span(self) -> int:
        """The columns that the lanes take at a time."""
        return self.lanes * self.per * self.width

    def grid(self, rows: int) -> int:
        return ceil_div(rows, self.threads // self.lanes)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def tiling(per: int, most: int, *views: View) -> Tiling:
    """Enough lanes to hold a row at about `per` chunks each. A lane takes `most` at most."""
    (rows, cols), width = views[0].shape, operands.width(*views)
    chunks = ceil_div(cols, width)
    lanes = max(power_of_two(ceil_div(chunks, per)), min(power_of_two(chunks), WARP))
    # Only two of the largest blocks fit a multiprocessor, and it idles while both are at a barrier.
    lanes = min(lanes, MOST_LANES // 2 if chunks <= most * MOST_LANES // 2 else MOST_LANES)
    each = min(max(ceil_div(chunks, lanes), 1), most)
    few = lanes == WARP and rows < driver.processors()
    found = Tiling(lanes, each, width, many=rows * cols > WAVE_FLOATS, few=few)
    whole_blocks = rows % (found.threads // lanes) == 0
    return found._replace(full=cols == found.span and whole_blocks and all(v.dense for v in views))


class Access(NamedTuple):
    """Device functions for one tiling. `first` is where a row starts, and `col` a lane's column.

    place(rows, cols): this thread's row, its first column, and the row's length. That is 0 for a
        spare thread, which must stay because every lane of a warp takes part in its shuffles.
    start(row, pitch): the index of the row's first element.
    load(values, x, first, col, length, fill), store(out, first, col, length, values): a lane's
        part of a span.
    prefetch(x, first, col, length): starts that part on its way into L2.
    """

    place: Any
    start: Any
    load: Any
    store: Any
    prefetch: Any


@functools.cache
def access(shape: Tiling) -> Access:
    lanes, per, width, full = shape[:4]
    shift, rows_per_block = lanes.bit_length() - 1, shape.threads // lanes
    step, span = lanes * width, shape.span
    load_chunk, store_chunk = vector_access(width, shape.streaming)

    @device_function
    def place(rows: int, cols: int) -> tuple[int, int, int]:
        if rows_per_block == 1:
            return ptx.block(), ptx.thread() * width, cols
        row = ptx.block() * rows_per_block + (ptx.thread() >> shift)
        return row, (ptx.thread() & (lanes - 1)) * width, cols if full or row < rows else 0

    @device_function
    def start(row: int, pitch: int) -> int:
        return row * (span if full else pitch)

    @device_function
    def load(values: Any, x: Any, first: int, col: int, length: int, fill: float) -> None:
        for j in range(per):
            at = col + j * step
            load_chunk(values, j * width, x, first + at, full or at < length, fill)

    @device_function
    def store(out: Any, first: int, col: int, length: int, values: Any) -> None:
        for j in range(per):
            if full or col + j * step < length:
                store_chunk(out, first + col + j * step, values, j * width)

    @device_function
    def prefetch(x: Any, first: int, col: int, length: int) -> None:
        for j in range(per):
            if full or col + j * step < length:
                ptx.prefetch_l2(x, first + col + j * step)

    return Access(place, start, load, store, prefetch)


@functools.cache
def after_previous(shape: Tiling, pdl: bool) -> Any:
    """Under PDL, waits for the launch before. Unless rows are many, they head for L2 meanwhile."""
    prefetch, early = access(shape).prefetch, not shape.many

    @device_function
    def wait(x: Any, first: int, col: int, length: int) -> None:
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            if early:
                prefetch(x, first, col, length)
            ptx.griddepcontrol_wait()

    return wait


@functools.cache
def looking_ahead(shape: Tiling) -> Any:
    """Sends a later block's row to L2, so that DRAM stays busy while this block computes.

    The distance is an eighth of a wave of blocks. Further, and rows are evicted before their use.
    """
    wanted = shape.many and shape.width == operands.WIDE and shape.lanes > WARP
    ahead = min(WAVE_THREADS // 8 // shape.threads, WAVE_FLOATS // 8 // shape.span)

    @device_function
    def look(x: Any, row: int, rows: int, cols: int, pitch: int) -> None:
        if wanted and ptx.thread() == 0 and row + ahead < rows:
            ptx.cp_async_bulk_prefetch(x, (row + ahead) * pitch, 4 * cols)

    return look
