"""Measures a case in child processes, where a crash or an endless loop harms nobody.

Each variant is first tried alone, so that one that damages memory harms no other. The survivors are
then measured together. If that child dies, the variant that was running fails, and a new child
measures the rest.
"""

import contextlib
import dataclasses
import functools
import pickle
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from perfkit.device.base import Device
from perfkit.errors import DeviceError, Error, UsageError, describe
from perfkit.harness import children, compiling, forks, pickling
from perfkit.harness.case_log import CaseLog
from perfkit.harness.case_runner import measure_case
from perfkit.harness.check.case import Case
from perfkit.harness.devices import find_device, working_on
from perfkit.harness.torch_settings import TorchSettings
from perfkit.runs.records import GateMetrics, Record, plain
from perfkit.spec import Options, Problem, Shape, Variant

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
        if reason := why_unsendable(problem, variant):
            advice = "Make streams, locks and device arrays inside the function, or in `prepare`."
            raise UsageError(
                f"isolate=True must send {variant.part()} and its problem to a child process, and "
                f"cannot: {reason}. {advice}"
            )
    in_use = problem.library == "torch" or any(each.library == "torch" for each in variants)
    settings = [TorchSettings()] if in_use and "torch" in sys.modules else []
    return pickling.dumps((problem, variants, options, *settings))


def why_unsendable(problem: Problem, variant: Variant) -> str | None:
    try:
        pickling.dumps((problem, variant))
    except Exception as error:
        return describe(error)
    return None


@contextlib.contextmanager
def unpacked(sweep: bytes) -> Iterator[tuple[Device, Problem, list[Variant], Options]]:
    """In a child: works on the device of a sweep that `pack` has made."""
    problem, variants, options, *_ = pickle.loads(sweep)
    device = find_device(options.device, options.devices)
    if isinstance(device, str):
        raise DeviceError(device)
    with working_on(device, problem), forks.contained():
        yield device, problem, variants, options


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
    outcome = children.run(functools.partial(_measure, job), timeout)
    return death_of(outcome) or outcome.items


def death_of(outcome: children.Outcome) -> Death | None:
    """An error that is no variant's, such as the reference's, is raised again here."""
    if outcome.error and not (outcome.variant and isinstance(outcome.error, DeviceError)):
        raise outcome.error
    if outcome.death and not outcome.variant:
        where = "in its imports, inputs or reference"
        raise Error(f"A child of isolate=True ended {where}: {outcome.death}.")
    reason = outcome.death or outcome.error
    return Death(outcome.variant, str(reason)) if reason else None


def _measure(job: Job, channel: children.Channel) -> None:
    with unpacked(job.sweep) as (device, problem, variants, options):
        if job.trial:
            variants = [each for each in variants if each.name == job.trial]
            options = dataclasses.replace(options, rounds=1, warmup=0)
        case = Case(problem, job.shape, options.seed, kind=options.device)
        log = CaseLog(
            lambda record: channel.send(plain(record)), problem.name, case.text, channel.announce
        )
        if needed := compiling.needed_kernels(variants, [case.keys], device):
            compiling.compile_and_load(needed, device, shows_progress=False)
        for name, failure in job.failures.items():
            log.failed(name, *failure)
        measure_case(device, case, variants, options, log, left_out=job.failures)
