"""out = activation(gate) * up, element by element: the kernel behind the gated activations."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import operands, typed
from perfkit.lang import (
    Array,
    Bytes,
    DeviceFunction,
    Kernel,
    Launch,
    Stream,
    ceil_div,
    cuda,
    f32,
    i32,
    i64,
    ptx,
)
from perfkit.lang.vectors import WAVE_THREADS


class Tile(NamedTuple):
    """One block's work: each thread takes `vectors_per_thread` vectors of `width` elements.

    `full` says that the array is a whole number of tiles, so that no access needs a bounds check.
    `strided` says that there are gaps between the arrays' rows. A thread then takes one vector.
    """

    threads: int
    vectors_per_thread: int
    width: int
    full: bool = False
    dtype: str = "float32"
    strided: bool = False

    def __str__(self) -> str:
        text = f"{self.dtype}, {self.threads} threads of {self.vectors_per_thread} x {self.width}"
        return ", ".join([text, *(name for name in ("full", "strided") if getattr(self, name))])

    @property
    def elements(self) -> int:
        return self.threads * self.vectors_per_thread * self.width


def scalar(dtype: str) -> Tile:
    return Tile(threads=256, vectors_per_thread=1, width=1, dtype=dtype)


def vectorized(dtype: str) -> Tile:
    return scalar(dtype)._replace(width=typed.vector_width(dtype))


def fitted(n: int, dtype: str = "float32") -> Tile:
    """Chooses the tile for `n` elements.

    Small blocks spread a little work over all the SMs, and large ones are cheaper to start. With
    very little, eight activations in each thread would take longer than their loads.
    """
    tile = vectorized(dtype)
    vectors = n // tile.width
    if tile.width > operands.WIDE and n <= WAVE_THREADS // 8:
        return scalar(dtype)
    if vectors > 4 * WAVE_THREADS:
        tile = tile._replace(threads=1024)
    elif vectors >= WAVE_THREADS:
        tile = tile._replace(threads=512, vectors_per_thread=2)
    return tile._replace(full=n % tile.elements == 0)


def inputs(rng: np.random.Generator, n: int, dtype: str = "float32") -> dict[str, np.ndarray]:
    return {name: operands.normal(rng, n, dtype) for name in ("gate", "up")}


# The large gates make exp overflow on both sides.
EDGE_CASES = {
    "large": lambda gate: {"gate": 100 * gate},
    "zero": lambda gate: {"gate": np.zeros_like(gate)},
}


def example_arguments(n: int, dtype: str = "float32") -> dict[str, View]:
    return dict.fromkeys(("gate", "up", "out"), placeholder(n, dtype=dtype))


def gate_kernel(activation: DeviceFunction, tile: Tile, pdl: bool) -> Kernel:
    """Thread t takes its tile's vectors t, t + threads and so on, so accesses are coalesced.

    `n` counts the elements in whole vectors. One more block takes the `tail` after those. In a
    strided array, rows of `cols` elements are numbered through, and a gap follows each.
    """
    threads, vectors_per_thread, width, full, dtype, strided = tile
    words, load, unpack, store = typed.access(dtype, width)
    load_element, store_element = typed.element_load(dtype), typed.element_store(dtype)
    size = typed.size_of(dtype)
    has_tail = width > 1 and not full and not strided
    count = vectors_per_thread * width
    word_count = vectors_per_thread * words
    step = threads * width
    blocks_per_wave = WAVE_THREADS // threads

    def kernel(
        gate: Bytes,
        up: Bytes,
        out: Bytes,
        n: int,
        tail: int,
        cols: int,
        gate_gap: int,
        up_gap: int,
        out_gap: int,
    ) -> None:
        raw_gates, raw_ups = cuda.local.array(word_count, i32), cuda.local.array(word_count, i32)
        gates, ups = cuda.local.array(count, f32), cuda.local.array(count, f32)
        start = ptx.block() * (vectors_per_thread * step)
        first = start + ptx.thread() * width
        row = i64(np.uint64(first) // np.uint64(cols)) if strided else 0
        gate_skip, up_skip, out_skip = row * gate_gap, row * up_gap, row * out_gap
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            # Only the first wave of blocks has to wait, so later ones gain nothing by a prefetch.
            for j in range(vectors_per_thread):
                at = first + j * step
                if ptx.block() < blocks_per_wave and (full or at < n):
                    ptx.prefetch_l2(gate, size * (gate_skip + at))
                    ptx.prefetch_l2(up, size * (up_skip + at))
            ptx.griddepcontrol_wait()
        for j in range(vectors_per_thread):
            at = first + j * step
            load(raw_gates, j, gate, gate_skip + at, full or at < n)
            load(raw_ups, j, up, up_skip + at, full or at < n)
        if has_tail and start >= n and ptx.thread() < tail:
            at = n + ptx.thread()
            own_gate, own_up = load_element(gate, at), load_element(up, at)
            store_element(out, at, activation(own_gate) * own_up)
        for j in range(vectors_per_thread):
            unpack(gates, raw_gates, j)
            unpack(ups, raw_ups, j)
        for i in range(count):
            gates[i] = activation(gates[i]) * ups[i]
        for j in range(vectors_per_thread):
            store(out, out_skip + first + j * step, gates, j, full or first + j * step < n)

    return Kernel(kernel, threads, min_arch=typed.min_arch(dtype), pdl=pdl)


def launch(
    make: Callable[[Tile], Kernel], choose: Callable[[str], Tile], gate: View, up: View, out: View
) -> Launch:
    """`choose` gives the tile for an element type. Arrays that are not aligned get a scalar one."""
    dtype = operands.element_type(gate=gate, up=up, out=out)
    if gate.dense and up.dense and out.dense:
        operands.dense(gate.shape, dtype, gate=gate, up=up, out=out)
        tile = choose(dtype)
        cols, gaps = 0, [0, 0, 0]
    else:
        matrices = operands.rows(gate=gate, up=up, out=out)
        tile = vectorized(dtype)._replace(strided=True)
        cols = matrices[0].shape[1]
        gaps = [operands.pitch(each) - cols for each in matrices]
    aligned = all(view.address % typed.VECTOR_BYTES == 0 for view in (gate, up, out))
    if not aligned or any(length % tile.width for length in (cols, *gaps)):
        tile = scalar(dtype)._replace(strided=tile.strided)
    tail = gate.size % tile.width
    blocks = ceil_div(gate.size - tail, tile.elements) + (1 if tail else 0)
    return make(tile).over(blocks, gate, up, out, gate.size - tail, tail, cols, *gaps)


class MakeKernel(Protocol):
    """Builds one gated activation's kernel. `fast` chooses the hardware's approximate functions."""

    def __call__(self, tile: Tile, fast: bool, pdl: bool) -> Kernel: ...


# Each gated activation makes its launchers of these plans, with `partial_launcher`.


def per_element(
    make: MakeKernel, gate: Array, up: Array, out: Array, stream: Stream = None
) -> Launch:
    """One thread takes each element, and uses the math library's precise functions."""
    return launch(partial(make, fast=False, pdl=False), scalar, gate, up, out)


def wide_loads(
    make: MakeKernel, gate: Array, up: Array, out: Array, stream: Stream = None
) -> Launch:
    """Moves 16 bytes at once, which puts several times as many bytes in flight."""
    return launch(partial(make, fast=False, pdl=False), vectorized, gate, up, out)


def tuned(make: MakeKernel, gate: Array, up: Array, out: Array, stream: Stream = None) -> Launch:
    """Uses the hardware's own exp2 and reciprocal, and sizes its blocks to the work."""
    return launch(partial(make, fast=True, pdl=False), partial(fitted, gate.size), gate, up, out)


def tuned_pdl(
    make: MakeKernel, gate: Array, up: Array, out: Array, stream: Stream = None
) -> Launch:
    """The tuned kernel, started while the launch before it ends."""
    return launch(partial(make, fast=True, pdl=True), partial(fitted, gate.size), gate, up, out)
