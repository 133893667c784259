"""`compare`, which every study goes through, and a single launch for a profiler."""

import inspect
import os
import threading
import uuid
import warnings
from collections.abc import Iterable, Mapping, Sequence

from perfkit.arrays import Array
from perfkit.errors import DeviceError, Error, RunFileError, UnsupportedError, require, unknown
from perfkit.files import cache_folder
from perfkit.harness.check.binding import Binding, SingleLaunch
from perfkit.harness.check.judge import Fault
from perfkit.harness.check.staging import Buffers, DeviceInputs
from perfkit.harness.check.verifier import Verifier
from perfkit.harness.devices import find_device, why_skipped, working_on
from perfkit.harness.preflight import preflight
from perfkit.harness.recorder import Recorder
from perfkit.harness.sweep import Sweep
from perfkit.report.run import Run
from perfkit.runs.journal import Journal, as_path
from perfkit.spec import DeviceKind, Explain, Mode, Problem, Variants, with_defaults
from perfkit.spec.options import ROUNDS, TIMEOUT_S, WARMUP_S, Options

# Two sweeps at once would disturb each other's times, and they share one stream.
ONE_AT_A_TIME = threading.RLock()


def compare(
    problem: Problem,
    variants: Variants,
    shapes: Iterable[Mapping[str, object]] | None = None,
    *,
    modes: Mode | Iterable[Mode] | None = None,
    warmup: float = WARMUP_S,
    rounds: int = ROUNDS,
    seed: int = 0,
    device: DeviceKind = "gpu",
    devices: Iterable[int] | None = None,
    isolate: bool = False,
    timeout: float = TIMEOUT_S,
    save: str | os.PathLike[str] | None = None,
    progress: bool = True,
    explain: bool | Explain = False,
) -> Run:
    """Checks every variant at every shape, and times those that are right.

    variants: functions or `Variant`s, as a list or a dict by name. The first is the baseline.
    modes: any of "solo", "batched", "warm" and "cold"; by default "cold", and "solo" on the CPU.
    warmup: seconds of untimed launches for each variant and mode.
    rounds: samples of each variant and mode.
    devices: the card of each of the problem's ranks. By default, they share the current one.
    isolate: runs the variants in child processes. One fails if it crashes, or if a step of its gate
        or one of its samples takes over `timeout` seconds.
    save: a run file, which is replaced only when the run is complete.
    explain: afterwards traces and profiles each timed variant in child processes, for
        `run.kernels`, `run.counters` and `run.findings`.
    """
    options = Options.checked(
        device=device,
        modes=modes,
        warmup=warmup,
        rounds=rounds,
        seed=seed,
        isolate=isolate,
        timeout=timeout,
        progress=progress,
        devices=devices,
        explain=explain,
    )
    return run_of(Sweep.checked(problem, variants, shapes, options).check_explained(), save)


def check_options(given: Iterable[str], known: Sequence[str] = ()) -> None:
    """Raises UsageError for a name that is not `known`, which is by default `compare`'s options."""
    known = known or list(inspect.signature(compare).parameters)[3:]
    for name in given:
        if name not in known:
            raise unknown("option", name, known)


def run_of(sweep: Sweep, save: str | os.PathLike[str] | None) -> Run:
    with ONE_AT_A_TIME:
        found = find_device(sweep.options.device, sweep.options.devices)
        journal = open_journal(save)
        recorder = Recorder(None if isinstance(found, str) else found, {}, journal)
        try:
            if isinstance(found, str):
                sweep.skip(found, recorder)
            else:
                sweep.measure(found, recorder)
        except DeviceError as error:
            journal.abandon()
            warnings.warn(f"The run is incomplete: {error}.", stacklevel=3)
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
    results = ("gate", "observation", "screening")
    if any(record["record"] in results for record in recorder.records):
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
    problem: Problem,
    variant: Variants,
    shape: Mapping[str, object],
    *,
    seed: int = 0,
    device: DeviceKind = "gpu",
) -> dict[str, Array]:
    """Prepares a variant as `compare` would, launches it exactly once, and gives its outputs.

    For a profiler: `ncu --profile-from-start off` sees this launch and nothing else. The outputs
    are not judged, but a write outside them raises an error.
    """
    options = Options.checked(device=device, seed=seed)
    sweep = Sweep.checked(problem, variant, [shape], options)
    require(len(sweep.variants) == 1, "launch_once takes a single variant.")
    with ONE_AT_A_TIME:
        found = find_device(device)
        chosen = sweep.variants[0]
        if isinstance(found, str):
            raise DeviceError(found)
        keys = with_defaults(problem, sweep.shapes[0])
        if reason := found.why_not(problem.library) or why_skipped(chosen, keys, found):
            raise UnsupportedError(f"{chosen.name!r} cannot run here: {reason}")
        with working_on(found, problem), found.using(chosen.library):
            (case,) = preflight(problem, sweep.variants, sweep.shapes, options, found).values()
            binding = Binding(DeviceInputs(found, case), chosen)
            buffers = Buffers(found, 1)
            binding.load_all(buffers)
            launch = SingleLaunch(binding, buffers)
            with found.profiled():
                launch()
            try:
                return Verifier(binding).read(buffers, 0, launch.result)
            except Fault as fault:
                raise Error(f"{chosen.name!r} is at fault: {fault}") from None
