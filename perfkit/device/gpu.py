"""The GPU as a device: its memory, and its streams as each library sees them."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np

from perfkit import driver
from perfkit.device import gpu_roofs, libraries, tensor_roof, utility_kernels
from perfkit.device.base import Device, Jobs, Roof
from perfkit.device.gpu_clocks import EventClocks
from perfkit.device.gpu_jobs import JobTable
from perfkit.driver import Memory, View, cu, nvml
from perfkit.errors import DeviceError
from perfkit.lang.cache import compile_kernels
from perfkit.spec import Conditions, Library

SECOND_STREAM_LAUNCHES = 64
# Each of them lasts this long, so that they queue up however slow the host is.
QUEUEING_NS = 20_000
NO_NVML = "NVML does not list its processes here"


def current() -> "Gpu":
    return _of_context(driver.context())


@functools.cache
def _of_context(context: int) -> "Gpu":
    # It lasts as long as the process, because PyTorch keeps memory for each stream that it sees.
    return Gpu()


def _enter_multi_stream_state(timed: int) -> None:
    """Puts the context into the state of nearly every real program, before anything is timed.

    Once a second stream has queued some eight launches, every launch in a graph takes 0.2 to 0.4 µs
    longer. Nothing but a new context undoes that, and any library may set it off at any time.
    """
    for stream in (timed, driver.new_stream()):
        launch = utility_kernels.pause().over(1, QUEUEING_NS).bind(stream)
        for _ in range(SECOND_STREAM_LAUNCHES):
            launch()
        driver.wait_for(stream)


class Gpu(Device):
    """The card of the current context."""

    clocks: EventClocks

    def __init__(self) -> None:
        self.card = driver.card()
        self.contexts = [driver.context()]
        kernels = [*utility_kernels.kernels(self.card.arch), *tensor_roof.kernels(self.card.arch)]
        compile_kernels(kernels, self.card.arch)
        for kernel in kernels:
            kernel.load()
        self.stream = driver.new_stream()
        _enter_multi_stream_state(self.stream)
        self.clocks = EventClocks(self, self.stream)
        self._jobs = JobTable(self.stream, self.synchronize)
        # Each rank has a stream, and an event on it. Rank 0 has the timed stream.
        self._ranks = [driver.Event(self.stream)]
        self._wrapped_streams: dict[tuple[Library, int], object] = {}
        self._allocations: weakref.WeakSet[Memory] = weakref.WeakSet()

    def free_bytes(self) -> int:
        return driver.free_bytes()

    def allocate(self, nbytes: int, rank: int = 0) -> Memory:
        try:
            memory = driver.allocate(nbytes)
        except MemoryError:
            gc.collect()  # Arrays in reference cycles keep their memory until they are collected.
            self._release_pools()
            memory = driver.allocate(nbytes)
        self._allocations.add(memory)
        return memory

    def is_users_memory(self, address: int) -> bool:
        ours = any(0 <= address - each.address < each.nbytes for each in self._allocations)
        return not ours and driver.card_of(address) in (None, driver.ordinal())

    def upload(self, data: np.ndarray) -> Memory:
        memory = self.allocate(data.nbytes)
        if data.nbytes:
            driver.write(memory.address, data, self.stream)
        return memory

    def download(self, address: int, nbytes: int) -> np.ndarray:
        return driver.read(address, nbytes, self.stream)

    def copy(self, jobs: Jobs) -> None:
        self._jobs.copy(jobs)

    def differences(self, jobs: Jobs) -> list[int]:
        return self._jobs.differences(jobs)

    def release(self) -> None:
        self.clocks.release()
        if self._allocations:
            gc.collect()
        self._release_pools()

    def _release_pools(self) -> None:
        for library in {library for library, _ in self._wrapped_streams}:
            # Every call fails after a kernel has faulted, and that fault is the one to report.
            with contextlib.suppress(Exception):
                libraries.adapter(library).release()

    def why_not(self, library: Library) -> str | None:
        return libraries.adapter(library).why_not()

    def wrap(self, view: View, library: Library) -> object:
        return libraries.adapter(library).wrap(view)

    def active(self) -> AbstractContextManager[object]:
        return driver.inside(self.contexts[0])

    def _context_of(self, rank: int) -> int:
        return self.contexts[rank % len(self.contexts)]

    def streams(self, count: int, library: Library) -> list[object]:
        for rank in range(len(self._ranks), count):
            with driver.inside(self._context_of(rank)):
                self._ranks.append(driver.Event(driver.new_stream()))
        handles = [event.stream for event in self._ranks[:count]]
        for handle in handles:
            if (library, handle) not in self._wrapped_streams:
                self._wrapped_streams[library, handle] = libraries.adapter(library).stream(handle)
        return [self._wrapped_streams[library, handle] for handle in handles]

    def using(self, library: Library) -> AbstractContextManager[object]:
        return libraries.adapter(library).using(self.streams(1, library)[0])

    @contextlib.contextmanager
    def forked(self, ranks: int) -> Iterator[None]:
        first, *others = self._ranks[:ranks]
        for other in others:
            first.record()
            first.make_wait(other.stream)
        yield
        for other in others:
            other.record()
            other.make_wait(self.stream)

    def synchronize(self) -> None:
        driver.synchronize()
        self._jobs.reset()

    @contextlib.contextmanager
    def profiled(self) -> Iterator[None]:
        self.synchronize()
        cu.cuProfilerStart()
        try:
            yield
            self.synchronize()
        finally:
            cu.cuProfilerStop()

    def roofs(self) -> list[Roof]:
        return gpu_roofs.measure(self, self.clocks, self.stream)

    def conditions(self) -> Conditions:
        found = nvml.conditions(driver.bus_id())
        return found | {"unseen": self._sharing or (None if "others" in found else NO_NVML)}

    @functools.cached_property
    def _sharing(self) -> str | None:
        """Names a way of sharing the card under which NVML misses its other users."""
        if "MIG" in self.card.name.split():
            return "it is a MIG slice"
        with contextlib.suppress(DeviceError):  # A driver before CUDA 12.3 lacks the attribute.
            if driver.attribute("MPS_ENABLED"):
                return "it is shared through MPS"
        return None
