"""What the harness needs of a device. The GPU and the CPU both give it."""

import ctypes
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from perfkit.device.views import View

# A target address, a source address, and a count of bytes.
Job = tuple[int, int, int]
Jobs = Sequence[Job] | np.ndarray
Work = Callable[[], Any]


@dataclass(frozen=True)
class Card:
    """`arch` is 90 for sm_90, and 0 for a CPU. `cache_bytes` is the last level's size."""

    kind: str
    name: str
    arch: int
    processors: int
    cache_bytes: int
    memory_bytes: int
    driver: str = ""

    @property
    def short_name(self) -> str:
        """The folder of its recordings: `h200`, `h100`, `rtx4090`."""
        if self.kind == "cpu":
            return "cpu"
        words = re.findall(r"[a-z0-9]+", self.name.lower())
        noise = r"nvidia|geforce|tesla|quadro|generation|edition|gpu|\d+gb|hbm\w*|sxm\d*"
        return "".join(word for word in words if not re.fullmatch(noise, word)) or "gpu"


@dataclass(eq=False)
class Memory:
    address: int
    nbytes: int
    owner: Any = None


@dataclass(frozen=True)
class Roof:
    """Samples of the time for `work` bytes or operations. An empty launch has no work."""

    name: str
    work: int
    us: list[float]


def host_bytes(address: int, nbytes: int) -> np.ndarray:
    """Host memory as an array, without a copy."""
    if nbytes == 0:
        return np.empty(0, np.uint8)
    return np.frombuffer(memoryview((ctypes.c_uint8 * nbytes).from_address(address)), np.uint8)


class Device(ABC):
    card: Card
    # Whether every rank's kernels can reach every other's memory.
    peer_access = True

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int, rank: int = 0) -> Memory:
        """Memory on that rank's card, aligned to 256 bytes, which lives as long as the result."""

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
    def why_not(self, library: str) -> str | None:
        """Why this library's arrays cannot be had here, if so."""

    @abstractmethod
    def wrap(self, view: View, library: str) -> Any:
        """The library's own kind of array over the same memory."""

    @abstractmethod
    def streams(self, count: int, library: str) -> list[Any]:
        """A stream for each rank, in the library's type. The first is the one that is timed."""

    @abstractmethod
    def using(self, library: str) -> AbstractContextManager[Any]:
        """Makes the timed stream the library's current one."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all work, on every stream."""

    @abstractmethod
    def roofs(self) -> list[Roof]: ...

    def active(self) -> AbstractContextManager[Any]:
        """Sends this thread's launches and allocations here."""
        return nullcontext()

    @contextmanager
    def forked(self, ranks: int) -> Iterator[None]:
        """The ranks' streams start after the timed stream's work, and it waits for their end."""
        yield

    def conditions(self) -> dict[str, Any]:
        """What may be disturbing measurements at this moment."""
        return {}

    def release(self) -> None:  # noqa: B027
        """Gives back what only a running sweep needs."""

    def time_host(self, work: Work) -> float:
        """Microseconds on the host's clock, from an idle device until it is idle again."""
        self.synchronize()
        start = time.perf_counter_ns()
        work()
        self.synchronize()
        return max(time.perf_counter_ns() - start, 1) / 1e3
