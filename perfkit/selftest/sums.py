"""Long sums in different orders: honest kernels whose rounding errors a gate must allow for."""

import numpy as np

from perfkit.driver.views import View
from perfkit.errors import unknown
from perfkit.kernels import row_sum
from perfkit.kernels.parts import operands
from perfkit.lang import (
    Array,
    Floats,
    Kernel,
    Launch,
    Stream,
    ceil_div,
    cuda,
    f32,
    launcher,
    ptx,
    specialized,
)
from perfkit.spec.problem import Problem
from perfkit.spec.variant import Variant

THREADS = 256
KINDS = ("positive", "mixed", "cancelling")


def inputs(rng: np.random.Generator, rows: int, cols: int, terms: str) -> dict[str, np.ndarray]:
    """`terms` are "positive", of "mixed" sign, or "cancelling": each row sums to almost nothing."""
    if terms not in KINDS:
        raise unknown("kind of terms", terms, KINDS)
    x = rng.random((rows, cols)) if terms == "positive" else rng.standard_normal((rows, cols))
    if terms == "cancelling":
        x -= x.mean(axis=1, keepdims=True)
    return {"x": x.astype(np.float32)}


problem = Problem("long_sum", inputs, row_sum.reference, flops=lambda rows, cols: rows * cols)


@specialized
def sum_pieces(clear: bool) -> Kernel:
    """A thread adds up one piece of a row from left to right, and adds that to the output.

    With `clear`, the kernel only sets the output to zero.
    """

    def kernel(x: Floats, out: Floats, rows: int, cols: int, pieces: int) -> None:
        thread = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        row = thread // pieces
        piece = thread % pieces
        if row < rows and clear:
            out[row] = f32(0)
        elif row < rows:
            total = f32(0)
            for col in range(piece * cols // pieces, (piece + 1) * cols // pieces):
                total += x[row * cols + col]
            ptx.red_add_f32(out, row, total)

    return Kernel(kernel, THREADS)


def in_pieces(x: View, out: View, pieces: int) -> list[Launch]:
    rows, cols = operands.matrices(x=x)
    operands.dense(x.shape, x=x)
    operands.dense((rows,), out=out)
    return [
        sum_pieces(clear=True).over(ceil_div(rows, THREADS), x, out, rows, cols, 1),
        sum_pieces(clear=False).over(ceil_div(rows * pieces, THREADS), x, out, rows, cols, pieces),
    ]


@launcher
def left_to_right(x: Array, out: Array, stream: Stream = None) -> list[Launch]:
    """One thread adds up a whole row, term by term: the order with the largest error."""
    return in_pieces(x, out, pieces=1)


@launcher
def atomics(x: Array, out: Array, stream: Stream = None) -> list[Launch]:
    """Atomic adds combine a row's pieces, so the last bits change from launch to launch."""
    return in_pieces(x, out, pieces=1024)


variants = [Variant(row_sum.tuned, name="tree"), Variant(left_to_right), Variant(atomics)]
