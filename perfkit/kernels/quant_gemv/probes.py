"""Kernels that do only a part of the work, to show where the time goes.

Each folds all that it loads into one word, on which a store depends, so no load can be dropped.
"""

from typing import Any

import numpy as np
from numba import cuda

from perfkit.device import ptx, ptx_integer
from perfkit.device.kernel import Kernel, Launch, Words, blocks, launcher, specialized
from perfkit.device.ptx import i32
from perfkit.device.views import View, blank
from perfkit.harness.variant import Variant
from perfkit.kernels.parts.ladder import rung
from perfkit.kernels.quant_gemv import template
from perfkit.kernels.quant_gemv.formats import FORMATS, Format, units_in

THREADS = 256
RUNS = 2
# Probes with no reduction store only if their word comes to this.
RARE = 0x5EED5EED
Q5_K = FORMATS["q5_k"]
UNIT_WORDS = Q5_K.unit_bytes // 4


@specialized
def read_all(per: int) -> Kernel:
    """A thread loads `per` runs of 16 bytes, a block's width apart."""
    count = 4 * per

    def kernel(source: Words, out: Words, words: int) -> None:
        held = cuda.local.array(count, i32)
        first = 4 * (ptx.block() * (per * THREADS) + ptx.thread())
        for j in range(per):
            at = first + 4 * j * THREADS
            a, b, c, d = ptx_integer.fixed4(source, at, at < words)
            held[4 * j], held[4 * j + 1], held[4 * j + 2], held[4 * j + 3] = a, b, c, d
        mixed = i32(0)
        for i in range(count):
            mixed = i32(mixed ^ held[i])
        if mixed == RARE:
            out[0] = mixed

    return Kernel(kernel, THREADS)


def read_floor(form: Format) -> Variant:
    @launcher
    def read_floor(weights: View, out: View) -> Launch:
        """Reads the weights' GGUF bytes in one flat sweep, and does nothing with them."""
        runs = weights.size // 16
        whole = View(weights.address, (4 * runs,), (4,), np.dtype(np.int32))
        return read_all(RUNS).over(blocks(runs, RUNS * THREADS), whole, out, 4 * runs)

    def blanks(n: int, k: int, m: int = 1) -> dict[str, View]:
        return {"weights": blank(n, form.row_bytes(k), dtype=np.uint8), "out": blank(m, n)}

    return rung(
        read_floor, blanks, role="probe", bytes=lambda n, k: n * form.row_bytes(k) // 16 * 16
    )


@specialized
def walk_rows(own_pattern: bool, head: bool, reduces: bool) -> Kernel:
    """A warp walks along a row of q5_k units: straight through, or as `default` does."""

    def kernel(units: Words, out: Words, n: int, count: int) -> None:
        lane, row = ptx.thread() & 31, ptx.block() * (THREADS // 32) + (ptx.thread() >> 5)
        first, mixed = min(row, n - 1) * count * UNIT_WORDS, i32(0)
        for word in range(4 * lane, count * (32 if own_pattern else UNIT_WORDS), 128):
            unit = first + (word >> 5) * UNIT_WORDS
            a, b, c, d = ptx_integer.load4(
                units, unit + 12 + (word & 31) if own_pattern else first + word, True
            )
            mixed = i32(mixed + (a ^ b ^ c ^ d))
            if own_pattern and head:
                a, b, c, d = ptx_integer.load4(units, unit, True)
                e, f, g, h = ptx_integer.load4(units, unit + 4 + (word & 7), True)
                mixed = i32(mixed + (a ^ b ^ c ^ d) + (e ^ f ^ g ^ h))
        for step in range(5 if reduces else 0):
            mixed = i32(mixed + ptx_integer.shuffle_xor(mixed, 1 << step))
        if row < n and (lane == 0 if reduces else mixed == RARE):
            out[row] = mixed

    return Kernel(kernel, THREADS)


def cut_down() -> list[Variant]:
    """Probes for `gemv_q5_k`, each a step on the way from a plain read to `default`."""

    def probe(name: str, flags: tuple[bool, bool, bool], about: str) -> Variant:
        def plan(units: View, *rest: Any) -> Launch:
            *_, out, n, k, _ = rest
            return walk_rows(*flags).over(blocks(n, THREADS // 32), units, out, n, units_in(k))

        read = Q5_K.unit_bytes if flags[1] else 128
        settings = {"role": "probe", "bytes": lambda n, k: n * units_in(k) * read}
        return template.on_units(Q5_K, plan, name=name, about=about, **settings)

    return [
        probe("loads", (False, True, False), "A warp fetches its row, 16 bytes a lane at a time."),
        probe(
            "loads_shuffle", (False, True, True), "The same, then a 32-lane reduction and a store."
        ),
        probe("no_head", (True, False, True), "The kernel's own loads of nibbles, and no others."),
        probe(
            "loads_only", (True, True, True), "All the kernel's loads of weights, with no decoding."
        ),
    ]
