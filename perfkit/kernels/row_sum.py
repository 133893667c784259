"""The sum of each row, along an array's last dimension.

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

OPERATION: Operation = "sum"
FLOAT16_RANGE = 2**15


def reference(x: np.ndarray) -> np.ndarray:
    return x.sum(axis=-1)


def within_range(x: np.ndarray) -> dict[str, np.ndarray]:
    """Halves a float16 x until every row's sum fits that type."""
    if x.dtype == np.float16:
        largest = np.abs(x.sum(axis=-1, dtype=np.float64)).max(initial=1)
        x = x * 2.0 ** min(np.floor(np.log2(FLOAT16_RANGE / largest)), 0)
    return {"x": x}


problem = Problem(
    "row_sum",
    row_reduce.inputs,
    reference,
    flops=lambda rows, cols: rows * cols,
    edge_cases={
        "large": lambda x: within_range(**edge_cases.large(x)),
        "zero": edge_cases.zero,
        "constant": lambda x: within_range(**edge_cases.constant(x)),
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
