"""What the harness needs of a device. The GPU and the CPU both provide it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from perfkit.driver import Card, Graph, Memory, View, Work
from perfkit.spec import Conditions, Library

# A job is one copy or comparison: a target address, a source address, and a count of bytes.
Job = tuple[int, int, int]
Jobs = Sequence[Job] | np.ndarray


@dataclass(frozen=True)
class Roof:
    """Samples of the time for `work` bytes or operations. An empty launch has no work."""

    name: str
    work: int
    us: list[float]


class GpuClocks(Protocol):
    """The ways to time work by the GPU's own clock. Times are in microseconds."""

    def capture(self, work: Work, library: Library = "numba") -> Graph:
        """Captures what `work` queues on the timed stream."""

    def l2_flush(self) -> Work:
        """Returns work that empties L2."""

    def pause(self) -> None:
        """Keeps the card busy, touching no memory, while the host queues what is to be timed."""

    def time_events(self, work: Work) -> float:
        """Times `work` between two events. The card must be busy while this is queued."""

    def time_held(self, before: Work, work: Work, timeout_s: float, delay_s: float = 0) -> float:
        """Queues `before` and then `work` behind a blocking kernel, and times `work`.

        Nothing starts until all is queued and `delay_s` has passed. It raises TimeoutError if the
        queueing takes over `timeout_s`, as it must if `work` waits for the card.
        """

    def empty_held_us(self) -> float:
        """What `time_held` gives for an empty kernel."""

    def waits_for_card(self, work: Work, timeout_s: float) -> bool:
        """Whether `work` waits for the card before it returns, on whichever stream."""


class Device(ABC):
    """Memory, streams and clocks. Work is queued on one stream, called the timed stream."""

    card: Card
    # This says whether every rank's kernels can reach every other rank's memory.
    peer_access = True
    # The CPU has only the host's clock.
    clocks: GpuClocks | None = None

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int, rank: int = 0) -> Memory:
        """Allocates memory on that rank's card, aligned to 256 bytes."""

    @abstractmethod
    def upload(self, data: np.ndarray) -> Memory: ...

    @abstractmethod
    def download(self, address: int, nbytes: int) -> np.ndarray: ...

    @abstractmethod
    def copy(self, jobs: Jobs) -> None:
        """Queues each job's copy from source to target."""

    @abstractmethod
    def differences(self, jobs: Jobs) -> list[int]:
        """For each job, the first offset where target and source differ, or -1."""

    @abstractmethod
    def why_not(self, library: Library) -> str | None:
        """Why this library cannot be used here, or None if it can."""

    @abstractmethod
    def wrap(self, view: View, library: Library) -> object:
        """The library's own kind of array over the same memory."""

    @abstractmethod
    def streams(self, count: int, library: Library) -> list[object]:
        """A stream for each rank, in the library's type. The first is the timed stream."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all work, on every stream."""

    @abstractmethod
    def roofs(self) -> list[Roof]: ...

    def is_users_memory(self, address: int) -> bool:
        """Whether a GPU can read this address, which lies in no memory from `allocate`."""
        return False

    def using(self, library: Library) -> AbstractContextManager[object]:
        """Makes the timed stream the library's current one."""
        return nullcontext()

    def active(self) -> AbstractContextManager[object]:
        """Sends this thread's launches and allocations to this device."""
        return nullcontext()

    def forked(self, ranks: int) -> AbstractContextManager[object]:
        """Starts the ranks' streams after the timed stream's work, and joins them at the end."""
        return nullcontext()

    def profiled(self) -> AbstractContextManager[object]:
        """Marks the range that `ncu --profile-from-start off` looks at."""
        return nullcontext()

    def conditions(self) -> Conditions:
        """What may be disturbing measurements at this moment."""
        return {}

    def release(self) -> None:  # noqa: B027
        """Frees the memory that only a running sweep needs."""

    def time_host(self, work: Work) -> float:
        """Microseconds on the host's clock, from an idle device until it is idle again."""
        self.synchronize()
        start = time.perf_counter_ns()
        work()
        self.synchronize()
        return max(time.perf_counter_ns() - start, 1) / 1e3
