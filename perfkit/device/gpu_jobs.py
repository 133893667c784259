"""Copies or compares thousands of ranges of GPU memory in one launch."""

import functools
from collections.abc import Callable

import numpy as np

from perfkit import driver
from perfkit.device import utility_kernels
from perfkit.device.base import Jobs
from perfkit.driver import Memory, Work, check, cu, host_bytes
from perfkit.lang import ceil_div

# A row of the table is four int64: a job's target, source and bytes, and its first difference.
ROWS = 16384
ROW_BYTES = 32
MAX_BLOCKS_PER_JOB = 2048


@functools.lru_cache(maxsize=1024)
def _launch(compare: bool, grid: tuple[int, int], table: int, stream: int) -> Work:
    return utility_kernels.copy_or_compare(compare).over(grid, Memory(table, 0)).bind(stream)


class JobTable:
    """Takes jobs to the card through a table in pinned memory.

    The card reads the rows later, so they can be used again only after `synchronize`, which must
    wait for the card and then call `reset`.
    """

    def __init__(self, stream: int, synchronize: Callable[[], None]) -> None:
        self._stream = stream
        self._synchronize = synchronize
        self._pinned = driver.allocate_pinned(ROW_BYTES * ROWS, mapped=True)
        self._rows = (
            host_bytes(self._pinned.address, ROW_BYTES * ROWS).view(np.int64).reshape(-1, 4)
        )
        self._on_card = driver.allocate(ROW_BYTES * ROWS)
        self._used = 0

    def reset(self) -> None:
        self._used = 0

    def copy(self, jobs: Jobs) -> None:
        for first in range(0, len(jobs), ROWS):
            self._queue(jobs[first : first + ROWS], compare=False)

    def differences(self, jobs: Jobs) -> list[int]:
        found = []
        for first in range(0, len(jobs), ROWS):
            rows, table = self._queue(jobs[first : first + ROWS], compare=True)
            check(cu.cuMemcpyDtoHAsync(rows.ctypes.data, table, rows.nbytes, self._stream))
            self._synchronize()
            found += rows[:, 3].tolist()
        return found

    def _queue(self, jobs: Jobs, compare: bool) -> tuple[np.ndarray, int]:
        """Returns the jobs' rows on the host, and their address on the card."""
        if self._used + len(jobs) > ROWS:
            self._synchronize()
        rows = self._rows[self._used : self._used + len(jobs)]
        table = self._on_card.address + ROW_BYTES * self._used
        self._used += len(jobs)
        rows[:, :3] = jobs
        rows[:, 3] = -1
        check(cu.cuMemcpyHtoDAsync(table, rows.ctypes.data, rows.nbytes, self._stream))
        tiles = ceil_div(int(rows[:, 2].max()), utility_kernels.TILE_BYTES)
        blocks = min(max(tiles, 1), MAX_BLOCKS_PER_JOB)
        _launch(compare, (blocks, len(jobs)), table, self._stream)()
        return rows, table
