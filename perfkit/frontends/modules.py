"""Lets a PyTorch module run on copies of its weights, so that those rotate and are guarded."""

import contextlib
import functools
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

from perfkit import arrays, dtypes
from perfkit.errors import UsageError
from perfkit.spec import Weight


def module_of(fn: Any) -> Any:
    """The module that `fn` is, or is a method of, or that it wraps. Otherwise None."""
    if isinstance(fn, getattr(sys.modules.get("torch.nn"), "Module", ())):
        return fn
    if isinstance(fn, functools.partial):
        return module_of(fn.func)
    inner = getattr(fn, "__self__", None)
    inner = getattr(fn, "compiled_from", None) if inner is None else inner
    return None if inner is None else module_of(inner)


class _Member(NamedTuple):
    """One of a module's tensors, which is `holder[key]`."""

    name: str
    holder: MutableMapping[str, Any]
    key: str
    tensor: Any
    is_parameter: bool


class ModuleWeights:
    """A module's parameters, buffers and other tensor attributes, for the device `place`.

    Tensors that share memory become one weight, and go on sharing it. cuDNN needs that of an LSTM.
    """

    def __init__(self, module: Any, place: str) -> None:
        self._members = [each for each in _members(module) if _can_move(each, place)]
        self._module = module
        self._numbers = _numbers(module)
        self._tensors = {id(each.tensor): each for each in reversed(self._members)}
        groups: dict[object, list[_Member]] = {}
        for member in reversed(self._tensors.values()):
            tensor = member.tensor
            groups.setdefault((tensor.untyped_storage().data_ptr(), tensor.dtype), []).append(
                member
            )
        self.weights: dict[str, Weight] = {}
        # Each weight's tensors, with the offset of each in it.
        self._offsets: dict[str, list[tuple[Any, int]]] = {}
        for members in groups.values():
            tensors = [each.tensor for each in members]
            start = min(tensor.storage_offset() for tensor in tensors)
            array = tensors[0].detach()
            if len(tensors) > 1:
                array = array.as_strided([max(map(_end, tensors)) - start], [1], start)
            name = f"self.{members[0].name}"
            self.weights[name] = Weight(array, not all(each.is_parameter for each in members))
            self._offsets[name] = [(each, each.storage_offset() - start) for each in tensors]

    def views(self, given: dict[str, Any]) -> list[tuple[Any, Any]]:
        """Pairs each tensor of the module with its place in the `given` copies of the weights."""
        pairs = []
        for name, offsets in self._offsets.items():
            copy = given[name]
            for tensor, offset in offsets:
                start = copy.storage_offset() + offset
                shared = len(offsets) > 1
                view = copy.as_strided(tensor.shape, tensor.stride(), start) if shared else copy
                pairs.append((tensor, view))
        return pairs

    @contextlib.contextmanager
    def replaced(self, views: list[tuple[Any, Any]]) -> Iterator[None]:
        """Points the tensors at other memory. They stay the same objects, as hooks expect."""
        saved = [(tensor, tensor.data, tensor.grad) for tensor, _ in views]
        try:
            for tensor, view in views:
                tensor.grad = None
                tensor.data = view
            yield
        finally:
            for tensor, data, grad in saved:
                tensor.grad = None
                tensor.data = data
                tensor.grad = grad
            for member in self._members:  # The module may have assigned a new tensor to the name.
                member.holder[member.key] = member.tensor

    def changed_number(self) -> str | None:
        """Names an attribute, such as a position in a cache, that the module has since changed."""
        now = _numbers(self._module)
        return next((name for name, value in self._numbers.items() if now.get(name) != value), None)

    def grads(self) -> dict[str, Any]:
        members = reversed(self._tensors.values())
        return {each.name: each.tensor.grad for each in members if each.tensor.grad is not None}


def _members(module: Any) -> Iterator[_Member]:
    for path, part in module.named_modules():
        parameters = part._parameters  # noqa: SLF001
        for holder in (parameters, part._buffers, vars(part)):  # noqa: SLF001
            for key, value in holder.items():
                if arrays.is_tensor(value):
                    name = f"{path}.{key}".lstrip(".").replace("_orig_mod.", "")
                    yield _Member(name, holder, key, value, holder is parameters)


def _numbers(module: Any) -> dict[str, float]:
    return {
        f"{path}.{key}".lstrip("."): value
        for path, part in module.named_modules()
        for key, value in vars(part).items()
        if type(value) in (int, float)
    }


def _can_move(member: _Member, place: str) -> bool:
    """Subclasses, sparse tensors and the like stay where they are."""
    torch = sys.modules["torch"]
    tensor = member.tensor
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    # `Module.to` leaves plain attributes alone, so the module may count on where those are.
    is_attribute = isinstance(member.holder, dict) and "_parameters" in member.holder
    if not tensor.is_leaf or not tensor.numel() or (is_attribute and tensor.device.type != place):
        return False
    try:
        return dtypes.is_supported(arrays.dtype_of(tensor))
    except UsageError:
        return False


def _end(tensor: Any) -> int:
    reaches = ((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset() + sum(reaches) + 1)


def first_different_weight(module: Any, other: Any) -> str | None:
    """Names a parameter or buffer of `module` whose match in `other` has other values.

    They are matched in order if all their shapes agree, and otherwise by name.
    """
    ours, theirs = ({each.name: each.tensor for each in _members(m)} for m in (module, other))
    if [each.shape for each in ours.values()] == [each.shape for each in theirs.values()]:
        theirs = dict(zip(ours, theirs.values(), strict=True))
    for name, tensor in ours.items():
        match = theirs.get(name, tensor)
        if match.shape == tensor.shape and not match.to(tensor).equal(tensor):
            return name
    return None
