"""Finds the device arrays that a variant keeps in closures, globals and attributes.

The harness has no copies of those to rotate over, so a series of launches would find them in L2.
"""

import contextlib
import functools
import gc
import inspect
import sys
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from perfkit.arrays import is_tensor
from perfkit.driver import View, view_of
from perfkit.files import PACKAGE
from perfkit.fingerprint import origins, syntax, wrappers

MAX_VALUES = 200_000
CONTAINERS = (list, tuple, set, frozenset, deque)
# The objects of these standard modules hold whatever a user puts into them.
HOLDERS = ("argparse", "collections", "types", "weakref", "_thread")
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
    name = "__cuda_array_interface__"
    has_interface = inspect.getattr_static(value, name, None) is not None
    if isinstance(value, type) or not (
        has_interface or is_tensor(value) or isinstance(value, View)
    ):
        return None
    try:
        view = view_of(value)
    except Exception:  # Sparse, quantised and fake tensors have no address of their own.
        return None
    return view.extent if view.address and view.size and not view.on_host else None


def _parts(name: str, value: Any) -> Iterator[Named]:
    if isinstance(value, dict):
        yield from ((f"{name}[{key!r:.40}]", each) for key, each in value.items())
    elif isinstance(value, CONTAINERS):
        yield from ((name, each) for each in value)
    if isinstance(value, FunctionType):
        yield from _variables(value)
    elif isinstance(value, type):
        own = (cls for cls in value.__mro__ if _is_own(sys.modules.get(cls.__module__)))
        yield from ((f"{cls.__name__}.{k}", v) for cls in own for k, v in vars(cls).items())
    elif hasattr(type(value), "__fingerprint__"):
        yield name, value.__fingerprint__()
    elif isinstance(value, type(functools.cache(len))):
        yield from ((f"{value.__name__}()", each) for each in gc.get_referents(value))
    elif _holds_users_values(value):
        yield from _attributes(name, value)
        yield name, type(value)
    elif not isinstance(value, ModuleType) and _package_of(value) != "pandas":
        if (contents := wrappers.contents(value)) is not None:
            yield from ((name, each) for each in contents)
        else:  # A library's object may lead anywhere, so only its own arrays count.
            yield from (each for each in _attributes(name, value) if device_extent(each[1]))


def _attributes(name: str, value: object) -> Iterator[Named]:
    members = (member for cls in type(value).__mro__[:-1] for member in vars(cls).items())
    slots = {k: getattr(value, k, None) for k, v in members if inspect.ismemberdescriptor(v)}
    for key, each in (slots | getattr(value, "__dict__", {})).items():
        if key in ("_parameters", "_buffers", "_modules") and isinstance(each, dict):
            yield from ((f"{name}.{member}", held) for member, held in each.items())
        else:
            yield f"{name}.{key}", each


def _package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _holds_users_values(value: object) -> bool:
    is_module = isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))
    is_holder = is_module or is_tensor(value) or _package_of(value) in HOLDERS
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
