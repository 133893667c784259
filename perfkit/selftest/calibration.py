"""Kernels whose time is known by design, to measure the harness with."""

from typing import Any

import numpy as np

from perfkit.driver.views import View
from perfkit.kernels.parts import operands
from perfkit.lang import (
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
from perfkit.spec.problem import Output, Problem
from perfkit.spec.tolerance import Tolerance
from perfkit.spec.variant import Variant

THREADS = 256
TILE = THREADS * operands.WIDE
TILES = 128
# This many blocks take about 20 µs on an H200, and the launch itself as long as the second figure.
BLOCKS, LAUNCH_BLOCKS = 17_500, 1_200


@specialized
def spinner() -> Kernel:
    def kernel(cycles: int) -> None:
        start = ptx.clock64()
        while ptx.clock64() - start < cycles:
            pass

    return Kernel(kernel, 32)


@launcher
def spin(cycles: int, stream: Stream = None) -> Launch:
    """One warp that counts clock cycles, and touches no memory."""
    return spinner().over(1, cycles)


# It computes nothing, so it is a probe, and the problem's output only satisfies the form.
spinning = Problem(
    "spin",
    lambda rng, cycles: {},
    check=lambda: True,
    outputs=Output("int32", [1]),
    bytes=lambda: 0,
)
spin_variant = Variant(spin, role="probe", kernels=lambda: [spinner()])


def inputs(rng: np.random.Generator, trial: int) -> dict[str, np.ndarray]:
    return {"x": rng.random(TILES * TILE, dtype=np.float32)}


doubling = Problem("doubling", inputs, lambda x: 2 * x, tolerance=Tolerance())


@specialized
def double_again(pins: bool = False) -> Kernel:
    """Block b doubles tile b mod TILES, so blocks beyond the first TILES only repeat the work."""
    load, store = vector_access(operands.WIDE)

    def kernel(x: Floats, out: Floats) -> None:
        values = cuda.local.array(4, f32)
        first = (cuda.blockIdx.x & (TILES - 1)) * TILE + cuda.threadIdx.x * 4
        if pins:
            ptx.prefetch_evict_last(x, first)
        load(values, 0, x, first, True, 0)
        for i in range(4):
            values[i] *= f32(2)
        store(out, first, values, 0)

    return Kernel(kernel, THREADS, min_arch=80 if pins else 75)


def plan(grid: int, x: View, out: View, pins: bool = False) -> Launch:
    operands.dense((TILES * TILE,), x=x, out=out)
    return double_again(pins).over(grid, x, out)


@launcher
def once(x: View, out: View) -> Launch:
    """Doubles an array once, so that its time is mostly one wait for memory."""
    return plan(TILES, x, out)


@launcher
def pinning(x: View, out: View) -> Launch:
    """The same, but it asks L2 to keep the input, as `torch.compile` often does."""
    return plan(TILES, x, out, pins=True)


def slower_by(percent: float, name: str = "") -> Variant:
    """A variant of `doubling` that takes `percent` longer than 0 does. Each has its own input."""
    grid = BLOCKS + ceil_div(round(percent * (BLOCKS + LAUNCH_BLOCKS)), 100)

    @launcher
    def double(x: View, out: View) -> Launch:
        return plan(grid, x, out)

    def own_copy(x: np.ndarray) -> dict[str, Any]:
        return {"x": x.copy()}

    about = f"Doubles an array over and over, in {grid:,} blocks."
    name = name or f"{percent:g}% slower"
    return Variant(
        double, name=name, prepare=own_copy, kernels=lambda: [double_again()], about=about
    )
