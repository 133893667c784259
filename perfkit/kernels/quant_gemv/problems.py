"""The four problems, and the checks that all of their kernels share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UsageError
from perfkit.kernels import quantize_q8
from perfkit.kernels.parts import operands
from perfkit.kernels.quant_gemv.formats import Format, dequantized, in_slices, random_weights
from perfkit.spec.problem import Output, Problem
from perfkit.spec.tolerance import Tolerance

MAX_COLUMNS = 4
# Each row of `out` is padded by this many floats, so a kernel that ignores the pitch fails.
ROW_PADDING = 3


class Sizes(NamedTuple):
    """The weights are n by k, and there are m activation vectors."""

    n: int
    k: int
    m: int


def check_shape(form: Format, n: int, k: int, m: int) -> None:
    quantize_q8.require_whole_blocks(k, form.block, f" for {form}")
    operands.counts(n=n)
    if not isinstance(m, int) or not 1 <= m <= MAX_COLUMNS:
        raise UsageError(f"m must be from 1 to {MAX_COLUMNS}, not {m!r}.")


def constant_activations(k: int, m: int) -> dict[str, np.ndarray]:
    """Every code is -127, which gives the largest integer sums."""
    return quantize_q8.reference(np.full((m, k), -2, np.float32))


# Every draw has blocks of zeros already.
EDGE_CASES: dict[str, Callable[..., dict[str, np.ndarray]]] = {
    "large": lambda scales, sums: {"scales": 1000 * scales, "sums": 1000 * sums},
    "constant": constant_activations,
}


def problem(form: Format) -> Problem:
    def inputs(rng: np.random.Generator, n: int, k: int, m: int = 1) -> dict[str, np.ndarray]:
        check_shape(form, n, k, m)
        activations = quantize_q8.reference(**quantize_q8.inputs(rng, k, m))
        return {"weights": random_weights(form, rng, n, k), **activations}

    def reference(weights: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
        x = codes * scales.repeat(32, axis=1)

        def product(rows: np.ndarray) -> np.ndarray:
            return np.einsum("nk,mk->nm", dequantized(form, rows).astype(np.float64), x)

        return in_slices(product, weights).T

    # The default byte count is right: the weights at their GGUF size, activations and outputs.
    return Problem(
        f"gemv_{form}",
        inputs,
        reference,
        flops=lambda n, k, m: 2 * n * k * m,
        outputs=lambda n: Output(np.float32, strides=(n + ROW_PADDING, 1)),
        tolerance=Tolerance(atol=1e-4, peak=1e-4),
        unit="none",  # The products are integer ones, so no floating-point roof applies.
        edge_cases=EDGE_CASES,
    )


def checked_sizes(form: Format, codes: View, scales: View, sums: View, out: View) -> Sizes:
    """Checks a launch's activations and output, and returns the sizes that they imply."""
    m, k = quantize_q8.checked_activations(codes, scales, sums)
    rows, n = operands.matrices(out=out)
    if rows != m:
        raise UsageError(f"out must have the shape ({m}, n), not {out.shape}.")
    check_shape(form, n, k, m)
    if codes.address % 16 or (scales.address | sums.address) % 8:
        raise UsageError("codes must start at a multiple of 16 bytes, and scales and sums of 8.")
    return Sizes(n, k, m)


def check_packed(name: str, view: View, shape: tuple[int, ...]) -> None:
    if (view.shape, view.dtype) != (shape, np.uint8) or not view.dense or view.address % 16:
        raise UsageError(
            f"{name} must be what the variant's `prepare` gives: aligned uint8, shaped {shape}."
        )


def example_arguments(n: int, k: int, m: int, **packed: tuple[int, ...]) -> dict[str, View]:
    """`packed` gives the name and the shape of the variant's repacked weights."""
    weights = {name: placeholder(*shape, dtype=np.uint8) for name, shape in packed.items()}
    return {**weights, **quantize_q8.example_activations(k, m), "out": placeholder(m, n)}
