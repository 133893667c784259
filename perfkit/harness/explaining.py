"""The pass after a sweep's timing: one child traces each variant, and another runs under ncu."""

import contextlib
import dataclasses
import functools
import itertools
import linecache
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from perfkit import driver
from perfkit.device.base import Device
from perfkit.harness import counting, isolation, profiled_launches
from perfkit.harness.counting import Counting, Plan, Results
from perfkit.harness.profiled_launches import Row
from perfkit.harness.profiler_children import NO_TIME, ProfilerChildren
from perfkit.harness.recorder import Recorder
from perfkit.profile import names, ncu
from perfkit.runs.entries import Entry, entries_of
from perfkit.runs.records import Record, SourceLine, TracedLaunch
from perfkit.spec import Explain, Options, Problem, Shape, Variant, shape_text, with_defaults

WAITING = "its kernels may wait for each other, and ncu runs them one at a time"
DIFFERENT = "in the child process it launched other kernels than were timed, as autotuners may"


class Explaining:
    """Make it before the variants have run, while they can still be sent to a child."""

    def __init__(
        self, problem: Problem, variants: Sequence[Variant], options: Options, device: Device
    ) -> None:
        self._problem = problem
        self._options = options
        self._settings = options.explain or Explain(variants=[])
        self._variants = {each.name: each for each in variants if self._settings.names(each.name)}
        self._refused: dict[str, str] = {}
        for name, variant in self._variants.items():
            if device.card.kind != "gpu":
                self._refused[name] = "only a GPU's kernels can be explained"
            elif reason := isolation.why_unsendable(problem, variant):
                self._refused[name] = f"it cannot be sent to a child process: {reason}"
        sent = [each for name, each in self._variants.items() if name not in self._refused]
        if sent and not options.devices and (card := driver.ordinal()):
            options = dataclasses.replace(options, devices=(card,) * problem.ranks)
        self._packed = isolation.pack(problem, sent, options) if sent else b""
        self._deadline = math.inf

    def run(self, recorder: Recorder, shapes: Sequence[Shape]) -> None:
        """Explains the timed rows of the sweep that `recorder` has just taken."""
        if not self._variants:
            return
        self._emit = recorder.emit
        self._deadline = time.monotonic() + self._settings.budget_s
        entries = {entry.text: entry for entry in entries_of(recorder.last_sweep(), 0)}
        given = {shape_text(shape): shape for shape in shapes}
        rows = []
        for entry in entries.values():
            shape = given[entry.text]
            if not self._settings.covers(with_defaults(self._problem, shape)):
                continue
            for name in self._variants:
                if any(entry.timed(name, mode) for mode in entry.modes):
                    row = Row(entry.text, name, shape, "launched" in entry.gates[name])
                    if name in self._refused:
                        self._give_up([row], self._refused[name])
                    else:
                        rows.append(row)
        if not rows:
            return
        program = ncu.find() if self._settings.counters else None
        if program is None or self._problem.ranks > 1:
            traces = self._trace(rows, entries)
            if self._settings.counters:
                self._lacks_counters(list(traces), WAITING if program else ncu.INSTALL)
            return
        counter = Counting(program, self._packed, self._problem.name, self._options, self._deadline)
        with counter.started() as count:
            self._count(self._trace(rows, entries), counter, count)

    def _record(self, row: Row, kind: str, **fields: object) -> None:
        key = {"problem": self._problem.name, "shape": row.text, "variant": row.variant}
        self._emit(cast(Record, {"record": kind, **key, **fields}))

    def _give_up(self, rows: Sequence[Row], reason: str) -> None:
        for row in rows:
            self._record(row, "unexplained", reason=reason)

    def _lacks_counters(self, rows: Sequence[Row], reason: str) -> None:
        self._give_up(rows, f"there are no counters, since {reason}")

    def _trace(
        self, rows: list[Row], entries: Mapping[str, Entry]
    ) -> dict[Row, list[TracedLaunch]]:
        traces = {}
        results = traced(self._packed, rows, self._options.timeout, self._deadline)
        for row, launches in results.items():
            if isinstance(launches, str):
                self._give_up([row], f"it was not traced: {launches}")
                continue
            timed = entries[row.text].gates[row.variant].get("launched")
            if timed and not _adopt_local_memory(launches, timed):
                self._give_up([row], DIFFERENT)
            traces[row] = launches
            # A symbol can take kilobytes, and only ncu needs it.
            kept = [{k: v for k, v in each.items() if k != "symbol"} for each in launches]
            self._record(row, "trace", in_graph=row.in_graph, launches=kept)
        return traces

    def _count(
        self,
        traces: Mapping[Row, list[TracedLaunch]],
        counter: Counting,
        count: Callable[[Plan], Results],
    ) -> None:
        together = {}
        apart = {}
        for row, launches in traces.items():
            kernels = [each for each in launches if "symbol" in each]
            if _overlap(kernels) and not self._variants[row.variant].pdl:
                self._lacks_counters([row], WAITING)
            elif 0 < len(kernels) <= counting.MAX_LAUNCHES:
                together[row] = [each["symbol"] for each in kernels]
            elif any(each["us"] > counting.SHORT_US for each in kernels):
                apart[row] = kernels
            else:
                self._lacks_counters([row], "its kernels are too short for them to say much")
        results = count(together)
        for row, kernels in apart.items():
            is_forbidden = ncu.PERMIT in results.values()
            results |= {row: ncu.PERMIT} if is_forbidden else counter.of_many_launches(row, kernels)
        for row, result in results.items():
            if isinstance(result, str):
                self._lacks_counters([row], result)
                continue
            for launch, at in zip(result, counting.places(traces[row], result), strict=True):
                self._record_counters(row, launch, at)
            for name in counter.unknown:
                self._give_up([row], f"ncu has no metric {name} here; see ncu --query-metrics")

    def _record_counters(self, row: Row, launch: Mapping[str, Any], at: int) -> None:
        values = launch["metrics"].items()
        self._record(
            row,
            "counters",
            kernel=names.readable(launch["symbol"]),
            launch=at,
            metrics={k: float(f"{v:.5g}") if isinstance(v, float) else v for k, v in values},
            lines={name: self._line(row, **place) for name, place in launch["lines"].items()},
        )

    def _line(self, row: Row, file: str, line: int) -> SourceLine:
        """A notebook's cell and CUDA C++ that was given as text have no file's name."""
        text = getattr(self._variants[row.variant].fn, "text", None)
        if isinstance(text, str) and Path(file).name == "source.cu":
            return SourceLine(
                file="", line=line, code="".join(text.split("\n")[line - 1 : line]).strip()
            )
        name = "" if "ipykernel_" in file or file.startswith("<") else Path(file).name
        return SourceLine(file=name, line=line, code=linecache.getline(file, line).strip())


def traced(
    sweep: bytes, rows: list[Row], timeout: float, deadline: float
) -> dict[Row, list[TracedLaunch] | str]:
    """Each row's launches, or why it has none. A variant that ends its child costs no other."""
    results: dict[Row, list[TracedLaunch] | str] = {}
    tracers = ProfilerChildren(timeout, deadline)
    while rows:
        outcome = tracers.run(functools.partial(profiled_launches.trace, sweep, rows))
        results |= {rows[at]: result for at, result in outcome.items}
        if unfinished := rows[len(outcome.items) :]:
            # A child that returns early has passed its deadline.
            results[unfinished[0]] = tracers.why_stopped(outcome) or NO_TIME
        rows = unfinished[1:]
        if rows and (reason := tracers.why_no_restart(outcome)):
            return results | dict.fromkeys(rows, reason)
    return results


def _adopt_local_memory(launches: list[TracedLaunch], timed: Sequence[Any]) -> bool:
    """Takes the local memory from what the gate saw, and says whether the kernels are the same."""
    local_bytes = {(each["blocks"], each["threads"], each["registers"]): each for each in timed}
    same = True
    for launch in (each for each in launches if "symbol" in each):
        key = math.prod(launch["grid"]), math.prod(launch["block"]), launch["registers"]
        same = same and any(key[:2] == other[:2] for other in local_bytes)
        with contextlib.suppress(KeyError):
            launch["spill_bytes"] = local_bytes[key]["local_bytes"] or 0
    return same


def _overlap(kernels: Sequence[TracedLaunch]) -> bool:
    return any(
        first["stream"] != second["stream"] and second["start_us"] < first["start_us"] + first["us"]
        for first, second in itertools.pairwise(kernels)
    )
