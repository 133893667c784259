"""The CPU as a device: NumPy arrays, ordinary functions and the host's clock."""

import functools
import platform
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from perfkit import arrays
from perfkit.device.base import Device, Jobs, Roof
from perfkit.device.host_memory import host_free_bytes
from perfkit.driver import Card, Memory, View, Work, host_bytes
from perfkit.errors import why_not_importable
from perfkit.spec import Library
from perfkit.threads import usable_cores

ALIGNMENT = 256
SAMPLES = 5
MIB = 1 << 20


@functools.cache
def current() -> "Cpu":
    return Cpu()


def _system_file(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


class Cpu(Device):
    """It has no streams: all work is done when its call returns."""

    def __init__(self) -> None:
        model = re.search(r"model name\s*: (.+)", _system_file("/proc/cpuinfo"))
        sizes = map(_system_file, Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
        caches = [int(size.strip()[:-1]) << 10 for size in sizes if size.strip().endswith("K")]
        self.card = Card(
            kind="cpu",
            name=model[1].strip() if model else f"{platform.machine()} CPU",
            arch=0,
            processors=usable_cores(),
            cache_bytes=max(caches, default=8 * MIB),
            memory_bytes=psutil.virtual_memory().total,
        )

    def free_bytes(self) -> int:
        return host_free_bytes()

    def allocate(self, nbytes: int, rank: int = 0) -> Memory:
        store = np.empty(nbytes + ALIGNMENT, np.uint8)
        return Memory(store.ctypes.data + -store.ctypes.data % ALIGNMENT, nbytes, store)

    def upload(self, data: np.ndarray) -> Memory:
        return Memory(data.ctypes.data, data.nbytes, data)

    def download(self, address: int, nbytes: int) -> np.ndarray:
        return host_bytes(address, nbytes).copy()

    def copy(self, jobs: Jobs) -> None:
        for target, source, nbytes in np.asarray(jobs).tolist():
            host_bytes(target, nbytes)[:] = host_bytes(source, nbytes)

    def differences(self, jobs: Jobs) -> list[int]:
        def first(target: int, source: int, nbytes: int) -> int:
            for at in range(0, nbytes, MIB):
                count = min(MIB, nbytes - at)
                differs = host_bytes(target + at, count) != host_bytes(source + at, count)
                if differs.any():
                    return at + int(differs.argmax())
            return -1

        return [first(*job) for job in np.asarray(jobs).tolist()]

    def why_not(self, library: Library) -> str | None:
        if library == "cupy":
            return "CuPy needs a GPU"
        return why_not_importable("torch") if library == "torch" else None

    def wrap(self, view: View, library: Library) -> object:
        store = view.owner.owner
        offset = view.address - store.ctypes.data
        array: np.ndarray = np.ndarray(view.shape, view.dtype, store, offset, view.strides)
        return arrays.to_tensor(array) if library == "torch" else array

    def streams(self, count: int, library: Library) -> list[object]:
        return [None] * count

    def synchronize(self) -> None:
        pass

    def roofs(self) -> list[Roof]:
        """Uses all cores, through threads, since NumPy's loops and BLAS release the GIL."""
        cores = self.card.processors
        nbytes = min(max(2 * self.card.cache_bytes, 128 * MIB), 512 * MIB, self.free_bytes() // 4)
        parts = np.ones((cores, 2, nbytes // (8 * cores)), np.int32)
        # This repeats one row, so that a single call reads from the core's own cache for long.
        near = np.broadcast_to(np.ones(MIB // 32, np.int32), (512, MIB // 32))
        matrix = np.ones((1024, 1024), np.float32)
        wide = matrix.astype(np.float64)
        with ThreadPoolExecutor(cores) as pool:

            def on_all(task: Callable[[np.ndarray], object]) -> Work:
                return lambda: list(pool.map(task, parts))

            works: dict[str, tuple[int, Work]] = {
                "dram_read": (parts.nbytes, on_all(np.max)),
                "dram_copy": (parts.nbytes, on_all(lambda part: np.copyto(part[0], part[1]))),
                "l2": (cores * near.nbytes, on_all(lambda _: near.max(axis=1))),
                "fp32": (2 * len(matrix) ** 3, lambda: matrix @ matrix),
                "fp64": (2 * len(wide) ** 3, lambda: wide @ wide),
                "launch_solo": (0, lambda: None),
            }
            return [
                Roof(name, amount, [self.time_host(work) for _ in range(SAMPLES + 1)][1:])
                for name, (amount, work) in works.items()
            ]
