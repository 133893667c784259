"""RMS norm: out = x / sqrt(mean(x²) + eps) * weight, with the mean along the last dimension.

two_pass    A block reads its row twice with scalar loads: to sum the squares, and to scale it.
wide_loads  Each thread moves 16 bytes at once.
tuned       The row and its weights stay in registers. If SMs would idle, blocks share a row.
tuned_pdl   The tuned kernel starts while the previous launch ends.
moves_only  This probe copies the matrix, and computes nothing.

The arithmetic is in `parts/normalize.py`.
"""

from functools import partial
from typing import Any

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import (
    edge_cases,
    launch_rule,
    normalize,
    operands,
    row_kernels,
    tiling,
    traffic,
)
from perfkit.kernels.parts.tiling import Tiling
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import Array, Bytes, Kernel, Launch, Stream, launcher, ptx, specialized
from perfkit.spec.problem import Problem

EPS = 1e-6
L2_LINE_BYTES = 128


def inputs(
    rng: np.random.Generator, rows: int, cols: int, dtype: str = "float32"
) -> dict[str, Any]:
    x = operands.normal(rng, (rows, cols), dtype)
    return {"x": x, "weight": operands.normal(rng, cols, dtype), "eps": EPS}


def reference(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight


# Each output is a product, so its error is judged relative to it, however small it is.
problem = Problem(
    "rms_norm",
    inputs,
    reference,
    flops=lambda rows, cols: 4 * rows * cols,
    magnitude=lambda: 0,
    edge_cases=edge_cases.OF_NORMS,
)


@specialized
def rms_norm(config: Tiling, pdl: bool) -> Kernel:
    run = row_kernels.over_rows(config, normalize.operation(config, "rms", weighted=True), pdl)
    threads = config.threads
    size = np.dtype(config.dtype).itemsize
    # Otherwise the weights would be asked for only after a wait: for the last launch, or the rows.
    prefetches = pdl or config.layout == "staged"

    def kernel(
        x: Bytes,
        out: Bytes,
        weight: Bytes,
        inverse_cols: float,
        eps: float,
        rows: int,
        cols: int,
        x_pitch: int,
        out_pitch: int,
        at_once: int,
    ) -> None:
        line = L2_LINE_BYTES * (ptx.block() * threads + ptx.thread())
        if prefetches and line < size * cols:
            ptx.prefetch_l2(weight, line)
        run(x, out, (rows, cols, x_pitch, out_pitch, at_once), (weight, inverse_cols, eps))

    return row_kernels.kernel(kernel, config, pdl)


def checked(x: View, weight: View, out: View) -> tuple[View, View]:
    """Returns x and out as matrices."""
    x, out = operands.rows(x=x, out=out)
    operands.dense(x.shape[1:], operands.element_type(x=x, weight=weight), weight=weight)
    return x, out


def launches(
    x: View, weight: View, out: View, eps: float, config: Tiling, pdl: bool = False
) -> list[Launch]:
    scalars = normalize.scalars(config, "rms", x.shape[1], eps)
    return row_kernels.launches(partial(rms_norm, pdl=pdl), config, x, out, weight, *scalars)


def fitted(x: View, weight: View, out: View, eps: float, pdl: bool) -> list[Launch]:
    x, out = checked(x, weight, out)
    return launches(x, weight, out, eps, launch_rule.for_rewriting(x, out, weight, pdl=pdl), pdl)


@launcher
def two_pass(
    x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None
) -> list[Launch]:
    """A block reads its row twice with scalar loads: to sum the squares, and to scale it."""
    x, out = checked(x, weight, out)
    return launches(x, weight, out, eps, tiling.plain(x, "scalar"))


@launcher
def wide_loads(
    x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None
) -> list[Launch]:
    """Moves 16 bytes at once, which cuts the instructions and the waits to a quarter or less."""
    x, out = checked(x, weight, out)
    return launches(x, weight, out, eps, tiling.plain(x, tiling.widest_layout(x, out, weight)))


@launcher
def tuned(
    x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None
) -> list[Launch]:
    """Fetches the row and its weights together and keeps them in registers: one wait for memory.
    Where rows are few, several blocks each write a part of one."""
    return fitted(x, weight, out, eps, pdl=False)


@launcher
def tuned_pdl(
    x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None
) -> list[Launch]:
    """The tuned kernel, started while the launch before it ends."""
    return fitted(x, weight, out, eps, pdl=True)


def example_arguments(rows: int, cols: int, dtype: str = "float32") -> dict[str, View]:
    matrix = placeholder(rows, cols, dtype=dtype)
    return {"x": matrix, "weight": placeholder(cols, dtype=dtype), "out": matrix}


variants = [
    *planned_variants(example_arguments, two_pass, wide_loads, tuned, tuned_pdl),
    traffic.copies,
]
