"""Calls users' functions, each of which gets the arguments that it names."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from traceback import walk_tb
from typing import Any

from perfkit.arrays import is_tensor
from perfkit.errors import Error, UsageError, describe, unknown

Parameter = inspect.Parameter


def parameters(fn: Callable[..., object], what: str) -> list[Parameter]:
    try:
        found = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        found = None
    if found is None or any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in found):
        raise UsageError(f"{what} cannot take arguments by name. Wrap it in a function that does.")
    return found


def fixed(fn: Callable[..., object], values: Mapping[str, object]) -> Callable[..., object]:
    """`fn` with these arguments set, so that it takes no others of their names."""
    found = functools.partial(fn, **values)
    vars(found)["fixed_names"] = (*fixed_names(fn), *values)
    if hasattr(fn, "bind"):
        vars(found)["bind"] = functools.partial(fn.bind, **values)
    return found


def fixed_names(fn: Callable[..., object]) -> tuple[str, ...]:
    return vars(fn).get("fixed_names", ()) if isinstance(fn, functools.partial) else ()


def taken(
    fn: Callable[..., object], what: str, offered: Iterable[str], if_named: Iterable[str] = ()
) -> list[str]:
    """The names that `fn` takes. `**kwargs` takes all that is `offered`, but none of `if_named`."""
    offered = list(offered)
    found = parameters(fn, what)
    known = list(dict.fromkeys([*offered, *if_named]))
    named = [p for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    for parameter in named:
        if parameter.name not in known and parameter.default is parameter.empty:
            raise UsageError(f"In {what}: {unknown('argument', parameter.name, known)}")
    everything = offered if any(p.kind is p.VAR_KEYWORD for p in found) else []
    names = dict.fromkeys([p.name for p in named if p.name in known] + everything)
    return [name for name in names if name not in fixed_names(fn)]


def call(
    fn: Callable[..., object],
    what: str,
    offered: Mapping[str, object],
    if_named: Mapping[str, object] | None = None,
) -> Any:
    """Calls a function of a problem or a variant, and turns an exception into a UsageError."""
    values = {**(if_named or {}), **offered}
    names = taken(fn, what, offered, if_named or ())
    try:
        return fn(**{name: values[name] for name in names})
    except (Error, MemoryError):
        raise
    except Exception as error:
        hint = "" if any(map(is_tensor, values.values())) else torch_hint(error, "Problem")
        raise UsageError(f"{what} raised {describe(error)}{hint}") from error


def torch_hint(error: BaseException, kind: str) -> str:
    """Advice for an error that looks as if PyTorch code had been given no tensors."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    lacks_method = isinstance(error, AttributeError) and hasattr(tensor, error.name or "")
    frames = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    in_library = any(name.partition(".")[0] in ("torch", "triton") for name in frames)
    if tensor and (lacks_method or in_library or re.search("Tensor|torch", str(error))):
        return (
            f'. If it is written for PyTorch, say pk.{kind}(..., arrays="torch"), or use pk.bench'
        )
    return ""
