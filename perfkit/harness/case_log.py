"""Writes the records of one problem at one shape."""

import contextlib
from collections.abc import Callable, Iterator

from perfkit.harness import forks
from perfkit.runs.records import CaseKey, GateMetrics, GateRecord, Record, SkipRecord

Emit = Callable[[Record], None]
# It gets the name of the variant that is about to run, and then None once that has finished.
Announce = Callable[[str | None], None]
# This stands for a variant's name while the problem's own functions run.
THE_PROBLEM = ""


class CaseLog:
    """`key` holds the fields that each of those records starts with."""

    def __init__(
        self, emit: Emit, problem: str, shape: str, announce: Announce = lambda variant: None
    ) -> None:
        self.emit = emit
        self.key = CaseKey(problem=problem, shape=shape)
        self.announce = announce

    @contextlib.contextmanager
    def running(self, variant: str) -> Iterator[None]:
        """Surrounds each step that runs a variant's code, so that a crash can be blamed on it."""
        self.announce(variant)
        try:
            with forks.contained():
                yield
        finally:
            self.announce(None)

    def passed(self, variant: str, metrics: GateMetrics) -> None:
        self.emit({"record": "gate", **self.key, "variant": variant, "status": "ok", **metrics})

    def failed(self, variant: str, reason: str, metrics: GateMetrics | None = None) -> None:
        record: GateRecord = {"record": "gate", **self.key, "variant": variant, "status": "failed"}
        self.emit({**record, "reason": reason, **(metrics or GateMetrics())})

    def skip(self, reason: str) -> SkipRecord:
        """A record that skips every row of the case. More fields narrow it down."""
        return {"record": "skip", **self.key, "reason": reason}

    def skipped(self, variant: str, reason: str) -> None:
        self.emit({**self.skip(reason), "variant": variant})
