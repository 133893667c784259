"""The gate that every variant passes, at every shape, before it may be timed.

A launch's *result* is whatever the call returned, which may be None. Its *outputs* are the arrays
to be judged, read from that result or from the buffers that it was given.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from perfkit.harness.check import repeats
from perfkit.harness.check.binding import Binding, SingleLaunch
from perfkit.harness.check.clock_choice import choose_clock
from perfkit.harness.check.judge import Fault, Outputs, differing
from perfkit.harness.check.staging import READ, Buffers, DeviceInputs
from perfkit.harness.check.verifier import Verifier
from perfkit.runs.records import GateMetrics
from perfkit.spec import Clock, Variant


@dataclass
class CheckedVariant:
    """A variant that has passed the gate at one case.

    clock: the best clock that can time it.
    host_us, device_us: rough times of one launch, by the host's clock and by `clock`.
    """

    verifier: Verifier
    metrics: GateMetrics
    host_us: float
    clock: Clock = "host"
    device_us: float = 0.0

    @property
    def binding(self) -> Binding:
        return self.verifier.binding

    @property
    def name(self) -> str:
        return self.binding.variant.name


class Gate:
    """Checks variants at one case. docs/method.md lists the steps, and what each one catches.

    Two draws of the inputs go through the same buffers, which exposes a remembered answer. `timed`
    is the draw that is timed afterwards, and `other` serves only here. A probe, which does just a
    part of the work, takes the same steps, but its values are not judged.
    """

    def __init__(self, timed: DeviceInputs, other: DeviceInputs) -> None:
        self.device = timed.device
        self._timed = timed
        self._other = other
        self._new_draws = repeats.NewDraws(timed)
        # The gate needs one copy of each array. Only `cold` timing rotates over several.
        self._buffers = Buffers(self.device, copies=1)
        # This is the name of the first right variant, with its outputs.
        self._first: tuple[str, Outputs] | None = None

    def admit(self, variant: Variant, on_step: Callable[[], object]) -> CheckedVariant:
        """Raises a Fault, or the variant's own exception, unless the variant is right.

        `on_step` is called every few launches, to show that the variant has not hung.
        """
        threads = set(threading.enumerate())
        try:
            with self.device.using(variant.library):
                return self._admit(variant, on_step)
        except Fault as fault:
            started = [t for t in threading.enumerate() if t not in threads and not t.daemon]
            if not started or self.device.card.kind != "cpu":
                raise
            for thread in started:  # They must not write into the next variant's outputs.
                thread.join(1)
            reason = f"{fault}. It returned while a thread that it had started was still running"
            raise Fault(reason, fault.metrics) from None

    def _admit(self, variant: Variant, on_step: Callable[[], object]) -> CheckedVariant:
        buffers = self._buffers
        other = Verifier(Binding(self._other, variant))
        timed = Verifier(Binding(self._timed, variant))
        scratch = [each.binding.loads(buffers, 1, "scratch") for each in (other, timed)]
        self.device.copy(scratch[0] + scratch[1])
        stopwatch = repeats.Stopwatch(buffers)

        # 1. The first draw must be right. Triton's autotuner repeats its first call on the same
        # arguments, so if those are updated in place, that call does not count.
        if variant.library == "torch" and self._other.case.inplace:
            stopwatch.launch(other.binding)
        stopwatch.launch(other.binding)
        other_result = other.results(stopwatch.results.pop())
        other_outputs = other.read(buffers, 0, other_result)
        other_metrics = other.judge(other_outputs)
        other.accept(buffers, other_result, other_outputs)
        stopwatch.warm_up(other.binding)
        on_step()

        # 2. So must the second, at the same addresses.
        new = stopwatch.launch(timed.binding)
        result = timed.results(stopwatch.results.pop())
        outputs = timed.read(buffers, 0, result)
        metrics = _judge_new_draw(timed, outputs, other_outputs, other_metrics)
        if not timed.binding.is_probe:
            self._compare_bits(timed, outputs, metrics)
        timed.accept(buffers, result, outputs)

        # 3. A result at the same address both times lies in memory that the variant keeps. Any
        # other returns to a pool, where the next variant could find the answer, so it is
        # overwritten with sentinels ("poisoned").
        timed.kept = {name for name in result if result[name].address == other_result[name].address}
        other.kept = timed.kept
        fills = other.poison_fills(buffers, [other_result]) + timed.poison_fills(buffers, [result])
        self.device.copy(fills)
        self.device.synchronize()
        del result, other_result  # They may take gigabytes.

        # 4. It must neither rely on an earlier answer, nor save work by one.
        on_step()
        self._launch_over_old_answer(other)
        try:
            repeated = repeats.rule_out_skipping(stopwatch, timed, buffers)
        finally:
            _poison(timed, buffers, stopwatch.results)
        is_doubtful = self._new_draws.are_needed or repeats.seems_to_remember(new, repeated)
        can_draw = self._other is not self._timed
        if is_doubtful and can_draw and repeats.have_same_settings(timed.binding, other.binding):
            on_step()
            self._new_draws.rule_out_lookup(stopwatch, timed.binding)

        # 5. The best clock is one by which it is still right.
        on_step()
        host_us = max(new.host_us, repeated.host_us)
        checked = CheckedVariant(timed, metrics, host_us)
        if self.device.clocks:
            choice = choose_clock(self.device.clocks, timed, other.binding, buffers, host_us)
            checked.clock = choice.clock
            checked.device_us = choice.us
            if choice.clock == "graph":
                metrics["launched"] = choice.launched
        if self._first is None and not timed.binding.is_probe:
            self._first = variant.name, outputs
        return checked

    def _launch_over_old_answer(self, verifier: Verifier) -> None:
        """A sample's later launches find an answer in the outputs, and must not rely on it."""
        self.device.copy(verifier.binding.loads(self._buffers, 1, *READ))
        launch = SingleLaunch(verifier.binding, self._buffers)
        self.device.time_host(launch)
        try:
            verifier.verify(self._buffers, [launch.result])
        except Fault as fault:
            cause = "on a later call, with the last answer still in its outputs"
            raise Fault(f"{cause}: {fault}", fault.metrics) from None
        _poison(verifier, self._buffers, [launch.result])

    def _compare_bits(self, verifier: Verifier, outputs: Outputs, metrics: GateMetrics) -> None:
        """Counts the elements that differ from the first right variant's."""
        name, wanted = self._first or ("", outputs)
        count, first = differing(outputs, wanted)
        metrics["differing"] = count
        if verifier.binding.case.problem.identical:
            verifier.required_bits = wanted
            if count:
                reason = f"{count:,} elements differ in their bits from {name!r}, first at {first}"
                raise Fault(reason, metrics)


def _judge_new_draw(
    verifier: Verifier, outputs: Outputs, earlier: Outputs, earlier_metrics: GateMetrics
) -> GateMetrics:
    """Judges the second draw's outputs, and returns the worse errors of the two draws."""
    try:
        metrics = verifier.judge(outputs)
    except Fault as fault:
        alike = all(earlier[name].shape == got.shape for name, got in outputs.items())
        is_same = alike and not differing(outputs, earlier)[0]
        cause = "it repeats its last answer after the inputs change" if is_same else "on new inputs"
        raise Fault(f"{cause}: {fault}", fault.metrics) from None
    for key in ("error_ratio", "max_error"):
        if key in metrics:
            metrics[key] = max(metrics[key] or 0.0, earlier_metrics[key] or 0.0)
    if terms := earlier_metrics.get("hidden_terms"):
        metrics.setdefault("hidden_terms", terms)
    return metrics


def check_edge_case(inputs: DeviceInputs, checked: CheckedVariant, buffers: Buffers) -> None:
    """Launches a variant once. It raises a Fault unless the outputs are right."""
    device = inputs.device
    variant = checked.binding.variant
    with device.using(variant.library):
        verifier = Verifier(Binding(inputs, variant))
        verifier.kept = checked.verifier.kept
        verifier.binding.load_all(buffers)
        launch = SingleLaunch(verifier.binding, buffers)
        device.time_host(launch)
        outputs = verifier.read(buffers, 0, launch.result)
        _poison(verifier, buffers, [launch.result])
        verifier.judge(outputs)


def _poison(verifier: Verifier, buffers: Buffers, results: list[object]) -> None:
    """Overwrites results and drops them, so that no later launch finds an answer there."""
    verifier.binding.device.copy(verifier.poison_fills(buffers, results))
    verifier.binding.device.synchronize()
    results.clear()
