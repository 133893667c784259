"""The tuned kernel: the int8 tensor cores multiply the codes by x, which is cut into four bytes.

A warp takes 256 columns at a time. It turns their x into 31-bit integers on one scale, and those
into four signed digits. The eight columns of `mma` are then four digits by two groups, so that no
code is ever converted to a float, and the sums within a group are exact.
"""

import functools
from typing import Any

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UsageError
from perfkit.kernels.group_gemv import problems
from perfkit.kernels.parts import operands, split_k
from perfkit.kernels.parts.split_k import ROWS, Team
from perfkit.kernels.parts.variants import planned_variant
from perfkit.lang import (
    Floats,
    Kernel,
    Launch,
    Words,
    ceil_div,
    cuda,
    device_function,
    f32,
    i32,
    launcher,
    ptx,
    specialized,
)
from perfkit.spec.variant import Variant

SPAN, STEPS = 256, 8
# The words of one digit of a span. The odd one puts the four digits into different banks.
PLANE = SPAN // 4 + 1
# x is scaled by a power of two, to under FULL. Its largest counts as at least SMALLEST.
FULL, SMALLEST = 2.0**30, 2.0**-92
HIGH = ~0x0F0F0F0F


def tile_words(bits: int, group: int) -> int:
    return ROWS * (SPAN * bits // 32 + 2 * SPAN // group)


def pack(bits: int, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    """Tiles of 16 rows by 256 columns, as [tile row, span, word], filled up with zeros.

    Groups go in pairs. Lane 4g + t owns rows g and g + 8, and the quarter t of every group. Its 16
    bytes of a step are four weights of each row in the first group, and then in the second. With 4
    bits, an even step and the next share their bytes, in the low and the high nibbles. After the
    codes come, for each pair, g and group, the scale and zero of both rows.
    """
    codes, group = problems.unpacked(codes, bits), codes.shape[1] * 8 // bits // scales.shape[1]
    down, spans, pairs = (
        ceil_div(len(codes), ROWS),
        ceil_div(codes.shape[1], SPAN),
        SPAN // group // 2,
    )

    def padded(matrix: np.ndarray, cols: int) -> np.ndarray:
        return np.pad(matrix, [(0, -len(matrix) % ROWS), (0, -matrix.shape[1] % cols)])

    words = padded(codes, SPAN).view(np.uint32).reshape(down, 2, 8, spans, pairs, 2, 4, -1)
    steps: np.ndarray = words.transpose(0, 3, 4, 7, 2, 6, 5, 1).reshape(down, spans, STEPS, -1)
    if bits == 4:
        steps = steps[:, :, ::2] & 0x0F0F0F0F | steps[:, :, 1::2] << 4 & 0xF0F0F0F0
    figures = np.stack([padded(each, 2 * pairs) for each in (scales, zeros)], axis=-1)
    figures = figures.reshape(down, 2, 8, spans, pairs, 2, 2).transpose(0, 3, 4, 2, 5, 1, 6)
    parts = [np.ascontiguousarray(part).reshape(down, spans, -1) for part in (steps, figures)]
    return np.concatenate([part.view(np.int32) for part in parts], axis=2)


@functools.cache
def tile_loader(bits: int, group: int) -> Any:
    pairs, words = SPAN // group // 2, tile_words(bits, group)

    @device_function
    def load(held: Any, figures: Any, packed: Any, tile: int, lane: int) -> None:
        for j in range(bits):
            four = ptx.ld_no_allocate_v4_b32(packed, tile * words + 128 * j + 4 * lane, True)
            held[4 * j], held[4 * j + 1], held[4 * j + 2], held[4 * j + 3] = four
        for p in range(pairs):
            index = tile * words + 128 * bits + 64 * p + 4 * (lane >> 1)
            four = ptx.ld_no_allocate_v4_b32(packed, index, True)
            for i in range(4):
                figures[4 * p + i] = ptx.as_float(four[i])

    return load


@device_function
def to_digits(planes: Any, first: int, values: Any, lane: int) -> float:
    """Lane l has columns 8l to 8l + 7. Gives the worth of a unit, or NaN if x is not finite."""
    largest = f32(SMALLEST)
    for i in range(8):
        largest = ptx.maximum(largest, abs(values[i]))
    unit = ptx.redux_max_exponent(largest) * f32(2 / FULL)
    factor = ptx.reciprocal(unit)
    for word in range(2):
        planar = ptx.transposed_bytes(
            ptx.signed_digits(values[4 * word] * factor),
            ptx.signed_digits(values[4 * word + 1] * factor),
            ptx.signed_digits(values[4 * word + 2] * factor),
            ptx.signed_digits(values[4 * word + 3] * factor),
        )
        for digit in range(4):
            planes[first + digit * PLANE + 2 * lane + word] = planar[digit]
    return ptx.fma(unit, f32(0), unit)


@functools.cache
def span_product(bits: int, group: int) -> Any:
    """Adds a span's products to a lane's `totals`, one for each of its two rows.

    Lane 4g + t gives digit g mod 4 of group g / 4 of a pair, and gets the sums of two digits of
    group t / 2. A tile of ones rides along, because the zeros multiply the sums of x. Nibbles stay
    in the high half of their byte, where their sign is right, so those sums are 16 times too large.
    """
    pairs, steps, ones = SPAN // group // 2, group // 16, 0x01010101 << 8 - bits

    @device_function
    def word(held: Any, step: int, i: int) -> int:
        if bits == 8:
            return held[4 * step + i]
        return i32(held[4 * (step >> 1) + i] << (0 if step & 1 else 4) & HIGH)

    @device_function
    def product(totals: Any, held: Any, figures: Any, planes: Any, first: int, unit: float) -> None:
        sums, lane = cuda.local.array(8, i32), ptx.thread() & 31
        first += (lane >> 2 & 3) * PLANE + (4 * (lane >> 4) + (lane & 3)) * steps
        for p in range(pairs):
            for i in range(8):
                sums[i] = 0
            for s in range(steps):
                own, step = planes[first + 8 * steps * p + s], p * steps + s
                b0, b1 = (own, i32(0)) if lane < 16 else (i32(0), own)
                a0, a1 = word(held, step, 0), word(held, step, 1)
                a2, a3 = word(held, step, 2), word(held, step, 3)
                ptx.mma_s8_into(sums, 0, a0, a1, a2, a3, b0, b1)
                ptx.mma_s8_into(sums, 4, ones, ones, ones, ones, b0, b1)
            x_sum = f32(i32(sums[4] + 256 * sums[5]))
            for i in range(2):
                dot = f32(i32(sums[2 * i] + 256 * sums[2 * i + 1]))
                scale, zero = figures[4 * p + 2 * i], figures[4 * p + 2 * i + 1]
                totals[i] = ptx.fma(scale, ptx.fma(-zero, x_sum, dot) * unit, totals[i])

    return product


@specialized
def digit_gemv(bits: int, group: int, team: Team, pdl: bool) -> Kernel:
    load_tile, multiply = tile_loader(bits, group), span_product(bits, group)
    (place, prepare, finish), down = split_k.access(team, 1), 2.0 ** (bits - 8)
    words, floats = 4 * bits, 2 * SPAN // group
    plane_words, warps = 4 * PLANE * team.warps, team.size

    def kernel(packed: Words, x: Floats, y: Floats, rows: int, cols: int) -> None:
        held, figures = cuda.local.array(words, i32), cuda.local.array(floats, f32)
        values, totals = cuda.local.array(8, f32), cuda.local.array(2, f32)
        planes, (strip, span) = cuda.shared.array(plane_words, i32), place()
        lane, warp, spans = ptx.thread() & 31, ptx.thread() >> 5, (cols + SPAN - 1) >> 8
        totals[0], totals[1] = 0, 0
        if pdl:
            ptx.griddepcontrol_launch_dependents()
        prepare()
        while span < spans:
            col = span * SPAN + 8 * lane
            ptx.prefetch_l2(x, min(col, cols - 1))  # Or it would queue behind all the weights.
            load_tile(held, figures, packed, strip * spans + span, lane)
            if pdl:  # The weights are on their way; x may be the last launch's to write.
                ptx.griddepcontrol_wait()
            ptx.bar_warp_sync()  # All have read the last digits before any writes the next.
            for i in range(0, 8, 4):
                four = ptx.ld_v4_f32(x, col + i, col < cols, 0)
                values[i], values[i + 1], values[i + 2], values[i + 3] = four
            unit = to_digits(planes, 4 * PLANE * warp, values, lane)
            ptx.bar_warp_sync()
            unit *= f32(65536 * down) if lane & 1 else f32(down)
            multiply(totals, held, figures, planes, 4 * PLANE * warp, unit)
            span += warps
        finish(totals, y, rows, 0)

    return split_k.kernel(kernel, team, 1, pdl)


def choose(rows: int, cols: int, pdl: bool) -> Team:
    """A multiprocessor could hold 32 warps, but 24 with more registers each are faster."""
    spans = ceil_div(cols, SPAN)
    return split_k.team_for(rows, spans, split_k.cluster_for(rows, spans, 1, pdl), 24, 24)


def plan(bits: int, tiles: View, x: View, y: View, pdl: bool) -> Launch:
    rows, cols = y.size, x.size
    operands.dense((cols,), x=x)
    operands.dense((rows,), y=y)
    groups = {_shape(bits, rows, cols, group): group for group in problems.GROUPS}
    if tiles.shape not in groups or tiles.dtype != np.int32 or not tiles.dense:
        raise UsageError(f"tiles must be what the variant's `prepare` gives for {rows} by {cols}.")
    if (tiles.address | x.address) % 16:
        raise UsageError("tiles and x must start at a multiple of 16 bytes.")
    problems.check_shape(rows, cols, groups[tiles.shape])
    team = choose(rows, cols, pdl)
    kernel = digit_gemv(bits, groups[tiles.shape], team, pdl)
    return kernel.over(team.grid(rows), tiles, x, y, rows, cols)


def _shape(bits: int, rows: int, cols: int, group: int) -> tuple[int, ...]:
    return ceil_div(rows, ROWS), ceil_div(cols, SPAN), tile_words(bits, group)


def variants(bits: int) -> list[Variant]:
    @launcher
    def tuned(tiles: View, x: View, y: View) -> Launch:
        """x becomes four int8 digits, so that the tensor cores take the codes as they are."""
        return plan(bits, tiles, x, y, pdl=False)

    @launcher
    def tuned_pdl(tiles: View, x: View, y: View) -> Launch:
        """The same, fetching its weights while the launch before it ends."""
        return plan(bits, tiles, x, y, pdl=True)

    def prepare(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> dict[str, np.ndarray]:
        problems.check_weights(bits, codes, scales, zeros)
        return {"tiles": pack(bits, codes, scales, zeros)}

    def example_arguments(rows: int, cols: int, group: int = 64) -> dict[str, View]:
        tiles = placeholder(*_shape(bits, rows, cols, group), dtype=np.int32)
        return {"tiles": tiles, "x": placeholder(cols), "y": placeholder(rows)}

    return [
        planned_variant(fn, example_arguments, prepare=prepare, pdl=fn is tuned_pdl)
        for fn in (tuned, tuned_pdl)
    ]
