"""Loops of int8 matrix instructions that touch no global memory: the tensor cores' roof."""

from numba import cuda

from perfkit.device import ptx, ptx_integer, ptx_shared, ptx_wgmma
from perfkit.device.base import Card, Memory
from perfkit.device.inline import device_function
from perfkit.device.kernel import Kernel, Words, specialized
from perfkit.device.launch import Launch
from perfkit.device.ptx import i32

THREADS = 256
STEPS = 512
CHAINS = 8
COLS = 256
OPERAND_BYTES = (ptx_wgmma.ROWS + COLS) * 128


@device_function
def varied(seed: int) -> int:
    """Zeros toggle no wires, so a card could run faster on them than on real data."""
    mixed = ptx.i64(seed + 1) * 0x1E3779B97F4A7C15
    return i32((mixed ^ mixed >> 29) >> 8 << 32 >> 32)


@specialized
def warp_loop() -> Kernel:
    """Each warp does 4 x CHAINS `mma` a step, on operands in its registers."""
    count = 4 * CHAINS

    def kernel(out: Words, steps: int) -> None:
        sums, seed = cuda.local.array(count, i32), 8 * ptx.thread()
        a0, a1, a2, a3 = varied(seed), varied(seed + 1), varied(seed + 2), varied(seed + 3)
        b0, b1 = varied(seed + 4), varied(seed + 5)
        for i in range(count):
            sums[i] = i
        for _ in range(4 * steps):
            for i in range(0, count, 4):
                ptx_integer.mma_into(sums, i, a0, a1, a2, a3, b0, b1)
        for i in range(1, count):
            sums[0] ^= sums[i]
        out[ptx.block() * THREADS + ptx.thread()] = sums[0]

    return Kernel(kernel, THREADS, since=80)


@specialized
def group_loop() -> Kernel:
    """Each group of four warps does four `wgmma` a step. Those read only shared memory."""
    multiply_add, finish, count = ptx_wgmma.multiply_add(COLS), ptx_wgmma.finish(COLS), COLS // 2

    def kernel(out: Words, steps: int) -> None:
        sums = cuda.local.array(count, i32)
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
    return [kernel for kernel in (warp_loop(), group_loop()) if not kernel.why_not(arch)]


def launches(card: Card, memory: Memory) -> list[tuple[int, Launch]]:
    """Each loop that the card can run, with its count of operations."""
    plans = {
        warp_loop(): (2 * card.processors, THREADS // 32 * 4 * CHAINS * (16 * 8 * 32)),
        group_loop(): (card.processors, THREADS // 128 * (ptx_wgmma.ROWS * COLS * 128)),
    }
    return [
        (2 * grid * STEPS * products, kernel.over(grid, memory, STEPS))
        for kernel, (grid, products) in plans.items()
        if not kernel.why_not(card.arch)
    ]
