"""Imports a second copy of a package from a folder, and keeps it out of `sys.modules`."""

import builtins
import contextlib
import functools
import importlib
import importlib.machinery
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

# These stay the running ones, whatever a revision holds.
NEVER_REPLACED = {"perfkit", *sys.stdlib_module_names}
# Only one revision's modules may stand in `sys.modules` at a time.
_SWAPPING = threading.RLock()


class _Snapshot:
    """The modules of one exported folder. They are in `sys.modules` only while one is imported.

    Each gets its own `__import__`, so an import inside a function also finds its own revision.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tops = {path.name.removesuffix(".py") for path in folder.iterdir()} - NEVER_REPLACED
        self._modules: dict[str, ModuleType] = {}
        self._imported: dict[tuple[object, ...], ModuleType] = {}
        self._builtins = vars(builtins) | {"__import__": self._import}

    def holds(self, value: object, module: str, attribute: str) -> bool:
        """Whether `load` would give this very value. It imports nothing."""
        found: object = self._modules.get(module)
        for name in filter(None, attribute.split(".")):
            found = getattr(found, name, None)
        return found is value

    def _owns(self, name: str) -> bool:
        return name.partition(".")[0] in self._tops

    def find_spec(self, name: str, path: Any = None, target: object = None) -> Any:
        """With this, the snapshot is a finder for `sys.meta_path`."""
        if not self._owns(name):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path or [str(self._folder)])
        if spec is None:  # An editable install's finder would otherwise serve the working tree's.
            raise ModuleNotFoundError(f"No module named {name!r} at that revision", name=name)
        if isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self._builtins)
        return spec

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with _SWAPPING:
            if sys.meta_path[0] is self:
                yield
                return
            present = self._swap(self._modules)
            sys.meta_path.insert(0, self)
            try:
                yield
            finally:
                sys.meta_path.remove(self)
                self._modules = self._swap(present)

    def _swap(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        removed = {name: sys.modules.pop(name) for name in list(sys.modules) if self._owns(name)}
        sys.modules.update(modules)
        return removed

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if not level and not self._owns(name):
            return builtins.__import__(name, globals, locals, fromlist, level)
        key = name, level and globals["__package__"], level, *(fromlist or ())
        if key not in self._imported:  # Swapping takes so long that it would distort a time.
            with self.entered():
                self._imported[key] = builtins.__import__(name, globals, locals, fromlist, level)
        return self._imported[key]


class _Loader(importlib.machinery.SourceFileLoader):
    """Gives each module the snapshot's builtins before it runs."""

    def __init__(self, name: str, path: str, own_builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = own_builtins

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


_snapshots: dict[Path, _Snapshot] = {}


def load(folder: Path, module: str, attribute: str = "") -> Any:
    """The module, or its `attribute`, which may be dotted. Loads from a folder share modules."""
    with _snapshots.setdefault(folder, _Snapshot(folder)).entered():
        found = importlib.import_module(module)
        return functools.reduce(getattr, filter(None, attribute.split(".")), found)


def reloader(value: Any) -> Callable[[], object] | None:
    """If a snapshot holds this module, class or function: what loads it in another process.

    By its name alone, that process would find the working tree's.
    """
    if isinstance(value, ModuleType):
        place = value.__name__, ""
    elif inspect.isclass(value) or inspect.isroutine(value):
        place = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    else:
        return None
    for folder, snapshot in _snapshots.items():
        if snapshot.holds(value, *place):
            return functools.partial(load, folder, *place)
    return None
