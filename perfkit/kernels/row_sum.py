"""The sum of each row of a matrix."""

import numpy as np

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

block_per_row, wide_loads, tuned, tuned_pdl = rungs = row_reduce.rungs("sum")
variants = [*ladder(row_reduce.blanks, *rungs), traffic.reads]
