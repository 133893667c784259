"""silu(gate) * up, where silu(x) = x / (1 + exp(-x))."""

import math

import numpy as np

from perfkit.kernels.parts import elementwise, traffic
from perfkit.kernels.parts.elementwise import Tile
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import Kernel, device_function, f32, ptx, specialized
from perfkit.spec.problem import Problem

LOG2_E = math.log2(math.e)
SILU_FLOPS = 4


def reference(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    return gate / (1 + np.exp(-gate)) * up


problem = Problem("silu_gate", elementwise.inputs, reference, flops=lambda n: (SILU_FLOPS + 1) * n)


@device_function
def precise_silu(x: float) -> float:
    return x / (f32(1) + ptx.exp(-x))


@device_function
def fast_silu(x: float) -> float:
    return x * ptx.reciprocal(f32(1) + ptx.exp2(x * f32(-LOG2_E)))


@specialized
def silu_gate(fast: bool, pdl: bool, tile: Tile) -> Kernel:
    return elementwise.gate_kernel(fast_silu if fast else precise_silu, tile, pdl)


per_element, wide_loads, tuned, tuned_pdl = rungs = elementwise.rungs(silu_gate)
variants = [*planned_variants(elementwise.example_arguments, *rungs), traffic.pairs]
