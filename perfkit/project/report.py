"""`perfkit report`: decides what each notebook measures or replays, and where that is written."""

import glob
import shlex
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perfkit import cores
from perfkit.errors import UsageError, describe, unknown
from perfkit.harness.study import Orders
from perfkit.project import files, index, notebooks, parameters, rehearsal
from perfkit.project.execution import NotebookFailed, execute
from perfkit.project.notebooks import Notebook
from perfkit.report import pages, verdicts
from perfkit.runs import recordings
from perfkit.runs.reading import load


@dataclass(frozen=True)
class Request:
    names: Sequence[str]
    given: dict[str, Any]
    quick: bool = False
    recorded: bool = False
    stale: bool = False
    out: Path | None = None


@dataclass(frozen=True)
class Task:
    """One run of a notebook. It replays `recording`, or else measures, and writes under `base`."""

    notebook: Notebook
    parameters: dict[str, Any]
    card: str
    base: Path
    recording: Path | None = None

    @property
    def page(self) -> Path:
        return self.base / "reports" / self.card / f"{self.notebook.name}.html"

    @property
    def data(self) -> Path:
        return self.recording or recordings.path_of(self.base, self.card, self.notebook.name)


def report(request: Request) -> int:
    from perfkit.device import driver

    root = recordings.project_root()
    chosen, codes = _readable(notebooks.paths(root, request.names), alone=len(request.names) == 1)
    chosen = chosen if request.names else sorted(chosen, key=lambda notebook: notebook.budget_s)
    known = {name: None for notebook in chosen for name in notebook.defaults()}
    for name in (name for name in request.given if name not in known):
        raise unknown("parameter", name, known)
    no_gpu = "--recorded" if request.recorded else driver.why_no_gpu()
    card = None if no_gpu else driver.card().short_name
    tasks = [task for notebook in chosen for task in _tasks(notebook, request, root, card)]
    if no_gpu:
        print(f"Nothing was measured on a GPU ({no_gpu}). Its reports come from the recorded runs.")
    if request.stale and not tasks:
        print("No recording is stale.")
    ahead = [(task.notebook, task.parameters) for task in tasks if task.notebook.built_in]
    if card and len(ahead) > 1 and not request.quick:
        rehearsal.compile_ahead(ahead, driver.card().arch)
    states: dict[Path, dict[tuple[str, str], str]] = {}
    for task in tasks:
        code, state = _perform(task, (request.out or root / "build").resolve(), request.quick)
        codes.append(code)
        if state:
            states.setdefault(task.base, {})[task.card, task.notebook.name] = state
    for base, known_states in states.items():
        all_states = (
            _other_states(root, known_states) | known_states if base == root else known_states
        )
        with files.locked((request.out or root / "build") / "drafts"):
            index.write(base / "reports", all_states)
    return max(codes, default=0)


def _readable(paths: Sequence[Path], alone: bool) -> tuple[list[Notebook], list[int]]:
    """A notebook that cannot even be read counts as failed, and the others go on."""
    found, codes = [], []
    for path in paths:
        try:
            notebook = Notebook.read(path)
            notebook.defaults()
            found.append(notebook)
        except UsageError as error:
            if alone:
                raise
            print(f"{path.stem}: {error}", file=sys.stderr)
            codes.append(1)
    return found, codes


def _other_states(root: Path, known: index.States) -> dict[tuple[str, str], str]:
    """The staleness of the reports that were there before."""

    def state(key: tuple[str, str]) -> str | None:
        try:
            notebook = Notebook.read(*notebooks.paths(root, [key[1]]))
            recording = recordings.find(root, key[1], notebook.built_in)[key[0]]
        except (UsageError, KeyError):
            return None
        return "stale" if rehearsal.is_stale(notebook, recording) else "current"

    keys = [(path.parent.name, path.stem) for path in index.held(root / "reports")]
    keys = [key for key in keys if key not in known]
    return {key: found for key, found in zip(keys, cores.each(state, keys), strict=True) if found}


def _tasks(notebook: Notebook, request: Request, root: Path, card: str | None) -> Iterator[Task]:
    changes = parameters.changed(request.given, notebook.defaults())
    # data/ and reports/ hold only the project's own notebooks, as they are committed.
    own = notebook.built_in or notebook.path.parent == notebooks.home(root).resolve()
    scratch = request.out or root / "build"
    base = scratch if changes or request.quick or request.out or not own else root
    held = recordings.find(root, notebook.name, notebook.built_in)
    if request.stale:
        relevant = {name: path for name, path in held.items() if card in (None, name)}
        if relevant and not any(rehearsal.staleness(notebook, path) for path in relevant.values()):
            return
    if card:
        yield Task(notebook, changes, card, base)
        return
    for name, path in held.items():
        yield Task(notebook, changes, name, base, path)
    if notebook.runs_on_cpu and not request.recorded:
        yield Task(notebook, changes, "cpu", scratch)
    elif not held and request.names:  # It may measure on the CPU, or else will say what it lacks.
        if request.recorded:
            raise UsageError(f"{notebook.name} has no recording under data/.")
        yield Task(notebook, changes, "cpu", scratch)
    elif not held:
        print(f"{notebook.name}: no recording, so no report.")


def _perform(task: Task, scratch: Path, quick: bool) -> tuple[int, str]:
    """The exit code, and whether the new report is "current" or "stale", if there is one."""
    name, began = task.notebook.name, time.monotonic()
    # A new recording waits here until its notebook has run to the end.
    draft = scratch / "drafts" / f"{name}.{uuid.uuid4().hex[:12]}.jsonl"
    if not task.recording:
        print(f"{name}: measuring on the {task.card}.", flush=True)
    try:
        with tempfile.NamedTemporaryFile(prefix="perfkit-") as notes:
            executed = execute(
                task.notebook, task.parameters, _orders(task, draft, notes.name, quick)
            )
            state = "stale" if notes.read() else "current"
        if any(draft.parent.glob(f"{glob.escape(draft.name)}*.partial")):
            raise NotebookFailed(
                "its study is unfinished: call study.finish() after the last sweep"
            )
        page, source = pages.render(executed, name), draft if draft.exists() else task.recording
        faults = verdicts.unexpected(load(source)) if source else []
        with files.locked(draft.parent):
            if source == draft:
                files.replace(task.data, draft.read_bytes())
            files.replace(task.page, page)
    except Exception as error:
        foreseen = isinstance(error, NotebookFailed)
        print(f"{name}: {error if foreseen else describe(error)}", file=sys.stderr)
        for kept in draft.parent.glob(f"{glob.escape(draft.name)}*"):
            print(f"{name}: what was measured is kept in {files.shown(kept)}.", file=sys.stderr)
        return getattr(error, "exit_code", 1), ""
    draft.unlink(missing_ok=True)
    seconds, budget = time.monotonic() - began, task.notebook.budget_s
    over = f", over its budget of {budget:g} s" if source == draft and seconds > budget else ""
    print(f"{name}: wrote {files.shown(task.page)} in {seconds:.0f} s{over}.", flush=True)
    for fault in faults:
        print(f"{name}: {fault}.", file=sys.stderr)
    return int(bool(faults)), state


def _orders(task: Task, draft: Path, notes: str, quick: bool) -> Orders:
    if task.recording:
        recording = str(task.recording.resolve())
        return Orders(
            replay_from=recording, notes_to=notes, quick=quick, parameters=task.parameters
        )
    flags = ["--quick"] * quick
    flags += [word for key, value in task.parameters.items() for word in ("-p", f"{key}={value}")]
    command = shlex.join(["perfkit", "report", task.notebook.name, *flags])
    recorded = {**task.notebook.defaults(), **task.parameters, "command": command}
    return Orders(record_to=str(draft), quick=quick, parameters=recorded)
