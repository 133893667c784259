"""Tries a variant in a child process, where a crash or an endless loop harms nobody."""

import contextlib
import dataclasses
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
from typing import NamedTuple

import cloudpickle

from perfkit import files
from perfkit.errors import DeviceError, Error, UsageError, describe
from perfkit.harness.case_log import CaseLog
from perfkit.harness.case_runner import measure_case
from perfkit.harness.check.case import Case
from perfkit.harness.devices import find_device, working_on
from perfkit.runs.records import GateMetrics, Record, plain
from perfkit.spec import Options, Problem, Shape, Variant

# The child has this long for its imports and inputs. The variant's time limit starts after them.
START_S = 600
CHILD = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from perfkit.harness.isolation import child; child(sys.argv[2])"
)


class Failure(NamedTuple):
    """Why a variant did not survive its trial, or was wrong in it."""

    reason: str
    metrics: GateMetrics | None = None


def pack(problem: Problem, variant: Variant, options: Options) -> bytes:
    brief = dataclasses.replace(options, isolate=False, rounds=1, warmup=0)
    try:
        return bytes(cloudpickle.dumps((problem, variant, brief)))
    except Exception as error:
        raise UsageError(
            f"isolate=True must send {variant.part()} and its problem to a child process, and "
            f"cannot: {describe(error)}. "
            "Make streams, locks and device arrays inside the function, or in `prepare`."
        ) from None


def trial(task: bytes, shape: Shape, timeout: float) -> Failure | None:
    """Gates the variant that `pack` made `task` of, and times it once in every mode."""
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
        return Failure(f"it passed the time limit of {timeout:g} s, and was stopped")
    ending = f"exited with code {code}" if code >= 0 else f"crashed ({signal.Signals(-code).name})"
    return Failure(f"its process {ending}" + (f": {last}" if last else ""))


def child(name: str) -> None:
    folder = Path(name)
    task, shape, timeout = pickle.loads((folder / "task").read_bytes())
    problem, variant, options = pickle.loads(task)
    failures = []

    def start_clock(_: Variant) -> bool:
        signal.alarm(math.ceil(timeout) + 5)  # This ends the process even if its parent is killed.
        (folder / "ready").touch()
        return True

    def keep_failure(record: Record) -> None:
        if record["record"] == "gate" and record["status"] == "failed":
            metrics = {k: v for k, v in record.items() if k in GateMetrics.__annotations__}
            failures.append(Failure(record["reason"], plain(metrics)))

    device = find_device(options.device, options.devices)
    if isinstance(device, str):
        raise DeviceError(device)
    try:
        with working_on(device, problem):
            case = Case(problem, shape, options.seed, kind=options.device)
            log = CaseLog(keep_failure, problem.name, case.text)
            measure_case(device, case, [variant], options, log, start_clock)
    except DeviceError as error:
        failures.append(Failure(str(error)))
    files.replace(folder / "answer", pickle.dumps(failures[0] if failures else None))
    os._exit(0)  # Threads that the variant left behind must not keep the process alive.
