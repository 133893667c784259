"""The sum of each row of a matrix."""

import numpy as np

from perfkit.device.kernel import Launch, launcher
from perfkit.device.views import View
from perfkit.harness.problem import Problem
from perfkit.kernels.parts import row_reduce, traffic
from perfkit.kernels.parts.ladder import ladder


def reference(x: np.ndarray) -> np.ndarray:
    return x.sum(axis=1)


problem = Problem(
    "row_sum",
    row_reduce.inputs,
    reference,
    flops=lambda rows, cols: rows * cols,
)


@launcher
def block_per_row(x: View, out: View) -> Launch:
    """A block of 256 threads walks along each row, a float a thread at a time."""
    return row_reduce.block_per_row("sum", x, out)


@launcher
def wide_loads(x: View, out: View) -> Launch:
    """Loads 16 bytes at once, which cuts the instructions and the waits for memory to a quarter."""
    return row_reduce.wide_loads("sum", x, out)


@launcher
def tuned(x: View, out: View) -> Launch:
    """Fits the block to the row and issues all loads before any is used: one wait for memory."""
    return row_reduce.tuned("sum", x, out, pdl=False)


@launcher
def tuned_pdl(x: View, out: View) -> Launch:
    """`tuned`, started while the launch before it ends."""
    return row_reduce.tuned("sum", x, out, pdl=True)


variants = [*ladder(row_reduce.blanks, block_per_row, wide_loads, tuned, tuned_pdl), traffic.reads]
