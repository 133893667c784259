"""The problem, and what its kernels share: argument checks, the order of tiles, an epilogue."""

import functools
from typing import Literal

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UsageError
from perfkit.kernels.parts import operands
from perfkit.lang import (
    DeviceFunction,
    Kernel,
    Launch,
    Pointer,
    ceil_div,
    device_function,
    f32,
    i64,
    u32,
)
from perfkit.spec.problem import Problem
from perfkit.spec.tolerance import Tolerance

# One more product of -128 by -128 would not fit an int32.
MAX_K = (2**31 - 1) // 128**2
# An epilogue gets out, column_scales, scale, m, n, and the pitch of out in floats.
EpilogueArguments = tuple[Pointer, Pointer, float, int, int, int]


def check_k(k: int) -> None:
    if k > MAX_K:
        raise UsageError(f"k must be at most {MAX_K:,}, or a sum could overflow int32, not {k:,}.")


def inputs(
    rng: np.random.Generator, m: int, n: int, k: int, by_column: bool = False
) -> dict[str, np.ndarray | np.float32]:
    operands.counts(m=m, n=n, k=k)
    check_k(k)
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in ((m, k), (k, n)))
    drawn: dict[str, np.ndarray | np.float32] = {"a": a, "b": b, "scale": np.float32(0.0123)}
    if by_column:
        drawn["column_scales"] = rng.uniform(0.5, 2, n).astype(np.float32)
    return drawn


def large_codes(a: np.ndarray, b: np.ndarray) -> dict[str, np.ndarray]:
    """Codes from -128 to -121 overflow 16-bit sums at once, and make float32 sums inexact."""
    return {"a": a & 7 | -128, "b": b & 7 | -128}


def reference(
    a: np.ndarray, b: np.ndarray, scale: float, column_scales: np.ndarray | float = 1
) -> np.ndarray:
    # float64 holds every such sum exactly, and NumPy multiplies it far faster than integers.
    return a.astype(np.float64) @ b.astype(np.float64) * (scale * column_scales)


problem = Problem(
    "gemm_i8_dequant",
    inputs,
    reference,
    flops=lambda m, n, k: 2 * m * n * k,
    outputs=np.float32,
    tolerance=Tolerance(rtol=2**-22),  # The sum is exact, and is then rounded three times.
    unit="int8",
    edge_cases={"large": large_codes},
)


def transposed(b: np.ndarray) -> dict[str, np.ndarray]:
    """Returns B as [n, k], which the tensor cores need. Every variant but `plain` takes it so."""
    return {"b_t": np.ascontiguousarray(b.T)}


def example_arguments(
    m: int, n: int, k: int, by_column: bool = False, b: Literal["b", "b_t"] = "b_t"
) -> dict[str, object]:
    b_shape = (k, n) if b == "b" else (n, k)
    return {
        "a": placeholder(m, k, dtype=np.int8),
        b: placeholder(*b_shape, dtype=np.int8),
        "scale": 1.0,
        "out": placeholder(m, n),
        "column_scales": placeholder(n) if by_column else None,
    }


def checked_sizes(
    a: View, out: View, column_scales: View | None, **b: View
) -> tuple[int, int, int]:
    """Checks a launch's arrays, and returns m, n and k. B is passed as `b` or as `b_t`."""
    m, n = operands.matrices(out=out)
    k = a.shape[-1] if a.shape else 0
    operands.dense((m, k), np.int8, a=a)
    operands.dense((k, n) if "b" in b else (n, k), np.int8, **b)
    if column_scales:
        operands.dense((n,), column_scales=column_scales)
    check_k(k)
    return m, n, k


def over_tiles(
    kernel: Kernel,
    tile: tuple[int, int],
    sources: tuple[object, ...],
    scale: float,
    out: View,
    column_scales: View | None,
) -> Launch:
    """Launches a block for each output tile. `sources` are the kernel's first arguments."""
    m, n = out.shape
    tiles_m = ceil_div(m, tile[0])
    # A kernel without column scales ignores that pointer, so `out` stands in for it.
    output = out, column_scales or out, scale, m, n, operands.pitch(out)
    return kernel.over(tiles_m * ceil_div(n, tile[1]), *sources, *output, tiles_m)


@device_function
def tile_origin(tile_index: int, tiles_m: int, rows: int, cols: int) -> tuple[int, int]:
    """Returns a tile's first row and column. Tiles are in column-major order, `tiles_m` high."""
    tile_col = i64(u32(tile_index) // u32(tiles_m))
    return (tile_index - tile_col * tiles_m) * rows, tile_col * cols


@functools.cache
def scaled_store(by_column: bool) -> DeviceFunction:
    """This epilogue scales and stores one accumulator, unless it lies outside the output."""

    @device_function
    def store(output: EpilogueArguments, row: int, col: int, accumulator: int) -> None:
        out, column_scales, scale, m, n, pitch = output
        if row < m and col < n:
            out[row * pitch + col] = f32(accumulator) * (
                scale * column_scales[col] if by_column else scale
            )

    return store
