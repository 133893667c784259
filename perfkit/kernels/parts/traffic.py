"""Probes that move an operation's bytes and compute nothing. They time memory and the launch."""

from collections.abc import Callable

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UnsupportedError
from perfkit.kernels.parts import elementwise, typed
from perfkit.kernels.parts.elementwise import Tile
from perfkit.kernels.parts.variants import ExampleArguments, planned_variant
from perfkit.lang import (
    Array,
    Bytes,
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
# The compiler drops a load whose value is never used. So a probe that has no result stores
# something if the XOR or the sum of all that it loaded equals this, which almost never happens.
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
    threads, vectors_per_thread, width, full = tile[:4]
    load, _ = vector_access(width, no_allocate=not writes)
    store = typed.access("float32", width).store
    count = vectors_per_thread * width
    step = threads * width

    def kernel(x: Floats, y: Floats, out: Bytes, n: int) -> None:
        values = cuda.local.array(count, f32)
        others = cuda.local.array(count, f32)
        first = ptx.block() * (vectors_per_thread * step) + ptx.thread() * width
        for j in range(vectors_per_thread):
            at = first + j * step
            load(values, j * width, x, at, full or at < n, 0)
            if two_inputs:
                load(others, j * width, y, at, full or at < n, 0)
        total = f32(0)
        for i in range(count):
            values[i] = values[i] + others[i] if two_inputs else values[i]
            total += values[i]
        if writes:
            for j in range(vectors_per_thread):
                store(out, first + j * step, values, j, full or first + j * step < n)
        elif ptx.as_word(total) == RARE:
            out[0] = 1

    return Kernel(kernel, threads)


def plan(x: View, y: View | None, out: View, writes: bool) -> Launch:
    """Moves any type's bytes as float32. It skips a tail of under 16 bytes."""
    if not all(view.dense and view.address % 16 == 0 for view in (x, y or x, out)):
        raise UnsupportedError("moves only contiguous, aligned arrays")
    floats = x.size * x.dtype.itemsize // 16 * 4
    if not floats:
        raise UnsupportedError("moves at least 16 bytes")
    tile = elementwise.fitted(floats)
    if not writes and tile.threads > THREADS:
        # With no stores, it takes more loads in flight to keep the memory busy.
        tile = tile._replace(threads=THREADS, vectors_per_thread=4)
    tile = tile._replace(full=floats % tile.elements == 0)
    kernel = move(two_inputs=y is not None, writes=writes, tile=tile)
    sources = [_as_floats(view, floats) for view in (x, y or x)]
    return kernel.over(ceil_div(floats, tile.elements), *sources, out, floats)


def _as_floats(view: View, count: int) -> View:
    return View(view.address, (count,), (4,), np.dtype(np.float32), view.on_host, view.owner)


@launcher
def _pairs(gate: Array, up: Array, out: Array, stream: Stream = None) -> Launch:
    return plan(gate, up, out, writes=True)


@launcher
def _copies(x: Array, out: Array, stream: Stream = None) -> Launch:
    return plan(x, None, out, writes=True)


@launcher
def _reads(x: Array, out: Array, stream: Stream = None) -> Launch:
    return plan(x, None, out, writes=False)


def _matrices(rows: int, cols: int, dtype: str = "float32") -> dict[str, View]:
    return dict.fromkeys(("x", "out"), placeholder(rows, cols, dtype=dtype))


def _probe(
    fn: Launcher[...], example_arguments: ExampleArguments, nbytes: Callable[..., int]
) -> Variant:
    return planned_variant(
        fn, example_arguments, name="moves_only", role="probe", about=ABOUT, bytes=nbytes
    )


pairs = _probe(_pairs, elementwise.example_arguments, lambda gate: 3 * (gate.nbytes & -16))
copies = _probe(_copies, _matrices, lambda x: 2 * (x.nbytes & -16))
reads = _probe(_reads, _matrices, lambda x: x.nbytes & -16)
