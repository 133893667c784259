"""A notebook's measurements: taken where there is a GPU, and otherwise replayed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from perfkit.errors import UsageError, require, unknown
from perfkit.files import project_root
from perfkit.frontends import benchmark
from perfkit.harness.compare import check_options
from perfkit.harness.devices import find_device
from perfkit.harness.sweep import Sweep
from perfkit.harness.tuning.tune import Tuning
from perfkit.project import recordings
from perfkit.project.backends import Measuring, Replaying
from perfkit.project.configuration import RunConfiguration
from perfkit.report.run import Run, load
from perfkit.spec import DeviceKind, Explain, Mode, Problem, Tolerance, Variants
from perfkit.spec.options import ROUNDS, WARMUP_S, Options

QUICK = {"rounds": 8, "warmup": 0.0}
SWEEP_OPTIONS = ("modes", "warmup", "rounds", "seed", "isolate", "timeout", "progress", "explain")


class Study:
    """Gathers a notebook's sweeps into one run. Only `perfkit report` saves that under `data/`.

    With no GPU it replays `data/<gpu>/<name>.jsonl`, or, with `fallback="cpu"`, measures on the
    CPU. `device` says whose rows it gives, "gpu" or "cpu"; `live` says whether it measures.
    `gpu` picks among several cards' recordings. `devices` and `explain` are as for `compare`.
    """

    def __init__(
        self,
        name: str,
        *,
        modes: Mode | Iterable[Mode] | None = None,
        warmup: float = WARMUP_S,
        rounds: int = ROUNDS,
        seed: int = 0,
        fallback: Literal["recording", "cpu"] = "recording",
        gpu: str | None = None,
        devices: Iterable[int] | None = None,
        explain: bool | Explain = False,
    ) -> None:
        require(isinstance(name, str) and bool(name), "A study's name must be text.")
        if fallback not in ("recording", "cpu"):
            raise unknown("fallback", fallback, ("recording", "cpu"))
        self.name = name
        self._configuration = configuration = RunConfiguration.from_environment()
        self._options = Options.checked(
            modes=modes,
            warmup=warmup,
            rounds=rounds,
            seed=seed,
            devices=devices,
            explain=explain or configuration.explain,
            progress=not configuration.piped,
        )
        self._backend = self._choose_backend(fallback, gpu)
        self.live = isinstance(self._backend, Measuring)
        card = Run(self._backend.records).card_record
        self.device: DeviceKind = card["kind"] if card else "gpu"

    def _choose_backend(self, fallback: str, gpu: str | None) -> Measuring | Replaying:
        configuration = self._configuration
        if configuration.replay_from:
            return Replaying(self.name, load(configuration.replay_from), configuration)
        found = find_device("gpu", self._options.devices)
        if isinstance(found, str) and fallback == "cpu":
            found = find_device("cpu")
        if isinstance(found, str):
            return Replaying(self.name, load(self._find_recording(gpu, found)), configuration)
        return Measuring(found, configuration)

    def _find_recording(self, gpu: str | None, why_no_gpu: str) -> Path:
        found = recordings.find(project_root(), self.name)
        if not found:
            raise UsageError(
                f"There is {why_no_gpu}, and no recording data/<gpu>/{self.name}.jsonl. "
                f"Run `perfkit report {self.name}` on a GPU, "
                "or pass fallback='cpu' to measure on the CPU."
            )
        if gpu is not None and gpu not in found:
            raise unknown(f"recorded GPU of {self.name!r},", gpu, found)
        return found[gpu or next(iter(found))]

    def compare(
        self,
        problem: Problem,
        variants: Variants,
        shapes: Iterable[Mapping[str, object]] | None = None,
        **options: Any,
    ) -> Run:
        """As `pk.compare`, with the study's settings as defaults. It returns this sweep's rows."""
        return self._run_of(self._sweep(problem, variants, shapes, options))

    def tune(
        self,
        problem: Problem,
        variant: Callable[..., Any],
        space: Mapping[str, Iterable[object]],
        shapes: Iterable[Mapping[str, object]] | None = None,
        *,
        constraint: Callable[..., bool] | None = None,
        budget_s: float | None = None,
        **options: Any,
    ) -> Run:
        """As `pk.tune`, with the study's settings as defaults. It returns this sweep's rows."""
        sweep = self._sweep(problem, variant, shapes, options)
        return self._run_of(Tuning.of(sweep, space, constraint, budget_s))

    def _sweep(
        self, problem: Problem, variants: object, shapes: object, options: Mapping[str, Any]
    ) -> Sweep:
        check_options(options, SWEEP_OPTIONS)
        settings = vars(self._options) | dict(options) | {"device": self.device}
        if self._configuration.quick and self.live:
            settings |= QUICK
        sweep = Sweep.checked(problem, variants, shapes, Options.checked(**settings))
        # What the study as a whole is to explain may be in another sweep.
        return sweep.check_explained() if "explain" in options else sweep

    def _run_of(self, sweep: Sweep) -> Run:
        if self._configuration.quick:
            sweep = replace(sweep, shapes=sweep.shapes[:1])
        records = self._backend.records
        earlier = len(records)
        self._backend.sweep(sweep)
        roofs = [record for record in records[:earlier] if record["record"] == "roof"]
        return Run([records[0], *roofs, *records[earlier:], *self._backend.ending])

    def bench(
        self,
        variants: Variants,
        inputs: Any,
        shapes: Iterable[Mapping[str, object]] | None = None,
        *,
        reference: Callable[..., Any] | None = None,
        tolerance: Tolerance | float | None = None,
        flops: Callable[..., float] | float | None = None,
        bytes: Callable[..., float] | float | None = None,
        edge_cases: Mapping[str, Callable[..., Any]] | None = None,
        name: str | None = None,
        **options: Any,
    ) -> Run:
        """As `pk.bench`, with the study's settings as defaults. It returns this sweep's rows."""
        settings = tolerance, flops, bytes, edge_cases, name
        declared = benchmark.declare(variants, inputs, shapes, reference, *settings)
        return self.compare(*declared, **options)

    def observe(self, name: str, fn: Callable[[], object]) -> Any:
        """Records what `fn()` returns, as JSON, for a measurement that is not a sweep.

        A replay returns the recorded value without calling `fn`, or None if there is none.
        """
        return self._backend.observe(name, fn)

    def finish(self) -> Run:
        """The run of every sweep so far. Under `perfkit report`, this completes the recording."""
        return self._backend.finish()
