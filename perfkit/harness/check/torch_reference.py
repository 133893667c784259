"""Runs a PyTorch reference on the device: as it is, and then in the widest type that works."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from perfkit import arrays
from perfkit.dtypes import Unit, is_float
from perfkit.errors import UsageError, describe, require
from perfkit.harness.check import tensors
from perfkit.harness.check.conditioning import Conditioning
from perfkit.harness.check.flop_count import count_flops
from perfkit.harness.check.own_rounding import OwnRounding
from perfkit.harness.check.reference import Bound, Reference
from perfkit.harness.check.widening import widened_to
from perfkit.spec import Adapter, Tolerance, calls, named_results
from perfkit.spec.tolerance import Scale, sample

Tensors = dict[str, torch.Tensor]
# A true output of more elements than this is kept in float32, unless the variants give float64.
LARGE_ELEMENTS = 1 << 28
# A widened run is believed if, in some output, this share of the elements is within this much of
# the unwidened run's. A C++ extension may read float64 bytes as the type that it expects.
AGREEING_SHARE = 0.9
AGREEING_WITHIN = 0.25


class Answer(NamedTuple):
    """One run's outputs, the arrays that it changed, and the outputs that lie in its arrays."""

    outputs: Tensors
    changed: list[str]
    aliases: set[str]


class TorchReference(Reference):
    """The *native* run takes the inputs as they are. It tells much that a NumPy problem declares.

    inplace: also has the inputs that the reference changes.
    dtypes: the outputs' types.
    native: the native outputs that no tolerance is sure to admit. Their values pass too.
    aliases: the outputs that are views of an input, and so move no bytes of their own.
    updates_weights: it changes a parameter of its module.
    precision: the type that `expected` was computed in, with the reason if that is not float64.
    unjudged_grads: its backward pass reaches weights that it captured, and it does not return their
        gradients.
    """

    def _solve(self) -> None:
        reference = self._problem.reference
        self._device = next((each.device for each in self._arrays.values()), torch.device("cpu"))
        weights = reference.weights(self._device.type) if isinstance(reference, Adapter) else {}
        self._weights = {name: each.array.to(self._device) for name, each in weights.items()}
        self._has_float64 = any(each.dtype == torch.float64 for each in self._arrays.values())
        self._roundings: dict[str, OwnRounding] = {}
        try:
            native = self._run_natively()
        except UsageError as error:  # It may need float64, as a product of fp8 matrices does.
            with contextlib.suppress(UsageError):
                self._accept(self._run(torch.float64), "float64")
            if not self.expected or isinstance(error, _Random):
                raise
            floats = {k: v for k, v in self.expected.items() if v.is_floating_point() and v.numel()}
            self._roundings = {k: OwnRounding(v, v, self.scale(k)) for k, v in floats.items()}
            return
        self.updates_weights = any(k in weights and not weights[k].is_state for k in native.changed)
        self._accept(*self._run_widest(native))
        self._compare_with(native.outputs)
        del native
        if isinstance(reference, Adapter):
            self._take_types_from(reference)
        tensors.release()

    def _accept(self, answer: Answer, precision: str) -> None:
        what = self._problem.part("reference")
        some = any(each.numel() for each in answer.outputs.values())
        require(some, f"{what} gave no elements at {self._where}.")
        has_values = any((sample(each) == sample(each)).any() for each in answer.outputs.values())
        require(has_values, f"{what} gave only NaN at {self._where}, so nothing can be checked.")
        self.expected = answer.outputs
        self.precision = precision
        self.aliases = answer.aliases
        changed = (name for name in answer.changed if name in self._arrays)
        self.inplace = tuple(dict.fromkeys([*self.inplace, *changed]))

    def _compare_with(self, native: Tensors) -> None:
        for name, own in native.items():
            dtype = arrays.dtype_of(own)
            # A reference that converts to float64 by itself says nothing of the variants' type.
            if dtype != np.float64 or self._has_float64:
                self.dtypes[name] = dtype
            if not is_float(dtype):
                if not arrays.same(own, self.expected[name]):  # Rounding has broken a tie.
                    self.native[name] = own
            elif own.numel():
                if own.numel() > LARGE_ELEMENTS and dtype != np.float64:
                    self.expected[name] = self.expected[name].float()
                rounding = OwnRounding(own, self.expected[name], self.scale(name))
                self._roundings[name] = rounding
                if not rounding.covers_native:
                    self.native[name] = own

    def _take_types_from(self, reference: Adapter) -> None:
        """A reference may compute in a wider type than the variants, and never cast back."""
        floats = (each for each in self._arrays.values() if each.is_floating_point())
        narrowest = min((each.itemsize for each in floats), default=2)
        returned = [name for name in self.expected if name not in self.inplace]
        wider = [k for k in returned if k in self._roundings and self._itemsize(k) > narrowest]
        if not wider:
            return
        copies = {name: tensors.copy_of(each, None) for name, each in self._arrays.items()}
        types = reference.output_types(self._device.type, {**self._inputs, **copies})
        for name, dtype in zip(returned, types, strict=False):
            is_narrow = arrays.is_torch_dtype(dtype) and dtype.is_floating_point
            if name in wider and is_narrow and narrowest <= dtype.itemsize <= self._itemsize(name):
                self.dtypes[name] = arrays.numpy_dtype(dtype)

    def _itemsize(self, name: str) -> int:
        return self.dtypes[name].itemsize if name in self.dtypes else 8

    def _run_natively(self) -> Answer:
        states = tensors.generator_states(self._device)
        with tensors.forked_generators(self._device):
            answer = self._run(None)
            draws = not all(map(torch.equal, states, tensors.generator_states(self._device)))
            if draws or answer.changed:  # An autotuner's first call updates its arguments often.
                answer = self._run(None)
            if draws and not all(
                map(arrays.same, answer.outputs.values(), self._run(None).outputs.values())
            ):
                raise _Random(
                    f"{self._problem.part('reference')} is random, as dropout is in training mode, "
                    "so no variant can match it. Call .eval() on the module, or else pass the "
                    "random numbers in as an input."
                )
        return answer

    def _run_widest(self, native: Answer) -> tuple[Answer, str]:
        every = [*self._arrays.values(), *self._weights.values(), *native.outputs.values()]
        types = [each.dtype for each in every if each.is_floating_point()]
        if not types:
            return native, "integers"
        narrowest = min(types, key=lambda dtype: dtype.itemsize)
        because = ""
        for dtype in (torch.float64, torch.float32)[: 2 if narrowest.itemsize < 4 else 1]:
            try:
                wide = self._run(dtype, changed=native.changed)
                if _agree(native.outputs, wide.outputs):
                    return native._replace(outputs=wide.outputs), _name(dtype) + because
                why = "gives quite another answer"
            except MemoryError:
                why = "does not fit into memory"
            except UsageError as error:
                why = f"raises {describe(error.__cause__ or error, 120)}"
            because = because or f", because in float64 it {why}"
            tensors.release()
        return native, _name(narrowest) + because

    def _run(
        self,
        dtype: torch.dtype | None,
        replaced: Mapping[str, torch.Tensor] | None = None,
        changed: list[str] | None = None,
    ) -> Answer:
        """Runs the reference on copies of its tensors, widened to `dtype` if that is given.

        `changed` names the tensors that it updates. By default, they are found by comparing.
        """
        originals = {**self._arrays, **self._weights}
        with tensors.out_of_memory_as_error():
            copies = self._copies(dtype, replaced or {})
            result = self._call_on("reference", copies, dtype)
            if changed is None:
                changed = [k for k in copies if tensors.was_changed(copies[k], originals[k])]
            updated = {name: copies[name] for name in changed if name in self._arrays}
            returned = self._named(result, updated)
            storages = {each.untyped_storage().data_ptr() for each in copies.values()}
            aliases = {k for k, v in returned.items() if v.untyped_storage().data_ptr() in storages}
            outputs = (updated | returned).items()
            dense = {name: torch.atleast_1d(each.detach()).contiguous() for name, each in outputs}
            if dtype is None:  # A function may keep its result's memory, and write there again.
                del result, returned, outputs, copies
                dense = {name: each.clone() for name, each in dense.items()}
        return Answer(dense, changed, aliases - set(self._problem.inplace))

    def _copies(self, dtype: torch.dtype | None, replaced: Mapping[str, torch.Tensor]) -> Tensors:
        originals = {**self._arrays, **self._weights}
        return {
            name: replaced[name].requires_grad_(each.requires_grad)
            if name in replaced
            else tensors.copy_of(each, dtype)
            for name, each in originals.items()
        }

    def _call_on(self, part: str, copies: Tensors, dtype: torch.dtype | None) -> Any:
        fn = getattr(self._problem, part)
        arguments = fn, self._problem.part(part), {**self._inputs, **copies}, self._keys
        if dtype is None:
            return calls.call(*arguments)
        native = torch.float64 if self._has_float64 else torch.float32
        with widened_to(dtype, torch.finfo(native).eps) as widening:
            result = calls.call(*arguments)
        self.unjudged_grads |= widening.left_grads(named_results(result).values())
        return result

    def _call(
        self, part: Literal["reference", "magnitude"], replaced: Mapping[str, torch.Tensor]
    ) -> Any:
        return self._call_on(part, self._copies(torch.float64, replaced), torch.float64)

    def _named(self, result: object, updated: Tensors) -> Tensors:
        what = self._problem.part("reference")
        declared = self._problem.inplace
        found = named_results(result, set(self._inputs) - set(declared))
        if all(any(each is own for own in updated.values()) for each in found.values()):
            require(bool(updated), f"{what} returned nothing, and changed none of its inputs.")
            return {}
        if list(found) == ["out"] and len(declared) == 1 and declared[0] not in updated:
            found = {declared[0]: found["out"]}
        return {
            name: tensors.as_tensor(value, self._device, f"{what} gave {name!r}")
            for name, value in found.items()
        }

    def operations(self) -> tuple[int | None, Unit]:
        counts = None
        with contextlib.suppress(UsageError, MemoryError):  # The flops are then unknown.
            counts = count_flops(lambda: self._run(None, changed=list(self.inplace)))
        tensors.release()
        if not counts or not counts.total():
            return super().operations()
        # The fastest unit that does a real part of the work bounds the whole.
        main = {unit for unit, flops in counts.items() if flops >= counts.total() / 100}
        order: tuple[Unit, ...] = ("int8", "fp8", "bf16", "tf32", "fp32", "fp64")
        return counts.total(), next(unit for unit in order if unit in main)

    def bounds(
        self, name: str, dtype: np.dtype, given: Tolerance | None
    ) -> Iterator[tuple[Bound, float]]:
        rounding = None if given else self._roundings.get(name)
        for bound, hidden in super().bounds(name, dtype, given):
            yield functools.partial(_wider, bound, rounding, dtype) if rounding else bound, hidden

    def precision_bounds(self, name: str, dtype: np.dtype) -> Iterator[tuple[Bound, float]]:
        """An element that is small by cancellation is held to its sensitivity, not to its value."""
        rounding = self._roundings.get(name)
        if not rounding or dtype.itemsize != 2 or not self._conditioning.has_inputs:
            return
        yield lambda part, size: rounding.precise(size, dtype), rounding.most_imprecise
        for conditioning in self._refined_conditioning():
            moved = conditioning.sensitivity[name]
            # If nothing has moved, the nudged run may have failed, and then it tells nothing.
            most = rounding.most_imprecise if moved.any() else math.inf
            yield functools.partial(_precise, rounding, dtype, moved), most

    @functools.cached_property
    def _conditioning(self) -> Conditioning:
        def answer(replaced: Mapping[str, torch.Tensor]) -> Tensors:
            return self._run(torch.float64, replaced, list(self.inplace)).outputs

        # A nudge shows only against an answer that was computed, and is kept, in float64.
        kept = (each for each in self.expected.values() if each.is_floating_point())
        usable = self.precision == "float64" and all(each.itemsize == 8 for each in kept)
        every = {**self._arrays, **self._weights}
        floats = {name: each for name, each in every.items() if usable and each.is_floating_point()}
        return Conditioning(answer, floats, self.expected, self._seed)


class _Random(UsageError):
    """The reference draws random numbers."""


def _wider(
    bound: Bound, rounding: OwnRounding, dtype: np.dtype, part: slice, size: torch.Tensor
) -> torch.Tensor:
    return torch.maximum(bound(part, size), rounding.allowed(part, dtype))


def _precise(
    rounding: OwnRounding, dtype: np.dtype, moved: torch.Tensor, part: slice, size: torch.Tensor
) -> torch.Tensor:
    return rounding.precise(size + moved[part], dtype)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _agree(native: Tensors, wide: Tensors) -> bool:
    if {k: v.shape for k, v in native.items()} != {k: v.shape for k, v in wide.items()}:
        return False
    verdicts = []
    for name, own in native.items():
        if own.is_floating_point():
            ours, theirs = (sample(each).astype(np.float64) for each in (own, wide[name]))
            telling = np.isfinite(ours) & (ours != 0)
            within = AGREEING_WITHIN * (abs(ours[telling]) + Scale(ours).typical)
            close = abs(ours[telling] - theirs[telling]) <= within
            verdicts += [close.mean() >= AGREEING_SHARE] if close.size else []
    return any(verdicts) or not verdicts
