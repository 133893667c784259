"""The problem, and what all of its kernels share: their checks, and their last step."""

import functools
from typing import Any

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UsageError
from perfkit.kernels.parts import operands
from perfkit.lang import Kernel, Launch, ceil_div, device_function, f32, i64, u32
from perfkit.spec.problem import Problem
from perfkit.spec.tolerance import Tolerance

# One more product of -128 by -128 would not fit an int32.
LONGEST = (2**31 - 1) // 128**2


def check_depth(k: int) -> None:
    if k > LONGEST:
        raise UsageError(
            f"k must be at most {LONGEST:,}, or a sum could overflow int32, not {k:,}."
        )


def inputs(
    rng: np.random.Generator, m: int, n: int, k: int, by_column: bool = False
) -> dict[str, Any]:
    operands.counts(m=m, n=n, k=k)
    check_depth(k)
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in ((m, k), (k, n)))
    each = {"column_scales": rng.uniform(0.5, 2, n).astype(np.float32)} if by_column else {}
    return {"a": a, "b": b, "scale": np.float32(0.0123), **each}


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
)


def transposed(b: np.ndarray) -> dict[str, np.ndarray]:
    """The `prepare` of all but `plain`: B as [n, k], which the tensor cores need."""
    return {"b_t": np.ascontiguousarray(b.T)}


def example_arguments(
    m: int, n: int, k: int, by_column: bool = False, b: str = "b_t"
) -> dict[str, Any]:
    return {
        "a": placeholder(m, k, dtype=np.int8),
        b: placeholder(*((k, n) if b == "b" else (n, k)), dtype=np.int8),
        "scale": 1.0,
        "out": placeholder(m, n),
        "column_scales": placeholder(n) if by_column else None,
    }


def checked_sizes(
    a: View, out: View, column_scales: View | None, **b: View
) -> tuple[int, int, int]:
    """m, n and k of a launch. B comes as `b` or as `b_t`."""
    (m, n), k = operands.matrices(out=out), a.shape[-1] if a.shape else 0
    operands.dense((m, k), np.int8, a=a)
    operands.dense((k, n) if "b" in b else (n, k), np.int8, **b)
    if column_scales:
        operands.dense((n,), column_scales=column_scales)
    check_depth(k)
    return m, n, k


def over_tiles(
    kernel: Kernel,
    tile: tuple[int, int],
    sources: tuple[Any, ...],
    scale: float,
    out: View,
    column_scales: View | None,
) -> Launch:
    """A block for each tile of the output, in the order that `corner` expects."""
    m, n = out.shape
    down = ceil_div(m, tile[0])
    result = out, column_scales or out, scale, m, n, operands.pitch(out)
    return kernel.over(down * ceil_div(n, tile[1]), *sources, *result, down)


@device_function
def corner(number: int, down: int, rows: int, cols: int) -> tuple[int, int]:
    """The first row and column of a tile. Tiles run down a column of `down` first."""
    across = i64(u32(number) // u32(down))
    return (number - across * down) * rows, across * cols


@functools.cache
def scaled_store(by_column: bool) -> Any:
    """Scales and writes one sum, unless it lies outside the output."""

    @device_function
    def store(result: Any, row: int, col: int, total: int) -> None:
        out, column_scales, scale, m, n, pitch = result
        if row < m and col < n:
            out[row * pitch + col] = f32(total) * (
                scale * column_scales[col] if by_column else scale
            )

    return store
