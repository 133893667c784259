"""Whether a recording still answers its notebook: the same rows, from the same code.

The notebook's cells, up to the one that finishes its study, replay the recording in a child
process. Whatever that replay finds missing or changed is a reason.
"""

import linecache
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from perfkit.harness.study import Orders
from perfkit.project.execution import child_environment
from perfkit.project.notebooks import Notebook

CHILD = "import sys; from perfkit.project.staleness import rehearse; rehearse(sys.argv[1])"


def reasons(notebook: Notebook, recording: Path) -> list[str]:
    with tempfile.TemporaryDirectory(prefix="perfkit-") as folder:
        notes = Path(folder) / "notes"
        notes.touch()
        orders = Orders(replay_from=str(recording.resolve()), notes_to=str(notes))
        done = subprocess.run(
            [sys.executable, "-c", CHILD, str(notebook.path)],
            cwd=notebook.path.parent,
            env={**os.environ, **child_environment(orders), "MPLBACKEND": "agg"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        found = list(dict.fromkeys(notes.read_text("utf-8").splitlines()))
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        found.append(f"the notebook cannot replay it: {last}")
    return found


def rehearse(path: str) -> None:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    config: Any = Config()
    config.HistoryManager.enabled = False
    shell = InteractiveShell.instance(config=config)
    cells = [cell.source for cell in Notebook.read(Path(path)).code_cells]
    last = max((at for at, cell in enumerate(cells) if ".finish()" in cell), default=len(cells))
    for at, cell in enumerate(cells[: last + 1]):
        source, name = shell.transform_cell(cell), f"<cell {at}>"
        # Fingerprints read the source from here.
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        exec(compile(source, name, "exec"), shell.user_ns)
