"""`tune`, and the sweep that it runs."""

import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from perfkit.device.base import Device
from perfkit.errors import DeviceError, UsageError, require
from perfkit.fingerprint import Trace, trace
from perfkit.harness import identity
from perfkit.harness.compare import check_options, run_of
from perfkit.harness.explaining import Explaining
from perfkit.harness.preflight import preflight
from perfkit.harness.recorder import Recorder
from perfkit.harness.sweep import LOST, Sweep
from perfkit.harness.tuning.search import Search
from perfkit.harness.tuning.space import MAX_CONFIGURATIONS, MAX_DRAWS, MAX_WITHOUT_BUDGET, Space
from perfkit.report.run import Run
from perfkit.runs.data import RunData
from perfkit.runs.records import SweepRecord
from perfkit.spec import Options, Problem, Shape, Variant, with_defaults
from perfkit.spec.options import is_seconds
from perfkit.spec.variant import configured


def tune(
    problem: Problem,
    variant: Callable[..., Any],
    space: Mapping[str, Iterable[object]],
    shapes: Iterable[Mapping[str, object]] | None = None,
    *,
    constraint: Callable[..., bool] | None = None,
    budget_s: float | None = None,
    save: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Run:
    """Finds a variant's fastest configuration at each shape. `run.best()` gives the winners.

    space: a list of values for each parameter, which reach the variant as `grid`'s do.
    constraint: names parameters or shape keys, and gives False for what is not to be tried.
    budget_s: about how long it may take. It then tries the configurations in a random order.
    options: those of `compare`.
    """
    check_options(options)
    sweep = Sweep.checked(problem, variant, shapes, Options.checked(**options)).check_explained()
    return run_of(Tuning.of(sweep, space, constraint, budget_s), save)


@dataclass(frozen=True)
class Tuning(Sweep):
    """A sweep whose `variants` are the configurations of `base` that the screening has reached."""

    base: Variant
    space: Space
    budget_s: float | None

    @classmethod
    def of(cls, sweep: Sweep, values: object, constraint: object, budget_s: Any) -> "Tuning":
        require(len(sweep.variants) == 1, "tune takes one variant, and a space of its parameters.")
        usable = budget_s is None or is_seconds(budget_s)
        require(usable, f"budget_s must be a number of seconds, not {budget_s!r}.")
        space = Space.checked(values, constraint)
        too_many = f"The space has {space.size:,} configurations. Pass budget_s= to sample it."
        require(bool(budget_s) or space.size <= MAX_WITHOUT_BUDGET, too_many)
        tuning = cls(**vars(sweep), base=sweep.variants[0], space=space, budget_s=budget_s)
        first = next(tuning._configurations(time.time() if budget_s else math.inf), None)
        if first is None:
            sampled = f" of {MAX_DRAWS:,} random ones. Narrow the space"
            among = sampled if space.size > MAX_DRAWS else ""
            raise UsageError(f"The constraint allows no configuration{among}.")
        if not budget_s:
            allowed = space.configurations(tuning._keys, 0, math.inf)
            excess = itertools.islice(allowed, MAX_CONFIGURATIONS, None)
            require(next(excess, None) is None, too_many)
        return replace(tuning, variants=[first])

    @property
    def _keys(self) -> list[Shape]:
        return [with_defaults(self.problem, shape) for shape in self.shapes]

    def _configurations(self, deadline: float) -> Iterator[Variant]:
        allowed = self.space.configurations(self._keys, self.options.seed, deadline)
        for chosen in itertools.islice(allowed, MAX_CONFIGURATIONS):
            yield configured(self.base, chosen)

    @functools.cached_property
    def _shared_fingerprint(self) -> Trace:
        own = identity.fingerprint_of(self.problem, self.base)
        whole = trace(own.digest, self.space.values, self.space.constraint, self.budget_s)
        return replace(own, digest=whole.digest, opaque=(*own.opaque, *whole.opaque))

    def _fingerprint(self, variant: Variant) -> Trace:
        return self._shared_fingerprint

    def declaration(self) -> SweepRecord:
        return super().declaration() | {"space": self.space.size}

    def as_recorded(self, recording: RunData) -> "Tuning":
        """With the configurations that a recording has, since only measuring can choose them."""
        sweeps = [entry.sweep for entry in recording.entries if entry.sweep.get("space")]
        own = [
            each["variants"]
            for each in sweeps
            if each["problem"] == self.problem.name
            and each["variants"][0]["name"].startswith(f"{self.base.name}(")
        ]
        digest = self._shared_fingerprint.digest
        fitting = [each for each in own if each[0]["fingerprint"] == digest] or own
        recorded = [replace(self.base, name=each["name"]) for each in fitting[-1]] if own else []
        return replace(self, variants=recorded or self.variants)

    def _measure(self, device: Device, recorder: Recorder) -> None:
        began = time.time()
        budget_s = self.budget_s or math.inf
        cases = preflight(self.problem, self.variants, self.shapes, self.options, device)
        shared = {} if self.options.isolate else cases
        search = Search(self, self.space, device, shared, budget_s)
        recorder.measure_roofs()
        try:
            try:
                search.screen(self._configurations, began)
                search.run_finals(began + budget_s)
            except (KeyboardInterrupt, UsageError):  # What was screened still gets its finals.
                search.run_finals(began)
                raise
        except DeviceError:
            search.blame_last()
            raise DeviceError(LOST) from None
        finally:
            search.record(recorder)
            device.release()
        if self.options.explain:
            # Only the roofs can show that a time is suspect, and so cannot win.
            roofs = [record for record in recorder.records if record["record"] == "roof"]
            winners = Run([recorder.records[0], *roofs, *recorder.last_sweep()]).best()["variant"]
            explaining = Explaining(self.problem, search.named(winners), self.options, device)
            explaining.run(recorder, self.shapes)
