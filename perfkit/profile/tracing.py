"""Traces the kernels, copies and fills that some work runs, through CUPTI. It needs no privileges.

CUPTI slows every later launch of its process, so only a child process may use this.
"""

import math
from typing import Any

from perfkit import driver
from perfkit.driver import Work
from perfkit.errors import UnsupportedError
from perfkit.profile import names
from perfkit.profile.occupancy import Multiprocessor, occupancy
from perfkit.runs.records import TracedLaunch

BUFFER_BYTES = 8 << 20


def _how_to_install() -> str:
    if int(driver.cu.CUDA_VERSION) >= 13000:
        return "Run: pip install 'cupti-python==13.0.*'"
    return "Run: pip install --no-deps cupti-python==12.8.0 nvidia-cuda-cupti-cu12"


class Tracer:
    """Make only one in a process."""

    def __init__(self) -> None:
        try:
            from cupti import cupti
        except ModuleNotFoundError:
            raise UnsupportedError(f"CUPTI is missing. {_how_to_install()}") from None

        self._cupti = cupti
        self._seen: list[TracedLaunch] = []
        self._sm = Multiprocessor.of_current_card()
        self._processors = driver.card().processors
        self._first_ns: int | None = None
        cupti.activity_register_callbacks(lambda: (BUFFER_BYTES, 0), self._take)
        for kind in ("CONCURRENT_KERNEL", "MEMCPY", "MEMSET"):
            cupti.activity_enable(cupti.ActivityKind[kind])

    def trace(self, work: Work) -> list[TracedLaunch]:
        """What ran, in the order of the starts, which count from the first."""
        self._drained()
        work()
        launches = sorted(self._drained(), key=lambda launch: launch["start_us"])
        first = launches[0]["start_us"] if launches else 0
        return [each | {"start_us": round(each["start_us"] - first, 3)} for each in launches]

    def _drained(self) -> list[TracedLaunch]:
        driver.synchronize()
        self._cupti.activity_flush_all(1)
        seen, self._seen = self._seen, []
        return seen

    def _take(self, activities: list[Any]) -> None:
        """CUPTI calls this, and reuses the activities' memory afterwards."""
        self._seen += map(self._launch, activities)

    def _launch(self, activity: Any) -> TracedLaunch:
        self._first_ns = self._first_ns or activity.start
        launch = TracedLaunch(
            kernel=self._cupti.ActivityKind(activity.kind).name.lower(),
            start_us=(activity.start - self._first_ns) / 1e3,
            us=(activity.end - activity.start) / 1e3,
            stream=activity.stream_id,
        )
        if activity.kind != self._cupti.ActivityKind.CONCURRENT_KERNEL:
            return launch
        grid = [activity.grid_x, activity.grid_y, activity.grid_z]
        block = [activity.block_x, activity.block_y, activity.block_z]
        shared_bytes = activity.static_shared_memory + activity.dynamic_shared_memory
        fit = occupancy(self._sm, math.prod(block), activity.registers_per_thread, shared_bytes)
        return launch | {
            "kernel": names.readable(activity.name),
            "symbol": names.stable(activity.name),
            "grid": grid,
            "block": block,
            "registers": activity.registers_per_thread,
            "shared_bytes": shared_bytes,
            "spill_bytes": activity.local_memory_per_thread,
            "waves": round(math.prod(grid) / (fit.blocks * self._processors), 4),
            "occupancy": round(fit.share, 4),
            "limited_by": fit.limit,
        }
