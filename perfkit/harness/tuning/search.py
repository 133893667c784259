"""The search among a variant's configurations: the screening, the finals, and their records."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from perfkit.device.base import Device
from perfkit.harness import compiling, isolation, progress
from perfkit.harness.case_log import CaseLog
from perfkit.harness.check.case import Case
from perfkit.harness.recorder import Recorder
from perfkit.harness.sources import source_records
from perfkit.harness.sweep import LOST, Sweep
from perfkit.harness.tuning import screening
from perfkit.harness.tuning.finalists import CLOSE, finalists
from perfkit.harness.tuning.screening import IsolatedScreen, Result, Screen
from perfkit.harness.tuning.space import MAX_CONFIGURATIONS, Space
from perfkit.runs.entries import DROPPED, UNJUDGED, UNREACHED
from perfkit.runs.records import Record, ScreeningRecord
from perfkit.spec import Options, Variant, shape_text, with_defaults
from perfkit.threads import core_count

# A budget is shared among the first screening, the second timing of its leaders, and the finals.
SCREENING_SHARE = 0.6
LEADERS_SHARE = 0.1
FINALS_SHARE = 0.3
# Beside its samples, a configuration is called about this often to be prepared and judged.
EXTRA_CALLS = 10
EXCLUDED = "the constraint excludes it at this shape"


class Search:
    """The state of one tuning. Its dicts are by a shape's text, and then by configuration."""

    def __init__(
        self, sweep: Sweep, space: Space, device: Device, cases: dict[str, Case], budget_s: float
    ) -> None:
        self._space = space
        self._budget_s = budget_s
        self._finals_s = FINALS_SHARE * budget_s
        self._sweep = sweep
        self._device = device
        self._cases = cases
        self._shapes = {shape_text(shape): shape for shape in sweep.shapes}
        self._variants = {each.name: each for each in sweep.variants}
        self._times: dict[str, dict[str, float]] = {text: {} for text in self._shapes}
        self._untimed: dict[str, dict[str, Result]] = {text: {} for text in self._shapes}
        # These are each shape's last finals, and the gates that earlier finalists failed.
        self._finals: dict[str, tuple[set[str], list[Record]]] = {}
        self._failures: dict[str, dict[str, Record]] = {text: {} for text in self._shapes}
        self._gated: dict[str, set[str]] = {text: set() for text in self._shapes}
        self._last: tuple[str, str] | None = None

    def screen(self, configurations: Callable[[float], Iterator[Variant]], began: float) -> None:
        """`configurations` gives those to try, until the deadline that it is given."""
        sweep = self._sweep
        seconds = SCREENING_SHARE * self._budget_s
        # The first shape compiles the configurations, and so chooses how many there are.
        first_share = (1 + 1 / len(self._shapes)) / 2
        later = (1 - first_share) / max(len(self._shapes) - 1, 1)
        hidden = not (sweep.options.progress and progress.is_watched())
        for at, text in enumerate(self._shapes):
            deadline = began + seconds * (first_share + later * at)
            variants = self._best_first() if at else configurations(deadline)
            title = f"{sweep.problem.name} {text}"
            with tqdm(
                None, title, leave=False, delay=1, disable=hidden, file=progress.screen()
            ) as bar:
                self._screen_shape(text, variants, deadline, bar.update)

    def _best_first(self) -> Iterator[Variant]:
        first = next(iter(self._times.values()))
        ranked = sorted(self._variants, key=lambda name: first.get(name, math.inf))
        order = dict.fromkeys([ranked[0], self._baseline(), *ranked])
        return (self._variants[name] for name in order)

    def _screen_shape(
        self, text: str, variants: Iterator[Variant], deadline: float, on_each: Callable[[], object]
    ) -> None:
        sweep = self._sweep
        keys = with_defaults(sweep.problem, self._shapes[text])
        screen = self._screen_of(text)
        times = self._times[text]
        # Under a budget, each batch that is compiled together is twice as large as the last.
        size = core_count() if deadline < math.inf else MAX_CONFIGURATIONS
        while (time.time() < deadline or not times) and (
            batch := list(itertools.islice(variants, size))
        ):
            started = time.time()
            self._variants |= {each.name: each for each in batch}
            allowed = [each for each in batch if self._space.allows(self._parameters(each), keys)]
            for name in {each.name for each in batch} - {each.name for each in allowed}:
                self._untimed[text][name] = Result(name, None, EXCLUDED)
            for result in screen.first_times(allowed, deadline):
                if result.us is None:
                    self._untimed[text][result.name] = result
                else:
                    times[result.name] = result.us
                on_each()
            if 2 * (time.time() - started) < deadline - time.time():
                size *= 2
        # Second times are medians and first ones are minima, so all leaders get one or none does.
        leaders = screening.leaders(times)
        limit_us = self._limit_us(LEADERS_SHARE * self._budget_s, screening.LEADER_ROUNDS)
        if len(leaders) > 1 and sum(times[name] for name in leaders) <= limit_us:
            again = screen.second_times(self.named(leaders))
            times |= {result.name: result.us for result in again if result.us}

    def _limit_us(self, seconds: float, samples: int) -> float:
        """What the times of a shape's configurations may add up to, if all shapes get `seconds`."""
        return 1e6 * seconds / len(self._shapes) / (samples + EXTRA_CALLS)

    def _parameters(self, variant: Variant) -> dict[str, object]:
        return {name: variant.grid[name] for name in self._space.values}

    def _screen_of(self, text: str) -> Screen | IsolatedScreen:
        options = self._sweep.options
        if options.isolate:
            return IsolatedScreen(self._pack, self._shapes[text], options.timeout)
        return Screen(self._device, self._case(text), options, functools.partial(self._note, text))

    def _pack(self, variants: Sequence[Variant]) -> bytes:
        return isolation.pack(self._sweep.problem, variants, self._sweep.options)

    def _case(self, text: str) -> Case:
        options = self._sweep.options
        given = self._sweep.problem, self._shapes[text], options.seed
        return self._cases.get(text) or Case(*given, kind=options.device)

    def _barred(self) -> set[str]:
        crashed = (r.name for own in self._untimed.values() for r in own.values() if r.crashed)
        return {*crashed, *(name for own in self._failures.values() for name in own)}

    def _baseline(self) -> str:
        """The first configuration that runs, and is not known to be wrong."""
        barred = self._barred()
        first = next(iter(self._times.values()))
        usable = (name for name in self._variants if name in first and name not in barred)
        return next(usable, next(iter(self._variants)))

    def run_finals(self, deadline: float) -> None:
        """Whenever a finalist does not pass its gate, the next fastest takes its place.

        Those are only gated, until all pass or the deadline has come, and then timed together.
        However late it is, they get as long as the first finalists took.
        """
        started = time.time()
        self._finals_s = max(self._finals_s, deadline - started)
        for text in self._shapes:
            if not self._last_finalists(text) and (wanted := self._finalists(text)):
                self._finals[text] = wanted, self._measure(text, wanted, self._sweep.options)
        deadline = max(deadline, time.time() + (time.time() - started))
        brief = replace(self._sweep.options, rounds=1, warmup=0)
        while pending := self._ungated(deadline):
            self._measure(*pending, brief)
        for text in self._shapes:
            wanted = self._finalists(text) & self._gated[text]
            if wanted - self._last_finalists(text):
                wanted |= self._last_finalists(text) & self._survivors(text)
                self._finals[text] = wanted, self._measure(text, wanted, self._sweep.options)

    def _ungated(self, deadline: float) -> tuple[str, set[str]] | None:
        """A shape, and those of its finalists that have yet to meet the gate."""
        for text in self._shapes:
            is_late = self._survivors(text) and time.time() > deadline
            if not is_late and (names := self._finalists(text) - self._gated[text]):
                return text, names
        return None

    def _survivors(self, text: str) -> set[str]:
        """Those that have passed the gate at this shape, and have failed at none."""
        return (self._gated[text] & self._times[text].keys()) - self._barred()

    def _last_finalists(self, text: str) -> set[str]:
        """Those that were last timed together at this shape."""
        return self._finals[text][0] if text in self._finals else set()

    def _finalists(self, text: str) -> set[str]:
        """Those that belong in this shape's finals, now that some may have failed."""
        options = self._sweep.options
        limit_us = self._limit_us(self._finals_s, options.rounds * len(options.modes))
        return set(finalists(self._times, text, self._baseline(), self._barred(), limit_us))

    def _measure(self, text: str, names: set[str], options: Options) -> list[Record]:
        records: list[Record] = []
        variants = [each for name, each in self._variants.items() if name in names]
        sweep = replace(self._sweep, variants=variants, options=options)
        log = CaseLog(records.append, sweep.problem.name, text)
        packed = isolation.pack(sweep.problem, variants, options) if options.isolate else None
        cases = {} if packed else {text: self._case(text)}
        sweep.measure_shape(self._device, cases, packed, self._shapes[text], log)
        self._gated[text] |= names
        for record in records:
            if record["record"] == "gate" and record["status"] == "failed":
                self._failures[text][record["variant"]] = record
            elif record["record"] == "skip" and "variant" in record and "mode" not in record:
                name = record["variant"]
                self._times[text].pop(name, None)
                self._untimed[text][name] = Result(name, None, record["reason"])
        return records

    def _note(self, text: str, name: str | None) -> None:
        self._last = (text, name) if name else self._last

    def blame_last(self) -> None:
        """After a fault in the screening that has ruined the context."""
        if self._last and not self._finals:
            text, name = self._last
            self._untimed[text][name] = Result(name, None, LOST, crashed=True)

    def named(self, names: Iterable[str]) -> list[Variant]:
        return [self._variants[name] for name in dict.fromkeys(names)]

    def record(self, recorder: Recorder) -> None:
        sweep = self._sweep
        names = list(dict.fromkeys([self._baseline(), *self._variants]))
        recorder.emit(replace(sweep, variants=self.named(names)).declaration())
        timed = {name for text in self._shapes for name in self._last_finalists(text)}
        finals = self.named(name for name in names if name in timed)
        needed: dict[str, list[Any]] = {each.name: [] for each in finals}
        for text, shape in self._shapes.items():  # The constraint may bar a finalist elsewhere.
            own = [each for each in finals if each.name in self._last_finalists(text)]
            keys = with_defaults(sweep.problem, shape)
            for name, kernels in compiling.needed_kernels(own, [keys], self._device).items():
                needed[name] += [kernel for kernel in kernels if kernel not in needed[name]]
        code: list[object] = [*next(iter(needed.values()), ())] or [sweep.variants[0].fn]
        for source in source_records(sweep.problem.name, {"": code}, recorder.notebook):
            recorder.emit(source | {"variants": [each.name for each in finals]})
        for artifact in compiling.artifact_records(
            sweep.problem.name, needed, self._device.card.arch
        ):
            recorder.emit(artifact)
        for text in self._shapes:
            self._record_shape(text, CaseLog(recorder.emit, sweep.problem.name, text))

    def _unjudged(self, text: str) -> set[str]:
        """Those that could have won or tied, had there been time for them in the finals."""
        times = self._times[text]
        passed = self._last_finalists(text) & self._survivors(text)
        best_us = min((times[name] for name in passed), default=0)
        unlimited = finalists(self._times, text, self._baseline(), self._barred(), math.inf)
        faster = {name for name, us in times.items() if us < best_us}
        return faster | {name for name in unlimited if times[name] <= CLOSE * best_us}

    def _record_shape(self, text: str, log: CaseLog) -> None:
        times = {name: float(f"{us:.5g}") for name, us in self._times[text].items()}
        timed, records = self._finals.get(text, (set(), []))
        log.emit(ScreeningRecord(record="screening", **log.key, us=times))
        for record in [*records, *self._failures[text].values()]:
            log.emit(record)
        barred = self._barred()
        unjudged = self._unjudged(text)
        for name in self._variants:
            if name in timed or name in self._failures[text]:
                continue
            result = self._untimed[text].get(name)
            if result and result.crashed:
                log.failed(name, result.reason)
            elif result:
                log.skipped(name, result.reason)
            elif name in barred:
                log.skipped(name, "it failed at another shape")
            elif name in times and not timed:
                log.skipped(name, "its shape's finals were cut off")
            elif name in times:
                log.skipped(name, UNJUDGED if name in unjudged else DROPPED)
            else:
                log.skipped(name, UNREACHED)
