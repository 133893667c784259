"""Runs a notebook through papermill, in a Jupyter kernel of this very interpreter."""

import contextlib
import logging
import math
import os
import sys
import tempfile
import textwrap
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

import nbformat
import papermill
import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from perfkit.errors import UsageError, uncoloured
from perfkit.files import PACKAGE
from perfkit.project.configuration import RunConfiguration
from perfkit.project.notebooks import Notebook

# A cell is stopped after this many times its notebook's budget, since slower cards need room.
TIME_LIMIT_FACTOR = 20
# A budget is for the notebook's defaults. Other parameters, such as a large model, get this long.
LIMIT_WITH_PARAMETERS_S = 4 * 3600
# These make glibc keep freed memory. References make many large temporary arrays, and faulting in
# new pages for each can take longer than the arithmetic, above all in a virtual machine.
KEEP_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
}
POLL_S = 0.05

T = TypeVar("T")


class NotebookFailed(Exception):
    """Says which cell failed, and how."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Stopped(Exception):
    """The notebook was ended because its caller was interrupted."""


# A job of `interruptible` has its kernels' managers here, and its flag of having been stopped.
_job = threading.local()


def interruptible(jobs: Sequence[Callable[[], T]], workers: int) -> list[T]:
    """Runs jobs that execute notebooks, in threads. An interrupt ends every notebook at once.

    In the main thread, papermill and nbclient would each handle the signal in a way of their own.
    """
    managers: list[AsyncKernelManager] = []
    stopped = threading.Event()

    def enter() -> None:
        _job.managers, _job.stopped = managers, stopped

    with ThreadPoolExecutor(workers, initializer=enter) as pool:
        futures = [pool.submit(job) for job in jobs]
        try:
            return [future.result() for future in futures]
        except KeyboardInterrupt:
            stopped.set()
            for future in futures:
                future.cancel()
            while wait(futures, POLL_S).not_done - {each for each in futures if each.cancelled()}:
                for manager in list(managers):
                    _kill(manager)
            raise


def _kill(manager: AsyncKernelManager) -> None:
    if process := getattr(manager.provisioner, "process", None):
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()


def execute(
    notebook: Notebook,
    parameters: Mapping[str, object],
    configuration: RunConfiguration,
    quiet: bool = False,
) -> nbformat.NotebookNode:
    """Returns the notebook with its outputs. Unless it is `quiet`, its stderr shows as it runs."""
    try:
        return _execute(notebook, parameters, configuration, quiet)
    except Exception:
        if hasattr(_job, "stopped") and _job.stopped.is_set():
            raise Stopped from None
        raise


def _execute(
    notebook: Notebook,
    parameters: Mapping[str, object],
    configuration: RunConfiguration,
    quiet: bool,
) -> nbformat.NotebookNode:
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    limit_s = math.ceil(TIME_LIMIT_FACTOR * notebook.budget_s)
    if parameters:
        limit_s = max(limit_s, LIMIT_WITH_PARAMETERS_S)
    arguments = ["--HistoryManager.enabled=False", "--log-level=CRITICAL"]
    if notebook.mock_imports:
        module = "__import__('importlib').import_module('perfkit.project.mock_imports')"
        line = f"{module}.mock_missing({notebook.mock_imports!r})"
        arguments.append(f"--IPKernelApp.code_to_run={line}")
    with tempfile.TemporaryDirectory(prefix="perfkit-") as folder:
        source = Path(folder) / "notebook.ipynb"  # papermill reads braces in a path as a template.
        nbformat.write(notebook.content(), source)
        try:
            return papermill.execute_notebook(
                source,
                None,
                dict(parameters),
                kernel_name="perfkit",
                kernel_manager_class=_kernel_manager(configuration),
                language="python",
                # papermill's own `cwd` would change the folder of every thread of this process.
                resources={"metadata": {"path": str(notebook.folder)}},
                progress_bar=False,
                request_save_on_cell_execute=False,
                stderr_file=None if quiet else sys.stderr,
                execution_timeout=limit_s,
                extra_arguments=arguments,
            )
        except papermill.PapermillExecutionError as error:
            if error.ename == UsageError.__name__:
                raise NotebookFailed(f"cell {error.exec_count}: {error.evalue}", 2) from None
            cell = "\n".join(f"    {line}" for line in error.source.splitlines()[:8])
            last = uncoloured("\n".join(error.traceback[-2:])).strip()
            raise NotebookFailed(f"cell {error.exec_count} failed:\n{cell}\n{last}") from None
        except CellTimeoutError as error:
            cell = textwrap.indent(str(error).partition("-" * 19)[2].strip("-\n"), "    ")
            message = f"this cell passed its time limit of {limit_s} s:\n{cell}"
            raise NotebookFailed(message) from None
        except DeadKernelError:
            raise NotebookFailed("its process died") from None


def child_environment(configuration: RunConfiguration) -> dict[str, str]:
    """A child starts in another folder, and must find this perfkit even if it is not installed."""
    paths = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    if "-packages" not in PACKAGE.parent.name:
        paths.append(str(PACKAGE.parent))
    memory = {name: os.environ.get(name, value) for name, value in KEEP_MEMORY.items()}
    return {"PYTHONPATH": os.pathsep.join(paths), **memory, **configuration.as_environment()}


def _kernel_manager(configuration: RunConfiguration) -> type[AsyncKernelManager]:
    """The user's `python3` kernel may belong to another environment, so this describes its own."""
    variables = child_environment(configuration)
    spec = KernelSpec(
        argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        language="python",
        # Jupyter reads a dollar sign in these values as the start of a variable.
        env={name: text.replace("$", "$$") for name, text in variables.items()},
    )

    class KernelManager(AsyncKernelManager):
        kernel_spec = spec

        def __init__(self, **settings: Any) -> None:
            if sys.platform == "linux":
                # Jupyter picks TCP ports before its kernel binds them, so another process can take
                # one first. An abstract Unix socket (@) needs neither a port nor a short path.
                settings |= {"transport": "ipc", "ip": f"@perfkit-{uuid.uuid4().hex}"}
            super().__init__(**settings)
            getattr(_job, "managers", []).append(self)

    return KernelManager
