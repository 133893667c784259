"""The two ways in which a study gets its records: by measuring, and from a recording."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator

from perfkit.device.base import Device
from perfkit.driver import Card
from perfkit.fingerprint import trace
from perfkit.harness.compare import ONE_AT_A_TIME, close_journal, open_journal
from perfkit.harness.recorder import Recorder
from perfkit.harness.sweep import Sweep
from perfkit.harness.tuning.tune import Tuning
from perfkit.project import kernel_lists, staleness
from perfkit.project.configuration import RunConfiguration
from perfkit.project.replay import replay
from perfkit.project.staleness import Doubt
from perfkit.report.run import Run
from perfkit.runs.records import ObservationRecord, Record, RoofRecord, RunEnd, plain


class Measuring:
    """Measures on `device`. `records` grows with each sweep, and `ending` would complete it."""

    def __init__(self, device: Device, configuration: RunConfiguration) -> None:
        self._device = device
        self._record_to = configuration.record_to
        self._recorder = Recorder(device, configuration.parameters, notebook=configuration.notebook)
        self.records = self._recorder.records
        self.ending = [RunEnd(record="run_end")]

    def sweep(self, sweep: Sweep) -> None:
        with self._journaled():
            sweep.measure(self._device, self._recorder)

    def observe(self, name: str, fn: Callable[[], object]) -> object:
        digest = trace(fn).digest
        with self._journaled():
            value = plain(fn())
            record = ObservationRecord(
                record="observation", name=name, fingerprint=digest, value=value
            )
            self._recorder.emit(record)
        return value

    def finish(self) -> Run:
        self._resume_journal()
        try:
            return close_journal(self._recorder)
        finally:
            self.records.pop()  # More sweeps may follow, and `run_end` must stay last.
            self._recorder.journal = None

    @contextlib.contextmanager
    def _journaled(self) -> Iterator[None]:
        with ONE_AT_A_TIME:
            self._resume_journal()
            try:
                yield
            except BaseException as error:
                # In JupyterLab the study may go on, so its journal stays open.
                if (journal := self._recorder.journal) and journal.path.exists():
                    path = str(journal.path)
                    error.add_note(f"The rows so far can be read with pk.load({path!r}).")
                raise

    def _resume_journal(self) -> None:
        if self._recorder.journal is None:
            self._recorder.journal = open_journal(self._record_to)
            for record in self.records:
                self._recorder.journal.write(record)


class Replaying:
    """Has the methods of `Measuring`, but answers from `recording`, and says what is amiss."""

    def __init__(self, study: str, recording: Run, configuration: RunConfiguration) -> None:
        self._study = study
        self._recording = recording
        self._configuration = configuration
        self._told: set[str] = set()
        # These are the parameters that `perfkit report` was given, and the recording did not have.
        recorded = recording.start.get("parameters") or {}
        given = plain(configuration.parameters, scrub=True)
        self._changed = [name for name, value in given.items() if value != recorded.get(name)]
        self.records: list[Record] = [recording.start, *recording.of_kind(RoofRecord)]
        self.ending = recording.of_kind(RunEnd)
        self._tell(
            f"nothing is measured: replaying the {recording.card}, recorded {recording.date}"
        )

    def sweep(self, sweep: Sweep) -> None:
        compiles = self._configuration.compiles
        if isinstance(sweep, Tuning):
            sweep = sweep.as_recorded(self._recording)
        if path := self._configuration.kernels_to:
            kernel_lists.append(path, sweep, Card(**self._configuration.card))
        records, doubts = replay(self._recording, sweep, self._changed, compiles)
        self.records += records
        self._report(doubts)

    def observe(self, name: str, fn: Callable[[], object]) -> object:
        present = trace(fn)
        opaque = next(iter(present.opaque), None)

        def compared(record: ObservationRecord) -> Doubt | None:
            return staleness.of_fingerprints(record["fingerprint"], present.digest, opaque)

        named = [
            each for each in self._recording.of_kind(ObservationRecord) if each["name"] == name
        ]
        fitting = [each for each in named if compared(each) != staleness.CHANGED]
        if not named or (self._changed and not fitting):
            self._report([Doubt("stale", f"the recording lacks the observation {name}")])
            return None
        unserved = [each for each in fitting if not any(each is other for other in self.records)]
        record = unserved[0] if unserved else (fitting or named)[-1]
        if doubt := staleness.of_method(self._recording):
            self._report([doubt])
        elif doubt := compared(record):
            self._report([doubt._replace(text=f"{doubt.text} (the observation {name})")])
        self.records.append(record)
        return record["value"]

    def finish(self) -> Run:
        return Run([*self.records, *self.ending])

    def _report(self, doubts: Iterable[Doubt]) -> None:
        for doubt in doubts:
            unknown = doubt.state == "unknown"
            self._tell(f"staleness is unknown: {doubt.text}" if unknown else doubt.text)
            if self._configuration.doubts_to:
                doubt.append_to(self._configuration.doubts_to)

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            print(f"{self._study}: {message}.", file=sys.stderr)
