"""The plain kernel: one template, specialised by how threads share rows and how wide they load."""

from collections.abc import Callable
from typing import Any, NamedTuple

from perfkit.driver.views import View
from perfkit.errors import UsageError, unknown
from perfkit.kernels.parts import operands
from perfkit.kernels.parts.variants import planned_variant
from perfkit.kernels.quant_gemv import pieces, problems
from perfkit.kernels.quant_gemv.formats import (
    FORMATS,
    SUPER_BLOCK,
    Format,
    aligned_super_blocks,
    repacker,
    super_blocks_in,
)
from perfkit.kernels.quant_gemv.problems import Sizes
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
    reductions,
    specialized,
)
from perfkit.spec.variant import Variant

# These are the activations' codes, scales and sums.
Activations = tuple[View, View, View]


class TileConfig(NamedTuple):
    """A block has `threads`. Each group of `threads_per_row` computes `rows` rows together.

    A thread loads `words` words at a time.
    """

    threads_per_row: int = 32
    rows: int = 1
    threads: int = 256
    words: int = 4

    def __str__(self) -> str:
        group = f"{self.threads_per_row} threads per row, {self.rows} rows"
        return f"{group}, {self.threads} threads, {self.words} words"

    def grid(self, n: int) -> int:
        return ceil_div(n, self.threads // self.threads_per_row * self.rows)


CONFIGS = {
    "default": TileConfig(),
    "word": TileConfig(words=1),
    "rows2": TileConfig(rows=2),
    "rows4": TileConfig(rows=4),
    "wide": TileConfig(threads=512),
    "lanes64": TileConfig(threads_per_row=64),
    "lanes128": TileConfig(threads_per_row=128),
}
ABOUT = {
    "default": "A warp walks along a row, and each lane decodes 16 bytes at a time.",
    "word": "Loads 4 bytes at a time, so a lane decodes a header for 8 weights.",
    "rows2": "A warp takes two rows, and loads the activations once for both.",
    "rows4": "A warp takes four rows, and loads the activations once for all.",
    "wide": "Blocks have 512 threads, so half as many have to start.",
    "lanes64": "Two warps share a row, which halves their loops, and reduce in shared memory.",
    "lanes128": "Four warps share a row, and reduce in shared memory.",
}


@specialized
def quant_gemv_template(form: Format, m: int, config: TileConfig) -> Kernel:
    """Thread t of a group takes pieces t, t + threads_per_row and so on of the group's rows."""
    threads_per_row, rows, threads, words = config
    groups = threads // threads_per_row
    warps_per_row = threads_per_row // 32
    block_words = form.aligned_bytes // 4
    has_minima = form.has_minima
    never_ragged = form.block == SUPER_BLOCK
    load = pieces.word_loader(words)
    half_starts = pieces.half_starts(form)
    decode = pieces.decoder(form, words)
    warp_sum = reductions.warp_reduce("sum", 32)
    halves = 2 * m  # Half h is a piece's low or high half (h & 1) in activation column h >> 1.
    outputs = rows * m
    piece_words = 2 * words
    x_words = halves * words
    partial_count = threads // 32 * outputs

    def kernel(
        blocks: Words,
        codes: Words,
        scales: Floats,
        sums: Floats,
        out: Floats,
        n: int,
        k: int,
        pitch: int,
    ) -> None:
        weights = cuda.local.array(piece_words, i32)
        x = cuda.local.array(x_words, i32)
        x_scales = cuda.local.array(halves, f32)
        x_sums = cuda.local.array(halves, f32)
        accumulators = cuda.local.array(outputs, f32)
        partials = cuda.shared.array(partial_count, f32)
        thread = ptx.thread() & (threads_per_row - 1)
        blocks_per_row = (k + 255) >> 8
        first_row = (ptx.block() * groups + ptx.thread() // threads_per_row) * rows
        for i in range(outputs):
            accumulators[i] = 0
        for word in range(thread * words, 32 * blocks_per_row, threads_per_row * words):
            block, at = word >> 5, word & 31
            low, high = half_starts(at)
            for half in range(halves):
                k_word = 64 * block + (high if half & 1 else low)
                index = (half >> 1) * (k >> 2) + k_word
                inside = never_ragged or 4 * k_word < k
                load(x, half * words, codes, index, inside)
                x_scales[half] = ptx.ld_f32(scales, index >> 3, inside, 0)
                # A sum covers 32 activations, so only the first piece of a sub-block takes it.
                x_sums[half] = (
                    ptx.ld_f32(sums, index >> 3, at & 7 == 0, 0) if has_minima else f32(0)
                )
            for r in range(rows):
                # A row past the end repeats the last one, because all lanes must join the shuffles.
                first = (min(first_row + r, n - 1) * blocks_per_row + block) * block_words
                low_scale, high_scale, low_min, high_min = decode(weights, blocks, first, at)
                for half in range(halves):
                    dot = i32(0)
                    for i in range(words):
                        dot = ptx.dp4a(weights[(half & 1) * words + i], x[half * words + i], dot)
                    term = (high_scale if half & 1 else low_scale) * x_scales[half] * f32(dot)
                    if has_minima:
                        term -= (high_min if half & 1 else low_min) * x_sums[half]
                    accumulators[r * m + (half >> 1)] += term
        for i in range(outputs):
            accumulators[i] = warp_sum(accumulators[i])
        if warps_per_row > 1:
            warp = ptx.thread() >> 5
            for i in range(outputs):
                if thread & 31 == 0:
                    partials[warp * outputs + i] = accumulators[i]
            cuda.syncthreads()  # Every warp's result is stored before its group's thread 0 adds it.
            for i in range(outputs):
                for other in range(1, warps_per_row):
                    accumulators[i] += (
                        partials[(warp + other) * outputs + i] if thread == 0 else f32(0)
                    )
        for i in range(outputs):
            if thread == 0 and first_row + i // m < n:
                out[i % m * pitch + first_row + i // m] = accumulators[i]

    return Kernel(kernel, threads)


def checked_variant(
    form: Format, plan: Callable[[View, Activations, View, Sizes], Launch], **settings: Any
) -> Variant:
    """Makes a variant that checks its arrays, and launches `plan(units, activations, out, sizes)`.

    `units` is the weights as aligned super-blocks. `settings` go to `Variant`.
    """

    def units_shape(n: int, k: int) -> tuple[int, int, int]:
        return n, super_blocks_in(k), form.aligned_bytes

    @launcher
    def launch(
        units: Array, codes: Array, scales: Array, sums: Array, out: Array, stream: Stream = None
    ) -> Launch:
        sizes = problems.checked_sizes(form, codes, scales, sums, out)
        problems.check_packed("units", units, units_shape(sizes.n, sizes.k))
        return plan(units, (codes, scales, sums), out, sizes)

    def example_arguments(n: int, k: int, m: int = 1) -> dict[str, View]:
        return problems.example_arguments(n, k, m, units=units_shape(n, k))

    prepare = repacker("units", aligned_super_blocks, form)
    return planned_variant(launch, example_arguments, prepare=prepare, **settings)


def variant(form: Format, config: TileConfig, name: str, about: str) -> Variant:
    def plan(units: View, activations: Activations, out: View, sizes: Sizes) -> Launch:
        n, k, m = sizes
        kernel = quant_gemv_template(form, m, config)
        return kernel.over(config.grid(n), units, *activations, out, n, k, operands.pitch(out))

    return checked_variant(form, plan, name=name, about=about)


def variants(form: Format) -> list[Variant]:
    return [variant(form, config, name, ABOUT[name]) for name, config in CONFIGS.items()]


def launch_shape(problem: str, rows: int, threads: int) -> Variant:
    """Returns the template with `rows` rows for each warp, in blocks of `threads`."""
    known = {f"gemv_{name}": form for name, form in FORMATS.items()}
    if problem not in known:
        raise unknown("problem", problem, known)
    if rows not in range(1, 17) or threads not in range(32, 1025, 32):
        raise UsageError("rows must be from 1 to 16, and threads a multiple of 32 up to 1024.")
    config = TileConfig(rows=rows, threads=threads)
    about = f"A warp takes {rows} rows, in blocks of {threads} threads."
    return variant(known[problem], config, f"rows={rows} threads={threads}", about)
