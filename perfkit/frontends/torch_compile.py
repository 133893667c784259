"""A fair `torch.compile` variant of any function or module."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from perfkit.arrays import is_tensor
from perfkit.errors import require
from perfkit.frontends.positional import signature_of
from perfkit.spec import Variant


class _Cache(dict[object, Callable[..., object]]):
    """Compiled functions by their arguments' shapes. It is pickled empty."""

    def __reduce__(self) -> tuple[object, ...]:
        return _Cache, ()  # A child process compiles for itself.


def torch_compile(
    fn: Callable[..., Any], *, mode: str | None = None, fullgraph: bool = True, **settings: Any
) -> Variant:
    """`fn`, a PyTorch function or module, compiled afresh for each shape as one static graph.

    Left alone, `torch.compile` turns dynamic at the second shape and falls back to eager after
    eight, and either makes it look slower than it is. `mode` and `fullgraph` go to `torch.compile`,
    and `settings` to `Variant`; by default the name is `torch_compile` and the role `peer`.
    """
    require(callable(fn), f"torch_compile takes a function or a module, not {fn!r}.")
    _compiled = _Cache()

    def bind(*args: Any, **kwargs: Any) -> Callable[[], Any]:
        import torch

        key = _key((args, kwargs))
        if key not in _compiled:
            _compiled[key] = torch.compile(
                _fresh(fn), dynamic=False, fullgraph=fullgraph, mode=mode
            )
        return functools.partial(_compiled[key], *args, **kwargs)

    def compiled(*args: Any, **kwargs: Any) -> Any:
        return bind(*args, **kwargs)()

    vars(compiled).update(bind=bind, compiled_from=fn, __signature__=signature_of(fn))
    about = "torch.compile, with one static graph for each shape."
    defaults: dict[str, Any] = {"name": "torch_compile", "role": "peer", "about": about}
    return Variant(compiled, **{**defaults, **settings, "arrays": "torch"})


def _key(value: Any) -> object:
    if is_tensor(value):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, dict):
        return _key(tuple(value.items()))
    return tuple(map(_key, value)) if isinstance(value, tuple | list) else repr(value)


def _fresh(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` under a code object of its own, which is what Dynamo counts recompiles by."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    own = fn if isinstance(fn, FunctionType) else call
    assert isinstance(own, FunctionType)
    copy = FunctionType(
        own.__code__.replace(), own.__globals__, own.__name__, own.__defaults__, own.__closure__
    )
    copy.__kwdefaults__ = own.__kwdefaults__
    return copy
