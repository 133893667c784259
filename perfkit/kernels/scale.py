"""out = x * factor. One kernel is launched in two ways, to show what a launch costs.

dispatcher  Numba's own kernel[grid, block](...) types and packs the arguments at every launch.
prebound    The arguments are packed once, so a launch is one call to the driver.
"""

import warnings
from typing import Any

import numpy as np

from perfkit.driver import Work
from perfkit.driver.views import placeholder, view_of
from perfkit.kernels.parts import edge_cases, operands
from perfkit.kernels.parts.variants import planned_variant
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
    specialized,
)
from perfkit.lang.vectors import vector_access
from perfkit.spec.problem import Problem
from perfkit.spec.tolerance import Tolerance
from perfkit.spec.variant import Variant

THREADS = 256


def inputs(rng: np.random.Generator, n: int) -> dict[str, Any]:
    return {"x": rng.random(n, dtype=np.float32), "factor": np.float32(1.7)}


def reference(x: np.ndarray, factor: float) -> np.ndarray:
    return x * factor


problem = Problem(
    "scale",
    inputs,
    reference,
    flops=lambda n: n,
    tolerance=Tolerance(),
    edge_cases={"large": edge_cases.large, "zero": edge_cases.zero},
)


@specialized
def scale(width: int) -> Kernel:
    """Each thread takes one vector. If the last one is incomplete, its thread loops over it."""
    load, store = vector_access(width)

    def kernel(x: Floats, out: Floats, factor: float, n: int) -> None:
        values = cuda.local.array(width, f32)
        first = (cuda.blockIdx.x * THREADS + cuda.threadIdx.x) * width
        if first + width <= n:
            load(values, 0, x, first, True, 0)
            for i in range(width):
                values[i] *= factor
            store(out, first, values, 0)
        else:
            for at in range(first, n):
                out[at] = x[at] * factor

    return Kernel(kernel, THREADS)


@launcher
def prebound(x: Array, out: Array, factor: float, stream: Stream = None) -> Launch:
    """The same kernel with its arguments packed once, so a launch is one call to the driver."""
    operands.dense(x.shape, x=x, out=out)
    width = operands.WIDE if (x.address | out.address) % 16 == 0 else 1
    return scale(width).over(ceil_div(x.size, THREADS * width), x, out, factor, x.size)


_dispatchers: dict[Kernel, Any] = {}


def bind_dispatcher(x: Array, out: Array, factor: float, stream: Stream = 0) -> Work:
    """Prepares the launch outside the timing, so that only Numba's own work is measured."""
    (launch,) = prebound.launches(x=x, out=out, factor=factor)
    if launch.kernel not in _dispatchers:
        _dispatchers[launch.kernel] = cuda.jit(launch.kernel.fn)
    kernel = _dispatchers[launch.kernel]
    grid = launch.grid[0]
    n = view_of(x).size
    if n == 0:
        return lambda: None
    if len(x.shape) != 1:
        x, out = x.reshape(n), out.reshape(n)
    # Numba warns when it first configures a small grid, but here a small grid is intended.
    with warnings.catch_warnings(action="ignore"):
        kernel[grid, THREADS, stream]
    factor_f32 = np.float32(factor)
    return lambda: kernel[grid, THREADS, stream](x, out, factor_f32, n)


def dispatcher(x: Array, out: Array, factor: float, stream: Stream = 0) -> None:
    """Numba's own launch, kernel[grid, block](...), which types and packs arguments each time."""
    bind_dispatcher(x, out, factor, stream)()


# The harness looks for `bind`, and times only the function that it returns.
vars(dispatcher)["bind"] = bind_dispatcher


def example_arguments(n: int) -> dict[str, object]:
    return {"x": placeholder(n), "out": placeholder(n), "factor": 1.0}


_prebound = planned_variant(prebound, example_arguments)
variants = [Variant(dispatcher, supports=_prebound.supports), _prebound]
