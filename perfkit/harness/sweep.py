"""A sweep: one problem's variants over its shapes. It compiles, and then measures case by case."""

import difflib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tqdm import tqdm

from perfkit.device.base import Device
from perfkit.errors import DeviceError, is_out_of_memory, require, unknown
from perfkit.fingerprint import Trace
from perfkit.harness import compiling, forks, identity, isolation, progress
from perfkit.harness.case_log import CaseLog
from perfkit.harness.case_runner import measure_case
from perfkit.harness.check.case import Case
from perfkit.harness.check.float64_copies import reusing_memory
from perfkit.harness.devices import why_skipped, working_on
from perfkit.harness.explaining import Explaining
from perfkit.harness.preflight import preflight
from perfkit.harness.recorder import Recorder
from perfkit.harness.sources import source_records
from perfkit.runs.records import SweepRecord, VariantRecord, plain
from perfkit.spec import (
    Default,
    Explain,
    Options,
    Problem,
    Shape,
    Variant,
    as_recorded,
    checked_shapes,
    checked_variants,
    shape_text,
    with_defaults,
)

LOST = (
    "a fault in a kernel left the GPU unusable for this process. "
    "Restart it, and pass isolate=True to survive such faults"
)


def _warn_of_replaced(variants: Sequence[Variant]) -> None:
    """In a notebook, a list or a name from an earlier cell keeps a function as it was then."""
    given = [getattr(each.fn, "func", each.fn) for each in variants]
    for variant, fn in zip(variants, given, strict=True):
        scope = getattr(fn, "__globals__", {})
        if "get_ipython" in scope and variant.name.partition("(")[0] == fn.__qualname__:
            latest = scope.get(fn.__name__)
            code = getattr(latest, "__code__", fn.__code__)
            if code != fn.__code__ and not any(latest is each for each in given):
                warnings.warn(
                    f"This is an earlier definition of {fn.__name__} than the notebook's latest. "
                    "Run the cell that names it as a variant again.",
                    stacklevel=4,
                )


@dataclass(frozen=True)
class Sweep:
    """All that `compare` was asked to measure. `checked` makes one from what a user gave."""

    problem: Problem
    variants: list[Variant]
    shapes: list[Shape]
    options: Options

    @classmethod
    def checked(
        cls, problem: Problem, variants: object, shapes: object, options: Options
    ) -> "Sweep":
        kind = type(problem).__name__
        is_problem = isinstance(problem, Problem)
        advice = (
            "Make one with pk.Problem(name, inputs, reference), and arrays='torch' for tensors."
        )
        require(is_problem, f"The first argument must be a Problem, not a {kind}. {advice}")
        checked = checked_variants(variants)
        for each in checked:
            is_module = hasattr(each.fn, "named_parameters")
            require(not is_module, f"{each.name!r} is a PyTorch module. Pass it to pk.bench.")
            # A variant may serve several problems, so only a near miss counts as a misspelling.
            for name in each.limits.keys() - problem.edge_cases.keys():
                if difflib.get_close_matches(name, problem.edge_cases.keys() - each.limits.keys()):
                    raise unknown(f"edge case in {each.part('limits')},", name, problem.edge_cases)
        _warn_of_replaced(checked)
        if problem.arrays == "torch":
            checked = [
                replace(each, arrays="torch") if isinstance(each.arrays, Default) else each
                for each in checked
            ]
        return cls(problem, checked, checked_shapes(problem, shapes), options)

    def check_explained(self) -> "Sweep":
        """Raises UsageError if `explain` names a variant or a shape that is not here."""
        if explain := self.options.explain:
            known = [each.name for each in self.variants]
            for name in explain.variants or ():
                # `tune` has yet to make its configurations, whose names start with the variant's.
                is_configuration = any(name.startswith(f"{each}(") for each in known)
                if not (is_configuration or any(map(Explain(variants=name).names, known))):
                    raise unknown("variant to explain,", name, known)
            shapes = [with_defaults(self.problem, shape) for shape in self.shapes]
            for wanted in explain.shapes or ():
                if not any(wanted.items() <= shape.items() for shape in shapes):
                    raise unknown("shape to explain,", shape_text(wanted), map(shape_text, shapes))
        return self

    def declaration(self) -> SweepRecord:
        """The record that names every row to come. Making it runs none of the user's code."""
        problem = self.problem
        options = self.options
        record = SweepRecord(
            record="sweep",
            problem=problem.name,
            unit=problem.unit,
            tolerance="its own check" if problem.check else str(problem.tolerance or "default"),
            modes=list(options.modes),
            warmup=options.warmup,
            rounds=options.rounds,
            seed=options.seed,
            shapes=[as_recorded(shape) for shape in self.shapes],
            variants=[self._declared(variant) for variant in self.variants],
        )
        if problem.edge_cases:
            record["edge_cases"] = list(problem.edge_cases)
        if options.explain:
            record["explained"] = True
        if problem.ranks > 1:
            cards = set(options.devices[: problem.ranks]) if options.device == "gpu" else ()
            record["ranks"] = problem.ranks
            record["cards"] = max(len(cards), 1)
        return plain(record)

    def _fingerprint(self, variant: Variant) -> Trace:
        return identity.fingerprint_of(self.problem, variant)

    def _declared(self, variant: Variant) -> VariantRecord:
        found = self._fingerprint(variant)
        record = VariantRecord(
            name=variant.name,
            role=variant.role,
            pdl=variant.pdl,
            faulty=variant.faulty,
            about=variant.about,
            tolerance=str(variant.tolerance) if variant.tolerance else None,
            prepared=variant.prepare is not None,
            fingerprint=found.digest,
        )
        if limits := {k: v for k, v in variant.limits.items() if k in self.problem.edge_cases}:
            record["limits"] = limits
        if variant.grid:
            record["grid"] = dict(variant.grid)
        if variant.unit:
            record["unit"] = variant.unit
        if found.opaque:
            record["unknown"] = found.opaque[0]
        return record

    def skip(self, reason: str, recorder: Recorder) -> None:
        """Records every row as skipped, once the user's functions have been checked."""
        declaration = self.declaration()
        if self.problem.arrays != "torch":  # Its inputs may need the very card that is lacking.
            preflight(self.problem, self.variants, self.shapes, self.options, None)
        recorder.emit(declaration)
        self._skip_shapes(self.shapes, reason, recorder)

    def measure(self, device: Device, recorder: Recorder) -> None:
        """Raises DeviceError, once every row is accounted for, if a kernel ruins the context."""
        if reason := device.why_not(self.problem.library):
            self.skip(reason, recorder)
            return
        with working_on(device, self.problem), reusing_memory(), forks.contained():
            self._measure(device, recorder)

    def _measure(self, device: Device, recorder: Recorder) -> None:
        declaration = self.declaration()
        cases = preflight(self.problem, self.variants, self.shapes, self.options, device)
        # The variants are pickled before any has run here, and gathered state that cannot be.
        packed = None
        if self.options.isolate:
            packed = isolation.pack(self.problem, self.variants, self.options)
            cases.clear()
        explaining = Explaining(self.problem, self.variants, self.options, device)
        recorder.emit(declaration)
        try:
            self._compile(device, recorder)
            recorder.measure_roofs()
            self._measure_shapes(device, recorder, cases, packed)
        finally:
            device.release()
        explaining.run(recorder, self.shapes)

    def _compile(self, device: Device, recorder: Recorder) -> None:
        shapes = [with_defaults(self.problem, shape) for shape in self.shapes]
        needed = compiling.needed_kernels(self.variants, shapes, device)
        if needed:
            compiling.compile_and_load(needed, device, self._shows_progress())
        code: dict[str, Sequence[object]] = {each.name: [each.fn] for each in self.variants}
        code |= {name: kernels for name, kernels in needed.items() if kernels}
        for source in source_records(self.problem.name, code, recorder.notebook):
            recorder.emit(source)
        for artifact in compiling.artifact_records(self.problem.name, needed, device.card.arch):
            recorder.emit(artifact)

    def _measure_shapes(
        self, device: Device, recorder: Recorder, cases: dict[str, Case], packed: bytes | None
    ) -> None:
        """`cases` holds those that have been drawn already. Each is dropped once it is measured.

        `packed` is the sweep for child processes, if it is isolated.
        """
        hidden = not self._shows_progress()
        bar = tqdm(
            self.shapes,
            self.problem.name,
            leave=False,
            delay=1,
            disable=hidden,
            file=progress.screen(),
        )
        with bar:
            for done, shape in enumerate(bar):
                text = shape_text(shape)
                bar.set_postfix_str(text, refresh=False)
                log = CaseLog(recorder.emit, self.problem.name, text)
                try:
                    self.measure_shape(device, cases, packed, shape, log)
                except DeviceError:
                    self._skip_shapes(self.shapes[done:], LOST, recorder)
                    raise DeviceError(LOST) from None

    def measure_shape(
        self,
        device: Device,
        cases: dict[str, Case],
        packed: bytes | None,
        shape: Shape,
        log: CaseLog,
    ) -> None:
        try:
            if packed:
                self._measure_isolated(device, packed, shape, log)
            else:
                self._measure_here(device, cases, shape, log)
        except Exception as error:
            if isinstance(error, DeviceError) or not is_out_of_memory(error):
                raise
            log.emit(log.skip(f"out of memory: {error}"))

    def _measure_here(
        self, device: Device, cases: dict[str, Case], shape: Shape, log: CaseLog
    ) -> None:
        case = cases.pop(log.key["shape"], None)
        case = case or Case(self.problem, shape, self.options.seed, kind=device.card.kind)
        measure_case(device, case, self.variants, self.options, log)

    def _measure_isolated(self, device: Device, packed: bytes, shape: Shape, log: CaseLog) -> None:
        keys = with_defaults(self.problem, shape)
        runnable = [each.name for each in self.variants if not why_skipped(each, keys, device)]
        isolation.measure_isolated(packed, shape, runnable, self.options.timeout, log)

    def _skip_shapes(self, shapes: list[Shape], reason: str, recorder: Recorder) -> None:
        for shape in shapes:
            log = CaseLog(recorder.emit, self.problem.name, shape_text(shape))
            recorder.emit(log.skip(reason))

    def _shows_progress(self) -> bool:
        return self.options.progress and progress.is_watched()
