"""One run of a notebook: measuring or replaying, and then putting its files in their places."""

import glob
import shlex
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perfkit.errors import describe
from perfkit.harness.study import Orders
from perfkit.project import files
from perfkit.project.execution import NotebookFailed, execute
from perfkit.project.notebooks import Notebook
from perfkit.report import pages, verdicts
from perfkit.runs import recordings
from perfkit.runs.reading import load
from perfkit.runs.records import HOST_MODES


@dataclass(eq=False)
class Task:
    """It replays `recording`, or else measures, and writes under `base`.

    A new recording waits in `drafts` until its notebook has run to the end. Afterwards `code` is
    the exit code, and `state` says whether the report is "current" or "stale", if there is one.
    """

    notebook: Notebook
    parameters: dict[str, Any]
    card: str
    base: Path
    drafts: Path
    quick: bool = False
    recording: Path | None = None
    code: int = 0
    state: str = ""
    seconds: float = 0.0
    mark: str = field(init=False, default_factory=lambda: uuid.uuid4().hex[:12])

    @property
    def name(self) -> str:
        return self.notebook.name

    @property
    def draft(self) -> Path:
        return self.drafts / f"{self.name}.{self.mark}.jsonl"

    @property
    def uses_host_clock(self) -> bool:
        return bool(set((self.notebook.defaults() | self.parameters)["modes"]) & set(HOST_MODES))

    def measure(self) -> None:
        """Runs only the cells that measure. `finish` then renders their recording, with no GPU."""
        with self._reporting():
            self._execute(self.notebook.until_finished())
            self.recording = self.draft

    def finish(self) -> "Task":
        page = self.base / "reports" / self.card / f"{self.name}.html"
        with self._reporting():
            executed, stale = self._execute(self.notebook)
            text, measured = pages.render(executed, self.name), self.draft.exists()
            source = self.draft if measured else self.recording
            faults = verdicts.unexpected(load(source)) if source else []
            with files.locked(self.drafts):
                if measured:
                    data = recordings.path_of(self.base, self.card, self.name)
                    files.replace(data, self.draft.read_bytes())
                files.replace(page, text)
            self.draft.unlink(missing_ok=True)
            self.code, self.state = int(bool(faults)), "stale" if stale else "current"
        if self.state:
            budget = self.notebook.budget_s
            over = (
                f", over its budget of {budget:g} s" if measured and self.seconds > budget else ""
            )
            print(
                f"{self.name}: wrote {files.shown(page)} in {self.seconds:.0f} s{over}.", flush=True
            )
            for fault in faults:
                print(f"{self.name}: {fault}.", file=sys.stderr)
        return self

    def _execute(self, notebook: Notebook) -> tuple[Any, bool]:
        """The notebook with its outputs, and whether a replay found anything missing or changed."""
        if not self.recording:
            print(f"{self.name}: measuring on the {self.card}.", flush=True)
        with tempfile.NamedTemporaryFile(prefix="perfkit-") as notes:
            executed = execute(notebook, self.parameters, self._orders(notes.name))
            if any(self._drafts("*.partial")):
                raise NotebookFailed(
                    "its study is unfinished: call study.finish() after the last sweep"
                )
            return executed, bool(notes.read())

    def _orders(self, notes: str) -> Orders:
        if self.recording:
            recording = str(self.recording.resolve())
            return Orders(
                replay_from=recording,
                fresh=self.recording == self.draft,
                notes_to=notes,
                quick=self.quick,
                parameters=self.parameters,
            )
        flags = ["--quick"] * self.quick
        flags += [
            word for key, value in self.parameters.items() for word in ("-p", f"{key}={value}")
        ]
        command = shlex.join(["perfkit", "report", self.name, *flags])
        recorded = {**self.notebook.defaults(), **self.parameters, "command": command}
        piped = not sys.stderr.isatty()
        return Orders(record_to=str(self.draft), quick=self.quick, piped=piped, parameters=recorded)

    def _drafts(self, ending: str) -> Iterator[Path]:
        return iter(self.drafts.glob(glob.escape(self.draft.name) + ending))

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Whatever goes wrong inside fails this task alone."""
        began = time.monotonic()
        try:
            yield
        except Exception as error:
            foreseen, self.code = isinstance(error, NotebookFailed), getattr(error, "exit_code", 1)
            print(f"{self.name}: {error if foreseen else describe(error)}", file=sys.stderr)
            for kept in self._drafts("*"):
                print(
                    f"{self.name}: what was measured is kept in {files.shown(kept)}.",
                    file=sys.stderr,
                )
        self.seconds += time.monotonic() - began
