"""Runs variants under Nsight Compute, and gives each of their launches its counters."""

import functools
import itertools
import pickle
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from perfkit import files
from perfkit.errors import Error
from perfkit.harness import children, profiled_launches
from perfkit.harness.profiled_launches import Row
from perfkit.harness.profiler_children import NO_TIME, ProfilerChildren
from perfkit.profile import names, ncu
from perfkit.runs.records import TracedLaunch
from perfkit.spec import Explain, Options

# ncu takes over half a second for a launch. A variant with more launches than this gets an ncu of
# its own, which takes only the first ones of its costliest kernels.
MAX_LAUNCHES = 12
FIRST_LAUNCHES = 6
MAX_KERNELS = 4
# Counters say little of kernels that are as short as this.
SHORT_US = 4
# ncu launches a kernel many times, so a variant has this many times its usual limit.
REPLAY_FACTOR = 5
MISMATCH = "ncu saw other kernels than the trace did"
NO_REPORT = "ncu left no report"
# A row's result is its profiled launches, or the reason that there are none.
Results = dict[Row, list[dict[str, Any]] | str]
Plan = Mapping[Row, Sequence[str]]


class Counting:
    """The runs of ncu for one sweep. `unknown` collects the metrics that it has refused."""

    def __init__(
        self, program: Path, sweep: bytes, problem: str, options: Options, deadline: float
    ) -> None:
        self._program = program
        self._sweep = sweep
        self._problem = problem
        self._options = options
        self._settings = options.explain or Explain()
        self._children = ProfilerChildren(REPLAY_FACTOR * options.timeout, deadline)
        self.unknown: list[str] = []

    @contextmanager
    def started(self, symbols: Sequence[str] = ()) -> Iterator[Callable[[Plan], Results]]:
        """Starts ncu, whose start is slow. What it yields takes each row's symbols, and counts."""
        known = [each for each in self._settings.metrics if each not in self.unknown]
        metrics = [each for each in [*ncu.METRICS, *known] if each not in self.unknown]
        cold = "cold" in self._options.modes
        with tempfile.TemporaryDirectory(prefix="perfkit-") as name, ThreadPoolExecutor(1) as pool:
            report, plan_file = Path(name) / "report.ncu-rep", Path(name) / "plan"
            launcher = ncu.command(self._program, report, metrics, cold, symbols, FIRST_LAUNCHES)
            task = functools.partial(profiled_launches.profile, self._sweep, plan_file)
            child = pool.submit(self._children.run, task, launcher)

            def count(plan: Plan) -> Results:
                files.replace(plan_file, pickle.dumps(list(plan)))
                outcome = child.result()
                if (refused := ncu.unknown_metric(outcome.log)) in metrics:
                    self.unknown.append(str(refused))
                    with self.started(symbols) as again:
                        return again(plan)
                results = self._results(plan, outcome, report, known) if plan else {}
                if rest := {row: own for row, own in plan.items() if row not in results}:
                    if reason := self._children.why_no_restart(outcome):
                        return dict.fromkeys(rest, reason) | results
                    with self.started(symbols) as again:
                        results |= again(rest)
                return results

            try:
                yield count
            finally:  # The child ends when it finds this plan empty, or after its present row.
                files.replace(plan_file, pickle.dumps([]))

    def of_many_launches(self, row: Row, kernels: Sequence[TracedLaunch]) -> Results:
        if self._children.is_late:
            return {row: NO_TIME}
        symbols = costliest(kernels)
        with self.started(symbols) as count:
            return count({row: _first_launches(kernels, symbols)})

    def _results(
        self, plan: Plan, outcome: children.Outcome, report: Path, metrics: Sequence[str]
    ) -> Results:
        """The rows up to the first that went wrong. Those that it leaves out need another run."""
        failure = ncu.why_failed(outcome.log) or self._children.why_stopped(outcome) or NO_REPORT
        errors = dict(outcome.items)
        launches = None
        if report.exists():
            self._keep(report)
            try:
                launches = ncu.read(self._program, report, metrics)
            except (Error, subprocess.TimeoutExpired) as error:
                failure = str(error)
        results = attributed(plan, launches, errors, failure)
        if failure == ncu.PERMIT or not outcome.variant or not results:
            return dict.fromkeys(plan, failure) | results
        return results

    def _keep(self, report: Path) -> None:
        if self._settings.keep is not None:
            stem = re.sub(r"[^\w.-]", "_", self._problem)
            folder = Path(self._settings.keep).expanduser()
            paths = (folder / f"{stem}-{number}.ncu-rep" for number in itertools.count(1))
            files.replace(next(path for path in paths if not path.exists()), report.read_bytes())


def attributed(
    plan: Plan, launches: list[dict[str, Any]] | None, errors: Mapping[int, str], failure: str
) -> Results:
    """Gives each row its launches, as far as the first row that went wrong.

    A report has no mark between rows, so the trace says how many launches each has. `errors` has
    each row that the child finished, by its place, with "" if all was well.
    """
    results: Results = {}
    remaining = iter(launches or ())
    for at, (row, symbols) in enumerate(plan.items()):
        if reason := errors.get(at, failure):
            return results | {row: reason}
        if launches is not None:
            own = list(itertools.islice(remaining, len(symbols)))
            if Counter(names.stable(each["symbol"]) for each in own) != Counter(symbols):
                return results | {row: MISMATCH}
            results[row] = own
    return dict.fromkeys(plan, MISMATCH) if next(remaining, None) else results


def places(traced: Sequence[TracedLaunch], profiled: Sequence[Mapping[str, Any]]) -> list[int]:
    """Where each profiled launch stands in the trace. ncu takes a symbol's launches in order."""
    by_symbol: dict[str | None, list[int]] = {}
    for at, launch in enumerate(traced):
        by_symbol.setdefault(launch.get("symbol"), []).append(at)
    return [by_symbol[names.stable(each["symbol"])].pop(0) for each in profiled]


def costliest(kernels: Sequence[TracedLaunch]) -> list[str]:
    """The symbols of the costliest kernels, as many as occur among the first launches of them."""
    times: dict[str, float] = {}
    for each in kernels:
        times[each["symbol"]] = times.get(each["symbol"], 0) + each["us"]
    chosen = sorted(times, key=times.__getitem__, reverse=True)[:MAX_KERNELS]
    while set(chosen) != set(_first_launches(kernels, chosen)):
        chosen.pop()
    return chosen


def _first_launches(kernels: Sequence[TracedLaunch], symbols: Sequence[str]) -> list[str]:
    return [each["symbol"] for each in kernels if each["symbol"] in symbols][:FIRST_LAUNCHES]
