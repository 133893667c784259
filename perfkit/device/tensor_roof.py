"""Loops of matrix instructions that touch no global memory: the tensor cores' roofs."""

import functools
from typing import Any

from numba import cuda

from perfkit.device import ptx, ptx_bfloat, ptx_integer, ptx_shared, ptx_wgmma
from perfkit.device.base import Card, Memory
from perfkit.device.inline import device_function
from perfkit.device.kernel import Floats, Kernel, specialized
from perfkit.device.launch import Launch
from perfkit.device.ptx import f32, i32

THREADS = 256
STEPS = 512
CHAINS = 8
COLS = 256
OPERAND_BYTES = (ptx_wgmma.ROWS + COLS) * 128
# The products in a row of 32 bytes, and the type of their sums.
UNITS = {"int8": (32, i32), "bf16": (16, f32)}


@functools.cache
def operands(unit: str) -> Any:
    """Zeros toggle no wires, so a card could run faster on them than on real data."""
    # Each bfloat16 keeps its sign and fraction, and lies from 0.5 to 2 in size.
    kept, fixed = (-1, 0) if unit == "int8" else (~0x7F007F00, 0x3F003F00)

    @device_function
    def varied(seed: int) -> int:
        mixed = ptx.i64(seed + 1) * 0x1E3779B97F4A7C15
        return i32((mixed ^ mixed >> 29) >> 8 << 32 >> 32 & kept | fixed)

    return varied


@specialized
def warp_loop(unit: str) -> Kernel:
    """Each warp does 4 x CHAINS `mma` a step, on operands in its registers."""
    count, varied, dtype = 4 * CHAINS, operands(unit), UNITS[unit][1]
    mma_into = ptx_integer.mma_into if unit == "int8" else ptx_bfloat.mma_into

    def kernel(out: Floats, steps: int) -> None:
        sums, seed = cuda.local.array(count, dtype), 8 * ptx.thread()
        a0, a1, a2, a3 = varied(seed), varied(seed + 1), varied(seed + 2), varied(seed + 3)
        b0, b1 = varied(seed + 4), varied(seed + 5)
        for i in range(count):
            sums[i] = i
        for _ in range(4 * steps):
            for i in range(0, count, 4):
                mma_into(sums, i, a0, a1, a2, a3, b0, b1)
        for i in range(1, count):
            sums[0] = max(sums[0], sums[i])
        out[ptx.block() * THREADS + ptx.thread()] = sums[0]

    return Kernel(kernel, THREADS, since=80)


@specialized
def group_loop(unit: str) -> Kernel:
    """Each group of four warps does four `wgmma` a step. Those read only shared memory."""
    multiply_add, finish = ptx_wgmma.multiply_add(COLS, unit), ptx_wgmma.finish(COLS, unit)
    count, varied, dtype = COLS // 2, operands(unit), UNITS[unit][1]

    def kernel(out: Floats, steps: int) -> None:
        sums = cuda.local.array(count, dtype)
        a = ptx_shared.address_of(cuda.shared.array(0, ptx.u8), 0) + 1023 & -1024
        b = a + ptx_wgmma.ROWS * 128
        for at in range(16 * ptx.thread(), OPERAND_BYTES, 16 * THREADS):
            ptx_shared.store4(a + at, varied(at), varied(at + 1), varied(at + 2), varied(at + 3))
        ptx_shared.publish()
        cuda.syncthreads()
        for i in range(count):
            sums[i] = 0
        for _ in range(steps):
            ptx_wgmma.begin()
            for at in range(0, 128, ptx_wgmma.DEPTH):
                multiply_add(sums, 0, ptx_wgmma.operand(a + at), ptx_wgmma.operand(b + at))
            ptx_wgmma.end()
        finish(sums, 0)
        out[ptx.block() * THREADS + ptx.thread()] = sums[0]

    return Kernel(kernel, THREADS, since=90, only=True, shared_bytes=OPERAND_BYTES + 1024)


def kernels(arch: int) -> list[Kernel]:
    every = [loop(unit) for unit in UNITS for loop in (warp_loop, group_loop)]
    return [kernel for kernel in every if not kernel.why_not(arch)]


def launches(card: Card, memory: Memory, unit: str) -> list[tuple[int, Launch]]:
    """Each loop that the card can run, with its count of operations."""
    plans = {
        warp_loop(unit): (2 * card.processors, THREADS // 32 * CHAINS * (16 * 8)),
        group_loop(unit): (card.processors, THREADS // 128 * (ptx_wgmma.ROWS * COLS)),
    }
    return [
        (2 * grid * sums * STEPS * 4 * UNITS[unit][0], kernel.over(grid, memory, STEPS))
        for kernel, (grid, sums) in plans.items()
        if not kernel.why_not(card.arch)
    ]
