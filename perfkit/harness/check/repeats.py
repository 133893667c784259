"""Catches a variant that skips work when a launch repeats. It is right, so only time betrays it.

Timing launches it again and again on the same inputs, and mostly over its own earlier answer.
"""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

from perfkit.device.base import Job
from perfkit.harness import forks
from perfkit.harness.check.binding import Binding, SingleLaunch
from perfkit.harness.check.clock_choice import queueing_timeout_s
from perfkit.harness.check.judge import Fault
from perfkit.harness.check.staging import LOADED, Buffers, DeviceInputs
from perfkit.harness.check.verifier import Verifier

# A variant must be far slower on this many new draws in a row before it counts as remembering.
NEW_DRAWS = 5
# It must be far faster over its own answer in all but one of this many pairs of launches.
PAIRS = 8
# Noise cannot halve a launch that takes this long, so one pair acquits it.
SLOW_US = 10_000
# Far slower means over this many times the time, plus a margin. The host's margin for new inputs is
# wide, because a CPU's branch predictor learns small inputs by heart.
GPU_FACTOR = 1.5
GPU_MARGIN_US = 1
HOST_FACTOR = 2
HOST_MARGIN_US = 2
HOST_NEW_INPUTS_MARGIN_US = 30


class LaunchTime(NamedTuple):
    """One launch by the host's clock, and by the GPU's if that can time it, less an empty one."""

    host_us: float
    gpu_us: float | None = None


class Stopwatch:
    """Times single launches of one variant. `result` is what the last one returned."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._device = buffers.device
        # The GPU's clock is used only while this is set.
        self._timeout_s: float | None = None
        self.result: object = None

    def warm_up(self, binding: Binding) -> LaunchTime:
        """Launches twice, and so learns whether the GPU's clock can time this variant."""
        host_us = self.launch(binding).host_us
        if self._device.clocks:
            self._timeout_s = queueing_timeout_s(min(host_us, 10 * SLOW_US), 1)
        warm = self.launch(binding)
        if self._timeout_s and warm.gpu_us is None:  # It waits on the host.
            self._timeout_s = None
            return self.launch(binding)
        return warm

    def launch(self, binding: Binding, loads: list[Job] | None = None) -> LaunchTime:
        """Makes the copies `loads`, which by default give fresh buffers, and then launches."""
        self._device.copy(binding.loads(self._buffers, 1, *LOADED) if loads is None else loads)
        self.result = None
        launch = SingleLaunch(binding, self._buffers)
        with forks.contained():
            taken = self._time(launch)
        self.result = launch.result
        return taken

    def take_result(self) -> object:
        result, self.result = self.result, None
        return result

    def _time(self, launch: SingleLaunch) -> LaunchTime:
        clocks = self._device.clocks
        if not (clocks and self._timeout_s):
            return LaunchTime(self._device.time_host(launch))
        dispatch_us = 0.0

        def dispatch() -> None:
            nonlocal dispatch_us
            start = time.perf_counter()
            launch()
            dispatch_us = 1e6 * (time.perf_counter() - start)

        try:
            us = clocks.time_held(clocks.l2_flush(), dispatch, self._timeout_s)
        except TimeoutError:
            return LaunchTime(dispatch_us)
        return LaunchTime(dispatch_us + us, max(us - clocks.empty_held_us(), 0))


def _far_slower(slow: LaunchTime, fast: LaunchTime, host_margin_us: float) -> str | None:
    """Gives the two times in words, if either clock finds the first far longer."""
    longer, shorter = slow.gpu_us, fast.gpu_us
    if longer is not None and shorter is not None and longer > GPU_FACTOR * shorter + GPU_MARGIN_US:
        return f"{shorter:,.1f} µs against {longer:,.1f} µs, beyond an empty launch"
    if slow.host_us > HOST_FACTOR * fast.host_us + host_margin_us:
        return f"{fast.host_us:,.0f} µs against {slow.host_us:,.0f} µs"
    return None


def rule_out_skipping(stopwatch: Stopwatch, verifier: Verifier, buffers: Buffers) -> None:
    """Raises a Fault if the variant is far faster where its outputs are already right."""
    binding = verifier.binding
    if not (binding.of_kind("output") or binding.returned):
        return
    inputs = binding.loads(buffers, 1, "input", "inplace", "state")
    sentinels = binding.loads(buffers, 1, "output")

    def poison() -> list[Job]:
        """An allocator hands a result's memory to the next launch, so that is filled too."""
        return (
            [] if stopwatch.result is None else verifier.poison_fills(buffers, [stopwatch.result])
        )

    try:
        passes = 0
        for _ in range(PAIRS):
            fresh = stopwatch.launch(binding, inputs + sentinels + poison())
            answers = verifier.answer_fills(buffers, stopwatch.result)
            repeated = stopwatch.launch(binding, inputs + answers)
            if found := _far_slower(fresh, repeated, HOST_MARGIN_US):
                times = found
                continue
            passes += 1
            if passes > 1 or fresh.host_us > SLOW_US:
                return
        raise Fault(f"it skips work where its outputs are already right: {times}")
    finally:
        binding.device.copy(poison())
        binding.device.synchronize()
        stopwatch.result = None


def seems_to_remember(new: LaunchTime, repeated: LaunchTime) -> bool:
    return bool(_far_slower(new, repeated, HOST_NEW_INPUTS_MARGIN_US))


def rule_out_lookup(
    stopwatch: Stopwatch, seen: Binding, new_draw: Callable[[int], DeviceInputs]
) -> None:
    """Raises a Fault if the variant is far faster on inputs that it has seen before."""
    for number in range(NEW_DRAWS):
        launch = functools.partial(stopwatch.launch, Binding(new_draw(number), seen.variant))
        for _ in range(2):  # Drawing has left the host's caches cold.
            stopwatch.launch(seen)
        times = _far_slower(launch(), launch(), HOST_NEW_INPUTS_MARGIN_US)
        stopwatch.result = None
        if not times:
            return
    raise Fault(
        f"it remembers its answers: it is far faster on the same inputs again than on new ones, "
        f"{times}. Move work that may be kept into `prepare`"
    )
