"""The gate that every variant passes, at every shape, before it may be timed."""

import threading
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from perfkit.harness.binding import WRITTEN, Binding
from perfkit.harness.judge import Fault, differing
from perfkit.harness.staging import Buffers, Staged
from perfkit.harness.variant import Variant

if TYPE_CHECKING:
    from perfkit.device.gpu import Gpu

LOADED = ("input", *WRITTEN)
ELSEWHERE = "it leaves work running on another stream, or skips work while it is captured"
# A variant must be far slower on this many new draws in a row before it counts as remembering.
LOOKUP_DRAWS = 5
REMEDY = "Launch on the stream that it is given, or fork from that stream and join it again"


@dataclass
class Entrant:
    """A variant that has passed. `clock` is the best that can time it: graph, held or host."""

    binding: Binding
    host_us: float
    figures: dict[str, Any] = field(default_factory=dict)
    clock: str = "host"
    device_us: float = 0.0

    @property
    def name(self) -> str:
        return self.binding.variant.name

    def patience_s(self, launches: int) -> float:
        """How long the host may take to queue launches before it counts as waiting for the GPU."""
        return 0.05 + 4e-6 * launches * self.host_us


class Gate:
    """Two draws of a case go through the same buffers, which exposes a remembered answer."""

    def __init__(self, timed: Staged, other: Staged) -> None:
        self.timed, self.other, self.device = timed, other, timed.device
        self.buffers = Buffers(self.device, copies=1)
        self.first: tuple[str, Mapping[str, np.ndarray]] | None = None

    def admit(self, variant: Variant) -> Entrant:
        """Raises a Fault, or the variant's own exception, unless the variant is right."""
        threads = set(threading.enumerate())
        try:
            with self.device.using(variant.library):
                return self._admit(variant)
        except Fault as fault:
            started = [t for t in threading.enumerate() if t not in threads and not t.daemon]
            if not started or self.device.card.kind != "cpu":
                raise
            for thread in started:  # They must not write into the next variant's outputs.
                thread.join(1)
            reason = f"{fault}. It returned while a thread that it had started was still running"
            raise Fault(reason, fault.figures) from None

    def _admit(self, variant: Variant) -> Entrant:
        buffers = self.buffers
        before, binding = Binding(self.other, variant), Binding(self.timed, variant)
        self.device.copy(before.loads(buffers, 1, "scratch") + binding.loads(buffers, 1, "scratch"))
        _, first_result = self._launch(before)
        first_outputs = before.read(buffers, 0, first_result)
        first_figures = before.judge(first_outputs)
        before.accept(buffers, first_result)
        seen_us = self._warm_launch_us(before)
        host_us, result = self._launch(binding)
        outputs = binding.read(buffers, 0, result)
        try:
            figures = binding.judge(outputs)
        except Fault as fault:
            alike = all(first_outputs[name].shape == got.shape for name, got in outputs.items())
            stale = alike and not differing(outputs, first_outputs)[0]
            cause = (
                "it repeats its last answer after the inputs change" if stale else "on new inputs"
            )
            raise Fault(f"{cause}: {fault}", fault.figures) from None
        for worst in {"error_ratio", "max_error"} & set(figures):
            figures[worst] = max(figures[worst], first_figures[worst])
        if not binding.is_probe:
            self._compare_bits(binding, outputs, figures)

        binding.accept(buffers, result)
        earlier, later = before.results(first_result), binding.results(result)
        binding.kept = {name for name in later if later[name].address == earlier[name].address}
        before.kept = binding.kept
        # Their memory returns to a pool, where the next variant could find the answer in it.
        spoilers = before.spoilers(buffers, [first_result]) + binding.spoilers(buffers, [result])
        self.device.copy(spoilers)
        self.device.synchronize()

        self._launch_over_old_answer(before)
        if _far_slower(host_us, seen_us) and binding.scalars == before.scalars:
            self._rule_out_lookup(binding)

        entrant = Entrant(binding, host_us, figures)
        if self.device.card.kind == "gpu":
            self._find_clock(cast("Gpu", self.device), entrant, before)
        if self.first is None and not binding.is_probe:
            self.first = variant.name, outputs
        return entrant

    def _launch(self, binding: Binding) -> tuple[float, Any]:
        self.device.copy(binding.loads(self.buffers, 1, *LOADED))
        once = Once(binding, self.buffers)
        return self.device.time_host(once), once.result

    def _warm_launch_us(self, binding: Binding) -> float:
        """The first call after other work finds the host's caches cold, so this times a second."""
        self._launch(binding)
        return self._launch(binding)[0]

    def _launch_over_old_answer(self, binding: Binding) -> None:
        """A sample's later launches find an answer in the outputs, and must not rest on that."""
        self.device.copy(binding.loads(self.buffers, 1, "input", "inplace"))
        once = Once(binding, self.buffers)
        self.device.time_host(once)
        try:
            binding.verify(self.buffers, [once.result])
        except Fault as fault:
            cause = "on a later call, with the last answer still in its outputs"
            raise Fault(f"{cause}: {fault}", fault.figures) from None
        self.device.copy(binding.spoilers(self.buffers, [once.result]))
        self.device.synchronize()

    def _rule_out_lookup(self, seen: Binding) -> None:
        """One that looks its answer up by its inputs is always right. Only its time betrays it."""
        case = self.other.case
        for _ in range(LOOKUP_DRAWS):
            case = case.another_draw()
            binding = Binding(Staged(self.device, case), seen.variant)
            self._warm_launch_us(seen)
            new_us, seen_us = self._launch(binding)[0], self._launch(binding)[0]
            if not _far_slower(new_us, seen_us):
                return
        raise Fault(
            f"it remembers its answers: new inputs take it {new_us:,.0f} µs, and the same ones "
            f"again {seen_us:,.0f} µs. Move work that may be kept into `prepare`"
        )

    def _compare_bits(
        self, binding: Binding, outputs: Mapping[str, np.ndarray], figures: dict[str, Any]
    ) -> None:
        name, wanted = self.first or ("", outputs)
        figures["differing"], first = differing(outputs, wanted)
        if binding.case.problem.identical:
            binding.bits_wanted = wanted
            if count := figures["differing"]:
                reason = f"{count:,} elements differ in their bits from {name!r}, first at {first}"
                raise Fault(reason, figures)

    def _find_clock(self, gpu: "Gpu", entrant: Entrant, before: Binding) -> None:
        """Finds how a variant can be timed, and proves that this clock sees all of its work.

        The work is captured, or queued behind a hold, while the buffers have the other draw. Only
        then do the right inputs arrive, so work that ran anywhere else has the wrong answer.
        """
        from perfkit.device.graphs import CaptureError, UnjoinedError

        once = Once(entrant.binding, self.buffers)
        gpu.copy(before.loads(self.buffers, 1, *LOADED))
        try:
            try:
                self._try_graph(gpu, entrant, once)
            except UnjoinedError:
                raise Fault("it forks a stream and never joins it") from None
            except CaptureError:
                self._try_holding(gpu, entrant, once)
        except Fault as fault:
            # If it waits for that work itself, it is honest, and the host's clock is fair to it.
            if not gpu.is_awaited(once, entrant.patience_s(1)):
                raise Fault(f"{ELSEWHERE}: {fault}. {REMEDY}", fault.figures) from None

    def _try_graph(self, gpu: "Gpu", entrant: Entrant, once: "Once") -> None:
        binding, buffers = entrant.binding, self.buffers
        with closing(gpu.capture(once, binding.variant.library)) as graph:
            try:
                gpu.synchronize()
                if not graph.nodes:
                    raise Fault("a capture of it holds no work")
                gpu.copy(binding.loads(buffers, 1, *LOADED))
                gpu.copy(binding.spoilers(buffers, [once.result]))
                graph()
                binding.verify(buffers, [once.result])
                graph()
                entrant.clock, entrant.device_us = "graph", gpu.time_events(graph)
                entrant.figures["launched"] = graph.kernels()
            finally:
                once.result = None  # It lies in the graph's pool.

    def _try_holding(self, gpu: "Gpu", entrant: Entrant, once: "Once") -> None:
        load = entrant.binding.loads(self.buffers, 1, *LOADED)
        linger_s = 1e-3 + min(2e-6 * entrant.host_us, 1)
        try:
            us = gpu.time_held(lambda: gpu.copy(load), once, entrant.patience_s(1), linger_s)
        except TimeoutError:
            return
        entrant.binding.verify(self.buffers, [once.result])
        entrant.clock, entrant.device_us = "held", us


def _far_slower(us: float, than_us: float) -> bool:
    return us > 2 * than_us + 30


class Once:
    """A single launch across all ranks, which keeps what the variant returns."""

    def __init__(self, binding: Binding, buffers: Buffers) -> None:
        self.binding, self.call = binding, binding.calls(buffers, 1)[0]
        self.result: Any = None

    def __call__(self) -> None:
        with self.binding.device.forked(self.binding.case.problem.ranks):
            self.result = self.call()
