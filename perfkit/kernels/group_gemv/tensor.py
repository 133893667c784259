"""The tuned kernel: the int8 tensor cores multiply the codes by x, which is cut into four bytes.

A warp takes a weight tile of 16 rows by 256 columns at a time. It turns those columns' x into
31-bit integers with one scale, and each integer into four signed digits in base 256. The eight
columns of `mma` (m16n8k32) are then the four digits of two quantisation groups. So no code is ever
converted to a float, and the integer sums within a group are exact.
"""

import functools

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UsageError
from perfkit.kernels.group_gemv import problems
from perfkit.kernels.parts import operands, split_k, typed
from perfkit.kernels.parts.split_k import TILE_ROWS, SplitKGroup
from perfkit.kernels.parts.variants import planned_variant
from perfkit.lang import (
    Array,
    Bytes,
    DeviceFunction,
    Kernel,
    Launch,
    LocalArray,
    Pointer,
    SharedArray,
    Stream,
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

TILE_COLS = 256
# One `mma` step covers 32 columns: 16 from each group of a pair.
STEPS_PER_TILE = TILE_COLS // 32
# In shared memory, a plane holds one digit of a tile's x. A word of padding puts the four planes
# into different banks.
PLANE_WORDS = TILE_COLS // 4 + 1
# A tile's x is scaled by a power of two, to below FULL_SCALE. Its largest magnitude counts as at
# least MIN_MAGNITUDE, which keeps that factor finite.
FULL_SCALE = 2.0**30
MIN_MAGNITUDE = 2.0**-92
LIMITS = {"tiny": "x is rounded to multiples of 2⁻¹²¹, so it loses precision below about 1e-30"}
HIGH_NIBBLES = ~0x0F0F0F0F
# An SM could hold 32 warps, but 24 with more registers each are faster.
WARPS_PER_SM = 24


def tile_words(bits: int, group: int) -> int:
    return TILE_ROWS * (TILE_COLS * bits // 32 + 2 * TILE_COLS // group)


def packed_shape(bits: int, rows: int, cols: int, group: int) -> tuple[int, ...]:
    return ceil_div(rows, TILE_ROWS), ceil_div(cols, TILE_COLS), tile_words(bits, group)


def pack(bits: int, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    """Returns the weight tiles as [output tile, tile along k, word], padded with zeros.

    Groups go in pairs. Lane 4g + t owns rows g and g + 8, and quarter t of every group. Its A
    fragment for a step is 16 bytes: four codes of each row in the pair's first group, and then in
    the second. With 4 bits, an even step has the low nibbles of these bytes, and the next step the
    high ones. After the codes come, for each pair, g and group, the scale and zero of both rows.
    """
    codes = problems.unpacked(codes, bits)
    group = codes.shape[1] // scales.shape[1]
    pairs = TILE_COLS // group // 2
    output_tiles = ceil_div(len(codes), TILE_ROWS)
    k_tiles = ceil_div(codes.shape[1], TILE_COLS)

    def padded(matrix: np.ndarray, cols: int) -> np.ndarray:
        return np.pad(matrix, [(0, -len(matrix) % TILE_ROWS), (0, -matrix.shape[1] % cols)])

    # The leading axes are the output tile, row g or g + 8, g, the tile along k, the pair, and the
    # group within the pair. For the codes, t and the step follow.
    lead = output_tiles, 2, 8, k_tiles, pairs, 2
    words = padded(codes, TILE_COLS).view(np.uint32).reshape(*lead, 4, -1)
    steps: np.ndarray = words.transpose(0, 3, 4, 7, 2, 6, 5, 1)
    steps = steps.reshape(output_tiles, k_tiles, STEPS_PER_TILE, -1)
    if bits == 4:
        steps = steps[:, :, ::2] & 0x0F0F0F0F | steps[:, :, 1::2] << 4 & 0xF0F0F0F0
    scales_zeros = np.stack([padded(each, 2 * pairs) for each in (scales, zeros)], axis=-1)
    scales_zeros = scales_zeros.reshape(*lead, 2).transpose(0, 3, 4, 2, 5, 1, 6)
    parts = [
        np.ascontiguousarray(part).reshape(output_tiles, k_tiles, -1).view(np.int32)
        for part in (steps, scales_zeros)
    ]
    return np.concatenate(parts, axis=2)


@functools.cache
def tile_loader(bits: int, group: int) -> DeviceFunction:
    """The function loads a lane's codes of a weight tile, and four floats for each pair of groups.

    For lane 4g + t, those are the scale and zero of each of its rows in the pair's group t // 2.
    """
    pairs = TILE_COLS // group // 2
    words = tile_words(bits, group)

    @device_function
    def load(
        codes: LocalArray, scales_zeros: LocalArray, packed: Pointer, tile: int, lane: int
    ) -> None:
        for j in range(bits):
            vector = ptx.ld_no_allocate_v4_b32(packed, tile * words + 128 * j + 4 * lane, True)
            codes[4 * j], codes[4 * j + 1], codes[4 * j + 2], codes[4 * j + 3] = vector
        for pair in range(pairs):
            index = tile * words + 128 * bits + 64 * pair + 4 * (lane >> 1)
            vector = ptx.ld_no_allocate_v4_b32(packed, index, True)
            for i in range(4):
                scales_zeros[4 * pair + i] = ptx.as_float(vector[i])

    return load


@device_function
def store_digits(planes: SharedArray, first: int, values: LocalArray, lane: int) -> float:
    """Writes a tile's x as four planes of digits. Lane l has columns 8l to 8l + 7 in `values`.

    Returns the scale that turns the integers back into x, or NaN if any value is not finite.
    """
    largest = f32(MIN_MAGNITUDE)
    for i in range(8):
        largest = ptx.maximum(largest, abs(values[i]))
    x_scale = ptx.redux_max_exponent(largest) * f32(2 / FULL_SCALE)
    factor = ptx.reciprocal(x_scale)
    for word in range(2):
        by_digit = ptx.transposed_bytes(
            ptx.signed_digits(values[4 * word] * factor),
            ptx.signed_digits(values[4 * word + 1] * factor),
            ptx.signed_digits(values[4 * word + 2] * factor),
            ptx.signed_digits(values[4 * word + 3] * factor),
        )
        for digit in range(4):
            planes[first + digit * PLANE_WORDS + 2 * lane + word] = by_digit[digit]
    return ptx.fma(x_scale, f32(0), x_scale)  # Infinity times 0 makes the NaN.


@functools.cache
def tile_product(bits: int, group: int) -> DeviceFunction:
    """The function adds a weight tile's products to a lane's accumulators, one for each row.

    Lane 4g + t supplies column g of B, which is digit g % 4 of the pair's group g // 4. It gets the
    dot products of two digits of group t // 2: the low two if t is even, or else the high two.
    A second `mma`, with ones for A, gives the sums of x that the zeros multiply. 4-bit codes and
    their ones lie in the high nibble, where their sign is right, so results are 16 times too large.
    """
    pairs = TILE_COLS // group // 2
    steps = group // 16
    ones = 0x01010101 << (8 - bits)

    @device_function
    def a_register(codes: LocalArray, step: int, i: int) -> int:
        if bits == 8:
            return codes[4 * step + i]
        return i32(codes[4 * (step >> 1) + i] << (0 if step & 1 else 4) & HIGH_NIBBLES)

    @device_function
    def product(
        accumulators: LocalArray,
        codes: LocalArray,
        scales_zeros: LocalArray,
        planes: SharedArray,
        first: int,
        x_scale: float,
    ) -> None:
        dots = cuda.local.array(8, i32)  # Four are the codes' results, and four the ones'.
        lane = ptx.thread() & 31
        first += (lane >> 2 & 3) * PLANE_WORDS + (4 * (lane >> 4) + (lane & 3)) * steps
        for pair in range(pairs):
            for i in range(8):
                dots[i] = 0
            for s in range(steps):
                digits = planes[first + 8 * steps * pair + s]
                step = pair * steps + s
                # b0 meets the codes of the pair's first group, and b1 those of the second.
                b0, b1 = (digits, i32(0)) if lane < 16 else (i32(0), digits)
                a0, a1 = a_register(codes, step, 0), a_register(codes, step, 1)
                a2, a3 = a_register(codes, step, 2), a_register(codes, step, 3)
                ptx.mma_s8_into(dots, 0, a0, a1, a2, a3, b0, b1)
                ptx.mma_s8_into(dots, 4, ones, ones, ones, ones, b0, b1)
            x_sum = f32(i32(dots[4] + 256 * dots[5]))
            for i in range(2):
                dot = f32(i32(dots[2 * i] + 256 * dots[2 * i + 1]))
                scale, zero = scales_zeros[4 * pair + 2 * i], scales_zeros[4 * pair + 2 * i + 1]
                term = ptx.fma(-zero, x_sum, dot) * x_scale
                accumulators[i] = ptx.fma(scale, term, accumulators[i])

    return product


@specialized
def group_gemv_tensor_cores(
    bits: int, group: int, dtype: str, split: SplitKGroup, pdl: bool
) -> Kernel:
    load_tile = tile_loader(bits, group)
    multiply = tile_product(bits, group)
    locate, init_cluster, epilogue = split_k.group_functions(split, 1, typed.element_store(dtype))
    width = typed.vector_width(dtype)
    size = typed.size_of(dtype)
    _, load_x, unpack_x, _ = typed.access(dtype, width)
    scale_down = 2.0 ** (bits - 8)  # This undoes the factor of 16 that 4-bit codes have.
    code_words = 4 * bits
    scale_zero_count = 2 * TILE_COLS // group
    shared_words = 4 * PLANE_WORDS * split.warps
    warps = split.total_warps

    def kernel(packed: Words, x: Bytes, y: Bytes, rows: int, cols: int) -> None:
        codes = cuda.local.array(code_words, i32)
        scales_zeros = cuda.local.array(scale_zero_count, f32)
        raw, values = cuda.local.array(8, i32), cuda.local.array(8, f32)
        accumulators = cuda.local.array(2, f32)
        planes = cuda.shared.array(shared_words, i32)  # Each warp has four planes of its own.
        output_tile, k_tile = locate()
        lane = ptx.thread() & 31
        warp = ptx.thread() >> 5
        k_tiles = (cols + TILE_COLS - 1) >> 8
        accumulators[0], accumulators[1] = 0, 0
        if pdl:
            ptx.griddepcontrol_launch_dependents()
        init_cluster()
        while k_tile < k_tiles:
            col = k_tile * TILE_COLS + 8 * lane
            # Without this prefetch, the load of x would queue behind those of all the weights.
            ptx.prefetch_l2(x, size * min(col, cols - 1))
            load_tile(codes, scales_zeros, packed, output_tile * k_tiles + k_tile, lane)
            if pdl:  # The weights are in flight. Earlier launches may still be writing x.
                ptx.griddepcontrol_wait()
            ptx.bar_warp_sync()  # Every lane has read the last digits before any writes the next.
            for j in range(8 // width):
                load_x(raw, j, x, col + j * width, col < cols)
            for j in range(8 // width):
                unpack_x(values, raw, j)
            x_scale = store_digits(planes, 4 * PLANE_WORDS * warp, values, lane)
            ptx.bar_warp_sync()
            # Odd lanes get the products of the two high digits.
            x_scale *= f32(256**2 * scale_down) if lane & 1 else f32(scale_down)
            multiply(accumulators, codes, scales_zeros, planes, 4 * PLANE_WORDS * warp, x_scale)
            k_tile += warps
        epilogue(accumulators, y, rows, 0)

    return split_k.kernel(kernel, split, columns=1, pdl=pdl)


def choose(rows: int, cols: int, pdl: bool) -> SplitKGroup:
    k_tiles = ceil_div(cols, TILE_COLS)
    cluster = split_k.choose_cluster(rows, k_tiles, columns=1, pdl=pdl)
    return split_k.choose_group(
        rows, k_tiles, cluster, warps_per_sm=WARPS_PER_SM, single_tile_warps_per_sm=WARPS_PER_SM
    )


def plan(bits: int, tiles: View, x: View, y: View, pdl: bool) -> Launch:
    rows, cols = y.size, x.size
    dtype = operands.element_type(x=x, y=y)
    operands.dense((cols,), dtype, x=x)
    operands.dense((rows,), dtype, y=y)
    group_of_shape = {packed_shape(bits, rows, cols, group): group for group in problems.GROUPS}
    if tiles.shape not in group_of_shape or tiles.dtype != np.int32 or not tiles.dense:
        raise UsageError(f"tiles must be what the variant's `prepare` gives for {rows} by {cols}.")
    operands.aligned(tiles=tiles, x=x)
    group = group_of_shape[tiles.shape]
    problems.check_shape(rows, cols, group)
    split = choose(rows, cols, pdl)
    kernel = group_gemv_tensor_cores(bits, group, dtype, split, pdl)
    return kernel.over(split.grid(rows), tiles, x, y, rows, cols)


def variants(bits: int) -> list[Variant]:
    @launcher
    def tuned(tiles: Array, x: Array, y: Array, stream: Stream = None) -> Launch:
        """x becomes four int8 digits, so that the tensor cores take the codes as they are."""
        return plan(bits, tiles, x, y, pdl=False)

    @launcher
    def tuned_pdl(tiles: Array, x: Array, y: Array, stream: Stream = None) -> Launch:
        """The same kernel loads its weights while earlier launches still run. So a launch without
        PDL, or a synchronisation, must lie between it and whatever writes the weights.
        """
        return plan(bits, tiles, x, y, pdl=True)

    def prepare(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> dict[str, np.ndarray]:
        problems.check_weights(bits, codes, scales, zeros)
        return {"tiles": pack(bits, codes, scales, zeros)}

    def example_arguments(
        rows: int, cols: int, group: int = 64, dtype: str = "float32"
    ) -> dict[str, View]:
        tiles = placeholder(*packed_shape(bits, rows, cols, group), dtype=np.int32)
        return {
            "tiles": tiles,
            "x": placeholder(cols, dtype=dtype),
            "y": placeholder(rows, dtype=dtype),
        }

    return [
        planned_variant(tuned, example_arguments, prepare=prepare, limits=LIMITS),
        planned_variant(tuned_pdl, example_arguments, prepare=prepare, limits=LIMITS, pdl=True),
    ]
