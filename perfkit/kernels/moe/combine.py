"""Combines the experts' results: out[t] = the sum over j of weights[t, j] * rows[places[t, j]].

A dropped route has the place -1, and adds nothing.

separate  One launch gathers the rows into token order, and a second one sums them.
fused     One launch sums the rows as it gathers them.
"""

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.moe import routing as routes
from perfkit.kernels.moe.routing import report_unless_valid
from perfkit.kernels.parts import operands
from perfkit.kernels.parts.variants import planned_variant
from perfkit.lang import (
    Array,
    Floats,
    Kernel,
    Launch,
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
from perfkit.spec.problem import Problem
from perfkit.spec.variant import Scratch

__all__ = ["fused", "problem", "separate", "work_bytes"]

THREADS = 64
# Up to about this many bytes of rows, the whole grid is resident in one wave.
ONE_WAVE_BYTES = 4 << 20


def inputs(
    rng: np.random.Generator,
    experts: int,
    tokens: int,
    routing: str,
    top: int = 4,
    hidden: int = 256,
) -> dict[str, np.ndarray]:
    routes.check_shape(experts, tokens, top, hidden)
    ids = routes.draw_ids(rng, experts, tokens, routing, top)
    return {
        "rows": rng.standard_normal((tokens * top, hidden), np.float32),
        "places": routes.true_order(ids, experts).places,
        "weights": routes.draw_weights(rng, tokens, top),
    }


def reference(rows: np.ndarray, places: np.ndarray, weights: np.ndarray) -> np.ndarray:
    kept = (places >= 0) & (places < len(rows))
    terms = rows[np.where(kept, places, 0)] * weights[..., None]
    return terms.sum(axis=1, where=kept[..., None])


problem = Problem(
    "moe_combine",
    inputs,
    reference,
    flops=lambda tokens, top, hidden: 2 * tokens * top * hidden,
    unit="fp32",
    edge_cases={
        "large": lambda rows: {"rows": 1e6 * rows},
        "masked": lambda places, rng: {"places": routes.drop_most(places, rng)["ids"]},
    },
)


@specialized
def combine(top: int, gathers: bool, sums: bool, prefetches: bool) -> Kernel:
    """A thread takes four columns of a token. It `gathers` rows, `sums` them in order, or both.

    A row's address depends on its place, so a gather waits for DRAM twice. With `prefetches`, each
    block meanwhile prefetches an equal share of all rows into L2, for whichever block needs them.
    """
    count = 4 * top

    def kernel(
        rows: Floats,
        places: Words,
        weights: Floats,
        out: Floats,
        errors: Words,
        row_count: int,
        hidden: int,
    ) -> None:
        own_places = cuda.local.array(top, i32)
        factors = cuda.local.array(top, f32)
        values = cuda.local.array(count, f32)
        first = ptx.block() * top
        col = 4 * (cuda.blockIdx.y * THREADS + ptx.thread())
        if col >= hidden:
            return
        for j in range(top if prefetches else 0):
            ptx.prefetch_l2(rows, (first + j) * hidden + col)
        for j in range(top):
            own_places[j] = ptx.ld_b32(places, first + j, True)
            factors[j] = ptx.ld_f32(weights, first + j, True, 0) if sums else f32(0)
        for j in range(top):
            kept = own_places[j] >= 0 and own_places[j] < row_count
            if gathers:
                loaded = ptx.ld_v4_f32(rows, own_places[j] * hidden + col, kept, 0)
            else:
                loaded = ptx.ld_v4_f32(rows, (first + j) * hidden + col, True, 0)
            values[4 * j], values[4 * j + 1], values[4 * j + 2], values[4 * j + 3] = loaded
            factors[j] = factors[j] if kept else f32(0)
        for j in range(top):
            at = 4 * j
            if sums:  # The first four values become the accumulators.
                for i in range(4):
                    values[i] = ptx.fma(factors[j], values[at + i], values[i] if j else f32(0))
            else:
                a, b, c, d = values[at], values[at + 1], values[at + 2], values[at + 3]
                ptx.st_v4_f32(out, (first + j) * hidden + col, a, b, c, d)
        if sums:
            ptx.st_v4_f32(
                out, ptx.block() * hidden + col, values[0], values[1], values[2], values[3]
            )
        if gathers and col == 0:
            for j in range(top):
                report_unless_valid(errors, own_places[j], row_count)

    return Kernel(kernel, THREADS)


def plan(
    rows: View, places: View, weights: View, out: View, errors: View, restored: View | None
) -> list[Launch]:
    """Plans two launches if there is a buffer for the `restored` rows, and otherwise one."""
    tokens, top = places.shape
    hidden = rows.shape[1]

    def launch(source: View, target: View, gathers: bool, sums: bool) -> Launch:
        prefetches = gathers and 4 * rows.size <= ONE_WAVE_BYTES
        kernel = combine(top, gathers, sums, prefetches)
        grid = tokens, ceil_div(hidden, 4 * THREADS)
        return kernel.over(grid, source, places, weights, target, errors, places.size, hidden)

    if restored is None:
        return [launch(rows, out, gathers=True, sums=True)]
    return [
        launch(rows, restored, gathers=True, sums=False),
        launch(restored, out, gathers=False, sums=True),
    ]


def _check(rows: View, places: View, weights: View, **written: View) -> None:
    out, errors = written["out"], written["errors"]
    tokens, top, hidden = routes.checked_sizes("places", places, rows, 1, errors)
    operands.dense((tokens * top, hidden), rows=rows)
    operands.dense((tokens, top), weights=weights)
    operands.dense((tokens, hidden), out=out)
    operands.aligned(rows=rows, out=out)
    operands.apart(written, {"rows": rows, "places": places, "weights": weights})


def work_bytes(tokens: int, top: int, hidden: int) -> int:
    return routes.bytes_of({"restored": ((tokens * top, hidden), "f4")})


@launcher
def separate(
    rows: Array,
    places: Array,
    weights: Array,
    out: Array,
    work: Array,
    errors: Array,
    stream: Stream = None,
) -> list[Launch]:
    """One launch puts the rows back in token order, and a second makes their weighted sums."""
    _check(rows, places, weights, out=out, work=work, errors=errors)
    restored = routes.carve(work, {"restored": (rows.shape, "f4")})["restored"]
    return plan(rows, places, weights, out, errors, restored)


@launcher
def fused(
    rows: Array, places: Array, weights: Array, out: Array, errors: Array, stream: Stream = None
) -> list[Launch]:
    """One launch sums the rows as it gathers them, saving a launch and a trip through memory."""
    _check(rows, places, weights, out=out, errors=errors)
    return plan(rows, places, weights, out, errors, restored=None)


def prepare(tokens: int, top: int, hidden: int) -> dict[str, Scratch]:
    return routes.scratch(work_bytes(tokens, top, hidden))


def example_arguments(tokens: int, top: int = 4, hidden: int = 256, **_: object) -> dict[str, View]:
    return {
        "rows": placeholder(tokens * top, hidden),
        "places": placeholder(tokens, top, dtype="i4"),
        "weights": placeholder(tokens, top),
        "out": placeholder(tokens, hidden),
        **routes.example_scratch(work_bytes(tokens, top, hidden)),
    }


variants = [planned_variant(fn, example_arguments, prepare=prepare) for fn in (separate, fused)]
