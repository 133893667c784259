"""Kernels whose time is known by design, to measure the harness with."""

import numpy as np

from perfkit.driver.views import View
from perfkit.kernels.parts import operands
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
from perfkit.spec.problem import Output, Problem
from perfkit.spec.tolerance import Tolerance
from perfkit.spec.variant import Variant

THREADS = 256
TILE = THREADS * operands.WIDE
TILES = 128
# This many blocks take about 20 µs on an H200.
BLOCKS = 17_500
# The launch itself takes as long as this many more blocks would.
LAUNCH_BLOCKS = 1_200


@specialized
def spinner() -> Kernel:
    def kernel(cycles: int) -> None:
        start = ptx.clock64()
        while ptx.clock64() - start < cycles:
            pass

    return Kernel(kernel, threads=32)


@launcher
def spin(cycles: int, stream: Stream = None) -> Launch:
    """One warp that counts clock cycles, and touches no memory."""
    return spinner().over(1, cycles)


# `spin` computes nothing, so it is a probe. The output is here only because a problem needs one.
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
def double_again(evict_last: bool = False) -> Kernel:
    """Block b doubles tile b mod TILES, so blocks beyond the first TILES only repeat the work."""
    load, store = vector_access(operands.WIDE)

    def kernel(x: Floats, out: Floats) -> None:
        values = cuda.local.array(4, f32)
        first = (cuda.blockIdx.x & (TILES - 1)) * TILE + cuda.threadIdx.x * 4
        if evict_last:
            ptx.prefetch_evict_last(x, first)
        load(values, 0, x, first, True, 0)
        for i in range(4):
            values[i] *= f32(2)
        store(out, first, values, 0)

    return Kernel(kernel, THREADS, min_arch=80 if evict_last else 75)


def plan(grid: int, x: View, out: View, evict_last: bool = False) -> Launch:
    operands.dense((TILES * TILE,), x=x, out=out)
    return double_again(evict_last).over(grid, x, out)


@launcher
def once(x: Array, out: Array, stream: Stream = None) -> Launch:
    """Doubles an array once, so that its time is mostly one wait for memory."""
    return plan(TILES, x, out)


@launcher
def pinning(x: Array, out: Array, stream: Stream = None) -> Launch:
    """Like `once`, but marks the input `evict_last` in L2, as `torch.compile` often does."""
    return plan(TILES, x, out, evict_last=True)


def slower_by(percent: float, name: str = "") -> Variant:
    """A variant of `doubling` that takes `percent` longer than `slower_by(0)`.

    Each such variant has its own copy of the input.
    """
    grid = BLOCKS + ceil_div(round(percent * (BLOCKS + LAUNCH_BLOCKS)), 100)

    @launcher
    def double(x: Array, out: Array, stream: Stream = None) -> Launch:
        return plan(grid, x, out)

    def own_copy(x: np.ndarray) -> dict[str, np.ndarray]:
        return {"x": x.copy()}

    about = f"Doubles an array over and over, in {grid:,} blocks."
    name = name or f"{percent:g}% slower"
    return Variant(
        double, name=name, prepare=own_copy, kernels=lambda: [double_again()], about=about
    )
