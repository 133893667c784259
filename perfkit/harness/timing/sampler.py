"""Takes single samples: of one variant, in one mode, by one clock, on one block's buffers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from perfkit.device.base import GpuClocks
from perfkit.driver import Graph
from perfkit.harness.check.clock_choice import queueing_timeout_s
from perfkit.harness.check.gate import CheckedVariant
from perfkit.harness.check.judge import Fault
from perfkit.harness.check.staging import RESTORED, Buffers
from perfkit.harness.check.verifier import Checks
from perfkit.harness.timing.kept_arrays import device_extent
from perfkit.harness.timing.rotation import Rotation
from perfkit.spec import Clock, Mode

# A launch that is slower than this gains nothing from an untimed one ahead of it.
LEAD_IN_US = 10_000
QUEUEING_ATTEMPTS = 3
LINE_BYTES = 128


class WaitsOnHost(Exception):
    """A series of launches could not be queued behind the blocking kernel, though one could."""


@dataclass(frozen=True, eq=False)
class Series:
    """The samples of one row. Each is `launches` launches, which rotate over `copies` buffers.

    in_graph: the launches are captured. On a GPU's clock, they otherwise wait in a held stream.
    kept: the arrays that the variant keeps on the card.
    """

    checked: CheckedVariant
    mode: Mode
    clock: Clock
    launches: int
    copies: int = 1
    in_graph: bool = False
    kept: Sequence[object] = ()


class Sampler:
    """Every sample starts from sentinels and restored inputs, and is checked after it is timed."""

    def __init__(self, series: Series, buffers: Buffers) -> None:
        self._series = series
        self._buffers = buffers
        self._verifier = series.checked.verifier
        self._binding = binding = series.checked.binding
        self._device = binding.device
        self._graph: Graph | None = None
        self._verified = 0
        self._resets = np.array(binding.loads(buffers, series.copies, *RESTORED), np.int64)
        self._checks: dict[tuple[bool, int | None], Checks] = {}
        with self._device.using(binding.variant.library):
            rotation = Rotation(binding, buffers, series.copies, series.launches)
            self._launch = rotation.launch
            self._results = rotation.results
            if series.in_graph:
                self._capture()
            elif binding.variant.library == "torch" and series.copies > 1:
                # `torch.compile` records its CUDA graphs anew for each address of a module's
                # weights. It waits for the card to do so, which it cannot while the stream is held.
                self._launch(series.copies)
                self._launch(series.copies)

    @property
    def _clocks(self) -> GpuClocks:
        assert self._device.clocks, "only a GPU's variants get a clock other than the host's"
        return self._device.clocks

    def _capture(self) -> None:
        self._graph = self._clocks.capture(self._launch, self._binding.variant.library)
        try:
            if not self._graph.nodes:
                raise Fault("a capture of it holds no work")
            fills = self._verifier.poison_fills(self._buffers, self._results)
            self._resets = np.array(self._resets.tolist() + fills, np.int64)
            self._device.copy(self._resets)
            self._graph()  # A graph's first launch also uploads it.
            guards = self._verifier.checks(self._buffers, self._results, values=False)
            self._verifier.verify(self._buffers, self._results, 0, guards)
            self._unpin_kept()
        except BaseException:
            self.close()
            raise

    def sample(self) -> float:
        """Returns the microseconds of one launch. It raises a Fault if the answer was wrong."""
        series = self._series
        with self._device.using(self._binding.variant.library):
            if self._graph:
                us = self._time_graph(self._graph)
            else:
                us = self._time_on_host() if series.clock == "host" else self._time_held()
            # After several updates in place, the values have no reference to be compared with.
            comparable = series.launches == series.copies or not self._verifier.accumulates
            self._verify(comparable)
            if not comparable and self._verified == 1:
                self._device.copy(self._resets)
                self._launch(1)
                self._verify(values=True, copies=1)
            self._unpin_kept()
        return us / series.launches

    def _unpin_kept(self) -> None:
        """A comparison removes `evict_last` from whole L2 lines, which would outlast the flush."""
        extents = filter(None, map(device_extent, self._series.kept))
        lines = [(start & -LINE_BYTES, nbytes + start % LINE_BYTES) for start, nbytes in extents]
        self._device.differences([(start, start, nbytes) for start, nbytes in lines])

    def _verify(self, values: bool, copies: int | None = None) -> None:
        self._device.synchronize()
        key = values, copies
        results = self._results[:copies]
        if self._graph is None and self._binding.returned:
            readable = [self._verifier.is_readable(each) for each in results]
            last = results[(self._series.launches - 1) % len(results)]
            results = [each if ok else last for each, ok in zip(results, readable, strict=True)]
        # Outside a graph, each launch may put its result in a new place.
        if key not in self._checks or (self._binding.returned and self._graph is None):
            self._checks[key] = self._verifier.checks(self._buffers, results, values)
        self._verifier.verify(self._buffers, results, self._verified, self._checks[key])
        self._verified += 1

    def _time_graph(self, graph: Graph) -> float:
        clocks = self._clocks
        if self._series.mode == "cold":
            self._device.copy(self._resets)
            clocks.l2_flush()()
        else:
            graph()
            self._device.copy(self._resets)
        clocks.pause()
        return clocks.time_events(graph)

    def _time_held(self) -> float:
        flush = self._clocks.l2_flush() if self._series.mode == "cold" else None

        def before() -> None:
            self._device.copy(self._resets)
            if flush:
                flush()

        timeout_s = queueing_timeout_s(self._series.checked.host_us, self._series.launches)
        for _ in range(QUEUEING_ATTEMPTS):  # The host may merely have been slow.
            if not flush:
                self._launch(1)
            try:
                return self._clocks.time_held(before, self._launch, timeout_s)
            except TimeoutError:
                continue
        raise WaitsOnHost

    def _time_on_host(self) -> float:
        if self._series.checked.host_us < LEAD_IN_US:
            self._launch(1)
        self._device.copy(self._resets)
        return self._device.time_host(self._launch)

    def close(self) -> None:
        self._results.clear()
        if self._graph is not None:
            self._graph.close()
