"""`compare`, which every study goes through, and a single launch for a profiler."""

import os
import threading
import uuid
import warnings
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from perfkit.device.compiler import cache_folder
from perfkit.errors import DeviceError, Error, RunFileError, UnsupportedError
from perfkit.harness.binding import Binding
from perfkit.harness.calls import require
from perfkit.harness.case import Case
from perfkit.harness.gate import LOADED, Once
from perfkit.harness.judge import Fault
from perfkit.harness.options import ROUNDS, TIMEOUT_S, WARMUP_S, Options
from perfkit.harness.preflight import preflight, why_skipped
from perfkit.harness.problem import Problem
from perfkit.harness.recorder import Recorder
from perfkit.harness.staging import Buffers, Staged
from perfkit.harness.sweep import Sweep, find_device
from perfkit.runs.journal import Journal, as_path
from perfkit.runs.run import Run

# Two sweeps at once would disturb each other's times, and they share one stream.
ONE_AT_A_TIME = threading.RLock()


def compare(
    problem: Problem,
    variants: Any,
    shapes: Iterable[Mapping[str, Any]] | None = None,
    *,
    modes: str | Iterable[str] | None = None,
    warmup: float = WARMUP_S,
    rounds: int = ROUNDS,
    seed: int = 0,
    device: str = "gpu",
    devices: Iterable[int] | None = None,
    isolate: bool = False,
    timeout: float = TIMEOUT_S,
    save: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Run:
    """Checks every variant at every shape, and times those that are right.

    variants: functions or `Variant`s, as a list or a dict by name. The first is the baseline.
    modes: any of "solo", "batched", "warm" and "cold"; by default "cold", and "solo" on the CPU.
    warmup: seconds of untimed launches for each variant and mode.
    rounds: samples of each variant and mode.
    devices: the card of each of the problem's ranks. By default, they share the current one.
    isolate: tries each variant first in a child process, for at most `timeout` seconds.
    save: a run file, which is replaced only when the run is complete.
    """
    options = Options(device, modes, warmup, rounds, seed, isolate, timeout, progress, devices)
    sweep = Sweep.checked(problem, variants, shapes, options)
    with ONE_AT_A_TIME:
        found = find_device(device, options.devices)
        journal = open_journal(save)
        recorder = Recorder(None if isinstance(found, str) else found, {}, journal)
        try:
            sweep.measure(found, recorder)
        except DeviceError as error:
            journal.abandon()
            warnings.warn(f"The run is incomplete: {error}.", stacklevel=2)
            return Run(recorder.records)
        except BaseException as error:
            leave_journal(recorder, error)
            raise
        return close_journal(recorder)


def open_journal(save: str | os.PathLike[str] | None) -> Journal:
    """A run that is not to be saved is still written down, in case it is cut off."""
    if save is not None:
        return Journal(as_path(save))
    return Journal(cache_folder() / "runs" / f"{uuid.uuid4().hex[:8]}.jsonl", wanted=False)


def leave_journal(recorder: Recorder, error: BaseException) -> None:
    """After an interruption: keeps the journal if it holds any row, and says where it is."""
    assert recorder.journal is not None
    if any(record["record"] in ("gate", "observation") for record in recorder.records):
        if kept := recorder.journal.abandon():
            error.add_note(f"The rows finished so far can be read with pk.load({str(kept)!r}).")
    else:
        recorder.journal.discard()


def close_journal(recorder: Recorder) -> Run:
    assert recorder.journal is not None
    run = recorder.finish()
    try:
        recorder.journal.commit()
    except RunFileError as error:
        error.run = run
        raise
    return run


def launch_once(
    problem: Problem, variant: Any, shape: Mapping[str, Any], *, seed: int = 0, device: str = "gpu"
) -> dict[str, np.ndarray]:
    """Prepares a variant as `compare` would, launches it exactly once, and gives its outputs.

    For a profiler: `ncu --profile-from-start off` sees this launch and nothing else. The outputs
    are not judged, but a write outside them raises an error.
    """
    options = Options(device, seed=seed)
    sweep = Sweep.checked(problem, variant, [shape], options)
    require(len(sweep.variants) == 1, "launch_once takes a single variant.")
    with ONE_AT_A_TIME:
        found, chosen = find_device(device), sweep.variants[0]
        if isinstance(found, str):
            raise DeviceError(found)
        kept = preflight(problem, sweep.variants, sweep.shapes, options, found)
        case = next(iter(kept.values()), None) or Case(problem, sweep.shapes[0], seed)
        if reason := why_skipped(chosen, case.keys, found):
            raise UnsupportedError(f"{chosen.name!r} cannot run here: {reason}")
        binding, buffers = Binding(Staged(found, case), chosen), Buffers(found, 1)
        found.copy(binding.loads(buffers, 1, "scratch", *LOADED))
        with found.using(chosen.library):
            once = Once(binding, buffers)
            with getattr(found, "profiled", nullcontext)():
                once()
            try:
                return binding.read(buffers, 0, once.result)
            except Fault as fault:
                raise Error(f"{chosen.name!r} is at fault: {fault}") from None
