"""Sends a user's problem and variants to a child process, with what they need around them."""

import functools
import importlib.machinery
import importlib.util
import io
import linecache
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle

from perfkit import snapshots

CACHED = type(functools.cache(print))
JIT_SETTINGS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Also takes Triton's kernels, a script's own cached functions, and what a snapshot defines."""

    def reducer_override(self, value: Any) -> Any:
        if reload := snapshots.reloader(value):
            return reload, ()
        if type(value) is CACHED and (
            value.__module__ == "__main__" or "<locals>" in value.__qualname__
        ):
            return _cached, (value.__wrapped__, value.cache_parameters())
        jit = sys.modules.get("triton.runtime.jit")
        if type(value) is not getattr(jit, "JITFunction", None):
            return super().reducer_override(value)
        settings = {name: vars(value)[name] for name in JIT_SETTINGS if name in vars(value)}
        return _triton_kernel, (
            value.fn,
            linecache.getlines(value.fn.__code__.co_filename),
            settings,
        )


def _cached(fn: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(fn)


def _triton_kernel(fn: Callable[..., Any], lines: list[str], settings: dict[str, Any]) -> object:
    import triton

    path = fn.__code__.co_filename  # A notebook's cell is no file, so its lines travel too.
    linecache.cache[path] = (sum(map(len, lines)), None, lines, path)
    return triton.jit(fn, **settings)


@dataclass(frozen=True)
class ModuleFiles:
    """Each top-level module's file. A child could not find those that were loaded by their path."""

    files: dict[str, str]

    @classmethod
    def of_this_process(cls) -> "ModuleFiles":
        modules = [(name, each) for name, each in list(sys.modules.items()) if "." not in name]
        paths = {name: getattr(each, "__dict__", {}).get("__file__") for name, each in modules}
        return cls({name: path for name, path in paths.items() if isinstance(path, str)})

    def enter(self) -> None:
        sys.meta_path.append(self)  # type: ignore[arg-type]

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        """As the last of the finders, it gets only the modules that no other has found."""
        if name not in self.files:
            return None
        path = self.files[name]
        loader = None if path.endswith(".so") else importlib.machinery.SourceFileLoader(name, path)
        return importlib.util.spec_from_file_location(name, path, loader=loader)
