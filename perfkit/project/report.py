"""`perfkit report`: decides what each notebook measures or replays, and where that is written."""

import glob
import os
import shlex
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perfkit.errors import UsageError, unknown
from perfkit.harness.study import Orders
from perfkit.project import notebooks, parameters, staleness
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
    chosen = notebooks.find(root, request.names)
    if not chosen:
        raise UsageError("There is no notebook here: name one, or make a folder notebooks/.")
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
    codes = [_perform(task, request, root) for task in tasks]
    for base in dict.fromkeys(task.base for task in tasks if task.page.exists()):
        _write(base / "reports" / "index.html", pages.index(base / "reports"))
    return max(codes, default=0)


def _tasks(notebook: Notebook, request: Request, root: Path, card: str | None) -> Iterator[Task]:
    changes = parameters.changed(request.given, notebook.defaults())
    # data/ and reports/ hold only the project's own notebooks, as they are committed.
    own = notebook.path.parent == (root / "notebooks").resolve()
    scratch = request.out or root / "build"
    base = scratch if changes or request.quick or request.out or not own else root
    held = recordings.find(root, notebook.name)
    if request.stale:
        relevant = {name: path for name, path in held.items() if card in (None, name)}
        if relevant and not any(staleness.reasons(notebook, path) for path in relevant.values()):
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


def _perform(task: Task, request: Request, root: Path) -> int:
    name, began = task.notebook.name, time.monotonic()
    # A new recording waits beside build/'s until its notebook has run to the end.
    draft = (
        (request.out or root / "build").resolve()
        / "drafts"
        / f"{name}.{uuid.uuid4().hex[:6]}.jsonl"
    )
    flags = ["--quick"] * request.quick
    flags += [word for key, value in task.parameters.items() for word in ("-p", f"{key}={value}")]
    recorded = {**task.notebook.defaults(), **task.parameters}
    recorded["command"] = shlex.join(["perfkit", "report", name, *flags])
    orders = Orders(str(draft), None, None, request.quick, recorded)
    if task.recording:
        orders = Orders(replay_from=str(task.recording.resolve()), parameters=task.parameters)
    else:
        print(f"{name}: measuring on the {task.card}.", flush=True)
    try:
        executed = execute(task.notebook, task.parameters, orders)
        if any(draft.parent.glob(f"{glob.escape(draft.name)}*.partial")):
            raise NotebookFailed(
                "its study is unfinished: call study.finish() after the last sweep"
            )
    except NotebookFailed as failure:
        print(f"{name}: {failure}", file=sys.stderr)
        for kept in draft.parent.glob(f"{glob.escape(draft.name)}*"):
            print(f"{name}: what was measured is kept in {_shown(kept)}.", file=sys.stderr)
        return failure.exit_code
    measured = draft.exists()
    page = pages.render(executed, name)
    if measured:
        _write(task.data, draft.read_bytes())
        draft.unlink()
    _write(task.page, page)
    seconds, budget = time.monotonic() - began, task.notebook.budget_s
    over = f", over its budget of {budget:g} s" if measured and seconds > budget else ""
    print(f"{name}: wrote {_shown(task.page)} in {seconds:.0f} s{over}.", flush=True)
    faults = verdicts.unexpected(load(task.data)) if measured or task.recording else []
    for fault in faults:
        print(f"{name}: {fault}.", file=sys.stderr)
    return 1 if faults else 0


def _write(path: Path, content: str | bytes) -> None:
    """Replaces a file in one step, so that nobody ever sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:6]}.partial")
    try:
        with draft.open("wb") as file:
            file.write(content.encode("utf-8", "replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _shown(path: Path) -> Path:
    return (
        path.resolve().relative_to(Path.cwd())
        if path.resolve().is_relative_to(Path.cwd())
        else path
    )
