"""Finds the device arrays that a variant keeps in closures, globals and attributes.

The harness has no copies of those to rotate over, so a series of launches would find them in L2.
"""

import contextlib
import functools
import gc
import sys
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from perfkit.arrays import is_tensor
from perfkit.driver import View, view_of
from perfkit.files import PACKAGE
from perfkit.fingerprint import origins, syntax, wrappers

MAX_VALUES = 200_000
CONTAINERS = (list, tuple, set, frozenset, deque)
PLAIN = (str, bytes, int, float, complex, type(None))
# Each value comes with its name for messages.
Named = tuple[str, Any]


def kept_arrays(fn: object) -> dict[tuple[int, int], Named]:
    """The device arrays that `fn` can reach, by their lowest address and their bytes."""
    found: dict[tuple[int, int], Named] = {}
    # Each value is kept alive, so that its id cannot pass to another object during the walk.
    seen: dict[int, object] = {}
    waiting: deque[Named] = deque([("self", fn)])
    while waiting and len(seen) < MAX_VALUES:
        name, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if extent := device_extent(value):
            found.setdefault(extent, (name, value))
            continue
        with contextlib.suppress(Exception):  # Looking into a foreign object can raise anything.
            waiting.extend(each for each in _parts(name, value) if type(each[1]) not in PLAIN)
    return found


def device_extent(value: Any) -> tuple[int, int] | None:
    """Where a value lies on a GPU, or None if it is no device array."""
    has_interface = hasattr(type(value), "__cuda_array_interface__")
    if not (has_interface or is_tensor(value) or isinstance(value, View)):
        return None
    try:
        view = view_of(value)
    except Exception:  # Sparse, quantised and fake tensors have no address of their own.
        return None
    return view.extent if view.address and view.size and not view.on_host else None


def _parts(name: str, value: Any) -> Iterator[Named]:
    """A library's objects are entered only where they hold the user's, as a module does."""
    if isinstance(value, dict):
        yield from ((f"{name}[{key!r:.40}]", each) for key, each in value.items())
    elif isinstance(value, CONTAINERS):
        yield from ((name, each) for each in value)
    elif isinstance(value, FunctionType):
        yield from _variables(value)
    elif isinstance(value, type):
        own = (cls for cls in value.__mro__ if _is_own(sys.modules.get(cls.__module__)))
        yield from ((f"{cls.__name__}.{k}", v) for cls in own for k, v in vars(cls).items())
    elif hasattr(type(value), "__fingerprint__"):
        yield name, value.__fingerprint__()
    elif isinstance(value, type(functools.cache(len))):
        yield from ((f"{value.__name__}()", each) for each in gc.get_referents(value))
    elif _holds_users_values(value):
        slots = (slot for cls in type(value).__mro__ for slot in vars(cls).get("__slots__", ()))
        attributes = {slot: getattr(value, slot, None) for slot in slots}
        for key, each in (attributes | getattr(value, "__dict__", {})).items():
            if key in ("_parameters", "_buffers", "_modules") and isinstance(each, dict):
                yield from ((f"{name}.{member}", held) for member, held in each.items())
            else:
                yield f"{name}.{key}", each
        yield name, type(value)
    elif type(value).__module__.partition(".")[0] != "pandas":
        yield from ((name, each) for each in wrappers.contents(value) or ())


def _holds_users_values(value: object) -> bool:
    module = getattr(sys.modules.get("torch.nn"), "Module", SimpleNamespace)
    is_holder = isinstance(value, SimpleNamespace | module) or is_tensor(value)
    return is_holder or _is_own(sys.modules.get(type(value).__module__))


def _is_own(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return True
    filename = getattr(module, "__file__", None)
    return bool(filename) and _is_own_file(str(filename))


def _is_own_file(filename: str) -> bool:
    """The built-in kernels keep no arrays, and their code would take long to walk."""
    return not (origins.is_library(filename) or filename.startswith(f"{PACKAGE}/kernels/"))


def _variables(fn: FunctionType) -> Iterator[Named]:
    """Its closure, defaults and attributes, and if it is the user's, the globals that it names."""
    code = fn.__code__
    defaults = zip(code.co_varnames[: code.co_argcount][::-1], (fn.__defaults__ or ())[::-1])  # noqa: B905
    scope = {**wrappers.closure(fn), **dict(defaults), **(fn.__kwdefaults__ or {}), **vars(fn)}
    if not _is_own_file(code.co_filename):
        yield from scope.items()
        return
    scope |= {k: fn.__globals__[k] for k in syntax.global_names(code) if k in fn.__globals__}
    yield from scope.items()
    # Of a module that it uses or imports, the attributes that it names count.
    names = sorted({name for each in syntax.nested(code) for name in each.co_names})
    candidates = [*scope.values(), *(sys.modules.get(name) for name in names)]
    visited = []
    while candidates:
        module = candidates.pop()
        if isinstance(module, ModuleType) and module not in visited and _is_own(module):
            visited.append(module)
            used = {f"{module.__name__}.{k}": vars(module)[k] for k in names if k in vars(module)}
            candidates += used.values()
            yield from used.items()
