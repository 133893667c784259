"""A notebook's measurements: taken where there is a GPU, and otherwise replayed."""

import json
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from perfkit.device.base import Device
from perfkit.errors import UsageError, unknown
from perfkit.fingerprint import fingerprint
from perfkit.harness.calls import require
from perfkit.harness.compare import ONE_AT_A_TIME, close_journal, open_journal
from perfkit.harness.options import ORDERS_VARIABLE, ROUNDS, WARMUP_S, Options
from perfkit.harness.problem import Problem
from perfkit.harness.recorder import Recorder
from perfkit.harness.replay import replay
from perfkit.harness.sweep import Sweep, find_device
from perfkit.runs import recordings
from perfkit.runs.reading import load
from perfkit.runs.records import Record, plain
from perfkit.runs.run import Run

QUICK: dict[str, Any] = {"rounds": 8, "warmup": 0.0}


@dataclass(frozen=True)
class Orders:
    """What `perfkit report` tells the study in the notebook that it runs."""

    record_to: str | None = None
    replay_from: str | None = None
    # A file to which a replay adds a line for whatever is missing or stale.
    notes_to: str | None = None
    quick: bool = False
    # The report's messages go to a file or a pipe, which progress bars would litter.
    piped: bool = False
    # The recording to replay was made just now, so there is no need to say that it is one.
    fresh: bool = False
    # Nothing is measured or replayed. Each note pickles a kernel or a module that is needed.
    plans: bool = False
    parameters: dict[str, Any] = field(default_factory=dict)

    def as_environment(self) -> dict[str, str]:
        return {ORDERS_VARIABLE: json.dumps({k: plain(v) for k, v in vars(self).items()})}

    @classmethod
    def from_environment(cls) -> "Orders":
        return cls(**json.loads(os.environ.get(ORDERS_VARIABLE, "{}")))


def _needs(sweep: Sweep) -> list[str]:
    needed = [kernel for _, kernel in sweep.kernels() if getattr(kernel, "recipe", None)]
    needed += ["torch._inductor.compile_fx"] * any(v.library == "torch" for v in sweep.variants)
    return [pickle.dumps(each).hex() for each in needed]


class Study:
    """Gathers a notebook's sweeps into one run. Only `perfkit report` saves that under `data/`.

    With no GPU it replays `data/<gpu>/<name>.jsonl`, or, with `fallback="cpu"`, measures on the
    CPU. `device` says whose rows it gives, "gpu" or "cpu"; `live` says whether it measures.
    `gpu` picks among several cards' recordings. `devices` is as for `compare`.
    """

    def __init__(
        self,
        name: str,
        *,
        modes: str | Iterable[str] | None = None,
        warmup: float = WARMUP_S,
        rounds: int = ROUNDS,
        seed: int = 0,
        fallback: str = "recording",
        gpu: str | None = None,
        devices: Iterable[int] | None = None,
    ) -> None:
        require(isinstance(name, str) and bool(name), "A study's name must be text.")
        if fallback not in ("recording", "cpu"):
            raise unknown("fallback", fallback, ("recording", "cpu"))
        self.name, self._orders = name, Orders.from_environment()
        shown = not self._orders.piped
        self._options = Options("gpu", modes, warmup, rounds, seed, progress=shown, devices=devices)
        idle = self._orders.replay_from or self._orders.plans
        found = "replaying" if idle else find_device("gpu", self._options.devices)
        if isinstance(found, str) and fallback == "cpu" and not idle:
            found = find_device("cpu")
        self._measuring: Device | None = None if isinstance(found, str) else found
        self.live = self._measuring is not None
        if self._measuring:
            self._recorder = Recorder(self._measuring, self._orders.parameters)
            self._records = self._recorder.records
        elif self._orders.plans:
            self._recording = Recorder(None, {}).finish()
            self._records = self._recording._records[:1]
        else:
            self._recording = load(
                self._orders.replay_from or self._find_recording(gpu, str(found))
            )
            self._records = [self._recording._records[0], *self._recording._of_kind("roof")]
            date = (self._recording.info.get("started") or "at an unknown date").partition("T")[0]
            if not self._orders.fresh:
                self._tell(
                    f"nothing is measured: replaying the {self._recording.card}, recorded {date}"
                )
        self.device: str = (self._records[0].get("card") or {}).get("kind", "gpu")

    def _find_recording(self, gpu: str | None, why: str) -> Path:
        held = recordings.find(recordings.project_root(), self.name)
        if gpu is not None and held and gpu not in held:
            raise unknown(f"recorded GPU of {self.name!r},", gpu, held)
        if not held:
            raise UsageError(
                f"There is {why}, and no recording data/<gpu>/{self.name}.jsonl. Run `perfkit "
                f"report {self.name}` on a GPU, or pass fallback='cpu' to measure on the CPU."
            )
        return held[gpu or next(iter(held))]

    def _tell(self, message: str) -> None:
        print(f"{self.name}: {message}.", file=sys.stderr)

    def _note(self, notes: Iterable[str]) -> None:
        for note in notes:
            self._tell(note)
            if self._orders.notes_to:
                with open(self._orders.notes_to, "a", encoding="utf-8") as file:
                    print(" ".join(note.split()), file=file)

    def compare(
        self,
        problem: Problem,
        variants: Any,
        shapes: Iterable[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> Run:
        """As `pk.compare`, with the study's settings as defaults. Gives this sweep's rows."""
        allowed = ("modes", "warmup", "rounds", "seed", "isolate", "timeout", "progress")
        for name in set(options) - set(allowed):
            raise unknown("option", name, allowed)
        quick = QUICK if self._orders.quick and self.live else {}
        settings = replace(self._options, device=self.device, **options | quick)
        sweep = Sweep.checked(problem, variants, shapes, settings)
        if self._orders.quick:
            sweep = replace(sweep, shapes=sweep.shapes[:1])
        start = len(self._records)
        if self._measuring:
            self._measure(lambda: sweep.measure(self._measuring or "", self._recorder))
        else:
            records, notes = replay(self._recording, sweep.declaration(), self._changed())
            self._records += records
            self._note(_needs(sweep) if self._orders.plans else notes)
        roofs = [record for record in self._records[:start] if record["record"] == "roof"]
        return Run([self._records[0], *roofs, *self._records[start:], *self._ending()])

    def observe(self, name: str, fn: Callable[[], Any]) -> Any:
        """Records what `fn()` gives, as JSON, for a measurement that is not a sweep.

        A replay gives the recorded value without calling `fn`, or None if there is none.
        """
        if self._orders.plans:
            return None
        mark = fingerprint(fn)
        if self._measuring:
            emit = self._recorder.emit
            self._measure(lambda: emit("observation", name=name, fingerprint=mark, value=fn()))
            return self._records[-1]["value"]
        held = [each for each in self._recording._of_kind("observation") if each["name"] == name]
        same = [each for each in held if each["fingerprint"] == mark]
        if not held or (self._changed() and not same):
            self._note([f"the recording lacks the observation {name}"])
            return None
        if not same:
            self._note([f"the code of the observation {name} has changed since it was recorded"])
        served = [each for each in self._records if each["record"] == "observation"]
        unserved = [each for each in same if not any(each is other for other in served)]
        self._records.append(unserved[0] if unserved else (same or held)[-1])
        return self._records[-1]["value"]

    def _changed(self) -> list[str]:
        """The parameters that `perfkit report` was given, and that the recording did not have."""
        recorded = self._recording.info.get("parameters") or {}
        given = plain(self._orders.parameters, scrub=True)
        return [name for name, value in given.items() if value != recorded.get(name)]

    def _measure(self, work: Callable[[], None]) -> None:
        with ONE_AT_A_TIME:
            self._resume_journal()
            try:
                work()
            except BaseException as error:
                # In Lab the study may go on, so its journal stays open.
                if (journal := self._recorder.journal) and journal.path.exists():
                    error.add_note(
                        f"The rows so far can be read with pk.load({str(journal.path)!r})."
                    )
                raise

    def _ending(self) -> list[Record]:
        return [{"record": "run_end"}] if self.live else self._recording._of_kind("run_end")

    def finish(self) -> Run:
        """The run of every sweep so far. Under `perfkit report`, this completes the recording."""
        if not self.live:
            return Run([*self._records, *self._ending()])
        self._resume_journal()
        try:
            return close_journal(self._recorder)
        finally:
            self._records.pop()  # More sweeps may follow, and `run_end` must stay last.
            self._recorder.journal = None

    def _resume_journal(self) -> None:
        if self._recorder.journal is None:
            self._recorder.journal = open_journal(self._orders.record_to)
            for record in self._records:
                self._recorder.journal.write(record)
