"""A variant joined to a staged case: how to call it, and how to see what a call did."""

import functools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from perfkit.device.base import Job, Memory, Work, host_bytes
from perfkit.device.views import View, is_float, is_launcher, view_of
from perfkit.errors import UsageError
from perfkit.harness import calls
from perfkit.harness.calls import require
from perfkit.harness.case import Case
from perfkit.harness.judge import Fault, differing, judge
from perfkit.harness.layout import OUTPUT_GUARD, Layout
from perfkit.harness.staging import Buffers, Operand, Staged
from perfkit.harness.tolerance import as_tolerance
from perfkit.harness.variant import Scratch, Variant

WRITTEN = ("output", "inplace")


class Checks(NamedTuple):
    """What to compare after a launch on each copy. A difference in a `forbidden` job is a fault.

    `doubtful` copies have results that cannot be compared on the device.
    """

    jobs: np.ndarray
    copies: np.ndarray
    forbidden: np.ndarray
    doubtful: list[int]


def argument_names(case: Case, variant: Variant, prepared: Mapping[str, Any]) -> list[str]:
    """What the variant takes. Raises UsageError where that cannot be served."""
    what, inplace = variant.part(), case.problem.inplace
    offered = [*case.inputs, *prepared, *case.outputs]
    names = calls.taken(variant.fn, what, offered, [*case.keys, "stream", "streams"])
    if variant.role != "probe":
        fresh = [name for name in case.outputs if name not in inplace]
        wanted = [*inplace, *(fresh if set(fresh) & set(names) else [])]
        missing = [name for name in wanted if name not in names]
        require(not missing, f"{what} must take {', '.join(map(repr, missing))} too.")
    return names


class Binding:
    def __init__(self, staged: Staged, variant: Variant) -> None:
        self.device, self.case, self.variant = staged.device, staged.case, variant
        case = staged.case
        prepared = case.prepared(variant)
        self.names = argument_names(case, variant, prepared)
        values = {**case.keys, **case.inputs, **prepared}
        arrays = [k for k, value in values.items() if isinstance(value, np.ndarray | Scratch)]
        self.operands = {
            name: staged.operand(name, variant, prepared)
            for name in self.names
            if name in arrays or name in case.outputs
        }
        self.scalars = {k: values[k] for k in self.names if k in values and k not in self.operands}
        self.is_probe = variant.role == "probe"
        returned = [] if self.is_probe else [k for k in case.outputs if k not in self.operands]
        # The outputs that it returns. Their operands lend their sentinels, and get no buffers.
        self.returned = {name: staged.operand(name, variant, prepared) for name in returned}
        # Results in memory that the variant keeps between calls, which is not ours to spoil.
        self.kept: set[str] = set()
        # Set by `accept`: the bytes that passed the gate, and the layout of each returned result.
        self.accepted: dict[str, Memory] = {}
        self.result_strides: dict[str, tuple[int, ...]] = {}
        self.bits_wanted: Mapping[str, np.ndarray] | None = None

    def calls(self, buffers: Buffers, copies: int) -> list[Work]:
        """One launch on each copy of the buffers, with all that can be done ahead done."""
        library, fn = self.variant.library, self.variant.fn
        streams = self.device.streams(self.case.problem.ranks, library)
        given = {"stream": streams[0], "streams": streams}
        common = {name: given[name] for name in self.names if name in given} | self.scalars

        def arguments(copy: int) -> dict[str, Any]:
            views = {name: buffers.view(operand, copy) for name, operand in self.operands.items()}
            if is_launcher(fn):  # It would only turn a library's array into a view again.
                return common | views
            return common | {name: self.device.wrap(view, library) for name, view in views.items()}

        if is_launcher(fn):
            return cast(Any, fn).bind_copies(arguments, copies)
        bind = getattr(fn, "bind", functools.partial(functools.partial, fn))
        return [bind(**arguments(copy)) for copy in range(copies)]

    def of_kind(self, *kinds: str) -> list[Operand]:
        return [operand for operand in self.operands.values() if operand.kind in kinds]

    def loads(self, buffers: Buffers, copies: int, *kinds: str) -> list[Job]:
        """The copies that put operands of these kinds into their starting state."""
        operands = self.of_kind(*kinds)
        firsts = [buffers.against(operand.image, operand, 0) for operand in operands]
        return [(to + c * size, source, size) for to, source, size in firsts for c in range(copies)]

    # Results that the variant allocates

    def results(self, result: Any) -> dict[str, View]:
        """What a call returned, by output name, checked for shape and type."""
        names = list(self.returned)
        if not names:
            return {}
        if result is None:
            raise Fault(f"it takes no output and returned nothing; take or return {names}")
        if not isinstance(result, Mapping):
            several = list(result) if isinstance(result, tuple | list) else [result]
            if len(several) != len(names):
                raise Fault(f"it returned {len(several)} results for the outputs {names}")
            result = dict(zip(names, several, strict=True))
        if set(result) != set(names):
            raise Fault(f"it returned {list(result)} for the outputs {names}")
        return {name: _result_view(name, result[name], self.case.outputs[name]) for name in names}

    def _on_device(self, view: View) -> bool:
        return view.on_host == (self.device.card.kind == "cpu")

    def spoilers(self, buffers: Buffers, results: Iterable[Any]) -> list[Job]:
        """The copies that put sentinels into returned results, so that stale ones cannot pass."""
        jobs = []
        for result in results:
            for name, view in self.results(result).items():
                operand = self.returned[name]
                ours = self._on_device(view) and name not in self.kept
                writable = not isinstance(view.owner, np.ndarray) or view.owner.flags.writeable
                dense = view.dense and operand.layout.view(0).dense
                if ours and writable and dense and not buffers.holds(view.address):
                    source = operand.image.address + operand.layout.start
                    jobs.append((view.address, source, view.extent[1]))
        return jobs

    # Looking at what a call did

    def read(self, buffers: Buffers, copy: int, result: Any) -> dict[str, np.ndarray]:
        """The outputs on the host. Raises a Fault if anything else was written."""
        watched = self._untouchable(buffers, copy, ("scratch",))
        offsets = self.device.differences([job for _, job in watched])
        for (operand, (target, _, _)), offset in zip(watched, offsets, strict=True):
            if offset >= 0:
                raise _stray(operand, target - buffers.address(operand, copy) + offset)
        outputs = {}
        for operand in self.of_kind(*WRITTEN):
            image = self.device.download(buffers.address(operand, copy), operand.layout.size)
            if (byte := operand.layout.first_stray(image, OUTPUT_GUARD)) is not None:
                raise _stray(operand, byte)
            outputs[operand.name] = np.ascontiguousarray(operand.layout.array(image))
        for name, view in self.results(result).items():
            lowest, nbytes = view.extent
            fetch = host_bytes if view.on_host else self.device.download
            raw, offset = fetch(lowest, nbytes), view.address - lowest
            array: np.ndarray = np.ndarray(view.shape, view.dtype, raw, offset, view.strides)
            outputs[name] = np.array(array, order="C").reshape(self.case.outputs[name].shape)
        return outputs

    def judge(self, outputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
        if self.is_probe:
            return {}
        tolerance = as_tolerance(self.variant.tolerance or self.case.problem.tolerance)
        return judge(self.case, outputs, tolerance)

    def accept(self, buffers: Buffers, result: Any) -> None:
        """Keeps the bytes that passed the gate: a launch that repeats them needs no judging."""
        sources = {o.name: (buffers.address(o, 0), o.layout.size) for o in self.of_kind(*WRITTEN)}
        for name, view in self.results(result).items():
            if self._on_device(view):
                sources[name], self.result_strides[name] = view.extent, view.strides
        for name, (address, nbytes) in sources.items():
            self.accepted[name] = self.device.allocate(nbytes)
            self.device.copy([(self.accepted[name].address, address, nbytes)])

    def checks(self, buffers: Buffers, results: Sequence[Any], values: bool) -> Checks:
        """Without `values`, only inputs and guards are checked."""
        values = values and not self.is_probe
        guarded = ("scratch",) if values else ("scratch", *WRITTEN)
        first = [(o, job, True) for o, job in self._untouchable(buffers, 0, guarded)]
        for operand in self.of_kind(*WRITTEN) if values else ():
            first.append((operand, buffers.against(self.accepted[operand.name], operand, 0), False))
        rows = [
            (target + copy * operand.layout.size, source, nbytes, copy, forbidden)
            for copy in range(len(results))
            for operand, (target, source, nbytes), forbidden in first
        ]
        doubtful = []
        for copy, result in enumerate(results if values and self.returned else ()):
            for name, view in self.results(result).items():
                if self._on_device(view) and view.strides == self.result_strides.get(name):
                    lowest, nbytes = view.extent
                    rows.append((lowest, self.accepted[name].address, nbytes, copy, False))
                else:
                    doubtful.append(copy)
        table = np.array(rows, np.int64).reshape(-1, 5)
        return Checks(table[:, :3], table[:, 3], table[:, 4] > 0, doubtful)

    def verify(
        self, buffers: Buffers, results: Sequence[Any], turn: int = 0, checks: Checks | None = None
    ) -> None:
        """Checks, on the device, every copy that was used. Raises a Fault if one is wrong.

        Outputs that differ from the accepted bits may still be right, as sums by atomics are. One
        such copy, a different one each `turn`, is judged on the host.
        """
        checks = checks or self.checks(buffers, results, values=True)
        differs = np.array(self.device.differences(checks.jobs)) >= 0
        for copy in checks.copies[differs & checks.forbidden].tolist():
            self.read(buffers, copy, results[copy])
        doubtful = checks.doubtful + checks.copies[differs & ~checks.forbidden].tolist()
        if doubtful:
            copy = doubtful[turn % len(doubtful)]
            outputs = self.read(buffers, copy, results[copy])
            self.judge(outputs)
            if self.bits_wanted and (found := differing(outputs, self.bits_wanted))[0]:
                raise Fault(f"its bits change from launch to launch, first at {found[1]}")

    def _untouchable(
        self, buffers: Buffers, copy: int, guarded: tuple[str, ...]
    ) -> list[tuple[Operand, Job]]:
        """Comparisons of whole inputs, and of the guards around operands of the given kinds."""
        found = [(o, buffers.against(o.image, o, copy)) for o in self.of_kind("input")]
        for operand in self.of_kind(*guarded):
            target, source, size = buffers.against(operand.image, operand, copy)
            end = operand.layout.end
            found.append((operand, (target, source, operand.layout.start)))
            found.append((operand, (target + end, source + end, size - end)))
        return found


def _stray(operand: Operand, byte: int) -> Fault:
    kind = "output" if operand.kind == "inplace" else operand.kind
    place = operand.layout.place(byte, f"{kind} {operand.name!r}")
    hint = " (if that is meant, say so with inplace=)" if place.startswith("into input") else ""
    return Fault(f"it wrote {place}{hint}")


def _result_view(name: str, value: Any, layout: Layout) -> View:
    if isinstance(value, np.generic):
        value = np.asarray(value)
    elif isinstance(value, numbers.Real):
        # A Python number has no width to get wrong, only a kind.
        value = np.asarray(value)
        if is_float(layout.dtype) or (value.dtype.kind == "i" and layout.dtype.kind in "iu"):
            narrowed = value.astype(layout.dtype)
            value = narrowed if is_float(layout.dtype) or narrowed == value else value
    try:
        view = view_of(value, f"its result {name!r}")
    except UsageError as error:
        raise Fault(str(error).rstrip(".")) from None
    if (view.shape or (1,)) != layout.shape:
        raise Fault(f"its result {name!r} has the shape {view.shape}, not {layout.shape}")
    if view.dtype != layout.dtype:
        raise Fault(f"its result {name!r} has the type {view.dtype}, not {layout.dtype}")
    return view
