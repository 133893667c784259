"""out = activation(gate) * up, element by element: the kernel behind the gated activations."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import operands
from perfkit.lang import (
    Array,
    DeviceFunction,
    Floats,
    Kernel,
    Launch,
    Stream,
    ceil_div,
    cuda,
    f32,
    ptx,
)
from perfkit.lang.vectors import WAVE_FLOATS, WAVE_THREADS, vector_access


class Tile(NamedTuple):
    """One block's work: each thread takes `vectors_per_thread` vectors of `width` floats.

    `full` says that the array is a whole number of tiles, so that no access needs a bounds check.
    """

    threads: int
    vectors_per_thread: int
    width: int
    full: bool = False

    def __str__(self) -> str:
        text = f"{self.threads} threads of {self.vectors_per_thread} x {self.width}"
        return f"{text}, full" if self.full else text

    @property
    def floats(self) -> int:
        return self.threads * self.vectors_per_thread * self.width


SCALAR_TILE = Tile(threads=256, vectors_per_thread=1, width=1)
SMALL_TILE = Tile(threads=256, vectors_per_thread=1, width=operands.WIDE)
MEDIUM_TILE = Tile(threads=512, vectors_per_thread=2, width=operands.WIDE)
LARGE_TILE = Tile(threads=1024, vectors_per_thread=1, width=operands.WIDE)


def fitted(n: int) -> Tile:
    """Chooses the tile for `n` floats.

    Small blocks spread a little work over all the SMs, and large ones are cheaper to start.
    """
    if n < operands.WIDE * WAVE_THREADS:
        tile = SMALL_TILE
    elif n <= WAVE_FLOATS:
        tile = MEDIUM_TILE
    else:
        tile = LARGE_TILE
    return tile._replace(full=n % tile.floats == 0)


def inputs(rng: np.random.Generator, n: int) -> dict[str, np.ndarray]:
    return {name: rng.standard_normal(n, dtype="float32") for name in ("gate", "up")}


# The large gates make exp overflow on both sides.
EDGE_CASES = {
    "large": lambda gate: {"gate": 100 * gate},
    "zero": lambda gate: {"gate": np.zeros_like(gate)},
}


def example_arguments(n: int) -> dict[str, View]:
    return {"gate": placeholder(n), "up": placeholder(n), "out": placeholder(n)}


def gate_kernel(activation: DeviceFunction, tile: Tile, pdl: bool) -> Kernel:
    """Thread t takes its tile's vectors t, t + threads and so on, so accesses are coalesced.

    `n` must be a multiple of the vectors' width.
    """
    threads, vectors_per_thread, width, full = tile
    load, store = vector_access(width)
    count = vectors_per_thread * width
    step = threads * width
    blocks_per_wave = WAVE_THREADS // threads

    def kernel(gate: Floats, up: Floats, out: Floats, n: int) -> None:
        gates = cuda.local.array(count, f32)
        ups = cuda.local.array(count, f32)
        first = ptx.block() * (vectors_per_thread * step) + ptx.thread() * width
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            # Only the first wave of blocks has to wait, so later ones gain nothing by a prefetch.
            for j in range(vectors_per_thread):
                if ptx.block() < blocks_per_wave and (full or first + j * step < n):
                    ptx.prefetch_l2(gate, first + j * step)
                    ptx.prefetch_l2(up, first + j * step)
            ptx.griddepcontrol_wait()
        for j in range(vectors_per_thread):
            at = first + j * step
            load(gates, j * width, gate, at, full or at < n, 0)
            load(ups, j * width, up, at, full or at < n, 0)
        for i in range(count):
            gates[i] = activation(gates[i]) * ups[i]
        for j in range(vectors_per_thread):
            if full or first + j * step < n:
                store(out, first + j * step, gates, j * width)

    return Kernel(kernel, threads, pdl=pdl)


def launches(
    make: Callable[[Tile], Kernel], tile: Tile, gate: View, up: View, out: View
) -> list[Launch]:
    """One launch takes the whole vectors, and a scalar one takes the rest.

    The rest is a tail shorter than a vector, or everything if an array is not aligned.
    """
    operands.dense(gate.shape, gate=gate, up=up, out=out)
    aligned = all(view.address % (4 * tile.width) == 0 for view in (gate, up, out))
    body = gate.size - gate.size % tile.width if aligned else 0
    tail = gate.size - body
    planned = []
    for start, count, part_tile in ((0, body, tile), (body, tail, SCALAR_TILE)):
        if count:
            parts = (view.flat(start, count) for view in (gate, up, out))
            planned.append(make(part_tile).over(ceil_div(count, part_tile.floats), *parts, count))
    return planned


class MakeKernel(Protocol):
    """Builds one gated activation's kernel. `fast` chooses the hardware's approximate functions."""

    def __call__(self, tile: Tile, fast: bool, pdl: bool) -> Kernel: ...


# Each gated activation makes its launchers of these plans, with `partial_launcher`.


def per_element(
    make: MakeKernel, gate: Array, up: Array, out: Array, stream: Stream = None
) -> list[Launch]:
    """One thread takes each element, and uses the math library's precise functions."""
    return launches(partial(make, fast=False, pdl=False), SCALAR_TILE, gate, up, out)


def wide_loads(
    make: MakeKernel, gate: Array, up: Array, out: Array, stream: Stream = None
) -> list[Launch]:
    """Moves 16 bytes at once, which puts four times as many bytes in flight."""
    return launches(partial(make, fast=False, pdl=False), SMALL_TILE, gate, up, out)


def tuned(
    make: MakeKernel, gate: Array, up: Array, out: Array, stream: Stream = None
) -> list[Launch]:
    """Uses the hardware's own exp2 and reciprocal, and sizes its blocks to the work."""
    return launches(partial(make, fast=True, pdl=False), fitted(gate.size), gate, up, out)


def tuned_pdl(
    make: MakeKernel, gate: Array, up: Array, out: Array, stream: Stream = None
) -> list[Launch]:
    """The tuned kernel, started while the launch before it ends."""
    return launches(partial(make, fast=True, pdl=True), fitted(gate.size), gate, up, out)
