"""Looks at what a variant's launches did: to its outputs, to its inputs, and around them."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from perfkit import arrays
from perfkit.arrays import Array
from perfkit.device.base import Job
from perfkit.driver import Memory, View, host_bytes, view_of
from perfkit.dtypes import is_float
from perfkit.harness.check.binding import Binding
from perfkit.harness.check.judge import Fault, Outputs, differing, judge
from perfkit.harness.check.layout import OUTPUT_GUARD
from perfkit.harness.check.results import result_views
from perfkit.harness.check.staging import WRITTEN, Buffers, Operand, OperandKind
from perfkit.runs.records import GateMetrics
from perfkit.spec import as_tolerance

# A variant may write into these, and only their guards are watched.
UNJUDGED: tuple[OperandKind, ...] = ("scratch", "state")


class Checks(NamedTuple):
    """The comparisons to make on the device after a launch on each copy of the buffers.

    jobs, copies, forbidden: each comparison, its copy, and whether any difference is a fault.
    doubtful: the copies whose results cannot be compared on the device.
    """

    jobs: np.ndarray
    copies: np.ndarray
    forbidden: np.ndarray
    doubtful: list[int]


class Verifier:
    """Judges a binding's first launch by its values, and its later ones by their bits.

    Each `result` is what a call of the variant returned.
    """

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self._device = binding.device
        self._returned = {name: binding.case.outputs[name] for name in binding.returned}
        # This says whether a launch changes what the next one on the same buffers reads.
        self.accumulates = bool(binding.case.inplace)
        # The variant keeps these results' memory between calls, so it must not be poisoned.
        self.kept: set[str] = set()
        # If all variants must give the same bits, these are the first variant's.
        self.required_bits: Outputs | None = None
        self._accepted: dict[str, Memory] = {}
        self._accepted_strides: dict[str, tuple[int, ...]] = {}

    def results(self, result: object) -> dict[str, View]:
        case = self.binding.case
        return result_views(result, self._returned, case.inputs if case.has_tensors else ())

    def is_readable(self, result: object) -> bool:
        """`torch.compile` with CUDA graphs may revoke a result when it is next called."""
        try:
            self.results(result)
        except RuntimeError:
            return False
        return True

    def _on_device(self, view: View) -> bool:
        return view.on_host == (self._device.card.kind == "cpu")

    def poison_fills(self, buffers: Buffers, results: Iterable[object]) -> list[Job]:
        """The copies that put sentinels into returned results, so that an old one cannot pass."""
        jobs = []
        for result in results:
            for name, view in self._fillable(buffers, result):
                operand = self.binding.returned[name]
                source = operand.image.address + operand.layout.start
                step = max(operand.layout.end - operand.layout.start, 1)
                lowest, nbytes = view.extent
                starts = range(0, nbytes, step)
                jobs += [(lowest + at, source, min(step, nbytes - at)) for at in starts]
        return jobs

    def answer_fills(self, buffers: Buffers, result: object) -> list[Job]:
        """The copies that put the accepted answer into the outputs, and into a returned result."""
        outputs = self.binding.of_kind("output")
        jobs = [buffers.against(self._accepted[each.name], each, 0) for each in outputs]
        for name, view in self._fillable(buffers, result):
            if view.strides == self._accepted_strides.get(name):
                jobs.append((view.extent[0], self._accepted[name].address, view.extent[1]))
        return jobs

    def _fillable(self, buffers: Buffers, result: object) -> Iterator[tuple[str, View]]:
        """The parts of a result that were allocated for it, and that the harness may overwrite."""
        for name, view in self.results(result).items():
            ours = self._on_device(view) and name not in self.kept
            writable = not isinstance(view.owner, np.ndarray) or view.owner.flags.writeable
            # Floats all have the same sentinel, so their order in memory does not matter.
            fits = view.dense or (is_float(view.dtype) and not view.has_gaps)
            if ours and writable and fits and not buffers.contains(view.address):
                yield name, view

    def read(self, buffers: Buffers, copy: int, result: object) -> dict[str, Array]:
        """Copies the outputs for the judge. It raises a Fault if anything else was written."""
        watched = self._read_only(buffers, copy, (*UNJUDGED, *WRITTEN))
        offsets = self._device.differences([job for _, job in watched])
        for (operand, (target, _, _)), offset in zip(watched, offsets, strict=True):
            if offset >= 0:
                raise self._stray(operand, target - buffers.address(operand, copy) + offset)
        outputs = {}
        for operand in self.binding.of_kind(*WRITTEN):
            view = buffers.view(operand, copy)
            if view.has_gaps:
                image = self._device.download(buffers.address(operand, copy), operand.layout.size)
                if (byte := operand.layout.first_stray(image, OUTPUT_GUARD)) is not None:
                    raise self._stray(operand, byte)
            outputs[operand.name] = self._fetch(view)
        return outputs | {name: self._fetch(view) for name, view in self.results(result).items()}

    def _fetch(self, view: View) -> Array:
        """A dense copy with at least one axis: a tensor for a PyTorch problem, and else NumPy's."""
        case = self.binding.case
        lowest, nbytes = view.extent
        shape = view.shape or (1,)
        elsewhere = view.on_host and case.place == "cuda"
        if case.has_tensors and nbytes and lowest == view.address and not elsewhere:
            torch = sys.modules["torch"]
            raw = torch.empty(nbytes, dtype=torch.uint8, device=case.place)
            self._device.copy([(raw.data_ptr(), lowest, nbytes)])
            strides = [stride // view.dtype.itemsize for stride in view.strides]
            tensor = raw.view(arrays.torch_dtype(view.dtype)).as_strided(view.shape, strides)
            return tensor.contiguous().reshape(shape)
        raw = (
            host_bytes(lowest, nbytes).copy()
            if view.on_host
            else self._device.download(lowest, nbytes)
        )
        strided: np.ndarray = np.ndarray(
            view.shape, view.dtype, raw, view.address - lowest, view.strides
        )
        array = np.ascontiguousarray(strided).reshape(shape)
        return arrays.to_tensor(array).to(case.place) if case.has_tensors else array

    def judge(self, outputs: Outputs) -> GateMetrics:
        binding = self.binding
        if binding.is_probe:
            return {}
        tolerance = as_tolerance(binding.variant.tolerance or binding.case.problem.tolerance)
        return judge(binding.case, outputs, tolerance)

    def accept(self, buffers: Buffers, result: object, outputs: Outputs) -> None:
        """Keeps the bytes that passed the gate. A launch that repeats them needs no judging."""
        written = self.binding.of_kind(*WRITTEN)
        sources = {each.name: (buffers.address(each, 0), each.layout.size) for each in written}
        for name, view in self.results(result).items():
            if not self._on_device(view):
                continue
            self._accepted_strides[name] = view.strides
            if view.dense and arrays.is_tensor(outputs[name]):  # The judge's copy has these bytes.
                self._accepted[name] = Memory(*view_of(outputs[name]).extent, outputs[name])
            else:
                sources[name] = view.extent
        for name, (address, nbytes) in sources.items():
            self._accepted[name] = self._device.allocate(nbytes)
            self._device.copy([(self._accepted[name].address, address, nbytes)])
        if state := self.binding.of_kind("state"):
            jobs = [buffers.against(operand.image, operand, 0) for operand in state]
            self.accumulates |= max(self._device.differences(jobs)) >= 0

    def checks(self, buffers: Buffers, results: Sequence[object], values: bool) -> Checks:
        """Without `values`, only inputs and guards are checked."""
        values = values and not self.binding.is_probe
        guarded = UNJUDGED if values else (*UNJUDGED, *WRITTEN)
        first = [(operand, job, True) for operand, job in self._read_only(buffers, 0, guarded)]
        for operand in self.binding.of_kind(*WRITTEN) if values else ():
            job = buffers.against(self._accepted[operand.name], operand, 0)
            first.append((operand, job, False))
        rows = [
            (target + copy * operand.layout.size, source, nbytes, copy, forbidden)
            for copy in range(len(results))
            for operand, (target, source, nbytes), forbidden in first
        ]
        doubtful = []
        for copy, result in enumerate(results if values and self._returned else ()):
            for name, view in self.results(result).items():
                if self._on_device(view) and view.strides == self._accepted_strides.get(name):
                    lowest, nbytes = view.extent
                    rows.append((lowest, self._accepted[name].address, nbytes, copy, False))
                else:
                    doubtful.append(copy)
        table = np.array(rows, np.int64).reshape(-1, 5)
        return Checks(table[:, :3], table[:, 3], table[:, 4] > 0, doubtful)

    def verify(
        self,
        buffers: Buffers,
        results: Sequence[object],
        turn: int = 0,
        checks: Checks | None = None,
    ) -> None:
        """Checks, on the device, every copy that was used. It raises a Fault if one is wrong.

        Outputs that differ from the accepted bits may still be right, as sums by atomics are. One
        such copy, a different one for each `turn`, is judged by its values.
        """
        checks = checks or self.checks(buffers, results, values=True)
        differs = np.array(self._device.differences(checks.jobs)) >= 0
        for copy in checks.copies[differs & checks.forbidden].tolist():
            self.read(buffers, copy, results[copy])  # This finds the stray write, and raises.
        doubtful = checks.doubtful + checks.copies[differs & ~checks.forbidden].tolist()
        if doubtful:
            copy = doubtful[turn % len(doubtful)]
            outputs = self.read(buffers, copy, results[copy])
            self.judge(outputs)
            if self.required_bits:
                count, first = differing(outputs, self.required_bits)
                if count:
                    raise Fault(f"its bits change from launch to launch, first at {first}")

    def _read_only(
        self, buffers: Buffers, copy: int, guarded: tuple[OperandKind, ...]
    ) -> list[tuple[Operand, Job]]:
        """Comparisons of whole inputs, and of the guards around operands of the given kinds."""
        inputs = self.binding.of_kind("input")
        found = [(operand, buffers.against(operand.image, operand, copy)) for operand in inputs]
        for operand in self.binding.of_kind(*guarded):
            target, source, size = buffers.against(operand.image, operand, copy)
            end = operand.layout.end
            found.append((operand, (target, source, operand.layout.start)))
            found.append((operand, (target + end, source + end, size - end)))
        return found

    def _stray(self, operand: Operand, byte: int) -> Fault:
        kind = "output" if operand.kind == "inplace" else operand.kind
        place = operand.layout.place(byte, f"{kind} {operand.name!r}")
        if not place.startswith("into input"):
            return Fault(f"it wrote {place}")
        if self.binding.case.has_tensors:
            return Fault(f"it wrote {place} (if that is meant, the reference must change it too)")
        return Fault(f"it wrote {place} (if that is meant, say so with inplace=)")
