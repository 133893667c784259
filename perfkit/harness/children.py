"""Runs a task in a child process, where a crash, an endless loop or a profiler harms nobody."""

import contextlib
import faulthandler
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perfkit import files
from perfkit.errors import Error, describe, is_out_of_memory
from perfkit.harness import pickling

CHILD = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from perfkit.harness.children import main; main(sys.argv[2])"
)
# The child has this long for each step of its own, such as its imports or the reference.
OWN_STEP_S = 600
WATCHDOG_MARGIN_S = 5
POLL_S = 0.05
MAX_LOG_BYTES = 1 << 16


class Channel:
    """How a task speaks to its parent."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self._steps = (folder / "steps").open("ab", buffering=0)
        self._items = (folder / "items").open("ab", buffering=0)
        self._timeout = timeout

    def announce(self, variant: str | None) -> None:
        """Names the variant that is about to run, which starts its time limit. None ends that."""
        # This watchdog ends the process even if its parent has been killed.
        seconds = (self._timeout if variant else OWN_STEP_S) + WATCHDOG_MARGIN_S
        faulthandler.dump_traceback_later(seconds, exit=True)
        self._steps.write(f"{'' if variant is None else json.dumps(variant)}\n".encode())

    def send(self, item: object) -> None:
        """The parent gets it even if this process dies later."""
        self._items.write(pickle.dumps(item))


@dataclass(frozen=True)
class Outcome:
    """What a child sent, and how it ended.

    error: what its task raised.
    death: how it ended, if its task neither returned nor raised.
    variant: the last that it announced.
    """

    items: list[Any]
    error: Exception | None
    death: str | None
    variant: str
    log: str


def run(
    task: Callable[[Channel], None],
    timeout: float,
    launcher: Sequence[str] = (),
    deadline: float = math.inf,
    items: list[Any] | None = None,
) -> Outcome:
    """`timeout` is for each step of a variant. `launcher` is a program that starts the child.

    `items` receives what the child sent, even if the wait for it is interrupted.
    """
    items = [] if items is None else items
    with tempfile.TemporaryDirectory(prefix="perfkit-") as name:
        folder = Path(name)
        job = pickling.ModuleFiles.of_this_process(), pickle.dumps(task), timeout
        (folder / "job").write_bytes(pickle.dumps(job))
        for empty in ("steps", "items"):
            (folder / empty).touch()
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                [
                    *launcher,
                    sys.executable,
                    "-c",
                    CHILD,
                    json.dumps(list(map(str, sys.path))),
                    name,
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            code = _wait(process, folder / "steps", timeout, deadline)
        finally:
            _kill(process)
            items += _items(folder / "items")
        started = [json.loads(line) for line in (folder / "steps").read_text().split("\n") if line]
        variant = started[-1] if started else ""
        text = (folder / "log").read_bytes()[-MAX_LOG_BYTES:].decode(errors="replace").strip()
        if (folder / "answer").exists():
            return Outcome(
                items, pickle.loads((folder / "answer").read_bytes()), None, variant, text
            )
    death = _ending(code, text.rpartition("\n")[2][:300], timeout if variant else OWN_STEP_S)
    return Outcome(items, None, death, variant, text)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Where there are process groups, it also ends whatever the child has started."""
    if os.name == "posix":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def _items(path: Path) -> Iterator[Any]:
    with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(file)


def _wait(process: subprocess.Popen[bytes], steps: Path, timeout: float, end: float) -> int | None:
    """Gives the exit code, or None if a step took too long.

    The child adds a variant's name to `steps` as that starts to run, and an empty line as it ends.
    """
    deadline = time.monotonic() + OWN_STEP_S
    with steps.open("rb", buffering=0) as lines:
        while time.monotonic() < min(deadline, end):
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(POLL_S)
            if news := lines.read():
                is_variant = bool(json.loads(news.splitlines()[-1] or "null"))
                deadline = time.monotonic() + (timeout if is_variant else OWN_STEP_S)
    return None


def _ending(code: int | None, last_line: str, timeout: float) -> str:
    if code is None:
        return f"it passed the time limit of {timeout:g} s (timeout=), and was stopped"
    ending = f"exited with code {code}" if code >= 0 else f"crashed ({signal.Signals(-code).name})"
    return f"its process {ending}" + (f": {last_line}" if last_line else "")


def main(name: str) -> None:
    folder = Path(name)
    answer: Exception | None = None
    try:
        modules, task, timeout = pickle.loads((folder / "job").read_bytes())
        modules.enter()
        pickle.loads(task)(Channel(folder, timeout))
    except Exception as error:
        kind = MemoryError if is_out_of_memory(error) else type(error)
        known = issubclass(kind, Error | MemoryError)
        answer = kind(str(error)) if known else Error(f"A child process failed: {describe(error)}")
    files.replace(folder / "answer", pickle.dumps(answer))
    os._exit(0)  # Threads that a variant left behind must not keep the process alive.
