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
from perfkit.kernels.parts import elementwise
from perfkit.kernels.parts.ladder import ladder

LOG2_E = math.log2(math.e)


def reference(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    return gate / (1 + np.exp(-gate)) * up


problem = Problem("silu_gate", elementwise.gate_inputs, reference, flops=lambda n: 5 * n)


@device_function
def precise_silu(x: float) -> float:
    return x / (f32(1) + ptx.exp(-x))


@device_function
def fast_silu(x: float) -> float:
    return x * ptx.reciprocal(f32(1) + ptx.exp2(x * f32(-LOG2_E)))


@specialized
def silu_gate(
    fast: bool,
    pdl: int,
    width: int,
    per: int,
    threads: int,
    lh: str = "",
    sh: str = "",
    full: bool = False,
) -> Kernel:
    return elementwise.gate_kernel(
        fast_silu if fast else precise_silu, width, per, threads, pdl, lh, sh, full
    )


@launcher
def per_element(gate: View, up: View, out: View) -> list[Launch]:
    """A thread for each element, with the mathematics library's precise functions."""
    return elementwise.gate_launches(partial(silu_gate, False, False), gate, up, out, False, 1, 256)


@launcher
def wide_loads(gate: View, up: View, out: View) -> list[Launch]:
    """Moves 16 bytes at once, which puts four times as many bytes in flight."""
    return elementwise.gate_launches(partial(silu_gate, False, False), gate, up, out, True, 1, 256)


@launcher
def tuned(gate: View, up: View, out: View) -> list[Launch]:
    """Uses the hardware's own exp2 and reciprocal, and sizes its blocks to the work."""
    return elementwise.gate_launches(partial(silu_gate, True, False), gate, up, out, True, 1, 256)


@launcher
def tuned_pdl(gate: View, up: View, out: View) -> list[Launch]:
    """`tuned`, started while the launch before it ends, and prefetching into L2 as it waits."""
    return elementwise.gate_launches(partial(silu_gate, True, 2), gate, up, out, True, 1, 256)


variants = ladder(elementwise.gate_blanks, per_element, wide_loads, tuned, tuned_pdl)
