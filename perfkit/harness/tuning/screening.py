"""Times configurations roughly, and without judging them, so that clear losers can be dropped."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from perfkit.device.base import Device
from perfkit.driver import CaptureError, Graph
from perfkit.errors import UnsupportedError
from perfkit.harness import children, compiling, isolation
from perfkit.harness.case_log import Announce
from perfkit.harness.check.binding import Binding, SingleLaunch
from perfkit.harness.check.case import Case
from perfkit.harness.check.staging import Buffers, DeviceInputs
from perfkit.harness.devices import why_skipped
from perfkit.harness.exceptions import explained, lacking_resource
from perfkit.harness.timing.rotation import Rotation, cold_copies, fitting_launches
from perfkit.harness.tuning.ahead import compile_ahead
from perfkit.spec import GPU_MODES, Options, Shape, Variant

LAUNCHES = 16
SAMPLE_US = 1000
# A configuration takes its first sample, and more only if that is within this factor of the best.
CONTENDING = 1.5
SAMPLES = 3
# The leaders are then timed again, in turns.
LEADERS = 24
LEADER_ROUNDS = 7


class Result(NamedTuple):
    """A configuration's rough time in µs, or why it has none. One that `crashed` has failed."""

    name: str
    us: float | None
    reason: str = ""
    crashed: bool = False


class _Timer:
    """One configuration, ready to be sampled much as the first of the sweep's modes would."""

    def __init__(self, binding: Binding, buffers: Buffers, options: Options) -> None:
        self._binding = binding
        self._device = device = binding.device
        self._cold = "cold" in options.modes
        self._graph: Graph | None = None
        with device.using(binding.variant.library):
            binding.load_all(buffers, buffers.copies)
            self._rotation = Rotation(binding, buffers, buffers.copies, LAUNCHES)
            self._launches = 1
            device.time_host(self._launch)  # This compiles it, if nothing has yet.
            fitting = fitting_launches(SAMPLE_US, device.time_host(self._launch))
            self._launches = min(fitting, LAUNCHES)
            if device.clocks and set(options.modes) & set(GPU_MODES):
                with contextlib.suppress(CaptureError):
                    self._graph = device.clocks.capture(self._launch, binding.variant.library)
                    self._graph()

    def _launch(self) -> None:
        try:
            self._rotation.launch(self._launches)
        finally:  # Nothing judges the results, and many configurations may be ready at once.
            results = self._rotation.results
            results[:] = [None] * len(results)

    def sample(self) -> float:
        clocks = self._device.clocks
        if self._graph is None or clocks is None:
            with self._device.using(self._binding.variant.library):
                return self._device.time_host(self._launch) / self._launches
        if self._cold:
            clocks.l2_flush()()
        clocks.pause()
        return clocks.time_events(self._graph) / self._launches

    def close(self) -> None:
        if self._graph is not None:
            self._graph.close()


class Screen:
    """Screens configurations at one case, in this process."""

    def __init__(
        self, device: Device, case: Case, options: Options, announce: Announce = lambda name: None
    ) -> None:
        self._device = device
        self._options = options
        self._announce = announce
        self._inputs = DeviceInputs(device, case)
        self._best = math.inf
        _ = case.outputs  # This runs the reference, whose errors are no configuration's.
        copies = 1
        if device.clocks and "cold" in options.modes:
            room = max(device.free_bytes() // (8 * case.input_bytes + 1), 1)
            copies = min(cold_copies(device, case.bytes), LAUNCHES, room)
        self._buffers = Buffers(device, copies)

    def first_times(self, variants: Sequence[Variant], deadline: float) -> Iterator[Result]:
        """It stops at the deadline, by `time.time`, if any configuration has a time by then."""
        device = self._device
        keys = self._inputs.case.keys
        reasons = {each.name: why_skipped(each, keys, device) for each in variants}
        runnable = [each for each in variants if not reasons[each.name]]
        if device.card.kind == "gpu":
            self._compile(runnable, keys)
        for variant in variants:
            if time.time() > deadline and self._best < math.inf:
                return
            if reason := reasons[variant.name]:
                yield Result(variant.name, None, reason)
                continue
            self._announce(variant.name)
            yield self._first_time(variant)
            self._announce(None)

    def _compile(self, variants: Sequence[Variant], keys: Shape) -> None:
        needed: dict[str, Sequence[Any]] = {}
        for variant in variants:
            with contextlib.suppress(Exception):  # Timing it will raise this again.
                needed |= compiling.needed_kernels([variant], [keys], self._device)
        compiling.compile_and_load(needed, self._device, shows_progress=False)
        others = [each for each in variants if not each.kernels]
        compile_ahead(self._device, [functools.partial(self._launch, each) for each in others])

    def _launch(self, variant: Variant) -> None:
        self._announce(variant.name)
        try:
            with self._device.using(variant.library):
                binding = Binding(self._inputs, variant)
                binding.load_all(self._buffers)
                self._device.time_host(SingleLaunch(binding, self._buffers))
        except Exception:  # Timing it will raise this again, and report it.
            self._device.synchronize()  # This raises if the kernel has ruined the context.
        finally:
            self._announce(None)

    def _timer(self, variant: Variant) -> contextlib.AbstractContextManager[_Timer]:
        binding = Binding(self._inputs, variant)
        return contextlib.closing(_Timer(binding, self._buffers, self._options))

    def _first_time(self, variant: Variant) -> Result:
        try:
            with self._timer(variant) as timer:
                us = timer.sample()
                if us < CONTENDING * self._best or self._device.clocks is None:
                    us = min(us, *(timer.sample() for _ in range(SAMPLES - 1)))
        except (Exception, SystemExit) as error:
            self._device.synchronize()  # This raises if the kernel has ruined the context.
            own_words = str(error) if isinstance(error, UnsupportedError) else None
            reason = own_words or lacking_resource(error) or f"it raised {explained(error)}"
            return Result(variant.name, None, reason)
        self._best = min(self._best, us)
        return Result(variant.name, us)

    def second_times(self, variants: Sequence[Variant]) -> Iterator[Result]:
        """One that raises now keeps its first time, and meets the gate if it is a finalist."""
        samples: dict[str, list[float]] = {}
        timers: dict[str, _Timer] = {}
        with contextlib.ExitStack() as stack:
            for variant in list(variants) * LEADER_ROUNDS:
                self._announce(variant.name)
                with contextlib.suppress(Exception):
                    if variant.name not in timers:
                        timers[variant.name] = stack.enter_context(self._timer(variant))
                    us = timers[variant.name].sample()
                    samples.setdefault(variant.name, []).append(us)
            self._announce(None)
        self._device.synchronize()
        return (Result(name, statistics.median(own)) for name, own in samples.items())


class IsolatedScreen:
    """Has the methods of `Screen`, but runs the configurations only in child processes."""

    def __init__(
        self, pack: Callable[[Sequence[Variant]], bytes], shape: Shape, timeout: float
    ) -> None:
        self._pack = pack
        self._shape = shape
        self._timeout = timeout

    def first_times(self, variants: Sequence[Variant], deadline: float) -> Iterator[Result]:
        while variants:
            task = functools.partial(_in_child, self._pack(variants), self._shape, deadline)
            results: list[Result] = []
            try:
                outcome = children.run(task, self._timeout, items=results)
            except KeyboardInterrupt:
                yield from results
                raise
            yield from results
            if (death := isolation.death_of(outcome)) is None:
                return
            yield Result(death.variant, None, death.reason, crashed=True)
            done = {death.variant, *(each.name for each in results)}
            variants = [each for each in variants if each.name not in done]

    def second_times(self, variants: Sequence[Variant]) -> Iterator[Result]:
        task = functools.partial(_in_child, self._pack(variants), self._shape, None)
        return iter(children.run(task, self._timeout).items)


def _in_child(
    sweep: bytes, shape: Shape, deadline: float | None, channel: children.Channel
) -> None:
    with isolation.unpacked(sweep) as (device, problem, variants, options):
        case = Case(problem, shape, options.seed, kind=options.device)
        screen = Screen(device, case, options, channel.announce)
        if deadline is None:
            results = screen.second_times(variants)
        else:
            results = screen.first_times(variants, deadline)
        for result in results:
            channel.send(result)


def leaders(times: Mapping[str, float]) -> list[str]:
    ranked = sorted(times, key=times.__getitem__)[:LEADERS]
    return [name for name in ranked if times[name] < CONTENDING * times[ranked[0]]]
