"""The GPU as the harness uses it: its streams, its clocks, and ways to restore and check memory."""

import contextlib
import functools
import gc
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from perfkit.device import driver, gpu_roofs, monitor, service, tensor_roof
from perfkit.device.base import Device, Jobs, Memory, Roof, Work, host_bytes
from perfkit.device.compiler import compile_kernels
from perfkit.device.driver import check
from perfkit.device.graphs import Graph
from perfkit.device.kernel import Kernel, blocks
from perfkit.device.libraries import library
from perfkit.device.views import View

# Rows of four integers in the table that takes jobs to the card.
TABLE_ROWS = 16384
FLAG_BYTES = 64
# Reading this many times the size of L2 leaves nothing else in it.
FLUSH_FACTOR = 4
PAUSE_NS = 60_000
DEFAULT_STREAM = 0


def current() -> "Gpu":
    return _of_context(driver.context())


@functools.cache
def _of_context(context: int) -> "Gpu":
    # One for the life of the process: PyTorch keeps memory for every stream that it has seen.
    return Gpu()


def own_kernels(arch: int) -> list[Kernel]:
    return [*service.kernels(arch), *tensor_roof.kernels(arch)]


@functools.lru_cache(maxsize=1024)
def _job_runner(compare: bool, grid: tuple[int, int], table: int, stream: int) -> Work:
    return service.run_jobs(compare).over(grid, Memory(table, 0)).bind(stream)


class Gpu(Device):
    def __init__(self) -> None:
        self.card, self.contexts = driver.card(), [driver.context()]
        self.load(own_kernels(self.card.arch))
        self.stream = driver.new_stream()
        self._ranks = [driver.Marker(self.stream)]
        self._wrapped: dict[tuple[str, int], Any] = {}
        self._start, self._end = check(cu.cuEventCreate(0)), check(cu.cuEventCreate(0))
        self._order = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
        size = FLAG_BYTES + 32 * TABLE_ROWS
        pinned = int(check(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
        self._flags = host_bytes(pinned, FLAG_BYTES)
        self._rows = host_bytes(pinned, size)[FLAG_BYTES:].view(np.int64).reshape(-1, 4)
        self._table = driver.allocate(32 * TABLE_ROWS)
        self._used_rows = 0
        self._flush: Work | None = None
        self._pause = service.pause().over(1, PAUSE_NS).bind(self.stream)
        self._live: weakref.WeakSet[Memory] = weakref.WeakSet()

    def load(self, kernels: Sequence[Kernel], progress: bool = False) -> None:
        compile_kernels(kernels, self.card.arch, progress)
        for kernel in kernels:
            kernel.load()

    # Memory

    def free_bytes(self) -> int:
        return driver.free_bytes()

    def allocate(self, nbytes: int, rank: int = 0) -> Memory:
        try:
            memory = driver.allocate(nbytes)
        except MemoryError:
            self._reclaim()
            memory = driver.allocate(nbytes)
        self._live.add(memory)
        return memory

    def upload(self, data: np.ndarray) -> Memory:
        memory = self.allocate(data.nbytes)
        if data.nbytes:
            driver.write(memory.address, data, self.stream)
        return memory

    def download(self, address: int, nbytes: int) -> np.ndarray:
        return driver.read(address, nbytes, self.stream)

    def scrambled(self, nbytes: int) -> Memory:
        """At least `nbytes` of varied bits, in whole tiles."""
        tiles = blocks(nbytes, service.TILE_BYTES)
        memory = self.allocate(tiles * service.TILE_BYTES)
        service.scramble().over(tiles, memory.address).bind(self.stream)()
        return memory

    def _run_jobs(self, jobs: Jobs, compare: bool) -> tuple[np.ndarray, int]:
        # The card reads these rows later, so they may be reused only after a wait.
        if self._used_rows + len(jobs) > TABLE_ROWS:
            self.synchronize()
        rows = self._rows[self._used_rows : self._used_rows + len(jobs)]
        table = self._table.address + 32 * self._used_rows
        self._used_rows += len(jobs)
        rows[:, :3], rows[:, 3] = jobs, -1
        check(cu.cuMemcpyHtoDAsync(table, rows.ctypes.data, rows.nbytes, self.stream))
        across = min(max(blocks(int(rows[:, 2].max()), service.TILE_BYTES), 1), 2048)
        _job_runner(compare, (across, len(jobs)), table, self.stream)()
        return rows, table

    def copy(self, jobs: Jobs) -> None:
        for first in range(0, len(jobs), TABLE_ROWS):
            self._run_jobs(jobs[first : first + TABLE_ROWS], compare=False)

    def differences(self, jobs: Jobs) -> list[int]:
        found = []
        for first in range(0, len(jobs), TABLE_ROWS):
            rows, table = self._run_jobs(jobs[first : first + TABLE_ROWS], compare=True)
            check(cu.cuMemcpyDtoHAsync(rows.ctypes.data, table, rows.nbytes, self.stream))
            self.synchronize()
            found += rows[:, 3].tolist()
        return found

    def release(self) -> None:
        self._flush = None
        if self._live:
            self._reclaim()
        else:
            self._release_pools()

    def _reclaim(self) -> None:
        gc.collect()  # Arrays in reference cycles hold their memory until they are collected.
        self._release_pools()

    def _release_pools(self) -> None:
        for name in {name for name, _ in self._wrapped}:
            # After a fault in a kernel every call fails, and that fault is the news.
            with contextlib.suppress(Exception):
                library(name).release()

    # Libraries and streams

    def why_not(self, name: str) -> str | None:
        return library(name).why_not()

    def wrap(self, view: View, name: str) -> Any:
        return library(name).wrap(view)

    def active(self) -> AbstractContextManager[Any]:
        return driver.inside(self.contexts[0])

    def _context_of(self, rank: int) -> int:
        return self.contexts[rank % len(self.contexts)]

    def streams(self, count: int, name: str) -> list[Any]:
        for rank in range(len(self._ranks), count):
            with driver.inside(self._context_of(rank)):
                self._ranks.append(driver.Marker(driver.new_stream()))
        handles = [rank.stream for rank in self._ranks[:count]]
        for handle in handles:
            if (name, handle) not in self._wrapped:
                self._wrapped[name, handle] = library(name).stream(handle)
        return [self._wrapped[name, handle] for handle in handles]

    def using(self, name: str) -> AbstractContextManager[Any]:
        return library(name).using(self.streams(1, name)[0])

    @contextlib.contextmanager
    def forked(self, ranks: int) -> Iterator[None]:
        first, *others = self._ranks[:ranks]
        for other in others:
            first.place()
            first.hold_back(other.stream)
        yield
        for other in others:
            other.place()
            other.hold_back(self.stream)

    def synchronize(self) -> None:
        check(cu.cuCtxSynchronize())
        self._used_rows = 0

    # Clocks

    def flusher(self) -> Work:
        """Work that empties L2. It reads, because writing would leave dirty lines to write back."""
        if self._flush is None:
            memory = self.scrambled(FLUSH_FACTOR * self.card.cache_bytes)
            tiles = memory.nbytes // service.TILE_BYTES
            read = service.stream_bytes(False, service.RUNS)
            go = read.over(tiles, memory.address, memory.address).bind(self.stream)
            self._flush = lambda _alive=memory: go()  # type: ignore[misc]
        return self._flush

    def pause(self) -> None:
        """Keeps the card busy, touching no memory, while the host queues what is to be timed."""
        self._pause()

    def capture(self, work: Work, name: str = "numba") -> Graph:
        self.synchronize()
        return Graph(work, self.stream, library(name))

    def time_events(self, work: Work, stream: int | None = None) -> float:
        """Microseconds between events around `work`. Keep the card busy while this is queued."""
        self._queue_between_events(work, self.stream if stream is None else stream)
        return self._elapsed()

    def time_held(self, before: Work, work: Work, patience_s: float, linger_s: float = 0) -> float:
        """Like `time_events`, but nothing starts until all is queued and `linger_s` has passed.

        Raises TimeoutError if that takes over `patience_s`, as it must if `work` waits for the
        card. The hold and the events are on the default stream, which orders with ours.
        """
        with self._held(patience_s + linger_s):
            before()
            self._queue_between_events(work, DEFAULT_STREAM)
            if linger_s:
                time.sleep(linger_s)
        return self._elapsed()

    def is_awaited(self, work: Work, patience_s: float) -> bool:
        """Whether `work` waits for the card before it returns. This holds every stream there is."""
        try:
            with self._held(patience_s):
                check(cu.cuEventRecord(self._order, DEFAULT_STREAM))
                check(cu.cuCtxWaitEvent(driver.context(), self._order))
                work()
        except TimeoutError:
            return True
        return False

    @contextlib.contextmanager
    def _held(self, patience_s: float) -> Iterator[None]:
        self.synchronize()
        self._flags[:2] = 0
        hold = service.hold().over(1, self._flags.ctypes.data, int(patience_s * 1e9))
        hold.bind(DEFAULT_STREAM)()
        try:
            yield
        finally:
            self._flags[0] = 1
        self.synchronize()
        if self._flags[1]:
            raise TimeoutError

    def _queue_between_events(self, work: Work, stream: int) -> None:
        check(cu.cuEventRecord(self._start, stream))
        work()
        check(cu.cuEventRecord(self._end, stream))

    def _elapsed(self) -> float:
        self.synchronize()
        return max(1e3 * float(check(cu.cuEventElapsedTime(self._start, self._end))), 1e-3)

    @contextlib.contextmanager
    def profiled(self) -> Iterator[None]:
        """The range that `ncu --profile-from-start off` looks at."""
        self.synchronize()
        cu.cuProfilerStart()
        try:
            yield
            self.synchronize()
        finally:
            cu.cuProfilerStop()

    def roofs(self) -> list[Roof]:
        return gpu_roofs.measure(self)

    def conditions(self) -> dict[str, Any]:
        return monitor.conditions(driver.bus_id())
