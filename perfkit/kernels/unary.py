"""out = op(x), element by element, for each `op` in `REFERENCES`. gelu is the tanh form.

tuned      Each thread moves 16 bytes, and small blocks spread a little work over all the SMs.
tuned_pdl  The tuned kernel starts while the previous launch ends.
"""

import math
from collections.abc import Callable

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels import gelu_gate, silu_gate
from perfkit.kernels.parts import edge_cases, operands
from perfkit.kernels.parts.fast_math import fast_sigmoid
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import (
    Array,
    DeviceFunction,
    Floats,
    Kernel,
    Launch,
    Stream,
    ceil_div,
    cuda,
    device_function,
    f32,
    launcher,
    ptx,
    specialized,
)
from perfkit.lang.vectors import vector_access
from perfkit.spec.problem import Problem

THREADS = 128
REFERENCES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "silu": lambda x: silu_gate.reference(x, np.ones(1)),
    "gelu": lambda x: gelu_gate.reference(x, np.ones(1)),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "exp": np.exp,
    "neg": np.negative,
}
# These are the operations for each element, with a transcendental function counting as one.
FLOPS = {
    "silu": silu_gate.SILU_FLOPS,
    "gelu": gelu_gate.GELU_FLOPS,
    "relu": 1,
    "sigmoid": 4,
    "tanh": 1,
    "exp": 1,
    "neg": 1,
}


def inputs(rng: np.random.Generator, op: str, n: int) -> dict[str, np.ndarray]:
    operands.choice("op", op, REFERENCES)
    return {"x": rng.standard_normal(n, np.float32)}


problem = Problem(
    "unary",
    inputs,
    lambda x, op: REFERENCES[op](x),
    flops=lambda op, n: FLOPS[op] * n,
    edge_cases={"large": edge_cases.past_exp, "zero": edge_cases.zero},
)


@device_function
def relu(x: float) -> float:
    return ptx.maximum(x, f32(0))


@device_function
def negative(x: float) -> float:
    return -x


FUNCTIONS: dict[str, DeviceFunction] = {
    "silu": silu_gate.fast_silu,
    "gelu": gelu_gate.fast_gelu,
    "relu": relu,
    "sigmoid": fast_sigmoid,
    "tanh": math.tanh,
    "exp": ptx.exp,
    "neg": negative,
}


@specialized
def apply(op: str, width: int, pdl: bool) -> Kernel:
    """Each thread takes one vector. `n` must be a multiple of `width`."""
    function = FUNCTIONS[op]
    load, store = vector_access(width)

    def kernel(x: Floats, out: Floats, n: int) -> None:
        values = cuda.local.array(width, f32)
        first = (ptx.block() * THREADS + ptx.thread()) * width
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            if first < n:
                ptx.prefetch_l2(x, first)
            ptx.griddepcontrol_wait()
        if first < n:
            load(values, 0, x, first, True, 0)
            for i in range(width):
                values[i] = function(values[i])
            store(out, first, values, 0)

    return Kernel(kernel, THREADS, pdl=pdl)


def plan(x: View, out: View, op: str, pdl: bool) -> Launch:
    operands.choice("op", op, FUNCTIONS)
    operands.dense(x.shape, x=x, out=out)
    width = operands.width(x.flat(0, x.size), out.flat(0, x.size))
    return apply(op, width, pdl).over(ceil_div(x.size, THREADS * width), x, out, x.size)


@launcher
def tuned(x: Array, out: Array, op: str, stream: Stream = None) -> Launch:
    """Moves 16 bytes at once, in small blocks that spread a little work over the card."""
    return plan(x, out, op, pdl=False)


@launcher
def tuned_pdl(x: Array, out: Array, op: str, stream: Stream = None) -> Launch:
    """The tuned kernel, started while the launch before it ends."""
    return plan(x, out, op, pdl=True)


def example_arguments(op: str, n: int) -> dict[str, object]:
    return {"x": placeholder(n), "out": placeholder(n), "op": op}


variants = planned_variants(example_arguments, tuned, tuned_pdl)
