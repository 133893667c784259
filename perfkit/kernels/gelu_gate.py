"""out = gelu(gate) * up, in the tanh form: gelu(x) = x / 2 * (1 + tanh(A * x + B * x³)).

per_element  One thread takes each element, with the math library's precise tanh.
wide_loads   Each thread moves 16 bytes at once.
tuned        The hardware's exp2 and reciprocal replace tanh, and the block size follows n.
tuned_pdl    The tuned kernel starts while the previous launch ends.
moves_only   This probe moves the same bytes, and computes nothing.

The kernel is in `parts/elementwise.py`.
"""

import math

import numpy as np

from perfkit.kernels.parts import elementwise, traffic
from perfkit.kernels.parts.elementwise import Tile
from perfkit.kernels.parts.fast_math import LOG2_E
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import Kernel, device_function, f32, partial_launcher, ptx, specialized
from perfkit.spec.problem import Problem

A = math.sqrt(2 / math.pi)
B = 0.044715 * A
GELU_FLOPS = 8


def reference(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    return gate / 2 * (1 + np.tanh(gate * (A + B * gate * gate))) * up


problem = Problem(
    "gelu_gate",
    elementwise.inputs,
    reference,
    flops=lambda n: (GELU_FLOPS + 1) * n,
    edge_cases=elementwise.EDGE_CASES,
)


@device_function
def precise_gelu(x: float) -> float:
    return f32(0.5) * x * (f32(1) + f32(math.tanh(x * (f32(A) + f32(B) * x * x))))


@device_function
def fast_gelu(x: float) -> float:
    """Computes (1 + tanh(u)) / 2 as 1 / (1 + exp(-2u)).

    The hardware has a tanh too, but that gives only half of a float32's digits.
    """
    power = x * (f32(-2 * LOG2_E * A) + f32(-2 * LOG2_E * B) * x * x)
    return x * ptx.reciprocal(f32(1) + ptx.exp2(power))


@specialized
def gelu_gate(tile: Tile, fast: bool, pdl: bool) -> Kernel:
    return elementwise.gate_kernel(fast_gelu if fast else precise_gelu, tile, pdl)


per_element = partial_launcher(elementwise.per_element, gelu_gate)
wide_loads = partial_launcher(elementwise.wide_loads, gelu_gate)
tuned = partial_launcher(elementwise.tuned, gelu_gate)
tuned_pdl = partial_launcher(elementwise.tuned_pdl, gelu_gate)

variants = [
    *planned_variants(elementwise.example_arguments, per_element, wide_loads, tuned, tuned_pdl),
    traffic.pairs,
]
