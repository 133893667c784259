"""What the children of the explaining pass do: launch each variant, traced or under ncu."""

import contextlib
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from perfkit.errors import describe
from perfkit.harness import compiling, isolation
from perfkit.harness.case_log import THE_PROBLEM
from perfkit.harness.check.binding import Binding, SingleLaunch
from perfkit.harness.check.case import Case
from perfkit.harness.check.staging import LOADED, Buffers, DeviceInputs
from perfkit.harness.children import POLL_S, Channel
from perfkit.profile.tracing import Tracer
from perfkit.runs.records import TracedLaunch
from perfkit.spec import Shape

# Of this many traces, the one of the median length is kept.
TRACES = 5


@dataclass(frozen=True)
class Row:
    """A variant at a shape. `in_graph` says that it was timed in a CUDA graph."""

    text: str
    variant: str
    shape: Shape = field(compare=False)
    in_graph: bool


class Ready:
    """A variant that has been launched once, and so is compiled. `reset` restores its inputs."""

    def __init__(self, row: Row, binding: Binding, cold: bool) -> None:
        self.row = row
        self.binding = binding
        self.device = binding.device
        self._cold = cold
        self._buffers = Buffers(self.device, 1)
        binding.load_all(self._buffers)
        self.launch = SingleLaunch(binding, self._buffers)
        self.device.time_host(self.launch)

    def reset(self) -> None:
        self.device.copy(self.binding.loads(self._buffers, 1, *LOADED))
        if self._cold and self.device.clocks:
            self.device.clocks.l2_flush()()
        self.device.synchronize()


def trace(sweep: bytes, rows: Sequence[Row], deadline: float, channel: Channel) -> None:
    """Sends each row's place with its launches, or with the reason that it has none."""
    tracers: list[Tracer] = []

    def traced(ready: Ready) -> list[TracedLaunch]:
        tracers[:] = tracers or [Tracer()]
        clocks = ready.device.clocks
        with contextlib.ExitStack() as stack:
            work: Callable[[], object] = ready.launch
            if clocks and ready.row.in_graph:
                graph = clocks.capture(ready.launch, ready.binding.variant.library)
                work = stack.enter_context(contextlib.closing(graph))
                # The result lies in the graph's pool, so it must be dropped first.
                stack.callback(setattr, ready.launch, "result", None)
            traces = []
            for _ in range(TRACES):
                ready.reset()
                traces.append(tracers[0].trace(work))
        traces.sort(key=lambda own: max((x["start_us"] + x["us"] for x in own), default=0))
        return traces[TRACES // 2]

    _each_row(sweep, rows, deadline, channel, traced)


def profile(sweep: bytes, plan: Path, deadline: float, channel: Channel) -> None:
    """Launches each row once for ncu. Sends its place with "", or with the reason for a failure.

    It starts up beside the tracing child, and then waits for the file `plan` to name its rows.
    """
    from perfkit.lang import numba_internals

    def planned() -> Iterator[Row]:
        while not plan.exists() and time.time() < deadline:
            time.sleep(POLL_S)
        yield from rows_now()

    def rows_now() -> list[Row]:
        return pickle.loads(plan.read_bytes()) if plan.exists() else []

    def profiled(ready: Ready) -> str:
        if not rows_now():  # The parent empties the plan when it is interrupted.
            raise SystemExit
        ready.reset()
        with ready.device.profiled():
            ready.launch()
        return ""

    numba_internals.with_line_tables()
    _each_row(sweep, planned(), deadline, channel, profiled)


def _each_row(
    sweep: bytes,
    planned: Iterable[Row],
    deadline: float,
    channel: Channel,
    visit: Callable[[Ready], object],
) -> None:
    """`deadline` is by the wall clock, which a parent and its child share."""
    with isolation.unpacked(sweep) as (device, problem, variants, options):
        by_name = {each.name: each for each in variants}
        rows = list(planned)
        inputs = None
        for at, row in enumerate(rows):
            if time.time() > deadline:
                return
            if inputs is None or inputs.case.text != row.text:
                channel.announce(THE_PROBLEM)
                inputs = None  # This frees the last shape's arrays first.
                inputs = DeviceInputs(device, Case(problem, row.shape, options.seed, kind="gpu"))
                _ = inputs.case.outputs
                own = [by_name[each.variant] for each in rows if each.text == row.text]
                needed = compiling.needed_kernels(own, [inputs.case.keys], device)
                compiling.compile_and_load(needed, device, shows_progress=False)
            variant = by_name[row.variant]
            channel.announce(variant.name)
            try:
                with device.using(variant.library):
                    result = visit(Ready(row, Binding(inputs, variant), "cold" in options.modes))
            except Exception as error:
                device.synchronize()  # This ends the child if the context is ruined.
                result = describe(error)
            channel.send((at, result))
