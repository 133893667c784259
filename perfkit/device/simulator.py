"""Runs kernels in Numba's simulator (NUMBA_ENABLE_CUDASIM=1), which gives each CUDA thread a
Python thread. This adds pointers, sound shared memory, and exchanges within a warp."""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numba import cuda

from perfkit.device.base import host_bytes
from perfkit.device.views import View

PATIENCE_S = 60
ATOMIC = threading.Lock()
_warps: dict[tuple[int, ...], tuple[list[Any], threading.Barrier]] = {}


class Pointer:
    """An array's elements by flat index. Unlike a GPU, it refuses a stray or misaligned access."""

    def __init__(self, view: View, dtype: np.dtype) -> None:
        self.address, nbytes = view.extent
        self.items = host_bytes(self.address, nbytes).view(dtype)

    def run(self, index: int, count: int) -> np.ndarray:
        if not 0 <= index <= len(self.items) - count:
            raise IndexError(f"elements {index} to {index + count - 1} of {len(self.items)}")
        if (self.address + int(index) * self.items.itemsize) % (count * self.items.itemsize):
            raise ValueError(f"a misaligned access to {count} elements at {index}")
        return self.items[index : index + count]

    def __getitem__(self, index: int) -> Any:
        return self.run(index, 1)[0]

    def __setitem__(self, index: int, value: Any) -> None:
        self.run(index, 1)[0] = value


class Shared:
    """Shared memory, an array for each call in the code.

    Numba's own goes by line, and two threads that reach one together can each get their own array.
    """

    def __init__(self) -> None:
        self.arrays: dict[tuple[Any, ...], np.ndarray] = {}

    def array(self, shape: Any, dtype: Any) -> np.ndarray:
        caller, thread = sys._getframe(1), cast(Any, threading.current_thread())
        key = caller.f_code, caller.f_lasti, *thread.blockIdx
        # Not zeros, so that reading what nobody wrote shows.
        return self.arrays.setdefault(key, np.full(shape, 1 << 30, dtype))


def exchange(value: Any) -> tuple[int, list[Any]]:
    """This thread's lane, and the value that each lane of its warp gave. All 32 must call."""
    thread: Any = threading.current_thread()
    warp, lane = divmod(thread.thread_id, 32)
    fresh = [None] * 32, threading.Barrier(32)
    slots, barrier = _warps.setdefault((*thread.blockIdx, warp), fresh)
    slots[lane] = value
    barrier.wait(PATIENCE_S)
    values = list(slots)
    barrier.wait(PATIENCE_S)  # No lane may write its next value while another still reads.
    return lane, values


def launch(
    fn: Callable[..., None], grid: tuple[int, ...], threads: int, arguments: Sequence[Any]
) -> None:
    def thread(*arguments: Any) -> None:
        cuda._shared = shared  # Inside a kernel, `cuda` is the launch's own stand-in.
        with np.errstate(all="ignore"):  # A GPU overflows in silence.
            body(*arguments)

    body, shared = cuda.jit(device=True)(fn), Shared()
    _warps.clear()
    cuda.jit(thread)[grid, threads](*arguments)
