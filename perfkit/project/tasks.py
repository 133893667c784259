"""One run of a notebook: it measures or replays, and then puts its files in their places."""

import functools
import glob
import shlex
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from perfkit import files
from perfkit.errors import describe
from perfkit.project import index, recordings
from perfkit.project.configuration import RunConfiguration
from perfkit.project.execution import NotebookFailed, Stopped, execute
from perfkit.project.notebooks import Notebook
from perfkit.project.staleness import Doubt, State, state_of
from perfkit.report import pages, verdicts
from perfkit.report.run import load


class Outcome(NamedTuple):
    """A task's exit code, and the state of its report if it wrote one."""

    code: int
    state: State | None


@dataclass(frozen=True)
class Task:
    """It replays `recording`, or else measures, and writes under `base`.

    A new recording waits in `drafts` until its notebook has run to the end.
    """

    notebook: Notebook
    parameters: dict[str, object]
    card: str
    base: Path
    drafts: Path
    quick: bool = False
    recording: Path | None = None
    explain: bool = False

    @property
    def name(self) -> str:
        return self.notebook.name

    @property
    def page(self) -> Path:
        return self.base / "reports" / self.card / f"{self.name}.html"

    @functools.cached_property
    def _draft(self) -> Path:
        return self.drafts / f"{self.name}.{uuid.uuid4().hex[:12]}.jsonl"

    def kept_drafts(self) -> list[Path]:
        """The files that hold what it measured, if it did not run to its end."""
        return _starting_with(self._draft, "*")

    def run(self) -> Outcome:
        """Whatever goes wrong fails this task alone."""
        try:
            return self._run(self._draft)
        except Stopped:
            raise
        except Exception as error:
            foreseen = isinstance(error, NotebookFailed)
            self._warn(str(error) if foreseen else describe(error))
            for kept in self.kept_drafts():
                self._warn(f"what was measured is kept in {files.shown(kept)}.")
            return Outcome(getattr(error, "exit_code", 1), None)

    def _run(self, draft: Path) -> Outcome:
        began = time.monotonic()
        if not self.recording:
            print(f"{self.name}: measuring on the {self.card}.", flush=True)
        notebook = self.notebook.with_findings() if self.explain else self.notebook
        with files.temporary_file() as file:
            executed = execute(notebook, self.parameters, self._configuration(draft, str(file)))
            doubts = Doubt.all_in(str(file))
        if _starting_with(draft, "*.partial"):
            message = "its study is unfinished: call study.finish() after the last sweep"
            raise NotebookFailed(message)
        report = pages.render(executed, self.name, self.notebook.path.parent)
        measured = draft.exists()
        source = draft if measured else self.recording
        run = load(source) if source else None
        page = self.page
        with files.locked(self.drafts):
            if measured:
                data = recordings.path_of(self.base, self.card, self.name)
                files.replace(data, draft.read_bytes())
            index.write_report(page, report, run, self.notebook.is_tutorial)
        draft.unlink(missing_ok=True)

        seconds = time.monotonic() - began
        budget = self.notebook.budget_s
        over = f", over its budget of {budget:g} s" if measured and seconds > budget else ""
        print(f"{self.name}: wrote {files.shown(page)} in {seconds:.0f} s{over}.", flush=True)
        faults = verdicts.unexpected(run) if run else []
        for fault in faults:
            self._warn(f"{fault}.")
        return Outcome(int(bool(faults)), state_of(doubts))

    def _configuration(self, draft: Path, doubts_to: str) -> RunConfiguration:
        if self.recording:
            return RunConfiguration(
                replay_from=str(self.recording.resolve()),
                doubts_to=doubts_to,
                quick=self.quick,
                explain=self.explain,
                parameters=self.parameters,
            )
        command = ["perfkit", "report", self.name]
        if self.quick:
            command.append("--quick")
        if self.explain:
            command.append("--explain")
        for key, value in self.parameters.items():
            command += ["-p", f"{key}={value}"]
        return RunConfiguration(
            record_to=str(draft),
            doubts_to=doubts_to,  # A study that cannot measure may yet find a recording.
            quick=self.quick,
            explain=self.explain,
            piped=not sys.stderr.isatty(),
            notebook=self.notebook.path_in_project,
            parameters=self.notebook.defaults()
            | self.parameters
            | {"command": shlex.join(command)},
        )

    def _warn(self, message: str) -> None:
        print(f"{self.name}: {message}", file=sys.stderr)


def _starting_with(path: Path, ending: str) -> list[Path]:
    return list(path.parent.glob(glob.escape(path.name) + ending))
