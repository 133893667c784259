"""Imports a task and its solutions. As a script would, each finds the modules beside it."""

import importlib.util
import pkgutil
import sys
from collections import Counter
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from perfkit.snapshots import Snapshot, snapshot


class Scripts:
    """The files may have any names.

    Python keeps one module of each name, so `b/solution.py` would get the `kernel.py` of `a/`. A
    folder of solutions that shares such a name with another folder is therefore imported apart.
    """

    def __init__(self, task: Path, solutions: Sequence[Path]) -> None:
        paths = [path.resolve() for path in (task, *solutions)]
        self._names = {path: f"perfkit_script_{at}" for at, path in enumerate(paths)}
        modules = {path.parent: _modules_in(path.parent) for path in paths}
        scripts = {path.with_suffix("") for path in paths}
        helpers = Counter(
            name for folder, own in modules.items() for name in own if folder / name not in scripts
        )
        self._apart: dict[Path, Snapshot] = {}
        for folder, own in modules.items():
            if folder != paths[0].parent and any(helpers[name] > 1 for name in own):
                files = [
                    (name, path) for path, name in self._names.items() if path.parent == folder
                ]
                self._apart[folder] = snapshot(folder, own, tuple(files))

    def imported(self, path: Path) -> ModuleType:
        path = path.resolve()
        module: ModuleType
        if apart := self._apart.get(path.parent):
            module = apart.load(self._names[path])
            return module
        name = f"perfkit_task_{len(sys.modules)}"
        loader = SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(path.parent))
        loader.exec_module(module)
        return module


def _modules_in(folder: Path) -> frozenset[str]:
    """The names that an import would take from this folder. One that is imported already stays."""
    names = {each.name for each in pkgutil.iter_modules([str(folder)])}
    # A folder without __init__.py is a package only if no module of its name is installed.
    for name in {path.parent.name for path in folder.glob("*/*.py")} - names:
        if name.isidentifier() and name not in sys.modules:
            spec = importlib.util.find_spec(name)
            names |= set() if spec and spec.origin else {name}
    return frozenset(names - sys.modules.keys())
