"""out = silu(gate) * up, where silu(x) = x / (1 + exp(-x)).

per_element  One thread takes each element, with the math library's precise exp.
wide_loads   Each thread moves 16 bytes at once.
tuned        The hardware's exp2 and reciprocal replace exp, and the block size follows n.
tuned_pdl    The tuned kernel starts while the previous launch ends.
moves_only   This probe moves the same bytes, and computes nothing.

The kernel is in `parts/elementwise.py`.
"""

import numpy as np

from perfkit.kernels.parts import elementwise, traffic
from perfkit.kernels.parts.elementwise import Tile
from perfkit.kernels.parts.fast_math import fast_sigmoid
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import Kernel, device_function, f32, partial_launcher, ptx, specialized
from perfkit.spec.problem import Problem

SILU_FLOPS = 4


def reference(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    return gate / (1 + np.exp(-gate)) * up


problem = Problem(
    "silu_gate",
    elementwise.inputs,
    reference,
    flops=lambda n: (SILU_FLOPS + 1) * n,
    edge_cases=elementwise.EDGE_CASES,
)


@device_function
def precise_silu(x: float) -> float:
    return x / (f32(1) + ptx.exp(-x))


@device_function
def fast_silu(x: float) -> float:
    return x * fast_sigmoid(x)


@specialized
def silu_gate(tile: Tile, fast: bool, pdl: bool) -> Kernel:
    return elementwise.gate_kernel(fast_silu if fast else precise_silu, tile, pdl)


per_element = partial_launcher(elementwise.per_element, silu_gate)
wide_loads = partial_launcher(elementwise.wide_loads, silu_gate)
tuned = partial_launcher(elementwise.tuned, silu_gate)
tuned_pdl = partial_launcher(elementwise.tuned_pdl, silu_gate)

variants = [
    *planned_variants(elementwise.example_arguments, per_element, wide_loads, tuned, tuned_pdl),
    traffic.pairs,
]
