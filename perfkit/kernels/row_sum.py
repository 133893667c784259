"""The sum of each row of a matrix."""

import numpy as np

from perfkit.kernels.parts import row_reduce, traffic
from perfkit.kernels.parts.variants import planned_variants
from perfkit.spec.problem import Problem


def reference(x: np.ndarray) -> np.ndarray:
    return x.sum(axis=1)


problem = Problem(
    "row_sum",
    row_reduce.inputs,
    reference,
    flops=lambda rows, cols: rows * cols,
)

block_per_row, wide_loads, tuned, tuned_pdl = rungs = row_reduce.rungs("sum")
variants = [*planned_variants(row_reduce.example_arguments, *rungs), traffic.reads]
