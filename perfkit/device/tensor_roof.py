"""Loops of matrix instructions that touch no global memory: the tensor cores' roofs."""

import functools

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
# Each unit has the count of its elements in 32 bytes, and the type of its accumulators.
UNITS = {"int8": (32, i32), "bf16": (16, f32)}


@functools.cache
def operands(unit: str) -> DeviceFunction:
    """Makes varied operands. Zeros toggle no wires, so a card could run faster on them."""
    # Each bfloat16 keeps its sign and fraction, and lies from 0.5 to 2 in magnitude.
    kept, fixed = (-1, 0) if unit == "int8" else (~0x7F007F00, 0x3F003F00)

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
    dtype = UNITS[unit][1]
    mma_into = ptx.mma_s8_into if unit == "int8" else ptx.mma_bf16_into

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

    return Kernel(kernel, THREADS, min_arch=80)


@specialized
def warpgroup_loop(unit: str) -> Kernel:
    """Each warpgroup does four `wgmma` a step. Those read only shared memory."""
    multiply_add = ptx.wgmma_mma_async(COLS, unit)
    wait_all = ptx.wgmma_wait_all(COLS, unit)
    count = COLS // 2
    varied = operands(unit)
    dtype = UNITS[unit][1]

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
    every = [loop(unit) for unit in UNITS for loop in (warp_loop, warpgroup_loop)]
    return [kernel for kernel in every if not kernel.why_not(arch)]


def launches(card: Card, memory: Memory, unit: str) -> list[tuple[int, Launch]]:
    """Each loop that the card can run, with its count of operations."""
    # Each loop has its grid, and the count of accumulators in one of its blocks.
    plans = {
        warp_loop(unit): (2 * card.processors, THREADS // 32 * CHAINS * (16 * 8)),
        warpgroup_loop(unit): (card.processors, THREADS // 128 * (ptx.WGMMA_M * COLS)),
    }
    return [
        (2 * grid * accumulators * STEPS * 4 * UNITS[unit][0], kernel.over(grid, memory, STEPS))
        for kernel, (grid, accumulators) in plans.items()
        if not kernel.why_not(card.arch)
    ]
