"""The largest value of each row, along an array's last dimension.

block_per_row  A block of 256 threads loops over each row, with scalar loads.
wide_loads     Each thread loads 16 bytes at once.
tuned          The threads per row follow the row's length, and issue all loads before using any.
tuned_pdl      The tuned kernel starts while the previous launch ends.
moves_only     This probe reads the same bytes, and computes nothing.

The kernel is in `parts/row_reduce.py`.
"""

import numpy as np

from perfkit.kernels.parts import edge_cases, row_reduce, traffic
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import partial_launcher
from perfkit.lang.reductions import Operation
from perfkit.spec.problem import Problem
from perfkit.spec.tolerance import Tolerance

OPERATION: Operation = "max"


def reference(x: np.ndarray) -> np.ndarray:
    return x.max(axis=-1)


def masked(x: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The last row is wholly masked, which catches a maximum that starts from a finite value."""
    x[-1] = -np.inf
    return edge_cases.masked(x, rng)


problem = Problem(
    "row_max",
    row_reduce.inputs,
    reference,
    flops=lambda rows, cols: rows * cols,
    tolerance=Tolerance(),
    edge_cases={
        "large": edge_cases.large,
        "negative": edge_cases.negative,
        "constant": edge_cases.constant,
        "masked": masked,
    },
)

block_per_row = partial_launcher(row_reduce.block_per_row, OPERATION)
wide_loads = partial_launcher(row_reduce.wide_loads, OPERATION)
tuned = partial_launcher(row_reduce.tuned, OPERATION)
tuned_pdl = partial_launcher(row_reduce.tuned_pdl, OPERATION)

variants = [
    *planned_variants(row_reduce.example_arguments, block_per_row, wide_loads, tuned, tuned_pdl),
    traffic.reads,
]
