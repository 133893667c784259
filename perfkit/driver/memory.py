"""Allocates device memory and pinned host memory, and copies between them."""

import ctypes
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from perfkit.driver.api import check, cu
from perfkit.driver.contexts import context, synchronize


@dataclass(eq=False)
class Memory:
    """An allocation, which lives as long as this object. If it is an array's, that is `owner`."""

    address: int
    nbytes: int
    owner: Any = None


def host_bytes(address: int, nbytes: int) -> np.ndarray:
    """Views host memory as an array, without a copy."""
    if nbytes == 0:
        return np.empty(0, np.uint8)
    return np.frombuffer(memoryview((ctypes.c_uint8 * nbytes).from_address(address)), np.uint8)


def free_bytes() -> int:
    context()
    return int(check(cu.cuMemGetInfo())[0])


def allocate(nbytes: int) -> Memory:
    context()
    memory = Memory(int(check(cu.cuMemAlloc(max(nbytes, 1)))), nbytes)
    weakref.finalize(memory, _free, memory.address, cu.cuMemFree).atexit = False
    return memory


def allocate_pinned(nbytes: int, mapped: bool = False) -> Memory:
    """Allocates page-locked host memory, which any card can copy to and from.

    If it is `mapped`, it is for the current card alone, whose kernels can also read and write it.
    """
    context()
    flags = cu.CU_MEMHOSTALLOC_DEVICEMAP if mapped else cu.CU_MEMHOSTALLOC_PORTABLE
    memory = Memory(int(check(cu.cuMemHostAlloc(nbytes, flags))), nbytes)
    weakref.finalize(memory, _free, memory.address, cu.cuMemFreeHost).atexit = False
    return memory


def _free(address: int, free: Callable[[int], object]) -> None:
    context()  # The garbage collector may run on a thread that has never used the card.
    free(address)  # The status is not checked, because every call fails after a kernel has faulted.


def queue_copy(target: int, source: int, nbytes: int, stream: int) -> None:
    """Queues a copy. Each end may be any card's memory, or pinned memory."""
    check(cu.cuMemcpyAsync(target, source, nbytes, stream))


def write(address: int, data: np.ndarray, stream: int = 0) -> None:
    """Copies a contiguous host array to the card, and waits for the stream."""
    context()
    check(cu.cuMemcpyHtoDAsync(address, data.ctypes.data, data.nbytes, stream))
    check(cu.cuStreamSynchronize(stream))


def read(address: int, nbytes: int, stream: int = 0) -> np.ndarray:
    """Copies bytes from the card, and waits for the stream."""
    context()
    data = np.empty(nbytes, np.uint8)
    if nbytes:
        check(cu.cuMemcpyDtoHAsync(data.ctypes.data, address, nbytes, stream))
    check(cu.cuStreamSynchronize(stream))
    return data


def read_when_idle(address: int, nbytes: int) -> np.ndarray:
    """Like `read`, but first waits for all work on this thread's card, on whichever stream."""
    context()
    synchronize()
    return read(address, nbytes)
