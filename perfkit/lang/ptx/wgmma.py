"""A warpgroup's asynchronous matrix multiply (`wgmma`), which only sm_90 has.

An operand in shared memory lies in rows of 128 bytes, with TMA's swizzle.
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
        a_rows = _shared_rows(a, 16 * warp + lane // 4 + np.array([0, 8]), form.dtype)
        _emulate(accumulators[first : first + count], a_rows, b)

    return start


@functools.cache
def wgmma_mma_async_from_registers(cols: int) -> DeviceFunction:
    """Like `wgmma_mma_async` in bf16, but each warp holds its 16 rows of A as for `mma_bf16`."""
    count = cols // 2
    registers = ", ".join(f"${at}" for at in range(count))
    fragment = ", ".join(f"${count + at}" for at in range(4))

    @instruction(
        "{.reg .pred p; .reg .b64 b; setp.eq.b32 p, 0, 0;"
        f" mov.b64 b, {{${count + 4}, {_DESCRIPTOR_HIGH}}};"
        f" wgmma.mma_async.sync.aligned.m64n{cols}{_FORMS['bf16'].suffix}"
        f" {{{registers}}}, {{{fragment}}}, b, p, 1, 1, 0;}}",
        "f" * count,
        "rrrrr",
        updates=True,
    )
    def start(
        accumulators: LocalArray, first: int, a0: int, a1: int, a2: int, a3: int, b: int
    ) -> None:
        lane, fragments = simulator.exchange((a0, a1, a2, a3))
        quad = fragments[lane & ~3 :][:4]
        words = [each[row + k_half] for row in (0, 1) for k_half in (0, 2) for each in quad]
        a_rows = simulator.words_as(BFLOAT16, *words).reshape(2, -1)
        _emulate(accumulators[first : first + count], a_rows, b)

    return start


def _shared_rows(descriptor: int, which: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    starts = (int(descriptor) & 0x3FFF) * 16 + 128 * which[..., None]
    addresses = simulator.swizzled(starts + np.arange(WGMMA_K_BYTES))
    return simulator.shared().dynamic()[addresses].view(dtype)


def _emulate(accumulators: np.ndarray, a_rows: np.ndarray, b: int) -> None:
    """Adds this thread's share of a product. `a_rows` are its two rows of A."""
    t = simulator.thread_index() % 4
    which = np.arange(0, 2 * len(accumulators), 8)[:, None] + 2 * t + np.arange(2)
    both = a_rows, _shared_rows(b, which, a_rows.dtype)
    accumulators += np.einsum("rk,jck->jrc", *(x.astype(accumulators.dtype) for x in both)).ravel()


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
