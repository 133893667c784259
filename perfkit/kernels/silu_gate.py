"""silu(gate) * up, where silu(x) = x / (1 + exp(-x))."""

import math
from functools import partial

import numpy as np

from perfkit.device import ptx
from perfkit.device.inline import device_function
from perfkit.device.kernel import Kernel, Launch, launcher, specialized
from perfkit.device.ptx import f32
from perfkit.device.views import View
from perfkit.harness.problem import Problem
from perfkit.kernels.parts import elementwise, traffic
from perfkit.kernels.parts.elementwise import Tile
from perfkit.kernels.parts.ladder import ladder

LOG2_E = math.log2(math.e)


def reference(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    return gate / (1 + np.exp(-gate)) * up


problem = Problem("silu_gate", elementwise.inputs, reference, flops=lambda n: 5 * n)


@device_function
def precise_silu(x: float) -> float:
    return x / (f32(1) + ptx.exp(-x))


@device_function
def fast_silu(x: float) -> float:
    return x * ptx.reciprocal(f32(1) + ptx.exp2(x * f32(-LOG2_E)))


@specialized
def silu_gate(fast: bool, pdl: bool, tile: Tile) -> Kernel:
    return elementwise.gate_kernel(fast_silu if fast else precise_silu, tile, pdl)


def plan(tile: Tile, *arrays: View, fast: bool = False, pdl: bool = False) -> list[Launch]:
    return elementwise.launches(partial(silu_gate, fast, pdl), tile, *arrays)


@launcher
def per_element(gate: View, up: View, out: View) -> list[Launch]:
    """A thread for each element, with the mathematics library's precise functions."""
    return plan(elementwise.SCALAR, gate, up, out)


@launcher
def wide_loads(gate: View, up: View, out: View) -> list[Launch]:
    """Moves 16 bytes at once, which puts four times as many bytes in flight."""
    return plan(elementwise.WIDE, gate, up, out)


@launcher
def tuned(gate: View, up: View, out: View) -> list[Launch]:
    """Uses the hardware's own exp2 and reciprocal, and sizes its blocks to the work."""
    return plan(elementwise.fitted(gate.size), gate, up, out, fast=True)


@launcher
def tuned_pdl(gate: View, up: View, out: View) -> list[Launch]:
    """`tuned`, started while the launch before it ends."""
    return plan(elementwise.fitted(gate.size), gate, up, out, fast=True, pdl=True)


variants = [*ladder(elementwise.blanks, per_element, wide_loads, tuned, tuned_pdl), traffic.pairs]
