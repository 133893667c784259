"""The plain kernels: one template, specialised by how lanes share rows and how wide they load."""

from collections.abc import Callable
from typing import Any, NamedTuple

from perfkit.driver.views import View
from perfkit.errors import UsageError, unknown
from perfkit.kernels.parts import operands
from perfkit.kernels.parts.variants import planned_variant
from perfkit.kernels.quant_gemv import pieces, problems
from perfkit.kernels.quant_gemv.formats import FORMATS, Format, aligned_units, repacker, units_in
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
    reductions,
    specialized,
)
from perfkit.spec.variant import Variant


class Shape(NamedTuple):
    """A group of `lanes` shares `rows` rows, and each lane loads `words` words at once."""

    lanes: int = 32
    rows: int = 1
    threads: int = 256
    words: int = 4

    def __str__(self) -> str:
        return f"{self.lanes} lanes, {self.rows} rows, {self.threads} threads, {self.words} words"

    def grid(self, n: int) -> int:
        return ceil_div(n, self.threads // self.lanes * self.rows)


RUNGS = {
    "default": (Shape(), "A warp walks along a row, and each lane decodes 16 bytes at a time."),
    "word": (Shape(words=1), "Loads 4 bytes at a time, so a lane decodes a header for 8 weights."),
    "rows2": (Shape(rows=2), "A warp takes two rows, and loads the activations once for both."),
    "rows4": (Shape(rows=4), "A warp takes four rows, and loads the activations once for all."),
    "wide": (Shape(threads=512), "Blocks of 512 threads: half as many to start."),
    "lanes64": (
        Shape(lanes=64),
        "Two warps share a row, and meet in shared memory: shorter walks.",
    ),
    "lanes128": (Shape(lanes=128), "Four warps share a row, and meet in shared memory."),
}


@specialized
def gemv(form: Format, m: int, shape: Shape) -> Kernel:
    """Lane l of a group takes pieces l, l + lanes and so on of the group's rows."""
    lanes, rows, threads, words = shape
    groups, warps, unit_words = threads // lanes, lanes // 32, form.unit_bytes // 4
    load, starts, decode = (
        pieces.word_loader(words),
        pieces.run_starts(form),
        pieces.decoder(form, words),
    )
    warp_sum, has_minima, whole = (
        reductions.warp_reduce("sum", 32),
        form.bits < 6,
        form.block == 256,
    )
    runs, results, piece_words = 2 * m, rows * m, 2 * words
    x_words, slot_count = runs * words, threads // 32 * results

    def kernel(
        units: Words,
        codes: Words,
        scales: Floats,
        sums: Floats,
        out: Floats,
        n: int,
        k: int,
        pitch: int,
    ) -> None:
        weights, x = cuda.local.array(piece_words, i32), cuda.local.array(x_words, i32)
        x_scales, x_sums = cuda.local.array(runs, f32), cuda.local.array(runs, f32)
        totals, slots = cuda.local.array(results, f32), cuda.shared.array(slot_count, f32)
        lane, count = ptx.thread() & (lanes - 1), (k + 255) >> 8
        first_row = (ptx.block() * groups + ptx.thread() // lanes) * rows
        for i in range(results):
            totals[i] = 0
        for word in range(lane * words, 32 * count, lanes * words):
            unit, at = word >> 5, word & 31
            low, high = starts(at)
            for run in range(runs):
                place = 64 * unit + (high if run & 1 else low)
                index, inside = (run >> 1) * (k >> 2) + place, whole or 4 * place < k
                load(x, run * words, codes, index, inside)
                x_scales[run] = ptx.ld_f32(scales, index >> 3, inside, 0)
                # A block's sum covers all its 32 activations, so only its first piece takes it.
                x_sums[run] = ptx.ld_f32(sums, index >> 3, at & 7 == 0, 0) if has_minima else f32(0)
            for r in range(rows):
                # A spare row repeats the last one: its lanes must stay for the shuffles.
                first = (min(first_row + r, n - 1) * count + unit) * unit_words
                low_scale, high_scale, low_min, high_min = decode(weights, units, first, at)
                for run in range(runs):
                    dot = i32(0)
                    for i in range(words):
                        dot = ptx.dp4a(weights[(run & 1) * words + i], x[run * words + i], dot)
                    part = (high_scale if run & 1 else low_scale) * x_scales[run] * f32(dot)
                    if has_minima:
                        part -= (high_min if run & 1 else low_min) * x_sums[run]
                    totals[r * m + (run >> 1)] += part
        for i in range(results):
            totals[i] = warp_sum(totals[i])
        if warps > 1:
            warp = ptx.thread() >> 5
            for i in range(results):
                if lane & 31 == 0:
                    slots[warp * results + i] = totals[i]
            cuda.syncthreads()  # Every warp's sums are in place before its group's first adds them.
            for i in range(results):
                for other in range(1, warps):
                    totals[i] += slots[(warp + other) * results + i] if lane == 0 else f32(0)
        for i in range(results):
            if lane == 0 and first_row + i // m < n:
                out[i % m * pitch + first_row + i // m] = totals[i]

    return Kernel(kernel, threads)


def on_units(form: Format, plan: Callable[..., Launch], **settings: Any) -> Variant:
    """A variant of `plan(units, codes, scales, sums, out, n, k, m)`, with its arrays checked."""

    @launcher
    def launch(units: View, codes: View, scales: View, sums: View, out: View) -> Launch:
        n, k, m = problems.checked_sizes(form, codes, scales, sums, out)
        problems.check_packed("units", units, (n, units_in(k), form.unit_bytes))
        return plan(units, codes, scales, sums, out, n, k, m)

    def example_arguments(n: int, k: int, m: int = 1) -> dict[str, View]:
        return problems.example_arguments(n, k, m, units=(n, units_in(k), form.unit_bytes))

    return planned_variant(
        launch, example_arguments, prepare=repacker("units", aligned_units, form), **settings
    )


def variant(form: Format, shape: Shape, name: str, about: str) -> Variant:
    def plan(*arguments: Any) -> Launch:
        *arrays, n, k, m = arguments
        return gemv(form, m, shape).over(shape.grid(n), *arrays, n, k, operands.pitch(arrays[-1]))

    return on_units(form, plan, name=name, about=about)


def variants(form: Format) -> list[Variant]:
    return [variant(form, shape, name, about) for name, (shape, about) in RUNGS.items()]


def launch_shape(problem: str, rows: int, threads: int) -> Variant:
    """The template at any other launch shape: `rows` rows a warp, in blocks of `threads`."""
    known = {f"gemv_{name}": form for name, form in FORMATS.items()}
    if problem not in known:
        raise unknown("problem", problem, known)
    if rows not in range(1, 17) or threads not in range(32, 1025, 32):
        raise UsageError("rows must be from 1 to 16, and threads a multiple of 32 up to 1024.")
    about = f"{rows} rows a warp, in blocks of {threads} threads."
    return variant(
        known[problem], Shape(rows=rows, threads=threads), f"rows={rows} threads={threads}", about
    )
