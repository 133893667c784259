"""Kernels that do only a part of the work, to show where the time goes.

Each folds all that it loads into one word, on which a store depends, so no load can be dropped.
"""

from typing import Any

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import traffic
from perfkit.kernels.parts.traffic import RARE
from perfkit.kernels.parts.variants import planned_variant
from perfkit.kernels.quant_gemv import template
from perfkit.kernels.quant_gemv.formats import FORMATS, Format, units_in
from perfkit.lang import Kernel, Launch, Words, ceil_div, i32, launcher, ptx, specialized
from perfkit.spec.variant import Variant

THREADS = 256
Q5_K = FORMATS["q5_k"]
UNIT_WORDS = Q5_K.unit_bytes // 4


def read_floor(form: Format) -> Variant:
    @launcher
    def read_floor(weights: View, out: View) -> Launch:
        """Reads the weights' GGUF bytes in one flat sweep, and does nothing with them."""
        return traffic.flat_read(weights, out)

    def example_arguments(n: int, k: int, m: int = 1) -> dict[str, View]:
        return {
            "weights": placeholder(n, form.row_bytes(k), dtype=np.uint8),
            "out": placeholder(m, n),
        }

    return planned_variant(
        read_floor,
        example_arguments,
        role="probe",
        bytes=lambda n, k: n * form.row_bytes(k) // 16 * 16,
    )


@specialized
def walk_rows(own_pattern: bool, head: bool, reduces: bool) -> Kernel:
    """A warp walks along a row of q5_k units: straight through, or as `default` does."""

    def kernel(units: Words, out: Words, n: int, count: int) -> None:
        lane, row = ptx.thread() & 31, ptx.block() * (THREADS // 32) + (ptx.thread() >> 5)
        first, mixed = min(row, n - 1) * count * UNIT_WORDS, i32(0)
        for word in range(4 * lane, count * (32 if own_pattern else UNIT_WORDS), 128):
            unit = first + (word >> 5) * UNIT_WORDS
            a, b, c, d = ptx.ld_v4_b32(
                units, unit + 12 + (word & 31) if own_pattern else first + word, True
            )
            mixed = i32(mixed + (a ^ b ^ c ^ d))
            if own_pattern and head:
                a, b, c, d = ptx.ld_v4_b32(units, unit, True)
                e, f, g, h = ptx.ld_v4_b32(units, unit + 4 + (word & 7), True)
                mixed = i32(mixed + (a ^ b ^ c ^ d) + (e ^ f ^ g ^ h))
        for step in range(5 if reduces else 0):
            mixed = i32(mixed + ptx.shfl_bfly_b32(mixed, 1 << step))
        if row < n and (lane == 0 if reduces else mixed == RARE):
            out[row] = mixed

    return Kernel(kernel, THREADS)


def cut_down() -> list[Variant]:
    """Probes for `gemv_q5_k`, each a step on the way from a plain read to `default`."""

    def probe(name: str, flags: tuple[bool, bool, bool], about: str) -> Variant:
        def plan(units: View, *rest: Any) -> Launch:
            *_, out, n, k, _ = rest
            return walk_rows(*flags).over(ceil_div(n, THREADS // 32), units, out, n, units_in(k))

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
