"""Lets the harness, which passes arrays by name, call PyTorch code that takes them by position."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from perfkit import arrays
from perfkit.frontends.modules import ModuleWeights, first_different_weight, module_of
from perfkit.spec import RESERVED, Adapter, Weight, named_results

# This input holds the call's arguments, with a `Slot` for each value. No parameter has such a name.
CALL = "(call)"


class Slot(NamedTuple):
    """Stands for the input of this name."""

    name: str


def signature_of(fn: Any) -> inspect.Signature | None:
    """That of a function, or of a module's `forward`. Many of PyTorch's own functions have none."""
    try:
        return inspect.signature(fn.forward if module_of(fn) is fn else fn)
    except (TypeError, ValueError):
        return None


def named_inputs(made: Any, fn: object) -> dict[str, Any]:
    """Names the arguments for `fn` by its parameters. A dict is passed by keyword."""
    found: dict[str, Any] = {}

    def slots(value: Any, name: str) -> Any:
        if type(value) is dict:
            return {key: slots(each, f"{name}_{key}") for key, each in value.items()}
        if isinstance(value, tuple | list) and type(value).__name__ != "Size":
            return _like(value, [slots(each, f"{name}_{at}") for at, each in enumerate(value)])
        # A tensor that is passed twice, as to self-attention, stays one tensor.
        if arrays.is_tensor(value) and (same := [k for k, v in found.items() if v is value]):
            return Slot(same[0])
        while name in found or name in RESERVED:
            name += "_"
        found[name] = value
        return Slot(name)

    keywords = made if isinstance(made, Mapping) else {}
    given = made if isinstance(made, tuple | list) else [] if keywords is made else [made]
    parameters = getattr(signature_of(fn), "parameters", {}).values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"arg{at}" for at in range(len(names), len(given))]
    args = [slots(value, name) for value, name in zip(given, names, strict=False)]
    kwargs = {name: slots(value, name) for name, value in keywords.items()}
    return {**found, CALL: (args, kwargs)}


def arguments_of(inputs: Mapping[str, Any]) -> Any:
    """Undoes `named_inputs`. It returns the positional arguments, and those by keyword."""
    return _filled(inputs[CALL], inputs)


def _like(sequence: Sequence[object], items: list[object]) -> object:
    make: Any = getattr(sequence, "_make", type(sequence))
    return make(items)


def _filled(structure: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(structure, Slot):
        return values[structure.name]
    if isinstance(structure, dict):
        return {key: _filled(each, values) for key, each in structure.items()}
    return _like(structure, [_filled(each, values) for each in structure])


class Positional(Adapter):
    """Calls a function or a module. Any gradient that the call leaves in `.grad` is an output too.

    A variant's `counterpart` is the reference. That of a separate reference is the baseline.
    """

    def __init__(self, fn: Callable[..., Any], counterpart: "Positional | None" = None) -> None:
        self.fn = fn
        self.module = module_of(fn)
        self.counterpart = counterpart
        self._weights: ModuleWeights | None = None

    def __fingerprint__(self) -> object:
        return self.fn

    def __reduce__(self) -> tuple[object, ...]:
        return Positional, (self.fn, self.counterpart)

    def names(self, inputs: list[str], outputs: list[str], keys: list[str]) -> list[str]:
        return inputs

    def weights(self, place: str) -> dict[str, Weight]:
        if self.module is None:
            return {}
        self._weights = self._weights or ModuleWeights(self.module, place)
        return self._weights.weights

    def bind(self, /, **arguments: Any) -> Callable[[], object]:
        args, kwargs = arguments_of(arguments)
        if self.module is not self.fn and hasattr(self.fn, "bind"):
            call = self.fn.bind(*args, **kwargs)
        else:
            call = functools.partial(self.fn, *args, **kwargs)
        leaves = {k: v for k, v in arguments.items() if arrays.is_tensor(v) and v.requires_grad}
        weights = self._weights
        if not leaves and not weights:
            return call
        views = weights.views(arguments) if weights else []

        def launch() -> object:
            with _new_step(), weights.replaced(views) if weights else contextlib.nullcontext():
                result = call()
                grads = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
                return _with_grads(result, grads | (weights.grads() if weights else {}))

        return launch

    def output_types(self, place: str, inputs: Mapping[str, Any]) -> list[Any]:
        if (baseline := self.counterpart) is None:
            return []
        own = baseline.weights(place).items()
        try:
            result = baseline(**inputs, **{k: v.array.to(place, copy=True) for k, v in own})
        except Exception:  # The gate will report it as the baseline's failure.
            return []
        return [getattr(each, "dtype", None) for each in named_results(result).values()]

    def hint(self) -> str:
        if name := self._weights and self._weights.changed_number():
            return f"It changes its attribute {name!r}. Only state in tensors is restored"
        other = self.counterpart.module if self.counterpart else None
        if self.module is None or other is None:
            return ""
        if name := first_different_weight(self.module, other):
            return (
                f"It holds different weights than the reference, first in {name!r}. Build both "
                "under one seed, or copy them with load_state_dict"
            )
        if self.module.training != other.training:
            return "One of it and the reference is in training mode, and the other in eval mode"
        return ""


def _new_step() -> contextlib.AbstractContextManager[object]:
    """Prepares `torch.compile`'s CUDA graphs for a launch, if any function uses those.

    They would wait for a backward pass before they reuse memory. And they are recorded anew for
    each address of the weights, but by default only so often.
    """
    if "torch._inductor.cudagraph_trees" not in sys.modules:
        return contextlib.nullcontext()
    sys.modules["torch"].compiler.cudagraph_mark_step_begin()
    settings = sys.modules["torch._inductor.config"]
    patched: contextlib.AbstractContextManager[object] = settings.patch(
        "triton.cudagraph_unexpected_rerecord_limit", sys.maxsize
    )
    return patched


def _with_grads(result: object, grads: Mapping[str, Any]) -> object:
    if not grads:
        return result
    outputs = named_results(result)
    returned = set(map(id, outputs.values()))
    unseen = {f"{name}.grad": grad for name, grad in grads.items() if id(grad) not in returned}
    return outputs | unseen if unseen else result
