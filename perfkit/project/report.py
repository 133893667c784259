"""`perfkit report`: decides what each notebook measures or replays, and where that is written."""

import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from perfkit import cores
from perfkit.errors import UsageError, unknown
from perfkit.project import ahead, files, index, notebooks, parameters, rehearsal
from perfkit.project.notebooks import Notebook
from perfkit.project.tasks import Task
from perfkit.runs import recordings

# With fewer, work in the background would disturb the measuring.
SPARE_CORES = 8


@dataclass(frozen=True)
class Request:
    names: Sequence[str]
    given: dict[str, Any]
    quick: bool = False
    recorded: bool = False
    stale: bool = False
    out: Path | None = None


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
        print(f"Nothing was measured on a GPU ({no_gpu}).")
    if request.stale and not tasks:
        print("No recording is stale.")
    together = card and len(tasks) > 1 and all(task.notebook.built_in for task in tasks)
    if together and not request.quick and cores.count() >= SPARE_CORES:
        done = _overlapped(tasks, driver.card().arch)
    else:
        done = [task.finish() for task in tasks]
    for base, drafts in {task.base: task.drafts for task in done if task.state}.items():
        states = {
            (task.card, task.name): task.state for task in done if task.state and task.base == base
        }
        states |= _other_states(root, states) if base == root else {}
        with files.locked(drafts):
            index.write(base / "reports", states)
    return max([*codes, *(task.code for task in done)], default=0)


def _overlapped(tasks: Sequence[Task], arch: int) -> list[Task]:
    """Measures one at a time, while other processes render the last and compile for the next.

    Those that use the host's clock come last, when all compiling is over. The shortest ends them,
    since nothing hides its rendering.
    """
    early = [task for task in tasks if not task.uses_host_clock]
    late = [task for task in reversed(tasks) if task.uses_host_clock]
    print("Compiling ahead.", flush=True)
    needs, done, rendering = ahead.needs(tasks), [], []

    def measure(task: Task) -> None:
        task.measure()
        if task.code:
            done.append(task)
        else:
            rendering.append(pool.submit(task.finish))

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        with ahead.compiling(b"".join(needs[task] for task in early or late), arch, quietly=False):
            pass
        with (
            ahead.compiling(b"".join(needs.values()), arch, quietly=True)
            if early
            else nullcontext()
        ):
            for task in early:
                measure(task)
        for task in late:
            measure(task)
        return done + [future.result() for future in rendering]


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
    task = Task(notebook, changes, card or "cpu", base, scratch.resolve() / "drafts", request.quick)
    if card:
        yield task
        return
    for name, path in held.items():
        yield replace(task, card=name, recording=path)
    if notebook.runs_on_cpu and not request.recorded:
        yield replace(task, base=scratch)
    elif not held and request.names:  # It may measure on the CPU, or else will say what it lacks.
        if request.recorded:
            raise UsageError(f"{notebook.name} has no recording under data/.")
        yield replace(task, base=scratch)
    elif not held:
        print(f"{notebook.name}: no recording, so no report.")
