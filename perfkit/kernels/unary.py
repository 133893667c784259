"""out = op(x), element by element. gelu is the tanh form."""

import math
from typing import Any

import numpy as np
from numba import cuda

from perfkit.device import ptx
from perfkit.device.inline import device_function
from perfkit.device.kernel import Floats, Kernel, Launch, blocks, launcher, specialized
from perfkit.device.ptx import f32
from perfkit.device.views import View, blank
from perfkit.harness.problem import Problem
from perfkit.kernels import gelu_gate, silu_gate
from perfkit.kernels.parts import operands
from perfkit.kernels.parts.chunks import chunk_access
from perfkit.kernels.parts.ladder import ladder

THREADS = 128
REFERENCES: dict[str, Any] = {
    "silu": lambda x: silu_gate.reference(x, np.ones(1)),
    "gelu": lambda x: gelu_gate.reference(x, np.ones(1)),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "exp": np.exp,
    "neg": np.negative,
}


def inputs(rng: np.random.Generator, op: str, n: int) -> dict[str, np.ndarray]:
    operands.choice("op", op, REFERENCES)
    return {"x": rng.standard_normal(n, np.float32)}


problem = Problem("unary", inputs, lambda x, op: REFERENCES[op](x), flops=lambda n: n)


@device_function
def relu(x: float) -> float:
    return ptx.maximum(x, f32(0))


@device_function
def sigmoid(x: float) -> float:
    return ptx.reciprocal(f32(1) + ptx.exp2(x * f32(-silu_gate.LOG2_E)))


@device_function
def negative(x: float) -> float:
    return -x


FUNCTIONS = {"silu": silu_gate.fast_silu, "gelu": gelu_gate.fast_gelu, "relu": relu}
FUNCTIONS |= {"sigmoid": sigmoid, "tanh": math.tanh, "exp": ptx.exp, "neg": negative}


@specialized
def apply(op: str, width: int, pdl: bool) -> Kernel:
    """A thread owns one chunk. `n` must be a multiple of its width."""
    function, (load, store) = FUNCTIONS[op], chunk_access(width)

    def kernel(x: Floats, out: Floats, n: int) -> None:
        values, first = cuda.local.array(width, f32), (ptx.block() * THREADS + ptx.thread()) * width
        if pdl:
            ptx.let_next_start()
            if first < n:
                ptx.prefetch(x, first)
            ptx.wait_for_previous()
        if first < n:
            load(values, 0, x, first, True, 0)
            for i in range(width):
                values[i] = function(values[i])
            store(out, first, values, 0)

    return Kernel(kernel, THREADS, since=80, pdl=pdl)


def plan(x: View, out: View, op: str, pdl: bool) -> Launch:
    operands.choice("op", op, FUNCTIONS)
    operands.dense(x.shape, x=x, out=out)
    width = operands.width(x.flat(0, x.size), out.flat(0, x.size))
    return apply(op, width, pdl).over(blocks(x.size, THREADS * width), x, out, x.size)


@launcher
def tuned(x: View, out: View, op: str) -> Launch:
    """Moves 16 bytes at once, in small blocks that spread a little work over the card."""
    return plan(x, out, op, pdl=False)


@launcher
def tuned_pdl(x: View, out: View, op: str) -> Launch:
    """The tuned kernel, started while the launch before it ends."""
    return plan(x, out, op, pdl=True)


def blanks(op: str, n: int) -> dict[str, Any]:
    return {"x": blank(n), "out": blank(n), "op": op}


variants = ladder(blanks, tuned, tuned_pdl)
