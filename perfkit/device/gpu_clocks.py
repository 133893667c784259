"""The GPU's clocks: events around a graph, or around work that waits behind a blocking kernel."""

import contextlib
import time
from collections.abc import Iterator

from perfkit import driver
from perfkit.device import libraries, utility_kernels
from perfkit.device.base import Device
from perfkit.driver import Graph, Work, check, cu, host_bytes
from perfkit.spec import Library

# Reading this many times the size of L2 leaves nothing else in it.
FLUSH_FACTOR = 4
PAUSE_NS = 60_000
DEFAULT_STREAM = 0


class EventClocks:
    """Implements `GpuClocks` for work on `stream`."""

    def __init__(self, device: Device, stream: int) -> None:
        self._device = device
        self._stream = stream
        self._start = check(cu.cuEventCreate(0))
        self._end = check(cu.cuEventCreate(0))
        self._ordering = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
        self._flag_memory = driver.allocate_pinned(64, mapped=True)
        self._flags = host_bytes(self._flag_memory.address, 2)
        self._pause = utility_kernels.pause().over(1, PAUSE_NS).bind(stream)
        self._flush: Work | None = None
        self._empty_held_us: float | None = None

    def capture(self, work: Work, library: Library = "numba") -> Graph:
        self._device.synchronize()
        adapter = libraries.adapter(library)
        return Graph(work, self._stream, adapter.private_pool(), adapter.allocates_in_capture)

    def l2_flush(self) -> Work:
        """The flush only reads, because writing would leave dirty lines to be written back."""
        if self._flush is None:
            nbytes = FLUSH_FACTOR * self._device.card.cache_bytes
            memory = utility_kernels.allocate_varied(self._device, nbytes, self._stream)
            tiles = memory.nbytes // utility_kernels.TILE_BYTES
            kernel = utility_kernels.stream_bytes(False, utility_kernels.VECTORS)
            read = kernel.over(tiles, memory.address, memory.address).bind(self._stream)
            self._flush = lambda _alive=memory: read()  # type: ignore[misc]
        return self._flush

    def release(self) -> None:
        """Frees the flush's memory."""
        self._flush = None

    def pause(self) -> None:
        self._pause()

    def time_events(self, work: Work) -> float:
        self._queue_between_events(work, self._stream)
        return self._elapsed()

    def time_held(self, before: Work, work: Work, timeout_s: float, delay_s: float = 0) -> float:
        # The blocking kernel and the events are on the default stream, which is ordered with ours.
        with self._blocked(timeout_s + delay_s):
            before()
            self._queue_between_events(work, DEFAULT_STREAM)
            if delay_s:
                time.sleep(delay_s)
        return self._elapsed()

    def empty_held_us(self) -> float:
        if self._empty_held_us is None:
            empty = utility_kernels.empty(False).over(1).bind(self._stream)
            self._empty_held_us = min(self.time_held(self.l2_flush(), empty, 10) for _ in range(5))
        return self._empty_held_us

    def waits_for_card(self, work: Work, timeout_s: float) -> bool:
        try:
            with self._blocked(timeout_s):
                # This makes every stream of the context wait for the blocking kernel.
                check(cu.cuEventRecord(self._ordering, DEFAULT_STREAM))
                check(cu.cuCtxWaitEvent(driver.context(), self._ordering))
                work()
        except TimeoutError:
            return True
        return False

    @contextlib.contextmanager
    def _blocked(self, timeout_s: float) -> Iterator[None]:
        """Blocks the default stream meanwhile. It raises TimeoutError if that takes too long."""
        self._device.synchronize()
        self._flags[:] = 0
        kernel = utility_kernels.block_stream()
        kernel.over(1, self._flag_memory.address, int(timeout_s * 1e9)).bind(DEFAULT_STREAM)()
        try:
            yield
        finally:
            self._flags[utility_kernels.RELEASED] = 1
        self._device.synchronize()
        if self._flags[utility_kernels.TIMED_OUT]:
            raise TimeoutError

    def _queue_between_events(self, work: Work, stream: int) -> None:
        check(cu.cuEventRecord(self._start, stream))
        work()
        check(cu.cuEventRecord(self._end, stream))

    def _elapsed(self) -> float:
        self._device.synchronize()
        return max(1e3 * float(check(cu.cuEventElapsedTime(self._start, self._end))), 1e-3)
