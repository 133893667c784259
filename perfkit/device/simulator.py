"""Runs kernels in Numba's simulator (NUMBA_ENABLE_CUDASIM=1), which gives each CUDA thread a
Python thread. This adds pointers, sound shared memory, and exchanges within a warp."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numba import cuda

from perfkit.device.base import host_bytes
from perfkit.device.views import Boxes, View

if TYPE_CHECKING:
    from perfkit.device.kernel import Kernel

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


def argument(value: View | Boxes, dtype: np.dtype) -> Pointer | Boxes:
    return value if isinstance(value, Boxes) else Pointer(value, dtype)


class Shared:
    """Shared memory, an array for each call in the code.

    Numba's own goes by line, and two threads that reach one together can each get their own array.
    """

    def __init__(self, kernel: "Kernel") -> None:
        self.threads, self.dynamic_bytes = kernel.threads, kernel.shared_bytes
        self.cluster = kernel.cluster
        self.arrays: dict[tuple[Any, ...], Any] = {}

    def array(self, shape: Any, dtype: Any, alignment: int | None = None) -> np.ndarray:
        if shape == 0:
            return self.dynamic()
        caller, thread = sys._getframe(1), cast(Any, threading.current_thread())
        key = caller.f_code, caller.f_lasti, *thread.blockIdx
        # Not zeros, so that reading what nobody wrote shows.
        return self.arrays.setdefault(key, np.full(shape, 1 << 30, dtype))

    def meet(self) -> None:
        """`cuda.syncthreads`. Numba's own is released by polling, which is far slower."""
        self.of_block("barrier", lambda: threading.Barrier(self.threads)).wait(PATIENCE_S)

    def dynamic(self) -> np.ndarray:
        return self.of_block("dynamic", lambda: np.full(self.dynamic_bytes, 0x55, np.uint8))

    def of_block(self, name: Any, make: Callable[[], Any]) -> Any:
        key = name, *cast(Any, threading.current_thread()).blockIdx
        return self.arrays[key] if key in self.arrays else self.arrays.setdefault(key, make())

    @contextlib.contextmanager
    def of_cluster(self, rank: int) -> Iterator[None]:
        """Meanwhile, this thread sees the shared memory of its cluster's block `rank`."""
        thread: Any = threading.current_thread()
        own = thread.blockIdx
        thread.blockIdx = type(own)(own.x - own.x % self.cluster + rank, own.y, own.z)
        try:
            yield
        finally:
            thread.blockIdx = own


def shared() -> Shared:
    """The shared memory of the launch that this thread belongs to."""
    return cast(Any, threading.current_thread()).shared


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


def _still_alive(thread: threading.Thread) -> bool:
    """Numba asks this in a busy loop, which would hold the interpreter's lock half of the time."""
    thread.join(0.01)
    return threading.Thread.is_alive(thread)


def launch(kernel: "Kernel", grid: tuple[int, ...], arguments: Sequence[Any]) -> None:
    def thread(*arguments: Any) -> None:
        cuda._shared = memory  # Inside a kernel, `cuda` is the launch's own stand-in.
        own: Any = threading.current_thread()
        own.shared, own.syncthreads = memory, memory.meet
        own.is_alive = functools.partial(_still_alive, own)
        with np.errstate(all="ignore"):  # A GPU overflows in silence.
            body(*arguments)

    if 0 in grid:
        return
    body, memory = cuda.jit(device=True)(kernel.fn), Shared(kernel)
    _warps.clear()
    cuda.jit(thread)[grid, kernel.threads](*arguments)
