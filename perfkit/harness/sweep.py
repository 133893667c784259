"""One problem's variants over its shapes: compile, then gate and time shape by shape."""

import dataclasses
import functools
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stderr
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TextIO, cast

import numpy as np
from tqdm import tqdm

from perfkit.device import cpu
from perfkit.device.base import Device
from perfkit.errors import DeviceError, UnsupportedError, UsageError, describe
from perfkit.fingerprint import PACKAGE, fingerprint, of_modules
from perfkit.harness import calls, isolation
from perfkit.harness.calls import require
from perfkit.harness.case import Case
from perfkit.harness.gate import Entrant, Gate
from perfkit.harness.judge import Fault
from perfkit.harness.options import ORDERS_VARIABLE, Options
from perfkit.harness.preflight import preflight, why_skipped
from perfkit.harness.problem import Problem, Shape, checked_shapes, with_defaults
from perfkit.harness.recorder import Recorder
from perfkit.harness.staging import Staged
from perfkit.harness.timing import Emit, Timing
from perfkit.harness.variant import Variant, checked_variants
from perfkit.runs.records import Record, plain, shape_text

if TYPE_CHECKING:
    from perfkit.device.gpu import Gpu

# The code that decides what a recorded row says. A change to it makes every recording stale.
METHOD = (
    *(
        f"perfkit.harness.{name}"
        for name in ("binding", "case", "conditioning", "gate", "judge", "layout")
    ),
    *(f"perfkit.harness.{name}" for name in ("sampler", "staging", "timing", "tolerance")),
    *(f"perfkit.device.{name}" for name in ("base", "gpu", "gpu_roofs", "graphs", "launch")),
    *(f"perfkit.device.{name}" for name in ("cards", "service", "tensor_roof")),
)
LOST = (
    "a fault in a kernel left the GPU unusable for this process. "
    "Restart it, and pass isolate=True to survive such faults"
)


def find_device(name: str, cards: Sequence[int] = ()) -> Device | str:
    """The device, or why there is none."""
    if name == "cpu":
        return cpu.current()
    from perfkit.device import driver

    if reason := driver.why_no_gpu():
        return reason
    from perfkit.device import cards as several
    from perfkit.device import gpu

    return several.of(cards) if cards else gpu.current()


@dataclass(frozen=True)
class Sweep:
    problem: Problem
    variants: list[Variant]
    shapes: list[Shape]
    options: Options
    _packed: dict[str, bytes] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def checked(cls, problem: Any, variants: Any, shapes: Any, options: Options) -> "Sweep":
        kind = type(problem).__name__
        require(
            isinstance(problem, Problem), f"The first argument must be a Problem, not a {kind}."
        )
        return cls(problem, checked_variants(variants), checked_shapes(problem, shapes), options)

    def declaration(self) -> Record:
        """The record that names every row to come. Making it runs none of the user's code."""
        problem, options = self.problem, self.options
        shared = fingerprint(problem, of_modules(*METHOD))
        default = "its own check" if problem.check else str(problem.tolerance or "default")
        variants = [
            {
                "name": variant.name,
                "role": variant.role,
                "pdl": variant.pdl,
                "faulty": variant.faulty,
                "about": variant.about,
                "tolerance": str(variant.tolerance) if variant.tolerance else None,
                "prepared": variant.prepare is not None,
                "fingerprint": fingerprint(variant, shared),
            }
            for variant in self.variants
        ]
        settings = {name: getattr(options, name) for name in ("modes", "warmup", "rounds", "seed")}
        fields: Record = {"problem": problem.name, "unit": problem.unit, "tolerance": default}
        if problem.ranks > 1:
            cards = 1 if options.device == "cpu" else len(set(options.devices[: problem.ranks]))
            fields |= {"ranks": problem.ranks, "cards": max(cards, 1)}
        return plain(
            {"record": "sweep", **fields, **settings, "shapes": self.shapes, "variants": variants}
        )

    def measure(self, device: Device | str, recorder: Recorder) -> None:
        """Raises DeviceError, once every row is accounted for, if a kernel ruins the context."""
        with nullcontext() if isinstance(device, str) else device.active():
            self._measure(device, recorder)

    def _measure(self, device: Device | str, recorder: Recorder) -> None:
        declaration = self.declaration()
        present = None if isinstance(device, str) else device
        cases = preflight(self.problem, self.variants, self.shapes, self.options, present)
        # Packed before any of them has run here, and gathered state that cannot be sent.
        for variant in self.variants if self.options.isolate else ():
            brief = dataclasses.replace(self.options, isolate=False, rounds=1, warmup=0)
            alone = Sweep(self.problem, [variant], [], brief)
            what = f"{variant.part()} and its problem"
            self._packed[variant.name] = isolation.pack(alone._failure, what)
        recorder.emit(declaration.pop("record"), **declaration)
        emit = functools.partial(recorder.emit, problem=self.problem.name)
        if isinstance(device, str):
            for shape in self.shapes:
                emit("skip", shape=shape_text(shape), reason=device)
            return
        try:
            self._compile(device, emit)
            recorder.measure_roofs()
            bar: Any = {
                "leave": False,
                "delay": 1,
                "disable": not self._watched(),
                "file": _screen(),
            }
            with tqdm(self.shapes, self.problem.name, **bar) as shown:
                for shape in shown:
                    text = shape_text(shape)
                    shown.set_postfix_str(text, refresh=False)
                    here = functools.partial(emit, shape=text)
                    try:
                        self._measure_shape(device, shape, cases.pop(text, None), here)
                    except MemoryError as error:
                        here("skip", reason=f"out of memory: {error}")
                    except DeviceError:
                        for rest in self.shapes[self.shapes.index(shape) :]:
                            emit("skip", shape=shape_text(rest), reason=LOST)
                        raise DeviceError(LOST) from None
        finally:
            device.release()

    def _watched(self) -> bool:
        return self.options.progress and ("ipykernel" in sys.modules or sys.stderr.isatty())

    def kernels(self, device: Device | None = None) -> list[tuple[str, Any]]:
        """Each variant's name with each kernel that it needs, at the shapes that it can run."""
        needed: dict[tuple[str, Any], None] = {}
        for variant in self.variants:
            for keys in (with_defaults(self.problem, shape) for shape in self.shapes):
                if variant.kernels and not (device and why_skipped(variant, keys, device)):
                    for kernel in calls.call(variant.kernels, variant.part("kernels"), keys):
                        needed[variant.name, kernel] = None
        return list(needed)

    def _compile(self, device: Device, emit: Emit) -> None:
        if device.card.kind != "gpu":
            return
        needed = self.kernels(device)
        try:
            with redirect_stderr(_screen()):
                cast("Gpu", device).load([kernel for _, kernel in needed], self._watched())
        except Exception:  # Each kernel is tried again at its gate, which blames the right variant.
            device.synchronize()
        for name, kernel in needed:
            if artifact := kernel.artifacts.get(device.card.arch):
                facts = dataclasses.asdict(artifact)
                sizes = {f"{part}_bytes": len(facts.pop(part)) for part in ("ptx", "cubin")}
                del facts["entry"]
                emit(
                    "artifact",
                    variant=name,
                    kernel=kernel.name,
                    load_s=kernel.load_s,
                    **facts,
                    **sizes,
                )

    def _measure_shape(
        self,
        device: Device,
        shape: Shape,
        case: Case | None,
        emit: Emit,
        ready: Callable[[], None] = lambda: None,
    ) -> None:
        case = case or Case(self.problem, shape, self.options.seed)
        other = case.another_draw()
        own = {v.name: case.cost(v.bytes, v.part("bytes")) for v in self.variants if v.bytes}
        _ = case.outputs, other.outputs  # A fault in the reference is no variant's.
        pairs = [(array, other.arrays.get(name, ())) for name, array in case.arrays.items()]
        same = bool(pairs) and all(np.array_equal(first, second) for first, second in pairs)
        emit("case", bytes=case.bytes, flops=case.flops, probe_bytes=own, same_draws=same)
        gate = Gate(Staged(device, case), Staged(device, other))
        entrants = []
        for variant in self.variants:
            if reason := why_skipped(variant, case.keys, device):
                emit("skip", variant=variant.name, reason=reason)
                continue
            ready()
            if self.options.isolate and (failure := self._try_apart(variant, shape)):
                emit("gate", **{**failure, "variant": variant.name, "status": "failed"})
            elif entrant := _admit(gate, variant, emit):
                entrants.append(entrant)
        touched = min([case.bytes, *own.values()])
        Timing(device, entrants, touched, self.options, emit).run()

    def _try_apart(self, variant: Variant, shape: Shape) -> dict[str, Any] | None:
        return isolation.trial(self._packed[variant.name], shape, self.options.timeout)

    def _failure(self, shape: Shape, ready: Callable[[], None]) -> dict[str, Any] | None:
        """In the child process: gates the one variant and times it once, in every mode."""
        failures = []

        def emit(kind: str, /, **fields: Any) -> None:
            if fields.get("status") == "failed":
                failures.append(plain(fields))

        device = find_device(self.options.device, self.options.devices)
        if isinstance(device, str):
            raise DeviceError(device)
        try:
            with device.active():
                self._measure_shape(device, shape, None, emit, ready)
        except DeviceError as error:
            failures.append({"reason": str(error)})
        return failures[0] if failures else None


def _screen() -> TextIO:
    """Where progress shows. JupyterLab paints stderr red, and a report keeps stdout."""
    in_lab = "ipykernel" in sys.modules and ORDERS_VARIABLE not in os.environ
    return sys.stdout if in_lab else sys.stderr


def _admit(gate: Gate, variant: Variant, emit: Emit) -> Entrant | None:
    failed = functools.partial(emit, "gate", variant=variant.name, status="failed")
    try:
        entrant = gate.admit(variant)
    except UnsupportedError as error:
        emit("skip", variant=variant.name, reason=str(error))
    except Fault as fault:
        failed(reason=str(fault), **fault.figures)
    except UsageError as error:
        failed(reason=str(error))
    except (Exception, SystemExit) as error:
        failed(reason=f"it raised {describe(error)}{_origin(error)}")
    else:
        emit("gate", variant=variant.name, status="ok", **entrant.figures)
        return entrant
    gate.device.synchronize()
    return None


def _origin(error: BaseException) -> str:
    """The deepest line of the user's own code that the exception passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        f for f in frames if "-packages" not in f.filename and not f.filename.startswith(PACKAGE)
    ]
    return f" (in {own[-1].name}, line {own[-1].lineno})" if own else ""
