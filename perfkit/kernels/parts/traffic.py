"""Probes that move an operation's bytes and compute nothing. They time memory and the launch."""

from collections.abc import Callable

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UnsupportedError
from perfkit.kernels.parts import elementwise
from perfkit.kernels.parts.elementwise import Tile
from perfkit.kernels.parts.variants import ExampleArguments, planned_variant
from perfkit.lang import (
    Array,
    Floats,
    Kernel,
    Launch,
    Launcher,
    Stream,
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
VECTORS_PER_THREAD = 2
# The compiler drops a load whose value is never used. So a probe that has no result stores a word
# if the XOR of all that it loaded equals this, which almost never happens.
RARE = 0x5EED5EED


@specialized
def read_all(vectors_per_thread: int) -> Kernel:
    """Thread t loads its block's 16-byte vectors t, t + THREADS and so on."""
    count = 4 * vectors_per_thread

    def kernel(source: Words, out: Words, words: int) -> None:
        loaded = cuda.local.array(count, i32)
        first = 4 * (ptx.block() * (vectors_per_thread * THREADS) + ptx.thread())
        for j in range(vectors_per_thread):
            at = first + 4 * j * THREADS
            a, b, c, d = ptx.ld_nc_v4_b32(source, at, at < words)
            loaded[4 * j], loaded[4 * j + 1], loaded[4 * j + 2], loaded[4 * j + 3] = a, b, c, d
        checksum = i32(0)
        for i in range(count):
            checksum = i32(checksum ^ loaded[i])
        if checksum == RARE:
            out[0] = checksum

    return Kernel(kernel, THREADS)


def flat_read(source: View, out: View) -> Launch:
    """The fastest plain read of an aligned array of bytes. It skips a tail of under 16 bytes."""
    vectors = source.size // 16
    whole = View(source.address, (4 * vectors,), (4,), np.dtype(np.int32))
    grid = ceil_div(vectors, VECTORS_PER_THREAD * THREADS)
    return read_all(VECTORS_PER_THREAD).over(grid, whole, out, 4 * vectors)


@specialized
def move(two_inputs: bool, writes: bool, tile: Tile) -> Kernel:
    """Reads x, and y if there are `two_inputs`. If it `writes`, it stores x or x + y."""
    threads, vectors_per_thread, width, _ = tile
    load, store = vector_access(width, no_allocate=not writes)
    count = vectors_per_thread * width
    step = threads * width

    def kernel(x: Floats, y: Floats, out: Floats) -> None:
        values = cuda.local.array(count, f32)
        others = cuda.local.array(count, f32)
        first = ptx.block() * (vectors_per_thread * step) + ptx.thread() * width
        for j in range(vectors_per_thread):
            load(values, j * width, x, first + j * step, True, 0)
            if two_inputs:
                load(others, j * width, y, first + j * step, True, 0)
        total = f32(0)
        for i in range(count):
            values[i] = values[i] + others[i] if two_inputs else values[i]
            total += values[i]
        if writes:
            for j in range(vectors_per_thread):
                store(out, first + j * step, values, j * width)
        elif total == f32(3e38):  # This is never true, but it keeps the loads from being dropped.
            out[0] = total

    return Kernel(kernel, threads)


def plan(x: View, y: View | None, out: View, writes: bool) -> Launch:
    tile = elementwise.fitted(x.size)
    if not writes and tile.threads > THREADS:
        # With no stores, it takes more loads in flight to keep the memory busy.
        tile = tile._replace(threads=THREADS, vectors_per_thread=4)
    if x.size % tile.floats or not all(v.dense and v.address % 16 == 0 for v in (x, y or x, out)):
        raise UnsupportedError(f"moves only whole, aligned tiles of {tile.floats} floats")
    kernel = move(two_inputs=y is not None, writes=writes, tile=tile)
    return kernel.over(x.size // tile.floats, x, y or x, out)


@launcher
def _pairs(gate: Array, up: Array, out: Array, stream: Stream = None) -> Launch:
    return plan(gate, up, out, writes=True)


@launcher
def _copies(x: Array, out: Array, stream: Stream = None) -> Launch:
    return plan(x, None, out, writes=True)


@launcher
def _reads(x: Array, out: Array, stream: Stream = None) -> Launch:
    return plan(x, None, out, writes=False)


def _matrices(rows: int, cols: int) -> dict[str, View]:
    return {"x": placeholder(rows, cols), "out": placeholder(rows, cols)}


def _probe(
    fn: Launcher[...], example_arguments: ExampleArguments, nbytes: Callable[..., int]
) -> Variant:
    return planned_variant(
        fn, example_arguments, name="moves_only", role="probe", about=ABOUT, bytes=nbytes
    )


pairs = _probe(_pairs, elementwise.example_arguments, lambda n: 12 * n)
copies = _probe(_copies, _matrices, lambda rows, cols: 8 * rows * cols)
reads = _probe(_reads, _matrices, lambda rows, cols: 4 * rows * cols)
