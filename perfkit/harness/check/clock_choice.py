"""Finds the best clock that can time a variant on a GPU, and proves that it sees all of the work.

The work is captured, or queued behind a blocking kernel, while the buffers hold another draw. The
right inputs arrive only afterwards, so work that ran anywhere else gives the wrong answer.
"""

from contextlib import closing
from typing import NamedTuple

from perfkit.device.base import GpuClocks
from perfkit.driver import CaptureError, UnjoinedError
from perfkit.harness.check.binding import Binding, SingleLaunch
from perfkit.harness.check.judge import Fault
from perfkit.harness.check.staging import LOADED, Buffers
from perfkit.harness.check.verifier import Verifier
from perfkit.spec import Clock, LaunchedKernel

ELSEWHERE = "it leaves work running on another stream, or skips work while it is captured"
REMEDY = "Launch on the stream that it is given, or fork from that stream and join it again"


class ClockChoice(NamedTuple):
    """The clock, one launch's time by it, and for a graph the kernels that it holds."""

    clock: Clock
    us: float
    launched: list[LaunchedKernel]


HOST_ONLY = ClockChoice("host", 0.0, [])


def queueing_timeout_s(host_us: float, launches: int) -> float:
    """How long the host may take to queue launches, before it counts as waiting for the GPU."""
    return 0.05 + 4e-6 * launches * host_us


def choose_clock(
    clocks: GpuClocks, verifier: Verifier, other_draw: Binding, buffers: Buffers, host_us: float
) -> ClockChoice:
    """Raises a Fault if the variant leaves work running that no clock would see."""
    launch = SingleLaunch(verifier.binding, buffers)
    other_draw.device.copy(other_draw.loads(buffers, 1, *LOADED))
    try:
        try:
            return _try_graph(clocks, verifier, buffers, launch)
        except UnjoinedError:
            raise Fault("it forks a stream and never joins it") from None
        except CaptureError:
            return _try_held(clocks, verifier, buffers, launch, host_us)
    except Fault as fault:
        # A variant that waits for that work itself is honest, and the host's clock is fair to it.
        if clocks.waits_for_card(launch, queueing_timeout_s(host_us, 1)):
            return HOST_ONLY
        raise Fault(f"{ELSEWHERE}: {fault}. {REMEDY}", fault.metrics) from None


def _try_graph(
    clocks: GpuClocks, verifier: Verifier, buffers: Buffers, launch: SingleLaunch
) -> ClockChoice:
    binding = verifier.binding
    with closing(clocks.capture(launch, binding.variant.library)) as graph:
        try:
            binding.device.synchronize()
            if not graph.nodes:
                raise Fault("a capture of it holds no work")
            binding.device.copy(binding.loads(buffers, 1, *LOADED))
            binding.device.copy(verifier.poison_fills(buffers, [launch.result]))
            graph()
            verifier.verify(buffers, [launch.result])
            graph()
            return ClockChoice("graph", clocks.time_events(graph), graph.kernels())
        finally:
            launch.result = None  # The result lies in the graph's memory pool, which is to go.


def _try_held(
    clocks: GpuClocks, verifier: Verifier, buffers: Buffers, launch: SingleLaunch, host_us: float
) -> ClockChoice:
    device = verifier.binding.device
    loads = verifier.binding.loads(buffers, 1, *LOADED)
    # This delay gives work on another stream the time to finish on the wrong inputs.
    delay_s = 1e-3 + min(2e-6 * host_us, 1)
    timeout_s = queueing_timeout_s(host_us, 1)
    try:
        us = clocks.time_held(lambda: device.copy(loads), launch, timeout_s, delay_s)
    except TimeoutError:
        return HOST_ONLY
    verifier.verify(buffers, [launch.result])
    return ClockChoice("held", us, [])
