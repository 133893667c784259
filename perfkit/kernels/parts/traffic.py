"""Probes that move an operation's bytes and compute nothing: what memory and the launch cost."""

from typing import Any

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UnsupportedError
from perfkit.kernels.parts import elementwise
from perfkit.kernels.parts.elementwise import Tile
from perfkit.kernels.parts.variants import planned_variant
from perfkit.lang import (
    Floats,
    Kernel,
    Launch,
    Words,
    ceil_div,
    cuda,
    f32,
    i32,
    launcher,
    ptx,
    specialized,
)
from perfkit.lang.vectors import vector_access
from perfkit.spec.variant import Variant

ABOUT = "Moves the same bytes, 16 at a time, and computes nothing."
THREADS = 256
RUNS = 2
# A probe that has no result stores only if all that it loaded folds into this word.
RARE = 0x5EED5EED


@specialized
def read_all(per: int) -> Kernel:
    """A thread loads `per` runs of 16 bytes, a block's width apart."""
    count = 4 * per

    def kernel(source: Words, out: Words, words: int) -> None:
        held = cuda.local.array(count, i32)
        first = 4 * (ptx.block() * (per * THREADS) + ptx.thread())
        for j in range(per):
            at = first + 4 * j * THREADS
            a, b, c, d = ptx.ld_nc_v4_b32(source, at, at < words)
            held[4 * j], held[4 * j + 1], held[4 * j + 2], held[4 * j + 3] = a, b, c, d
        mixed = i32(0)
        for i in range(count):
            mixed = i32(mixed ^ held[i])
        if mixed == RARE:
            out[0] = mixed

    return Kernel(kernel, THREADS)


def flat_read(source: View, out: View) -> Launch:
    """The fastest plain read of an aligned array of bytes, less any that do not fill 16."""
    runs = source.size // 16
    whole = View(source.address, (4 * runs,), (4,), np.dtype(np.int32))
    return read_all(RUNS).over(ceil_div(runs, RUNS * THREADS), whole, out, 4 * runs)


@specialized
def move(two: bool, writes: bool, tile: Tile) -> Kernel:
    threads, per, width, _ = tile
    load, store = vector_access(width, not writes)
    count, step = per * width, threads * width

    def kernel(x: Floats, y: Floats, out: Floats) -> None:
        values, others = cuda.local.array(count, f32), cuda.local.array(count, f32)
        first = ptx.block() * (per * step) + ptx.thread() * width
        for j in range(per):
            load(values, j * width, x, first + j * step, True, 0)
            if two:
                load(others, j * width, y, first + j * step, True, 0)
        total = f32(0)
        for i in range(count):
            values[i] = values[i] + others[i] if two else values[i]
            total += values[i]
        if writes:
            for j in range(per):
                store(out, first + j * step, values, j * width)
        elif total == f32(3e38):  # Never, but a load whose value has no use would be dropped.
            out[0] = total

    return Kernel(kernel, threads)


def plan(x: View, y: View | None, out: View, writes: bool) -> Launch:
    tile = elementwise.fitted(x.size)
    if not writes and tile.threads > 256:  # With nothing to write, more loads must be in flight.
        tile = tile._replace(threads=256, per=4)
    if x.size % tile.floats or not all(v.dense and v.address % 16 == 0 for v in (x, y or x, out)):
        raise UnsupportedError(f"moves only whole, aligned tiles of {tile.floats} floats")
    return move(y is not None, writes, tile).over(x.size // tile.floats, x, y or x, out)


@launcher
def _pairs(gate: View, up: View, out: View) -> Launch:
    return plan(gate, up, out, writes=True)


@launcher
def _copies(x: View, out: View) -> Launch:
    return plan(x, None, out, writes=True)


@launcher
def _reads(x: View, out: View) -> Launch:
    return plan(x, None, out, writes=False)


def _matrices(rows: int, cols: int) -> dict[str, View]:
    return {"x": placeholder(rows, cols), "out": placeholder(rows, cols)}


def _probe(fn: Any, example_arguments: Any, nbytes: Any) -> Variant:
    return planned_variant(
        fn, example_arguments, name="moves_only", role="probe", about=ABOUT, bytes=nbytes
    )


pairs = _probe(_pairs, elementwise.example_arguments, lambda n: 12 * n)
copies = _probe(_copies, _matrices, lambda rows, cols: 8 * rows * cols)
reads = _probe(_reads, _matrices, lambda rows, cols: 4 * rows * cols)
