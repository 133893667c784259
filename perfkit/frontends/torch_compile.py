"""A fair `torch.compile` variant of any function."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from perfkit.spec import Variant, calls


class _Cache(dict[tuple[object, ...], Callable[..., object]]):
    """Compiled functions by their arguments' shapes. It is pickled empty."""

    def __reduce__(self) -> tuple[object, ...]:
        return _Cache, ()  # A child process compiles for itself.


def torch_compile(fn: Callable[..., Any], *, mode: str | None = None, **settings: Any) -> Variant:
    """`fn`, written in PyTorch, compiled afresh for each shape as one static graph.

    Left alone, `torch.compile` turns dynamic at the second shape and falls back to eager after
    eight, and either makes it look slower than it is. `mode` goes to `torch.compile`, and
    `settings` to `Variant`; the name is `torch_compile` and the role `peer` unless they say not.
    """
    parameters = calls.parameters(fn, "The function for torch_compile")
    signature = inspect.Signature(parameters)
    _compiled = _Cache()

    def bind(**arguments: Any) -> Callable[[], Any]:
        import torch

        key = tuple(
            (v.shape, v.stride(), v.dtype, v.device) if isinstance(v, torch.Tensor) else v
            for v in arguments.values()
        )
        if key not in _compiled:
            _compiled[key] = torch.compile(_fresh(fn), dynamic=False, fullgraph=True, mode=mode)
        return functools.partial(_compiled[key], **arguments)

    def compiled(*args: Any, **kwargs: Any) -> Any:
        return bind(**signature.bind(*args, **kwargs).arguments)()

    vars(compiled).update(bind=bind, __signature__=signature)
    about = "torch.compile, with one static graph for each shape."
    defaults: dict[str, Any] = {"name": "torch_compile", "role": "peer", "about": about}
    return Variant(compiled, **{**defaults, **settings, "arrays": "torch"})


def _fresh(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` under a code object of its own, which is what Dynamo counts recompiles by."""

    def call(**arguments: Any) -> Any:
        return fn(**arguments)

    own = fn if isinstance(fn, FunctionType) else call
    assert isinstance(own, FunctionType)
    copy = FunctionType(
        own.__code__.replace(), own.__globals__, own.__name__, own.__defaults__, own.__closure__
    )
    copy.__kwdefaults__ = own.__kwdefaults__
    return copy
