"""Tries a variant in a child process, where a crash or an endless loop harms nobody."""

import contextlib
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import cloudpickle

from perfkit.errors import Error, UsageError, describe

# For imports and inputs. The variant's own time limit starts after them.
START_S = 600
CHILD = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from perfkit.harness.isolation import child; child(sys.argv[2])"
)


def pack(value: Any, what: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise UsageError(
            f"isolate=True must send {what} to a child process, and cannot: {describe(error)}. "
            "Make streams, locks and device arrays inside the function, or in `prepare`."
        ) from None


def trial(task: bytes, shape: dict[str, Any], timeout: float) -> dict[str, Any] | None:
    """The fields of a failed gate record, or None if the variant survived and was right.

    `task` is a pickled callable of the shape, and of a function to call once it is set up.
    """
    with tempfile.TemporaryDirectory(prefix="perfkit-") as name:
        folder = Path(name)
        (folder / "task").write_bytes(pickle.dumps((task, shape, timeout)))
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", CHILD, json.dumps(list(map(str, sys.path))), name],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            deadline = time.monotonic() + START_S
            while process.poll() is None and not (folder / "ready").exists():
                if time.monotonic() > deadline:
                    break
                time.sleep(0.01)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
            code = process.poll()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if (folder / "answer").exists():
            return pickle.loads((folder / "answer").read_bytes())
        last = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2][:300]
        if not (folder / "ready").exists():
            raise Error(f"The child process for isolate=True did not start: {last or code}")
    if code is None or code == -signal.SIGALRM:
        return {"reason": f"it passed the time limit of {timeout:g} s, and was stopped"}
    ending = f"exited with code {code}" if code >= 0 else f"crashed ({signal.Signals(-code).name})"
    return {"reason": f"its process {ending}" + (f": {last}" if last else "")}


def child(name: str) -> None:
    folder = Path(name)
    task, shape, timeout = pickle.loads((folder / "task").read_bytes())

    def ready() -> None:
        signal.alarm(
            math.ceil(timeout) + 5
        )  # Ends this process even if its parent has been killed.
        (folder / "ready").touch()

    (folder / "draft").write_bytes(pickle.dumps(pickle.loads(task)(shape, ready)))
    (folder / "draft").replace(folder / "answer")
    os._exit(0)  # Threads that the variant left behind must not keep the process alive.
