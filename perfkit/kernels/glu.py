"""out = op(gate) * up, for silu, gelu or relu: the gates' kernel, chosen by name."""

from functools import partial
from typing import Any

import numpy as np

from perfkit.driver.views import View
from perfkit.kernels import unary
from perfkit.kernels.parts import elementwise, operands
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import Kernel, Launch, launcher, specialized
from perfkit.spec.problem import Problem

OPS = ("silu", "gelu", "relu")


def inputs(rng: np.random.Generator, op: str, n: int) -> dict[str, np.ndarray]:
    operands.choice("op", op, OPS)
    return elementwise.inputs(rng, n)


def reference(gate: np.ndarray, up: np.ndarray, op: str) -> np.ndarray:
    return unary.REFERENCES[op](gate) * up


def flops(op: str, n: int) -> int:
    return (unary.FLOPS[op] + 1) * n


problem = Problem("glu", inputs, reference, flops=flops)


@specialized
def gated(op: str, pdl: bool, tile: elementwise.Tile) -> Kernel:
    made = elementwise.gate_kernel(unary.FUNCTIONS[op], tile, pdl)
    return Kernel(made.fn, made.threads, min_arch=80, pdl=pdl)


def plan(gate: View, up: View, out: View, op: str, pdl: bool) -> list[Launch]:
    operands.choice("op", op, OPS)
    tile = elementwise.fitted(gate.size)
    return elementwise.launches(partial(gated, op, pdl), tile, gate, up, out)


@launcher
def tuned(gate: View, up: View, out: View, op: str) -> list[Launch]:
    """The activation and the product in one launch, 16 bytes at once."""
    return plan(gate, up, out, op, pdl=False)


@launcher
def tuned_pdl(gate: View, up: View, out: View, op: str) -> list[Launch]:
    """The tuned kernel, started while the launch before it ends."""
    return plan(gate, up, out, op, pdl=True)


def example_arguments(op: str, n: int) -> dict[str, Any]:
    return {**elementwise.example_arguments(n), "op": op}


variants = planned_variants(example_arguments, tuned, tuned_pdl)
