"""Measures a case in child processes, where a crash or an endless loop harms nobody.

Each variant is first tried alone, so that one that damages memory harms no other. The survivors are
then measured together. If that child dies, the variant that was running fails, and a new child
measures the rest.
"""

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
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from perfkit import files
from perfkit.errors import DeviceError, Error, UsageError, describe, is_out_of_memory
from perfkit.harness import compiling, forks
from perfkit.harness.case_log import THE_PROBLEM, CaseLog
from perfkit.harness.case_runner import measure_case
from perfkit.harness.check.case import Case
from perfkit.harness.devices import find_device, working_on
from perfkit.runs.records import GateMetrics, Record, plain
from perfkit.spec import Options, Problem, Shape, Variant

CHILD = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from perfkit.harness.isolation import child; child(sys.argv[2])"
)
# The child has this long for each step of its own, such as its imports or the reference.
OWN_STEP_S = 600
POLL_S = 0.1
SHARED = ". It had survived a trial alone, and was the last to run in a process shared with others"


class Failure(NamedTuple):
    """Why a variant did not survive a child, or was wrong in its trial."""

    reason: str
    metrics: GateMetrics | None = None


class Job(NamedTuple):
    """What one child does. `sweep` comes from `pack`. A `trial` runs only that variant, briefly."""

    sweep: bytes
    shape: Shape
    failures: dict[str, Failure]
    trial: str | None = None


class Death(NamedTuple):
    """How a child ended without an answer, and the variant that had run last."""

    variant: str
    reason: str


def pack(problem: Problem, variants: Sequence[Variant], options: Options) -> bytes:
    """Variants are pickled together, so that they go on sharing what they share."""
    for variant in variants:
        try:
            cloudpickle.dumps((problem, variant))
        except Exception as error:
            raise UsageError(
                f"isolate=True must send {variant.part()} and its problem to a child process, and "
                f"cannot: {describe(error)}. "
                "Make streams, locks and device arrays inside the function, or in `prepare`."
            ) from None
    return bytes(cloudpickle.dumps((problem, variants, options)))


def measure_isolated(
    sweep: bytes, shape: Shape, runnable: Sequence[str], timeout: float, log: CaseLog
) -> None:
    """`runnable` names the variants that are not skipped at this shape."""
    failures: dict[str, Failure] = {}
    for name in runnable if len(runnable) > 1 else ():
        outcome = _run_child(Job(sweep, shape, {}, trial=name), timeout)
        if failure := Failure(outcome.reason) if isinstance(outcome, Death) else _failure(outcome):
            failures[name] = failure
    while isinstance(outcome := _run_child(Job(sweep, shape, failures), timeout), Death):
        shared = len(runnable) - len(failures) > 1
        failures[outcome.variant] = Failure(outcome.reason + SHARED if shared else outcome.reason)
    for record in outcome:
        if record["record"] == "conditions" and (others := record.get("others")):
            record["others"] = others - 1  # The child has counted this process, which was idle.
        log.emit(record)


def _failure(records: list[Record]) -> Failure | None:
    for record in records:
        if record["record"] == "gate" and record["status"] == "failed":
            metrics = {k: v for k, v in record.items() if k in GateMetrics.__annotations__}
            return Failure(record["reason"], plain(metrics))
    return None


def _run_child(job: Job, timeout: float) -> list[Record] | Death:
    """An error that is no variant's, such as the reference's, is raised again here."""
    with tempfile.TemporaryDirectory(prefix="perfkit-") as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps(job))
        (folder / "steps").touch()
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", CHILD, json.dumps(list(map(str, sys.path))), name],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            code = _wait(process, folder / "steps", timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        answer = None
        if (folder / "answer").exists():
            answer = pickle.loads((folder / "answer").read_bytes())
        started = [json.loads(line) for line in (folder / "steps").read_text().split("\n") if line]
        last = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2][:300]
    if isinstance(answer, list):
        return answer
    if answer and not (started and isinstance(answer, DeviceError)):
        raise answer
    if not started or started[-1] == THE_PROBLEM:
        ending = _ending(code, last, OWN_STEP_S)
        raise Error(f"A child of isolate=True ended in its imports, inputs or reference: {ending}.")
    return Death(started[-1], str(answer or _ending(code, last, timeout)))


def _wait(process: subprocess.Popen[bytes], steps: Path, timeout: float) -> int | None:
    """Gives the exit code, or None if a step took too long.

    The child adds a variant's name to `steps` as that starts to run, and an empty line as it ends.
    """
    deadline = time.monotonic() + OWN_STEP_S
    with steps.open("rb", buffering=0) as lines:
        while time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(POLL_S)
            if news := lines.read():
                is_variant = bool(json.loads(news.splitlines()[-1] or "null"))
                deadline = time.monotonic() + (timeout if is_variant else OWN_STEP_S)
    return None


def _ending(code: int | None, last_line: str, timeout: float) -> str:
    if code is None or code == -signal.SIGALRM:
        return f"it passed the time limit of {timeout:g} s (timeout=), and was stopped"
    ending = f"exited with code {code}" if code >= 0 else f"crashed ({signal.Signals(-code).name})"
    return f"its process {ending}" + (f": {last_line}" if last_line else "")


def child(name: str) -> None:
    folder = Path(name)
    answer: object
    try:
        answer = _measure(pickle.loads((folder / "job").read_bytes()), folder / "steps")
    except Exception as error:
        kind = MemoryError if is_out_of_memory(error) else type(error)
        known = issubclass(kind, Error | MemoryError)
        answer = kind(str(error)) if known else Error(f"isolate=True failed: {describe(error)}")
    files.replace(folder / "answer", pickle.dumps(answer))
    os._exit(0)  # Threads that a variant left behind must not keep the process alive.


def _measure(job: Job, steps: Path) -> list[Record]:
    problem, variants, options = pickle.loads(job.sweep)
    if job.trial:
        variants = [each for each in variants if each.name == job.trial]
        options = dataclasses.replace(options, rounds=1, warmup=0)
    device = find_device(options.device, options.devices)
    if isinstance(device, str):
        raise DeviceError(device)
    records: list[Record] = []
    with steps.open("ab", buffering=0) as lines, working_on(device, problem), forks.contained():

        def announce(variant: str | None) -> None:
            # The alarm ends this process even if its parent has been killed.
            signal.alarm(math.ceil(options.timeout if variant else OWN_STEP_S) + 5)
            lines.write(f"{'' if variant is None else json.dumps(variant)}\n".encode())

        case = Case(problem, job.shape, options.seed, kind=options.device)
        log = CaseLog(lambda each: records.append(plain(each)), problem.name, case.text, announce)
        if needed := compiling.needed_kernels(variants, [case.keys], device):
            compiling.compile_and_load(needed, device, shows_progress=False)
        for name, failure in job.failures.items():
            log.failed(name, *failure)
        measure_case(device, case, variants, options, log, left_out=job.failures)
    return records
