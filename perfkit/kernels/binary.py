"""out = a + b, a - b, a * b or a / b. `b` is broadcast to `a`'s shape, and `out` may be `a`.

tuned      Contiguous dimensions are merged, and a thread moves 16 bytes if the strides allow.
tuned_pdl  The tuned kernel starts while the previous launch ends.
"""

import operator

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import operands, strided
from perfkit.kernels.parts.variants import planned_variants
from perfkit.lang import (
    Array,
    Floats,
    Kernel,
    Launch,
    Stream,
    ceil_div,
    cuda,
    f32,
    launcher,
    ptx,
    specialized,
)
from perfkit.lang.vectors import vector_access
from perfkit.spec.problem import Problem
from perfkit.spec.tolerance import Tolerance

OPS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
THREADS = 128


def inputs(rng: np.random.Generator, op: str, n: int, rows: int = 1) -> dict[str, np.ndarray]:
    operands.choice("op", op, OPS)
    return {
        "a": rng.standard_normal((rows, n), np.float32),
        "b": rng.standard_normal(n, np.float32),
    }


def reference(a: np.ndarray, b: np.ndarray, op: str) -> np.ndarray:
    return OPS[op](a, b)


problem = Problem(
    "binary",
    inputs,
    reference,
    flops=lambda n, rows: n * rows,
    tolerance=Tolerance(),
    edge_cases={"large": lambda a: {"a": 1e30 * a}, "zero": lambda b: {"b": np.zeros_like(b)}},
)


@specialized
def combine(op: str, rank: int, width: int, pdl: bool) -> Kernel:
    """Each thread takes one vector.

    `n0` to `n3` are the sizes, from the last dimension to the first. `a0` to `a3` are the strides
    of `a`, `b0` to `b3` those of `b`, and `c0` to `c3` those of `out`.
    """
    apply = OPS[op]
    locate = strided.locator(rank)
    load, store = vector_access(width)

    # fmt: off
    def kernel(
        a: Floats, b: Floats, out: Floats, count: int,
        n0: int, n1: int, n2: int, n3: int,
        a0: int, a1: int, a2: int, a3: int,
        b0: int, b1: int, b2: int, b3: int,
        c0: int, c1: int, c2: int, c3: int,
    ) -> None:
        values = cuda.local.array(width, f32)
        others = cuda.local.array(width, f32)
        index = (ptx.block() * THREADS + ptx.thread()) * width
        sizes = n0, n1, n2, n3
        in_a = locate(index, sizes, (a0, a1, a2, a3))
        in_b = locate(index, sizes, (b0, b1, b2, b3))
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            if index < count:
                ptx.prefetch_l2(a, in_a)
                ptx.prefetch_l2(b, in_b)
            ptx.griddepcontrol_wait()
        if index < count:
            load(values, 0, a, in_a, True, 0)
            load(others, 0, b, in_b, True, 0)
            for i in range(width):
                values[i] = apply(values[i], others[i])
            store(out, locate(index, sizes, (c0, c1, c2, c3)), values, 0)

    # fmt: on
    return Kernel(kernel, THREADS, pdl=pdl)


def plan(a: View, b: View, out: View, op: str, pdl: bool) -> Launch:
    operands.choice("op", op, OPS)
    strided.check(a=a, b=b)
    views = a, strided.broadcast("b", b, a.shape), out
    strided.check_output(out, a=a, b=views[1])
    axes = strided.axes(views)
    width = strided.width(views, axes)
    layout = strided.arguments(axes, strided.RANK, tensors=len(views))
    kernel = combine(op, len(axes), width, pdl)
    return kernel.over(ceil_div(a.size, THREADS * width), a, b, out, a.size, *layout)


@launcher
def tuned(a: Array, b: Array, out: Array, op: str, stream: Stream = None) -> Launch:
    """Merges contiguous dimensions, and moves 16 bytes at once where the strides allow."""
    return plan(a, b, out, op, pdl=False)


@launcher
def tuned_pdl(a: Array, b: Array, out: Array, op: str, stream: Stream = None) -> Launch:
    """The tuned kernel, started while the launch before it ends."""
    return plan(a, b, out, op, pdl=True)


def example_arguments(op: str, n: int, rows: int = 1) -> dict[str, object]:
    return {"a": placeholder(rows, n), "b": placeholder(n), "out": placeholder(rows, n), "op": op}


variants = planned_variants(example_arguments, tuned, tuned_pdl)
