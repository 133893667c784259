"""out = activation(gate) * up, element by element: the kernel behind the gated activations."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import operands
from perfkit.lang import Floats, Kernel, Launch, ceil_div, cuda, f32, launcher, ptx
from perfkit.lang.vectors import WAVE_FLOATS, WAVE_THREADS, vector_access


class Tile(NamedTuple):
    """A block's work: `per` chunks of `width` floats a thread. `full` tiles need no guards."""

    threads: int
    per: int
    width: int
    full: bool = False

    def __str__(self) -> str:
        return f"{self.threads} threads of {self.per} x {self.width}" + ", full" * self.full

    @property
    def floats(self) -> int:
        return self.threads * self.per * self.width


SCALAR, WIDE = Tile(256, 1, 1), Tile(256, 1, operands.WIDE)


def fitted(n: int) -> Tile:
    """Small blocks spread a little work over the card, and large ones are cheaper to start."""
    threads, per = (256, 1) if n < 4 * WAVE_THREADS else (512, 2) if n <= WAVE_FLOATS else (1024, 1)
    tile = Tile(threads, per, operands.WIDE)
    return tile._replace(full=n % tile.floats == 0)


def inputs(rng: Any, n: int) -> dict[str, Any]:
    return {name: rng.standard_normal(n, dtype="float32") for name in ("gate", "up")}


def example_arguments(n: int) -> dict[str, View]:
    return {"gate": placeholder(n), "up": placeholder(n), "out": placeholder(n)}


def gate_kernel(activation: Any, tile: Tile, pdl: bool) -> Kernel:
    """A thread's chunks lie a block's width apart. `n` must be a multiple of the chunks' width."""
    threads, per, width, full = tile
    load, store = vector_access(width)
    count, step, first_wave = per * width, threads * width, WAVE_THREADS // threads

    def kernel(gate: Floats, up: Floats, out: Floats, n: int) -> None:
        gates, ups = cuda.local.array(count, f32), cuda.local.array(count, f32)
        first = ptx.block() * (per * step) + ptx.thread() * width
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            for j in range(per):  # Only the first wave of blocks has to wait.
                if ptx.block() < first_wave and (full or first + j * step < n):
                    ptx.prefetch_l2(gate, first + j * step)
                    ptx.prefetch_l2(up, first + j * step)
            ptx.griddepcontrol_wait()
        for j in range(per):
            at = first + j * step
            load(gates, j * width, gate, at, full or at < n, 0)
            load(ups, j * width, up, at, full or at < n, 0)
        for i in range(count):
            gates[i] = activation(gates[i]) * ups[i]
        for j in range(per):
            if full or first + j * step < n:
                store(out, first + j * step, gates, j * width)

    return Kernel(kernel, threads, pdl=pdl)


def launches(
    make: Callable[[Tile], Kernel], tile: Tile, gate: View, up: View, out: View
) -> list[Launch]:
    """What whole chunks cannot cover, a ragged end or an unaligned array, goes float by float."""
    operands.dense(gate.shape, gate=gate, up=up, out=out)
    aligned = all(view.address % (4 * tile.width) == 0 for view in (gate, up, out))
    body = gate.size - gate.size % tile.width if aligned else 0
    found = []
    for start, count, own in ((0, body, tile), (body, gate.size - body, SCALAR)):
        if count:
            parts = (view.flat(start, count) for view in (gate, up, out))
            found.append(make(own).over(ceil_div(count, own.floats), *parts, count))
    return found


def rungs(make: Callable[[bool, bool, Tile], Kernel]) -> list[Any]:
    """The ladder of a gate whose kernels come from `make(fast, pdl, tile)`."""

    @launcher
    def per_element(gate: View, up: View, out: View) -> list[Launch]:
        """A thread for each element, with the mathematics library's precise functions."""
        return launches(partial(make, False, False), SCALAR, gate, up, out)

    @launcher
    def wide_loads(gate: View, up: View, out: View) -> list[Launch]:
        """Moves 16 bytes at once, which puts four times as many bytes in flight."""
        return launches(partial(make, False, False), WIDE, gate, up, out)

    @launcher
    def tuned(gate: View, up: View, out: View) -> list[Launch]:
        """Uses the hardware's own exp2 and reciprocal, and sizes its blocks to the work."""
        return launches(partial(make, True, False), fitted(gate.size), gate, up, out)

    @launcher
    def tuned_pdl(gate: View, up: View, out: View) -> list[Launch]:
        """The tuned kernel, started while the launch before it ends."""
        return launches(partial(make, True, True), fitted(gate.size), gate, up, out)

    return [per_element, wide_loads, tuned, tuned_pdl]
