"""Runs kernels in Numba's simulator, which gives each CUDA thread a Python thread.

NUMBA_ENABLE_CUDASIM=1 turns it on. This module adds what the emulations of PTX primitives need:
checked pointers, shared memory without races in its allocation, and exchanges within a warp.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from perfkit.driver import LaunchConfig, View, host_bytes
from perfkit.lang.numba_internals import cuda
from perfkit.lang.types import Parameter

TIMEOUT_S = 60
# An emulation takes this lock to make its update atomic.
ATOMIC = threading.Lock()
_warps: dict[tuple[int, ...], tuple[list[Any], threading.Barrier]] = {}

T = TypeVar("T")


def _thread() -> Any:
    """The simulator's thread, which has the attributes `blockIdx` and `thread_id`."""
    return threading.current_thread()


def thread_index() -> int:
    return int(_thread().thread_id)


class CheckedPointer:
    """An array's elements by flat index. Unlike a GPU, it refuses a stray or misaligned access."""

    def __init__(self, view: View, dtype: np.dtype) -> None:
        self.address, nbytes = view.extent
        self.items = host_bytes(self.address, nbytes).view(dtype)

    def run(self, index: int, count: int) -> np.ndarray:
        """The `count` elements of one vector access, which must be aligned to their size."""
        if not 0 <= index <= len(self.items) - count:
            raise IndexError(f"elements {index} to {index + count - 1} of {len(self.items)}")
        if (self.address + int(index) * self.items.itemsize) % (count * self.items.itemsize):
            raise ValueError(f"a misaligned access to {count} elements at {index}")
        return self.items[index : index + count]

    def __getitem__(self, index: int) -> np.generic:
        return self.run(index, 1)[0]

    def __setitem__(self, index: int, value: float) -> None:
        self.run(index, 1)[0] = value


def argument(value: Any, parameter: Parameter) -> object:
    """Converts a launch's argument to what the simulated kernel gets."""
    if parameter.kind == "scalar":
        return parameter.dtype.type(value)
    return CheckedPointer(value, parameter.dtype) if parameter.kind == "pointer" else value


class SharedMemory:
    """The shared memory of every block of one launch. It stands in for `cuda.shared`.

    In Numba's own, two threads that reach an allocation together can each get their own array.
    """

    def __init__(self, config: LaunchConfig) -> None:
        self._config = config
        self.threads = int(np.prod(config.threads))
        self.cluster = config.cluster
        self._objects: dict[Hashable, Any] = {}

    def array(self, shape: int, dtype: DTypeLike, alignment: int | None = None) -> np.ndarray:
        """Each call in the code has its own array. It starts as garbage, as on a GPU."""
        if shape == 0:
            return self.dynamic()
        caller = sys._getframe(1)  # noqa: SLF001
        return self.of_block((caller.f_code, caller.f_lasti), lambda: np.full(shape, 2**30, dtype))

    def dynamic(self) -> np.ndarray:
        return self.of_block("dynamic", lambda: np.full(self._config.shared_bytes, 0x55, np.uint8))

    def at(self, address: int, count: int, dtype: DTypeLike) -> np.ndarray:
        """The `count` elements of one aligned access to dynamic shared memory."""
        memory = self.dynamic()
        nbytes = count * np.dtype(dtype).itemsize
        if address % nbytes or not 0 <= address <= len(memory) - nbytes:
            raise IndexError(f"{nbytes} bytes at {address} of {len(memory)} shared ones")
        return memory[address : address + nbytes].view(dtype)

    def syncthreads(self) -> None:
        """Replaces Numba's barrier, which is released by polling and is far slower."""
        self.of_block("barrier", lambda: threading.Barrier(self.threads)).wait(TIMEOUT_S)

    def of_block(self, name: Hashable, make: Callable[[], T]) -> T:
        """This block's object of that name. If threads race to make it, all get the same one."""
        key = name, *_thread().blockIdx
        if key not in self._objects:
            self._objects.setdefault(key, make())
        return self._objects[key]

    @contextlib.contextmanager
    def of_cluster(self, rank: int) -> Iterator[None]:
        """Gives this thread the shared memory of its cluster's block `rank` for a while."""
        thread = _thread()
        own = thread.blockIdx
        thread.blockIdx = type(own)(own.x - own.x % self.cluster + rank, own.y, own.z)
        try:
            yield
        finally:
            thread.blockIdx = own


def shared() -> SharedMemory:
    """The shared memory of the launch that this thread belongs to."""
    return _thread().shared


def swizzled(addresses: np.ndarray) -> np.ndarray:
    """Applies the 128-byte swizzle of TMA and `wgmma` to shared addresses."""
    return addresses ^ (addresses >> 7 & 7) << 4


def words_as(dtype: DTypeLike, *words: int) -> np.ndarray:
    """Reinterprets the bytes of 32-bit words as another type."""
    return np.array([int(word) & 0xFFFFFFFF for word in words], np.uint32).view(dtype)


def exchange(value: T) -> tuple[int, list[T]]:
    """Returns this thread's lane, and the value of each lane of its warp. All 32 must call."""
    warp, lane = divmod(thread_index(), 32)
    fresh = [None] * 32, threading.Barrier(32)
    slots, barrier = _warps.setdefault((*_thread().blockIdx, warp), fresh)
    slots[lane] = value
    barrier.wait(TIMEOUT_S)
    values = list(slots)
    barrier.wait(TIMEOUT_S)  # No lane may write its next value while another still reads.
    return lane, values


def _still_alive(thread: threading.Thread) -> bool:
    """Numba asks this in a busy loop, which would otherwise hold the GIL half of the time."""
    thread.join(0.01)
    return threading.Thread.is_alive(thread)


def _move_to_own_block(thread: Any, blocks: int, threads: int) -> None:
    rank, thread.thread_id = divmod(thread.thread_id, threads)
    cluster = thread.blockIdx
    thread.blockIdx = type(cluster)(cluster.x * blocks + rank, cluster.y, cluster.z)
    thread.threadIdx = type(cluster)(thread.thread_id, 0, 0)


def launch(fn: Callable[..., None], config: LaunchConfig, arguments: Sequence[object]) -> None:
    def run_thread(*arguments: object) -> None:
        # Inside a kernel, the simulator replaces `cuda` with an object of the launch's own.
        cuda._shared = memory  # noqa: SLF001
        thread = _thread()
        if config.cluster > 1:
            _move_to_own_block(thread, config.cluster, memory.threads)
        thread.shared = memory
        thread.syncthreads = memory.syncthreads
        thread.is_alive = functools.partial(_still_alive, thread)
        # A GPU overflows in silence, and `ptx.exit_thread` raises SystemExit.
        with np.errstate(all="ignore"), contextlib.suppress(SystemExit):
            body(*arguments)

    if 0 in config.grid:
        return
    body = cuda.jit(device=True)(fn)
    memory = SharedMemory(config)
    _warps.clear()
    # The simulator runs blocks in turn, so a cluster's blocks are started as one large block.
    grid = config.grid[0] // config.cluster, *config.grid[1:]
    threads = config.threads if config.cluster == 1 else config.cluster * memory.threads
    cuda.jit(run_thread)[grid, threads](*arguments)
