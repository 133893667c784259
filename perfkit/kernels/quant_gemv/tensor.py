"""The tuned kernel: a warp multiplies a tile of 16 rows by 256 weights on the int8 tensor cores.

`mma` multiplies by eight columns, and a GEMV has one. So each column takes a different run of 32
activations, and is zero outside it. The result then holds every row's dot product with every run,
apart, as the runs' scales need them: four to a lane, and none wasted.
"""

import functools
from typing import Any, NamedTuple

from perfkit.driver.views import View
from perfkit.kernels.parts import operands, split_k
from perfkit.kernels.parts.split_k import Team
from perfkit.kernels.parts.variants import planned_variant
from perfkit.kernels.quant_gemv import problems, tiles
from perfkit.kernels.quant_gemv.formats import UNIT, Format, repacker, units_in
from perfkit.lang import (
    Floats,
    Kernel,
    Launch,
    Words,
    cuda,
    device_function,
    f32,
    i32,
    launcher,
    ptx,
    specialized,
)
from perfkit.spec.variant import Variant

LOW, HIGH = 0x0F0F0F0F, ~0x0F0F0F0F


class Split(NamedTuple):
    """`once` says that each warp has exactly one tile; `ragged`, that the last is cut short."""

    team: Team
    once: bool
    ragged: bool

    def __str__(self) -> str:
        return str(self.team) + ", once" * self.once + ", ragged" * self.ragged


def held_words(form: Format) -> int:
    """A lane's part of a tile: its chunks, two words for its runs, and two of float16 scales."""
    return 4 * form.bits + 4


@functools.cache
def tile_loader(form: Format) -> Any:
    chunks, halves, words = form.bits, tiles.half_words(form), tiles.tile_words(form)
    rest = 4 * chunks

    @device_function
    def load(held: Any, source: Any, tile: int, lane: int) -> None:
        first, g = tile * words, lane >> 2
        after = first + 128 * chunks
        held[rest], held[rest + 1] = ptx.ld_nc_v2_b32(source, after + 2 * lane, True)
        if halves == 2:
            held[rest + 2], held[rest + 3] = ptx.ld_nc_v2_b32(source, after + 64 + 2 * g, True)
        elif halves == 1:
            held[rest + 2] = ptx.ld_nc_b32(source, after + 64 + g, True)
        for j in range(chunks):
            four = ptx.ld_nc_v4_b32(source, first + 128 * j + 4 * lane, True)
            held[4 * j], held[4 * j + 1], held[4 * j + 2], held[4 * j + 3] = four

    return load


@functools.cache
def activation_loader(form: Format, m: int, ragged: bool) -> Any:
    """For each column, lane 4g + t gets two words in `x`: its bytes of the two halves of run g.

    In `figures` it gets four floats: the scales of runs 2t and 2t + 1, and then their sums.
    """
    has_minima = form.bits < 6

    @device_function
    def load(x: Any, figures: Any, arrays: Any, unit: int, runs: int, lane: int) -> None:
        codes, scales, sums = arrays
        run, pair = 8 * unit + (lane >> 2), 8 * unit + 2 * (lane & 3)
        for c in range(m):
            for i in range(2):
                word = 8 * (c * runs + run) + 4 * i + (lane & 3)
                x[2 * c + i] = ptx.ld_b32(codes, word, not ragged or run < runs)
                if ragged:  # Only q8_0 can be, and it needs no sums.
                    figures[4 * c + i] = ptx.ld_f32(scales, c * runs + pair + i, pair + i < runs, 0)
            if not ragged:
                figures[4 * c], figures[4 * c + 1] = ptx.ld_v2_f32(scales, c * runs + pair)
            if has_minima:
                both = ptx.ld_v2_f32(sums, c * runs + pair)
                figures[4 * c + 2], figures[4 * c + 3] = both

    return load


@functools.cache
def operand(form: Format) -> Any:
    """Word i of the A operand for chunk j: the runs' first halves, or the second, scaled up."""
    extra = form.bits - 4
    above = 0x10101010 * (2**extra - 1) if extra < 4 else 0
    below, sharing = above >> extra, 4 // max(extra, 1)

    @device_function
    def word(held: Any, half: int, j: int, i: int) -> int:
        if extra == 4:
            return held[16 * half + 4 * j + i]
        nibbles = i32(held[4 * j + i] & (HIGH if half else LOW))
        if extra == 0:
            return nibbles
        bits = held[16 + 4 * (j // sharing) + i]
        bits = ptx.rotate_right(bits, 2 * extra * (j % sharing))
        return i32(nibbles | bits & (below if half else above))

    return word


@functools.cache
def run_factors(form: Format) -> Any:
    """For result i of a lane (row i / 2, run i % 2): its scale, and its minimum or second scale."""
    bits, rest = form.bits, 4 * form.bits
    down = 1 / 2 ** (8 - bits)  # Undoes the scaling up of the second halves.

    @device_function
    def factors(held: Any, i: int) -> tuple[float, float]:
        word, row, run = held[rest + (i >> 1)], i >> 1, i & 1
        if bits == 8:
            return ptx.unpack_f16x2(word)[run], f32(0)
        first = f32(ptx.signed_byte(word, 2 * run))
        second = f32(ptx.signed_byte(word, 2 * run + 1))
        if bits == 6:
            d = ptx.unpack_f16x2(held[rest + 2])[row]
            return d * first, d * f32(down) * second
        d, dmin = ptx.unpack_f16x2(held[rest + 2 + row])
        return d * f32(down) * first, dmin * second

    return factors


@functools.cache
def half_product(form: Format, m: int, half: int) -> Any:
    """Adds the products of one half of every run to `dots`, four for each activation column."""
    word, up, centred = operand(form), 2 ** (8 - form.bits), form.bits == 6
    mma = ptx.mma_s8 if form.bits == 8 else ptx.mma_u8
    # Four bytes of -32, scaled up as this half's codes are.
    offset = (-0x7F7F7F80 if half else -0x1F1F1F20) if centred else 0

    @device_function
    def product(dots: Any, held: Any, x: Any, g: int) -> None:
        for c in range(m):
            if centred:  # q6_k takes 32 off each code: start from -32 times the activations' sums.
                own = x[2 * c + half]
                start = ptx.mma_s8(offset, offset, 0, 0, own, 0, 0, 0, 0, 0)
                dots[4 * c], dots[4 * c + 1], dots[4 * c + 2], dots[4 * c + 3] = start
            else:
                for i in range(4):
                    dots[4 * c + i] = dots[4 * c + i] * up if half else 0
        for j in range(4):
            a0, a1 = word(held, half, j, 0), word(held, half, j, 1)
            a2, a3 = word(held, half, j, 2), word(held, half, j, 3)
            for c in range(m):
                own, i = x[2 * c + half], 4 * c
                b0, b1 = own if g == 2 * j else i32(0), own if g == 2 * j + 1 else i32(0)
                more = mma(a0, a1, a2, a3, b0, b1, dots[i], dots[i + 1], dots[i + 2], dots[i + 3])
                dots[i], dots[i + 1], dots[i + 2], dots[i + 3] = more

    return product


@functools.cache
def tile_product(form: Format, m: int) -> Any:
    """Adds a tile's products to a lane's `totals`: its two rows, for each activation column."""
    first_halves, second_halves = half_product(form, m, 0), half_product(form, m, 1)
    factors, apart, has_minima, count = run_factors(form), form.bits == 6, form.bits < 6, 4 * m

    @device_function
    def product(totals: Any, held: Any, x: Any, figures: Any, g: int) -> None:
        dots = cuda.local.array(count, i32)
        first_halves(dots, held, x, g)
        for i in range(count if apart else 0):  # Each half has a scale of its own.
            scale = factors(held, i & 3)[0] * figures[4 * (i >> 2) + (i & 1)]
            totals[i >> 1] = ptx.fma(scale, f32(dots[i]), totals[i >> 1])
        second_halves(dots, held, x, g)
        for i in range(count):
            one, other = factors(held, i & 3)
            place = 4 * (i >> 2) + (i & 1)
            scale = (other if apart else one) * figures[place]
            totals[i >> 1] = ptx.fma(scale, f32(dots[i]), totals[i >> 1])
            if has_minima:
                totals[i >> 1] = ptx.fma(-other, figures[place + 2], totals[i >> 1])

    return product


@functools.cache
def strip_product(form: Format, m: int, split: Split, pdl: bool) -> Any:
    """A warp holds one tile at a time: more warps hide the wait better than a second tile does."""
    team, once, ragged = split
    place, prepare, finish = split_k.access(team, m)
    load_tile, load_x = tile_loader(form), activation_loader(form, m, ragged)
    multiply, warps = tile_product(form, m), team.size
    words, results, floats = held_words(form), 2 * m, 4 * m

    @device_function
    def product(packed: Any, activations: Any, out: Any, n: int, k: int, pitch: int) -> None:
        held, x = cuda.local.array(words, i32), cuda.local.array(results, i32)
        figures, totals = cuda.local.array(floats, f32), cuda.local.array(results, f32)
        (strip, unit), lane, runs = place(), ptx.thread() & 31, 8 * warps if once else k >> 5
        count = (runs + 7) >> 3
        for i in range(results):
            totals[i] = 0
        if pdl:
            ptx.griddepcontrol_launch_dependents()
        load_tile(held, packed, strip * count + (unit if once else min(unit, count - 1)), lane)
        prepare()
        if pdl:  # The weights are on their way; all else may be the last launch's to write.
            ptx.griddepcontrol_wait()
        while once or unit < count:
            load_x(x, figures, activations, unit, runs, lane)
            multiply(totals, held, x, figures, i32(lane >> 2))
            unit += warps
            if once or unit >= count:
                break
            load_tile(held, packed, strip * count + unit, lane)
        finish(totals, out, n, pitch)

    return product


@specialized
def tensor_gemv(form: Format, m: int, split: Split, pdl: bool) -> Kernel:
    product = strip_product(form, m, split, pdl)

    def kernel(
        packed: Words,
        codes: Words,
        scales: Floats,
        sums: Floats,
        out: Floats,
        n: int,
        k: int,
        pitch: int,
    ) -> None:
        product(packed, (codes, scales, sums), out, n, k, pitch)

    return split_k.kernel(kernel, split.team, m, pdl)


def choose(form: Format, n: int, k: int, m: int, pdl: bool, clusters: bool = True) -> Split:
    """The figures are the warps that a multiprocessor's registers hold with hardly a spill."""
    count, ragged = units_in(k), k % UNIT != 0
    room = 20 if m > 1 else 24 if ragged else 32
    room_once = 32 if not ragged and (m == 1 or form.bits in (4, 8)) else room
    cluster = split_k.cluster_for(n, count, m, pdl) if clusters else 1
    team = split_k.team_for(n, count, cluster, room, room_once)
    return Split(team, team.size == count and not ragged, ragged)


def variant(form: Format, pdl: bool, name: str, about: str) -> Variant:
    @launcher
    def launch(tiles: View, codes: View, scales: View, sums: View, out: View) -> Launch:
        n, k, m = problems.checked_sizes(form, codes, scales, sums, out)
        problems.check_packed("tiles", tiles, shape_of(n, k))
        split = choose(form, n, k, m, pdl)
        arguments = tiles, codes, scales, sums, out, n, k, operands.pitch(out)
        return tensor_gemv(form, m, split, pdl).over(split.team.grid(n), *arguments)

    def example_arguments(n: int, k: int, m: int = 1) -> dict[str, View]:
        return problems.example_arguments(n, k, m, tiles=shape_of(n, k))

    shape_of = functools.partial(tiles.packed_shape, form)
    return planned_variant(
        launch,
        example_arguments,
        name=name,
        about=about,
        pdl=pdl,
        prepare=repacker("tiles", tiles.pack, form),
    )


def variants(form: Format) -> list[Variant]:
    about = "Tiles of 16 rows go straight from contiguous loads into the int8 tensor cores."
    overlapped = "The same, fetching its weights while the launch before it ends."
    return [variant(form, False, "tuned", about), variant(form, True, "tuned_pdl", overlapped)]
