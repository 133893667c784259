"""out = f(a, b), element by element: the kernel behind the gated activations."""

from typing import Any

from numba import cuda

from perfkit.device import ptx
from perfkit.device.kernel import Floats, Kernel, Launch, blocks
from perfkit.device.ptx import f32
from perfkit.device.views import View, blank
from perfkit.kernels.parts import operands
from perfkit.kernels.parts.chunks import chunk_access


def gate_inputs(rng: Any, n: int) -> dict[str, Any]:
    return {name: rng.standard_normal(n, dtype="float32") for name in ("gate", "up")}


def gate_blanks(n: int) -> dict[str, View]:
    return {"gate": blank(n), "up": blank(n), "out": blank(n)}


def gate_kernel(
    activation: Any, width: int, per: int, threads: int, pdl: int, lh: str, sh: str, full: bool
) -> Kernel:
    """out = activation(gate) * up. A thread owns `per` chunks of `width`, a block's length apart.

    It takes whole chunks only, so `n` must be a multiple of `width`.
    """
    load, store = chunk_access(width, lh, sh)
    count, step = per * width, threads * width

    def kernel(gate: Floats, up: Floats, out: Floats, n: int) -> None:
        gates, ups = cuda.local.array(count, f32), cuda.local.array(count, f32)
        first = ptx.block() * (per * step) + ptx.thread() * width
        if pdl:
            ptx.let_next_start()
            if pdl == 2 or (pdl == 3 and ptx.block() < 132 * 2048 // threads):
                for j in range(per):
                    if full or first + j * step < n:
                        ptx.prefetch(gate, first + j * step)
                        ptx.prefetch(up, first + j * step)
            ptx.wait_for_previous()
        for j in range(per):
            at = first + j * step
            load(gates, j * width, gate, at, full or at < n, 0)
            load(ups, j * width, up, at, full or at < n, 0)
        for i in range(count):
            gates[i] = activation(gates[i]) * ups[i]
        for j in range(per):
            if full or first + j * step < n:
                store(out, first + j * step, gates, j * width)

    return Kernel(kernel, threads, pdl=bool(pdl))


def gate_launches(
    make: Any, gate: View, up: View, out: View, wide: bool, per: int, threads: int
) -> list[Launch]:
    """`make(width, per, threads)` gives the kernel. A ragged end takes a second, narrow launch."""
    operands.dense(gate.shape, gate=gate, up=up, out=out)
    n = gate.size
    aligned = wide and all(view.address % 16 == 0 for view in (gate, up, out))
    body = n - n % operands.WIDE if aligned else 0
    launches = []
    for start, count, width in ((0, body, operands.WIDE), (body, n - body, 1)):
        if count:
            parts = (view.flat(start, count) for view in (gate, up, out))
            grid = blocks(count, width * per * threads)
            launches.append(make(width, per, threads).over(grid, *parts, count))
    return launches
