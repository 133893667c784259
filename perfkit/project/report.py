"""`perfkit report`: decides what each notebook measures or replays, and where that is written."""

import contextlib
import functools
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from perfkit import driver, files
from perfkit.errors import UsageError, unknown
from perfkit.project import (
    dry_run,
    index,
    mock_imports,
    notebooks,
    parameters,
    recordings,
    staleness,
)
from perfkit.project.execution import interruptible
from perfkit.project.notebooks import Notebook
from perfkit.project.staleness import State
from perfkit.project.tasks import Task
from perfkit.report.run import load
from perfkit.threads import core_count


@dataclass(frozen=True)
class Request:
    """The arguments of `perfkit report`. `given` holds the parameters as they were typed."""

    names: Sequence[str]
    given: dict[str, object]
    quick: bool = False
    recorded: bool = False
    stale: bool = False
    out: Path | None = None
    explain: bool = False


def report(request: Request) -> int:
    root = files.project_root()
    chosen, codes = _readable(notebooks.paths(root, request.names), alone=len(request.names) == 1)
    chosen = chosen if request.names else sorted(chosen, key=lambda notebook: notebook.budget_s)
    known = {name: None for notebook in chosen for name in notebook.defaults()}
    for name in (name for name in request.given if name not in known):
        raise unknown("parameter", name, known)
    no_gpu = "--recorded" if request.recorded else driver.why_no_gpu()
    card = None if no_gpu else recordings.folder_of(driver.card(), root)
    tasks = [task for notebook in chosen for task in _tasks(notebook, request, root, card)]
    if no_gpu:
        print(f"Nothing was measured on a GPU ({no_gpu}).")
    if request.stale and not tasks:
        print("No recording is stale.")
    # Replays run side by side. Whatever measures comes after them, and has the machine to itself.
    # The longest replays start first, so that no core waits long for the last.
    replays = [task for task in tasks if task.recording]
    replays.sort(key=lambda task: -task.notebook.budget_s)
    live = [task for task in tasks if not task.recording]
    tasks = [*replays, *live]
    try:
        outcomes = interruptible([task.run for task in replays], core_count())
        if card and not request.quick:
            _compile_together(live, root)
        outcomes += interruptible([task.run for task in live], workers=1)
    except KeyboardInterrupt:
        kept = ", ".join(str(files.shown(path)) for task in live for path in task.kept_drafts())
        raise KeyboardInterrupt(kept and f"What was measured is kept in {kept}.") from None
    written: dict[tuple[Path, Path], dict[tuple[str, str], State]] = {}
    for task, outcome in zip(tasks, outcomes, strict=True):
        if outcome.state:
            written.setdefault((task.base, task.drafts), {})[task.card, task.name] = outcome.state
    for (base, drafts), states in written.items():
        if base == root:
            states |= _other_states(root, states)
        with files.locked(drafts):
            index.write(base / "reports", states)
    done = [task for task, outcome in zip(tasks, outcomes, strict=True) if outcome.state]
    if done:
        page = done[0].page if len(chosen) == 1 else done[0].base / "reports" / "index.html"
        print(f"Open {files.shown(page)}")
    return max([*codes, *(outcome.code for outcome in outcomes)], default=0)


def _compile_together(tasks: Sequence[Task], root: Path) -> None:
    """Fills the cache with the kernels of several built-in studies.

    Each sweep compiles its own kernels in parallel, but most have too few to keep the cores busy.
    """
    card = driver.card()
    listings = []
    for task in tasks:
        recording = next(iter(recordings.find(root, task.name).values()), None)
        if recording and task.notebook.built_in and not task.parameters:
            listings.append(functools.partial(dry_run.kernels, task.notebook, recording, card))
    if len(listings) < 2:
        return
    from perfkit.lang.cache import compile_kernels

    began = time.monotonic()
    kernels = {kernel: None for own in interruptible(listings, core_count()) for kernel in own}
    with contextlib.suppress(Exception):  # Each kernel is tried again at its gate.
        compile_kernels(kernels, card.arch, progress=sys.stderr.isatty())
        print(f"{len(kernels)} kernels were ready in {time.monotonic() - began:.0f} s.", flush=True)


def _readable(paths: Sequence[Path], alone: bool) -> tuple[list[Notebook], list[int]]:
    """A notebook that cannot even be read counts as failed, and the others go on."""
    found = []
    codes = []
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


def _other_states(root: Path, known: index.States) -> dict[tuple[str, str], State]:
    """The states of the reports that were there before, and of those that a replay left unknown."""

    def state(key: tuple[str, str]) -> State | None:
        card, study = key
        try:
            notebook = Notebook.read(*notebooks.paths(root, [study]))
            recording = recordings.find(root, study, notebook.built_in)[card]
        except (UsageError, KeyError):
            return None
        lacks_package = mock_imports.missing(notebook.mock_imports)
        if key in known and (lacks_package or staleness.of_method(load(recording))):
            return None  # Compiling could tell no more than the replay did.
        return dry_run.state(notebook, recording)

    keys = [(page.parent.name, page.stem) for page in index.report_pages(root / "reports")]
    keys = [key for key in keys if known.get(key, "unknown") == "unknown"]
    states = interruptible([functools.partial(state, key) for key in keys], core_count())
    return {key: found for key, found in zip(keys, states, strict=True) if found}


def _tasks(notebook: Notebook, request: Request, root: Path, card: str | None) -> Iterator[Task]:
    changes = parameters.changed(request.given, notebook.defaults())
    # data/ and reports/ hold only the project's own notebooks, as they are committed.
    own = notebook.built_in or notebook.path.parent == notebooks.home(root).resolve()
    scratch = request.out or root / "build"
    is_usual = own and not (changes or request.quick or request.explain or request.out)
    base = root if is_usual else scratch
    recorded = recordings.find(root, notebook.name, notebook.built_in)
    if request.stale:
        relevant = {name: path for name, path in recorded.items() if card in (None, name)}
        if relevant and not any(dry_run.doubts(notebook, path) for path in relevant.values()):
            return
    task = Task(notebook, changes, card or "cpu", base, scratch.resolve() / "drafts", request.quick)
    task = replace(task, explain=request.explain)
    if card:
        yield task
        return
    for name, path in recorded.items():
        yield replace(task, card=name, recording=path)
    if notebook.runs_on_cpu and not request.recorded:
        yield replace(task, base=scratch)
    elif (
        not recorded and request.names
    ):  # It may measure on the CPU, or else will say what it lacks.
        if request.recorded:
            raise UsageError(f"{notebook.name} has no recording under data/.")
        yield replace(task, base=scratch)
    elif not recorded:
        print(f"{notebook.name}: no recording, so no report.")
