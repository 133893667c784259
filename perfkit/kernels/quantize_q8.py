"""Quantises activations to int8 in blocks of 32, for the quantised matrix-vector products.

Each block gets the scale max|x| / 127, codes that are x / scale rounded to nearest, and the sum of
scale * code. A block here is 32 values, not a block of threads.

warp_per_block  A warp takes each block, and a lane takes each value.
wide_loads      A lane takes four values, so eight lanes share a block and shuffle less.
"""

import functools

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UsageError
from perfkit.kernels.parts import edge_cases, operands
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import (
    Array,
    Bytes,
    DeviceFunction,
    Floats,
    Kernel,
    Launch,
    LocalArray,
    Pointer,
    Stream,
    ceil_div,
    cuda,
    device_function,
    f32,
    i32,
    launcher,
    ptx,
    reductions,
    specialized,
)
from perfkit.lang.vectors import vector_access
from perfkit.spec.problem import Problem

BLOCK = 32
THREADS = 128
EPS = float(np.finfo(np.float32).eps)


def require_whole_blocks(k: int, block: int = BLOCK, of: str = "") -> None:
    if not isinstance(k, int) or k <= 0 or k % block:
        raise UsageError(f"k must be a positive multiple of {block}{of}, not {k!r}.")


def inputs(rng: np.random.Generator, k: int, m: int = 1) -> dict[str, np.ndarray]:
    """One block in eight is all zeros, to test a scale of 0."""
    require_whole_blocks(k)
    x = rng.standard_normal((m, k // BLOCK, BLOCK), dtype=np.float32)
    x[:, 3::8] = 0
    return {"x": x.reshape(m, k)}


def reference(x: np.ndarray) -> dict[str, np.ndarray]:
    blocks = x.reshape(len(x), -1, BLOCK)
    scales = np.abs(blocks).max(axis=2) / 127
    codes = np.rint(blocks / np.where(scales > 0, scales, 1)[..., None])
    sums = scales * codes.sum(axis=2)
    return {"codes": codes.astype(np.int8).reshape(x.shape), "scales": scales, "sums": sums}


def check(x: np.ndarray, codes: np.ndarray, scales: np.ndarray, sums: np.ndarray) -> str | None:
    """A value within rounding error of a tie may round either way.

    So this checks each sum against the codes that were given, and not against the reference's.
    """
    blocks = x.reshape(*scales.shape, BLOCK).astype(float)
    given = codes.reshape(*scales.shape, BLOCK)
    true_scales = np.abs(blocks).max(axis=2) / 127
    true_sums = true_scales * given.sum(axis=2)
    unrounded = blocks / np.where(true_scales > 0, true_scales, 1)[..., None]
    right = {
        "scale": np.abs(scales - true_scales) <= 2 * EPS * true_scales,
        "code": (np.abs(given - unrounded) <= 0.5 + 4 * EPS * np.abs(unrounded)).all(axis=2),
        "sum": np.abs(sums - true_sums) <= 4 * EPS * np.abs(true_sums),
    }
    for part, fine in right.items():
        if not fine.all():
            return f"{(~fine).sum()} blocks have a wrong {part}, first {np.argwhere(~fine)[0]}"
    return None


problem = Problem(
    "quantize_q8",
    inputs,
    reference,
    flops=lambda k, m: 4 * k * m,
    check=check,
    edge_cases={
        "large": edge_cases.large,
        "zero": edge_cases.zero,
        "negative": edge_cases.negative,
        "constant": edge_cases.constant,
    },
)


@functools.cache
def quantizer(width: int, fast: bool = False) -> DeviceFunction:
    """The function quantises a thread's `width` values, and stores them from `first` on.

    32 / width neighbouring lanes share a block. A whole warp must call it, and a thread that is not
    `inside` stores nothing. `activations` are the codes, as bytes, with the scales and the sums.
    If it is `fast`, a reciprocal replaces the divisions, and the scales must not be subnormal.
    """
    block_max = reductions.warp_reduce("max", BLOCK // width)
    block_sum = reductions.warp_reduce("sum", BLOCK // width)

    @device_function
    def store(
        values: LocalArray, activations: tuple[Pointer, Pointer, Pointer], first: int, inside: bool
    ) -> None:
        codes, scales, sums = activations
        largest = f32(0)
        total = f32(0)
        for i in range(width):
            largest = ptx.maximum(largest, abs(values[i]))
        scale = block_max(largest) * f32(1 / 127) if fast else block_max(largest) / f32(127)
        for i in range(width):
            if fast:  # With a scale of 0 the product is NaN, which converts to 0.
                code = ptx.cvt_rni_s32(values[i] * ptx.reciprocal(scale))
            else:
                code = ptx.cvt_rni_s32(values[i] / scale if scale > 0 else f32(0))
            # A subnormal scale has so few digits that the quotient can pass 127.
            code = i32(max(min(code, 127), -127))
            total += f32(code)
            if inside:
                codes[first + i] = code
        total = block_sum(total)
        if inside and first & (BLOCK - 1) == 0:
            scales[first >> 5], sums[first >> 5] = scale, scale * total

    return store


@specialized
def quantize(width: int) -> Kernel:
    load, _ = vector_access(width)
    store = quantizer(width)

    def kernel(x: Floats, codes: Bytes, scales: Floats, sums: Floats, n: int) -> None:
        values = cuda.local.array(width, f32)
        first = (ptx.block() * THREADS + ptx.thread()) * width
        load(values, 0, x, first, first < n, 0)
        store(values, (codes, scales, sums), first, first < n)

    return Kernel(kernel, THREADS)


def checked_activations(codes: View, scales: View, sums: View) -> tuple[int, int]:
    """Checks the three arrays of quantised activations, and returns their m and k."""
    if len(codes.shape) != 2 or codes.dtype != np.int8 or not codes.dense:
        raise UsageError("codes must be a contiguous int8 array of the shape (m, k).")
    m, k = codes.shape
    require_whole_blocks(k)
    operands.dense((m, k // BLOCK), scales=scales, sums=sums)
    return m, k


def plan(x: View, codes: View, scales: View, sums: View, width: int) -> Launch:
    operands.dense(checked_activations(codes, scales, sums), x=x)
    return quantize(width).over(ceil_div(x.size, THREADS * width), x, codes, scales, sums, x.size)


@launcher
def warp_per_block(
    x: Array, codes: Array, scales: Array, sums: Array, stream: Stream = None
) -> Launch:
    """A warp takes each block of 32, and a lane takes each value."""
    return plan(x, codes, scales, sums, width=1)


@launcher
def wide_loads(x: Array, codes: Array, scales: Array, sums: Array, stream: Stream = None) -> Launch:
    """A lane takes four values, so a block's sum needs three shuffles instead of five."""
    return plan(x, codes, scales, sums, width=operands.width(x))


def example_activations(k: int, m: int) -> dict[str, View]:
    """Placeholders for the three arrays of quantised activations."""
    scales = placeholder(m, k // BLOCK)
    return {"codes": placeholder(m, k, dtype=np.int8), "scales": scales, "sums": scales}


def example_arguments(k: int, m: int = 1) -> dict[str, View]:
    return {"x": placeholder(m, k), **example_activations(k, m)}


variants = planned_variants(example_arguments, warp_per_block, wide_loads)
