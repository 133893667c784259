"""The largest value of each row of a matrix."""

import numpy as np

from perfkit.kernels.parts import row_reduce, traffic
from perfkit.kernels.parts.variants import planned_variants
from perfkit.spec.problem import Problem
from perfkit.spec.tolerance import Tolerance


def reference(x: np.ndarray) -> np.ndarray:
    return x.max(axis=1)


problem = Problem(
    "row_max",
    row_reduce.inputs,
    reference,
    flops=lambda rows, cols: rows * cols,
    tolerance=Tolerance(),
)

block_per_row, wide_loads, tuned, tuned_pdl = rungs = row_reduce.rungs("max")
variants = [*planned_variants(row_reduce.example_arguments, *rungs), traffic.reads]
