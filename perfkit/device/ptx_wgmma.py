"""The tensor cores of sm_90 alone: four warps multiply boxes that lie in shared memory."""

import functools
import threading
from typing import Any, cast

import numpy as np

from perfkit.device import ptx_shared, simulator
from perfkit.device.inline import device_function, instruction
from perfkit.device.ptx import i32
from perfkit.device.views import BFLOAT16

THREADS, ROWS, DEPTH = 128, 64, 32
# Rows of 128 swizzled bytes, with 1024 bytes from one group of eight to the next.
LAYOUT_HIGH, LAYOUT_LOW = 1 << 30 | 64, 1 << 16
# The instruction's depth and types, its last operands, the sums' letter, and the operands' type.
UNITS: dict[str, tuple[str, str, str, Any]] = {
    "int8": ("k32.s32.s8.s8", "", "r", np.int8),
    "bf16": ("k16.f32.bf16.bf16", ", 1, 1, 0, 0", "f", BFLOAT16),
}


@device_function
def operand(address: int) -> int:
    """Describes 32 bytes of each row of a box. `address` may lie 32, 64 or 96 into the box."""
    return i32(LAYOUT_LOW | (address & 0x3FFFF) >> 4)


@functools.cache
def multiply_add(cols: int, unit: str = "int8") -> Any:
    count, (kind, more, letter, dtype) = cols // 2, UNITS[unit]
    sums = ", ".join(f"${at}" for at in range(count))

    @instruction(
        "{.reg .pred p; .reg .b64 a, b; setp.eq.b32 p, 0, 0;"
        f" mov.b64 a, {{${count}, {LAYOUT_HIGH}}}; mov.b64 b, {{${count + 1}, {LAYOUT_HIGH}}};"
        f" wgmma.mma_async.sync.aligned.m64n{cols}{kind}"
        f" {{{sums}}}, a, b, p{more};}}",
        letter * count,
        "rr",
        updates=True,
    )
    def start(sums: Any, first: int, a: int, b: int) -> None:
        """Starts sums += A @ B.T, for operands of 64 and of `cols` rows.

        Lane 4g + t of warp w holds rows 16w + g and that + 8. Of each eight columns it holds 2t and
        2t + 1: first those of the upper row, then those of the lower.
        """
        warp, lane = divmod(cast(Any, threading.current_thread()).thread_id % THREADS, 32)

        def rows(described: int, which: np.ndarray) -> np.ndarray:
            places = (int(described) & 0x3FFF) * 16 + 128 * which[..., None] + np.arange(DEPTH)
            memory = simulator.shared().dynamic()
            return memory[ptx_shared.swizzled(places)].view(dtype).astype(sums.dtype)

        ours = rows(a, 16 * warp + lane // 4 + np.array([0, 8]))
        theirs = rows(b, np.arange(0, cols, 8)[:, None] + 2 * (lane % 4) + np.arange(2))
        sums[first : first + count] += np.einsum("rk,jck->jrc", ours, theirs).ravel()

    return start


@instruction("wgmma.fence.sync.aligned;")
def begin() -> None:
    """Comes before each run of products."""


@instruction("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;")
def end() -> None:
    """Ends a run, and waits for the one before it, whose operands may then be overwritten."""
    block = simulator.shared()
    group = cast(Any, threading.current_thread()).thread_id // THREADS
    block.of_block(("group", group), lambda: threading.Barrier(THREADS)).wait(simulator.PATIENCE_S)


@functools.cache
def finish(cols: int, unit: str = "int8") -> Any:
    @instruction("wgmma.wait_group.sync.aligned 0;", UNITS[unit][2] * (cols // 2), updates=True)
    def wait(sums: Any, first: int) -> None:
        """Waits for all products. It names the sums, so that no read of them moves ahead of it."""

    return wait
