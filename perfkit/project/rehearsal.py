"""Runs a notebook's cells, up to the one that finishes its study, in a child that measures nothing.

That shows whether a recording still answers the notebook, or which kernels it is going to need.
"""

import ast
import contextlib
import gc
import hashlib
import json
import linecache
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from perfkit.device.compiler import cache_folder
from perfkit.harness.study import Orders
from perfkit.project import files
from perfkit.project.execution import child_environment
from perfkit.project.notebooks import Notebook
from perfkit.runs.recordings import PACKAGE

CHILD = "import sys; from perfkit.project.rehearsal import rehearse; rehearse(*sys.argv[1:])"
TIME_LIMIT_S = 600


def staleness(notebook: Notebook, recording: Path) -> list[str]:
    """Whatever a replay of the recording finds missing or changed."""
    notes, failure = in_child(notebook, Orders(replay_from=str(recording.resolve())))
    found = list(dict.fromkeys(notes.decode().splitlines()))
    return found + ([f"the notebook cannot replay it: {failure}"] if failure else [])


def is_stale(notebook: Notebook, recording: Path) -> bool:
    """The answer is kept for as long as no file that could change it does."""
    homes = dict.fromkeys([PACKAGE, notebook.folder])
    code = [
        path
        for home in homes
        for path in sorted(home.glob("**/*.py" if home == PACKAGE else "*.py"))
    ]
    digest = hashlib.sha256()
    for path in (notebook.path, recording, *code):
        digest.update(path.read_bytes())
    kept = cache_folder() / "staleness" / digest.hexdigest()[:32]
    with contextlib.suppress(OSError):
        if notebook.built_in:  # Any other may import code from anywhere.
            return kept.read_text() == "stale"
    stale = bool(staleness(notebook, recording))
    with contextlib.suppress(OSError):
        files.replace(kept, "stale" if stale else "current")
    return stale


def in_child(notebook: Notebook, orders: Orders) -> tuple[bytes, str]:
    """The study's notes, and the last line of the error if the child failed."""
    with tempfile.TemporaryDirectory(prefix="perfkit-") as folder:
        notes = Path(folder) / "notes"
        notes.touch()
        own = child_environment(replace(orders, notes_to=str(notes))) | {"MPLBACKEND": "agg"}
        command = [sys.executable, "-c", CHILD, str(notebook.path), json.dumps(orders.parameters)]
        try:
            done = subprocess.run(
                command,
                cwd=notebook.folder,
                env=os.environ | own,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=TIME_LIMIT_S,
            )
        except subprocess.TimeoutExpired:
            return notes.read_bytes(), f"it took over {TIME_LIMIT_S} s"
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return notes.read_bytes(), (last or "its process died") if done.returncode else ""


def rehearse(path: str, parameters: str = "{}") -> None:
    gc.set_threshold(100_000)  # The process is brief, and nearly all that it makes stays in use.
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    config: Any = Config()
    config.HistoryManager.enabled = False
    shell = InteractiveShell.instance(config=config)
    cells = Notebook.read(Path(path)).until_finished().code_cells
    for at, cell in enumerate(cells):
        source, name = shell.transform_cell(cell.source), f"<cell {at}>"
        # Fingerprints read the source from here.
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        tree = ast.parse(source, name)
        ends = [i for i, step in enumerate(tree.body) if ".finish()" in ast.unparse(step)]
        if ends and at == len(cells) - 1:  # What follows only displays, and statistics are slow.
            del tree.body[ends[-1] + 1 :]
        exec(compile(tree, name, "exec"), shell.user_ns)
        if "parameters" in cell.metadata.get("tags", ()):
            shell.user_ns.update(json.loads(parameters))
    gc.freeze()  # Or exiting would search it all once more.
