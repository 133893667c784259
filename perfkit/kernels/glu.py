"""Gated linear units: out = op(gate) * up, where `op` is silu, gelu or relu.

tuned      One launch does both the activation and the product, 16 bytes at a time.
tuned_pdl  The tuned kernel starts while the previous launch ends.

The kernel is in `parts/elementwise.py`.
"""

from functools import partial

import numpy as np

from perfkit.driver.views import View
from perfkit.kernels import unary
from perfkit.kernels.parts import elementwise, operands
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import Array, Kernel, Launch, Stream, launcher, specialized
from perfkit.spec.problem import Problem

OPS = ("silu", "gelu", "relu")


def inputs(rng: np.random.Generator, op: str, n: int) -> dict[str, np.ndarray]:
    operands.choice("op", op, OPS)
    return elementwise.inputs(rng, n)


def reference(gate: np.ndarray, up: np.ndarray, op: str) -> np.ndarray:
    return unary.REFERENCES[op](gate) * up


def flops(op: str, n: int) -> int:
    return (unary.FLOPS[op] + 1) * n


problem = Problem(
    "glu",
    inputs,
    reference,
    flops=flops,
    edge_cases=elementwise.EDGE_CASES,
)


@specialized
def gated(op: str, pdl: bool, tile: elementwise.Tile) -> Kernel:
    return elementwise.gate_kernel(unary.FUNCTIONS[op], tile, pdl)


def plan(gate: View, up: View, out: View, op: str, pdl: bool) -> Launch:
    operands.choice("op", op, OPS)
    choose = partial(elementwise.fitted, gate.size)
    return elementwise.launch(partial(gated, op, pdl), choose, gate, up, out)


@launcher
def tuned(gate: Array, up: Array, out: Array, op: str, stream: Stream = None) -> Launch:
    """Does the activation and the product in one launch, 16 bytes at a time."""
    return plan(gate, up, out, op, pdl=False)


@launcher
def tuned_pdl(gate: Array, up: Array, out: Array, op: str, stream: Stream = None) -> Launch:
    """The tuned kernel, started while the launch before it ends."""
    return plan(gate, up, out, op, pdl=True)


def example_arguments(op: str, n: int) -> dict[str, object]:
    return {**elementwise.example_arguments(n), "op": op}


variants = planned_variants(example_arguments, tuned, tuned_pdl)
