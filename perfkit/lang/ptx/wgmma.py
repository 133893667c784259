"""A warpgroup's asynchronous matrix multiply (`wgmma`), which only sm_90 has.

Both operands lie in shared memory, in rows of 128 bytes with TMA's swizzle.
"""

import functools
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from perfkit.dtypes import BFLOAT16, FLOAT8_E4M3
from perfkit.lang import simulator
from perfkit.lang.primitives import device_function, instruction
from perfkit.lang.types import DeviceFunction, LocalArray, i32

WARPGROUP = 128
# One instruction multiplies this many rows of A, by this many bytes along K.
WGMMA_M = 64
WGMMA_K_BYTES = 32
# These are the constant parts of a matrix descriptor's two words. They select the 128-byte
# swizzle, with 1024 bytes from one group of eight rows to the next.
_DESCRIPTOR_HIGH = 1 << 30 | 64
_DESCRIPTOR_LOW = 1 << 16


class _Form(NamedTuple):
    """How the instruction is written for one type of operands."""

    suffix: str
    last_operands: str
    accumulator: str
    dtype: DTypeLike


_FORMS = {
    "int8": _Form("k32.s32.s8.s8", "", "r", np.int8),
    "bf16": _Form("k16.f32.bf16.bf16", ", 1, 1, 0, 0", "f", BFLOAT16),
    "tf32": _Form("k8.f32.tf32.tf32", ", 1, 1", "f", np.float32),
    "fp8": _Form("k32.f32.e4m3.e4m3", ", 1, 1", "f", FLOAT8_E4M3),
}


@device_function
def wgmma_descriptor(address: int) -> int:
    """The low word of an operand's descriptor. `address` may lie 0, 32, 64 or 96 into a tile."""
    return i32(_DESCRIPTOR_LOW | (address & 0x3FFFF) >> 4)


@functools.cache
def wgmma_mma_async(cols: int, unit: str = "int8") -> DeviceFunction:
    count = cols // 2
    form = _FORMS[unit]
    registers = ", ".join(f"${at}" for at in range(count))

    @instruction(
        "{.reg .pred p; .reg .b64 a, b; setp.eq.b32 p, 0, 0;"
        f" mov.b64 a, {{${count}, {_DESCRIPTOR_HIGH}}};"
        f" mov.b64 b, {{${count + 1}, {_DESCRIPTOR_HIGH}}};"
        f" wgmma.mma_async.sync.aligned.m64n{cols}{form.suffix}"
        f" {{{registers}}}, a, b, p{form.last_operands};}}",
        form.accumulator * count,
        "rr",
        updates=True,
    )
    def start(accumulators: LocalArray, first: int, a: int, b: int) -> None:
        """Starts accumulators += A @ B.T, for the descriptors of 64 rows of A and `cols` of B.

        Lane 4g + t of warp w holds rows 16w + g and 16w + g + 8. Of each eight columns it holds 2t
        and 2t + 1: first those of the upper row, and then those of the lower.
        """
        warp, lane = divmod(simulator.thread_index() % WARPGROUP, 32)

        def rows(descriptor: int, which: np.ndarray) -> np.ndarray:
            starts = (int(descriptor) & 0x3FFF) * 16 + 128 * which[..., None]
            addresses = simulator.swizzled(starts + np.arange(WGMMA_K_BYTES))
            values = simulator.shared().dynamic()[addresses].view(form.dtype)
            return values.astype(accumulators.dtype)

        a_rows = rows(a, 16 * warp + lane // 4 + np.array([0, 8]))
        b_rows = rows(b, np.arange(0, cols, 8)[:, None] + 2 * (lane % 4) + np.arange(2))
        accumulators[first : first + count] += np.einsum("rk,jck->jrc", a_rows, b_rows).ravel()

    return start


@instruction("wgmma.fence.sync.aligned;")
def wgmma_fence() -> None:
    """Must come before each group of multiplies."""


@instruction("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;")
def wgmma_commit_and_wait_previous() -> None:
    """Ends a group, and waits for the group before it, whose operands may then be overwritten."""
    name = "warpgroup", simulator.thread_index() // WARPGROUP
    barrier = simulator.shared().of_block(name, lambda: threading.Barrier(WARPGROUP))
    barrier.wait(simulator.TIMEOUT_S)


@functools.cache
def wgmma_wait_all(cols: int, unit: str = "int8") -> DeviceFunction:
    registers = _FORMS[unit].accumulator * (cols // 2)

    @instruction("wgmma.wait_group.sync.aligned 0;", registers, updates=True)
    def wait(accumulators: LocalArray, first: int) -> None:
        """Waits for all groups. It names the accumulators, so no read of them moves above it."""

    return wait
