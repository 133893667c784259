"""Takes single samples: one variant, in one mode, by one clock, on one block's buffers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from perfkit.harness.binding import WRITTEN, Checks
from perfkit.harness.gate import Entrant
from perfkit.harness.judge import Fault
from perfkit.harness.staging import Buffers

if TYPE_CHECKING:
    from perfkit.device.gpu import Gpu

# A launch slower than this gains nothing from an untimed one ahead of it.
LEAD_IN_US = 10_000
HOLD_ATTEMPTS = 3


@dataclass(frozen=True, eq=False)
class Series:
    """A sample is `launches` launches, which rotate over `copies` sets of buffers."""

    entrant: Entrant
    mode: str
    clock: str
    launches: int
    copies: int = 1


class Sampler:
    """Every sample starts from sentinels and restored inputs, and is checked after it is timed."""

    def __init__(self, series: Series, buffers: Buffers) -> None:
        self.series, self.buffers = series, buffers
        self.binding = binding = series.entrant.binding
        self.device, self.library = binding.device, binding.variant.library
        self.gpu = cast("Gpu", self.device)
        self.graph: Any = None
        self.turn = 0
        # A result lives until its copy's next launch, so that results rotate as buffers do.
        self.results: list[Any] = [None] * series.copies
        self.resets = np.array(binding.loads(buffers, series.copies, *WRITTEN), np.int64)
        self.checks: dict[tuple[bool, int | None], Checks] = {}
        with self.device.using(self.library):
            calls = binding.calls(buffers, series.copies)
            self.schedule = [
                (i % len(calls), calls[i % len(calls)]) for i in range(series.launches)
            ]
            if series.clock == "graph":
                self._capture()

    def _capture(self) -> None:
        self.graph = self.gpu.capture(self.launch, self.library)
        try:
            if not self.graph.nodes:
                raise Fault("a capture of it holds no work")
            spoilers = self.binding.spoilers(self.buffers, self.results)
            self.resets = np.array(self.resets.tolist() + spoilers, np.int64)
            self.device.copy(self.resets)
            self.graph()  # A graph's first launch also uploads it.
            guards = self.binding.checks(self.buffers, self.results, values=False)
            self.binding.verify(self.buffers, self.results, 0, guards)
        except BaseException:
            self.close()
            raise

    def launch(self, count: int | None = None) -> None:
        results, ranks = self.results, self.binding.case.problem.ranks
        schedule = self.schedule if count is None else self.schedule[:count]
        if ranks == 1:  # Spares the host's clock the cost of a context manager.
            for copy, call in schedule:
                results[copy] = None
                results[copy] = call()
            return
        with self.device.forked(ranks):
            for copy, call in schedule:
                results[copy] = None
                results[copy] = call()

    def sample(self) -> float:
        """Microseconds a launch. Raises a Fault if the launches did not give the right answer."""
        series = self.series
        timer = {"graph": self._from_graph, "held": self._held, "host": self._on_host}[series.clock]
        with self.device.using(self.library):
            us = timer()
            # What an update in place gives after several launches has no reference.
            comparable = series.launches == series.copies or not self.binding.case.problem.inplace
            self._verify(comparable)
            if not comparable and self.turn == 1:
                self.device.copy(self.resets)
                self.launch(1)
                self._verify(values=True, copies=1)
        return us / series.launches

    def _verify(self, values: bool, copies: int | None = None) -> None:
        self.device.synchronize()
        key, results = (values, copies), self.results[:copies]
        # Outside a graph, each launch may put its result in a new place.
        if key not in self.checks or (self.binding.returned and self.graph is None):
            self.checks[key] = self.binding.checks(self.buffers, results, values)
        self.binding.verify(self.buffers, results, self.turn, self.checks[key])
        self.turn += 1

    def _from_graph(self) -> float:
        if self.series.mode == "cold":
            self.device.copy(self.resets)
            self.gpu.flusher()()
        else:
            self.graph()
            self.device.copy(self.resets)
        self.gpu.pause()
        return self.gpu.time_events(self.graph)

    def _held(self) -> float:
        cold = self.series.mode == "cold"
        flush = self.gpu.flusher() if cold else None

        def before() -> None:
            self.device.copy(self.resets)
            if flush:
                flush()

        patience_s = self.series.entrant.patience_s(self.series.launches)
        for _ in range(HOLD_ATTEMPTS):  # The host may merely have been slow.
            if not cold:
                self.launch(1)
            try:
                return self.gpu.time_held(before, self.launch, patience_s)
            except TimeoutError:
                continue
        raise WaitsOnHost

    def _on_host(self) -> float:
        if self.series.entrant.host_us < LEAD_IN_US:
            self.launch(1)
        self.device.copy(self.resets)
        return self.device.time_host(self.launch)

    def close(self) -> None:
        self.results.clear()
        if self.graph is not None:
            self.graph.close()


class WaitsOnHost(Exception):
    """A series of launches could not be queued ahead, though a single one could."""
