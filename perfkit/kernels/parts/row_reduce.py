"""One value from each row: the kernel behind `row_sum` and `row_max`."""

import math
from typing import Any

from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import operands, rowwise
from perfkit.kernels.parts.rowwise import Tiling
from perfkit.lang import Floats, Kernel, Launch, cuda, f32, launcher, reductions, specialized
from perfkit.lang.reductions import Operation


def inputs(rng: Any, rows: int, cols: int) -> dict[str, Any]:
    return {"x": rng.standard_normal((rows, cols), dtype="float32")}


def example_arguments(rows: int, cols: int) -> dict[str, View]:
    return {"x": placeholder(rows, cols), "out": placeholder(rows)}


@specialized
def row_reduce(operation: Operation, shape: Tiling, once: bool, pdl: bool) -> Kernel:
    """The lanes walk along their row a span at a time. `once` says that one span covers it."""
    count, span, full = shape.per * shape.width, shape.span, shape.full
    combine, neutral = reductions.combiner(operation), 0.0 if operation == "sum" else -math.inf
    own = reductions.thread_reduce(operation, count)
    place, start, load, _, _ = rowwise.access(shape)
    wait, reduce = (
        rowwise.after_previous(shape, pdl),
        reductions.block_reduce(operation, shape.lanes),
    )

    def kernel(x: Floats, out: Floats, rows: int, cols: int, pitch: int) -> None:
        values, slots = cuda.local.array(count, f32), cuda.shared.array(32, f32, alignment=16)
        row, col, length = place(rows, cols)
        wait(x, start(row, pitch), col, length)
        total, at = f32(neutral), col
        while True:
            load(values, x, start(row, pitch), at, length, neutral)
            total = own(values) if once else combine(total, own(values))
            at += span
            if once or at >= length:
                break
        total = reduce(total, slots)
        if col == 0 and (full or row < rows):
            out[row] = total

    return Kernel(kernel, shape.threads, min_arch=80 if operation == "max" else 75, pdl=pdl)


def launch(operation: Operation, x: View, out: View, shape: Tiling, pdl: bool = False) -> Launch:
    rows, cols = x.shape
    kernel = row_reduce(operation, shape, cols <= shape.span, pdl)
    return kernel.over(shape.grid(rows), x, out, rows, cols, operands.pitch(x))


def checked_width(x: View, out: View) -> int:
    rows, _ = operands.matrices(x=x)
    operands.dense((rows,), out=out)
    return operands.width(x)


def fitted(operation: Operation, x: View, out: View, pdl: bool) -> Launch:
    # A row that one warp can hold needs no barrier. A longer one has its loads out soonest when
    # many lanes share them.
    one_warp = checked_width(x, out) * 8 * reductions.WARP >= x.shape[1]
    shape = rowwise.tiling(8 if one_warp else 2, 8, x)
    return launch(operation, x, out, shape._replace(streaming=True), pdl)


def rungs(operation: Operation) -> list[Any]:
    """The ladder for "sum" or "max"."""

    @launcher
    def block_per_row(x: View, out: View) -> Launch:
        """A block of 256 threads walks along each row, a float a thread at a time."""
        checked_width(x, out)
        return launch(operation, x, out, Tiling(256, 1, 1))

    @launcher
    def wide_loads(x: View, out: View) -> Launch:
        """Loads 16 bytes at once, which cuts the instructions and the waits to a quarter."""
        return launch(operation, x, out, Tiling(256, 1, checked_width(x, out)))

    @launcher
    def tuned(x: View, out: View) -> Launch:
        """Fits the block to the row and issues all loads before any is used: one wait."""
        return fitted(operation, x, out, pdl=False)

    @launcher
    def tuned_pdl(x: View, out: View) -> Launch:
        """The tuned kernel, started while the launch before it ends."""
        return fitted(operation, x, out, pdl=True)

    return [block_per_row, wide_loads, tuned, tuned_pdl]
