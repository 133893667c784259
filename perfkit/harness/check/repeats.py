"""Catches a variant that skips work when a launch repeats. It is right, so only time betrays it.

Timing launches it again and again on the same inputs, and mostly over its own earlier answer.
"""

import secrets
import time
from typing import NamedTuple

import numpy as np

from perfkit import arrays
from perfkit.arrays import Array
from perfkit.device.base import Job
from perfkit.harness import forks
from perfkit.harness.check.binding import Binding, SingleLaunch
from perfkit.harness.check.clock_choice import queueing_timeout_s
from perfkit.harness.check.judge import Fault
from perfkit.harness.check.staging import LOADED, READ, Buffers, DeviceInputs
from perfkit.harness.check.verifier import Verifier

# A variant must be far slower on this many new draws in a row before it counts as remembering.
NEW_DRAWS = 5
# It must be far faster over its own answer in all but one of these pairs of launches. Their order
# has no period, because on a busy host the scheduler can slow every second launch.
ANSWER_FIRST = (0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 0, 1)
# Noise cannot halve a launch that takes this long, so one pair acquits it.
SLOW_US = 10_000
# Far slower means over this many times the time, plus a margin. The host's margin for new inputs is
# wide, because a CPU's branch predictor learns small inputs by heart.
GPU_FACTOR = 1.5
GPU_MARGIN_US = 1
HOST_FACTOR = 2
HOST_MARGIN_US = 2
HOST_NEW_INPUTS_MARGIN_US = 30
FLOAT_SCALARS = (float, np.floating)
SAMPLED_PER_AXIS = 16
# This holds a digest of each draw whose answer a variant of this process has remembered.
_remembered: set[int] = set()


class LaunchTime(NamedTuple):
    """One launch by the host's clock, and by the GPU's if that can time it, less an empty one."""

    host_us: float
    gpu_us: float | None = None


class Stopwatch:
    """Times single launches of one variant. `results` holds what the last one returned."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._device = buffers.device
        # The GPU's clock is used only while this is set.
        self._timeout_s: float | None = None
        self.results: list[object] = []

    def warm_up(self, binding: Binding) -> None:
        """Launches twice, and so learns whether the GPU's clock can time this variant."""
        host_us = self.launch(binding).host_us
        if self._device.clocks:
            self._timeout_s = queueing_timeout_s(min(host_us, 10 * SLOW_US), 1)
        if self.launch(binding).gpu_us is None:  # It may wait on the host.
            self._timeout_s = None

    def launch(self, binding: Binding, loads: list[Job] | None = None) -> LaunchTime:
        """Makes the copies `loads`, which by default give fresh buffers, and then launches."""
        self._device.copy(binding.loads(self._buffers, 1, *LOADED) if loads is None else loads)
        self.results.clear()
        launch = SingleLaunch(binding, self._buffers)
        with forks.contained():
            taken = self._time(launch)
        self.results.append(launch.result)
        return taken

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


def rule_out_skipping(stopwatch: Stopwatch, verifier: Verifier, buffers: Buffers) -> LaunchTime:
    """Raises a Fault if the variant is far faster where its outputs are already right.

    Otherwise it returns the time of a launch on inputs that the variant has just seen.
    """
    binding = verifier.binding
    inputs = binding.loads(buffers, 1, *READ)
    sentinels = binding.loads(buffers, 1, "output")

    # An allocator hands the last result's memory to the next launch, so that is filled too.
    def over_sentinels() -> LaunchTime:
        poison = verifier.poison_fills(buffers, stopwatch.results)
        return stopwatch.launch(binding, inputs + sentinels + poison)

    def over_answer() -> LaunchTime:
        answers = verifier.answer_fills(buffers, stopwatch.results[0])
        return stopwatch.launch(binding, inputs + answers)

    passes = 0
    for answer_first in ANSWER_FIRST:
        if answer_first:
            repeated = over_answer()
            fresh = over_sentinels()
        else:
            fresh = over_sentinels()
            repeated = over_answer()
        if found := _far_slower(fresh, repeated, HOST_MARGIN_US):
            times = found
            continue
        passes += 1
        if passes > 1 or repeated.host_us > SLOW_US:
            return repeated
    raise Fault(f"it skips work where its outputs are already right: {times}")


def seems_to_remember(new: LaunchTime, repeated: LaunchTime) -> bool:
    return bool(_far_slower(new, repeated, HOST_NEW_INPUTS_MARGIN_US))


class NewDraws:
    """Draws of a case that no variant has seen, in this process or another."""

    def __init__(self, timed: DeviceInputs) -> None:
        self._timed = timed
        self._first: DeviceInputs | None = None

    @property
    def are_needed(self) -> bool:
        """Whether the gate's own draws are known to have been remembered, and so show nothing."""
        return bool(_remembered) and self._digest() in _remembered

    def _digest(self) -> int:
        return hash(tuple(map(_some_bytes, self._timed.case.arrays.values())))

    def rule_out_lookup(self, stopwatch: Stopwatch, seen: Binding) -> None:
        """Raises a Fault if the variant is far faster on inputs that it has seen before."""
        # The first draw acquits an honest variant, so all of those share it.
        self._first = self._first or self._draw()
        for number in range(NEW_DRAWS):
            binding = Binding(self._draw() if number else self._first, seen.variant)
            for _ in range(2):  # Drawing has left the host's caches cold.
                stopwatch.launch(seen)
            new, _, repeated = [stopwatch.launch(binding) for _ in range(3)]
            stopwatch.results.clear()
            if not (times := _far_slower(new, repeated, HOST_NEW_INPUTS_MARGIN_US)):
                return
        # It may be run again, or a later variant may share its memory of answers.
        self._first = None
        _remembered.add(self._digest())
        raise Fault(
            "it remembers its answers: it is far faster on the same inputs again than on new ones, "
            f"{times}. Move work that may be kept into `prepare`"
        )

    def _draw(self) -> DeviceInputs:
        """Float scalars stay as they were, because a new one may make a variant compile again."""
        case = self._timed.case
        drawn = case.another_draw(secrets.randbits(60))
        drawn.inputs |= {k: v for k, v in case.inputs.items() if isinstance(v, FLOAT_SCALARS)}
        return DeviceInputs(self._timed.device, drawn)


def have_same_settings(binding: Binding, other: Binding) -> bool:
    """Whether two draws agree in their scalars, floats aside. If not, first calls may be slow."""
    ours, theirs = (
        {k: v for k, v in each.scalars.items() if not isinstance(v, FLOAT_SCALARS)}
        for each in (binding, other)
    )
    return repr(ours) == repr(theirs)


def _some_bytes(array: Array) -> bytes:
    corner = array[tuple(slice(SAMPLED_PER_AXIS) for _ in array.shape)]
    return arrays.to_numpy(corner).tobytes()
