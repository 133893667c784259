"""Runs a notebook through papermill, in a kernel of this very interpreter."""

import json
import logging
import math
import os
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from perfkit.errors import UsageError, uncoloured
from perfkit.harness.study import Orders
from perfkit.project.notebooks import Notebook
from perfkit.runs.recordings import PACKAGE

KERNEL = "perfkit"
# A cell is stopped after this many times its notebook's budget: slower cards need room.
TIME_LIMIT_FACTOR = 20
# Makes glibc keep freed memory. References make many large temporary arrays, and faulting in new
# pages for each can take longer than the arithmetic, above all in a virtual machine.
KEEP_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
}


class NotebookFailed(Exception):
    """Says which cell failed, and how."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def execute(notebook: Notebook, parameters: Mapping[str, Any], orders: Orders) -> Any:
    """The notebook with its outputs. Its progress shows in the terminal."""
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    limit_s = math.ceil(TIME_LIMIT_FACTOR * notebook.budget_s)
    with tempfile.TemporaryDirectory(prefix="perfkit-") as name, _own_kernel(Path(name), orders):
        source = Path(name) / "notebook.ipynb"  # papermill reads braces in a path as a template.
        nbformat.write(notebook.content(), source)
        try:
            return papermill.execute_notebook(
                source,
                None,
                dict(parameters),
                kernel_name=KERNEL,
                language="python",
                cwd=notebook.folder,
                progress_bar=False,
                request_save_on_cell_execute=False,
                stderr_file=sys.stderr,
                execution_timeout=limit_s,
                extra_arguments=["--HistoryManager.enabled=False", "--log-level=CRITICAL"],
            )
        except papermill.PapermillExecutionError as error:
            if error.ename == UsageError.__name__:
                raise NotebookFailed(f"cell {error.exec_count}: {error.evalue}", 2) from None
            cell = "\n".join(f"    {line}" for line in error.source.splitlines()[:8])
            last = uncoloured("\n".join(error.traceback[-2:])).strip()
            raise NotebookFailed(f"cell {error.exec_count} failed:\n{cell}\n{last}") from None
        except CellTimeoutError as error:
            cell = textwrap.indent(str(error).partition("-" * 19)[2].strip("-\n"), "    ")
            raise NotebookFailed(
                f"this cell passed its time limit of {limit_s} s:\n{cell}"
            ) from None
        except DeadKernelError:
            raise NotebookFailed("its process died") from None


def child_environment(orders: Orders) -> dict[str, str]:
    """A child starts in another folder, and must find this perfkit even if it is not installed."""
    paths = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    paths += [] if "-packages" in PACKAGE.parent.name else [str(PACKAGE.parent)]
    memory = {name: os.environ.get(name, value) for name, value in KEEP_MEMORY.items()}
    return {"PYTHONPATH": os.pathsep.join(paths), **memory, **orders.as_environment()}


@contextmanager
def _own_kernel(folder: Path, orders: Orders) -> Iterator[None]:
    """The user's `python3` kernel may belong to another environment, so this one is made anew."""
    spec = {
        "argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": KERNEL,
        "language": "python",
        # Jupyter reads a dollar sign in these values as the start of a variable.
        "env": {name: text.replace("$", "$$") for name, text in child_environment(orders).items()},
    }
    (folder / "kernels" / KERNEL).mkdir(parents=True)
    (folder / "kernels" / KERNEL / "kernel.json").write_text(json.dumps(spec), "utf-8")
    before = os.environ.get("JUPYTER_PATH")
    os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, [str(folder), before]))
    try:
        yield
    finally:
        if before is None:
            del os.environ["JUPYTER_PATH"]
        else:
            os.environ["JUPYTER_PATH"] = before
