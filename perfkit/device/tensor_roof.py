"""Loops of matrix instructions that touch no global memory: the tensor cores' roofs."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from perfkit.driver import Card, Memory
from perfkit.lang import (
    DeviceFunction,
    Floats,
    Kernel,
    Launch,
    cuda,
    device_function,
    f32,
    i32,
    i64,
    ptx,
    specialized,
    u8,
)

THREADS = 256
STEPS = 512
CHAINS = 8
COLS = 256
OPERAND_BYTES = (ptx.WGMMA_M + COLS) * 128


class Form(NamedTuple):
    """How one type of operands is multiplied.

    roof: the name of the roof that it measures.
    mma, min_arch: a warp's instruction, and the first architecture that has it.
    k: the terms that one instruction adds to each accumulator.
    kept, fixed: the bits of a word of operands that vary, and those that are set. Each float keeps
        its sign and its fraction, and has a magnitude near 1.
    steps: consumer cards do float64 so slowly that its loop must be short.
    """

    roof: str
    mma: DeviceFunction
    min_arch: int
    k: int
    accumulator: Any
    kept: int = -1
    fixed: int = 0
    steps: int = STEPS


UNITS = {
    "int8": Form("int8", ptx.mma_s8, 80, 32, i32),
    "bf16": Form("bf16", ptx.mma_bf16, 80, 16, f32, ~0x7F007F00, 0x3F003F00),
    "tf32": Form("tf32", ptx.mma_tf32, 80, 8, f32, ~0x7F000000, 0x3F000000),
    "fp8": Form("fp8", ptx.mma_e4m3, 89, 32, f32, ~0x70707070, 0x30303030),
    "fp64": Form("fp64", ptx.mma_f64, 90, 8, np.float64, steps=64),
    "fp64_sm80": Form("fp64", ptx.mma_f64_in_parts, 80, 8, np.float64, steps=64),
}
WARPGROUP_UNITS = ("int8", "bf16", "tf32", "fp8")


@functools.cache
def operands(unit: str) -> DeviceFunction:
    """Makes varied operands. Zeros toggle no wires, so a card could run faster on them."""
    kept = UNITS[unit].kept
    fixed = UNITS[unit].fixed

    @device_function
    def varied(seed: int) -> int:
        mixed = i64(seed + 1) * 0x1E3779B97F4A7C15
        return i32((mixed ^ mixed >> 29) >> 8 << 32 >> 32 & kept | fixed)

    return varied


@specialized
def warp_loop(unit: str) -> Kernel:
    """Each warp does 4 x CHAINS `mma` a step, on operands in its registers."""
    count = 4 * CHAINS
    varied = operands(unit)
    dtype = UNITS[unit].accumulator
    mma_into = ptx.accumulating(UNITS[unit].mma)

    def kernel(out: Floats, steps: int) -> None:
        accumulators = cuda.local.array(count, dtype)
        seed = 8 * ptx.thread()
        a0, a1, a2, a3 = varied(seed), varied(seed + 1), varied(seed + 2), varied(seed + 3)
        b0, b1 = varied(seed + 4), varied(seed + 5)
        for i in range(count):
            accumulators[i] = i
        for _ in range(4 * steps):
            for i in range(0, count, 4):
                mma_into(accumulators, i, a0, a1, a2, a3, b0, b1)
        for i in range(1, count):
            accumulators[0] = max(accumulators[0], accumulators[i])
        out[ptx.block() * THREADS + ptx.thread()] = accumulators[0]

    return Kernel(kernel, THREADS, min_arch=UNITS[unit].min_arch)


@specialized
def warpgroup_loop(unit: str) -> Kernel:
    """Each warpgroup does four `wgmma` a step. Those read only shared memory."""
    multiply_add = ptx.wgmma_mma_async(COLS, unit)
    wait_all = ptx.wgmma_wait_all(COLS, unit)
    count = COLS // 2
    varied = operands(unit)
    dtype = UNITS[unit].accumulator

    def kernel(out: Floats, steps: int) -> None:
        accumulators = cuda.local.array(count, dtype)
        a = ptx.cvta_shared(cuda.shared.array(0, u8), 0) + 1023 & -1024
        b = a + ptx.WGMMA_M * 128
        for at in range(16 * ptx.thread(), OPERAND_BYTES, 16 * THREADS):
            ptx.st_shared_v4_b32(a + at, varied(at), varied(at + 1), varied(at + 2), varied(at + 3))
        ptx.fence_proxy_async()
        cuda.syncthreads()
        for i in range(count):
            accumulators[i] = 0
        for _ in range(steps):
            ptx.wgmma_fence()
            for at in range(0, 128, ptx.WGMMA_K_BYTES):
                multiply_add(
                    accumulators, 0, ptx.wgmma_descriptor(a + at), ptx.wgmma_descriptor(b + at)
                )
            ptx.wgmma_commit_and_wait_previous()
        wait_all(accumulators, 0)
        out[ptx.block() * THREADS + ptx.thread()] = accumulators[0]

    return Kernel(
        kernel, THREADS, min_arch=90, arch_specific=True, shared_bytes=OPERAND_BYTES + 1024
    )


def kernels(arch: int) -> list[Kernel]:
    every = [*map(warp_loop, UNITS), *map(warpgroup_loop, WARPGROUP_UNITS)]
    return [kernel for kernel in every if not kernel.why_not(arch)]


def launches(card: Card, memory: Memory) -> Iterator[tuple[str, int, Launch]]:
    """Each loop that the card can run, with its roof and its count of operations."""
    for unit, form in UNITS.items():
        # Each loop has its grid, and the count of accumulators in one of its blocks.
        plans = {warp_loop(unit): (2 * card.processors, THREADS // 32 * CHAINS * (16 * 8))}
        if unit in WARPGROUP_UNITS:
            plans[warpgroup_loop(unit)] = card.processors, THREADS // 128 * (ptx.WGMMA_M * COLS)
        for kernel, (grid, accumulators) in plans.items():
            if not kernel.why_not(card.arch):
                operations = 2 * grid * accumulators * form.steps * 4 * form.k
                yield form.roof, operations, kernel.over(grid, memory, form.steps)
