"""Imports a task and its solutions into one process, and notices where they would share code."""

import contextlib
import importlib.util
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

from perfkit.errors import UnsupportedError, UsageError
from perfkit.files import shown

ADVICE = "One process can hold only one of them. Rename one, or bench the solutions one at a time"


class Scripts:
    """Imports files of any name. As a script would, each finds the modules that lie beside it.

    Python keeps one module of each name, and PyTorch one operator. So `b/solution.py` could run the
    `kernel.py` of `a/`, and pass although its own is wrong. `guarded` refuses that.
    """

    def __init__(self) -> None:
        self._known_before = set(sys.modules)
        # These are the folders that each file has put on `sys.path`.
        self._folders: list[list[str]] = []
        self._operators = _custom_operators()
        self._operators_files: dict[str, Path] = {}
        self._redefined: list[str] = []

    def imported(self, path: Path) -> ModuleType:
        name = f"perfkit_task_{len(sys.modules)}"
        loader = SourceFileLoader(name, str(path.resolve()))
        spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        before = Counter(sys.path)
        sys.path.insert(0, str(path.resolve().parent))
        try:
            loader.exec_module(module)
        finally:
            self._folders.append([str(each) for each in Counter(sys.path) - before])
            self._note_operators(path)
        return module

    def _note_operators(self, path: Path) -> None:
        earlier, self._operators = self._operators, _custom_operators()
        for name, operator in self._operators.items():
            if operator is not earlier.get(name):
                if other := self._operators_files.get(name):
                    self._redefined.append(f"{other} and {path} both define the operator {name}")
                self._operators_files[name] = path

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Refuses what has been shared so far. Inside it, an ambiguous import raises."""
        imported = sorted(sys.modules.keys() - self._known_before)
        for clash in filter(None, [*self._redefined, *map(self._clash, imported)]):
            raise UsageError(f"{clash}. {ADVICE}.")
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As a finder for `sys.meta_path`, it leaves every unambiguous module to the others."""
        if clash := self._clash(name):
            raise UnsupportedError(f"{clash}. {ADVICE}")

    def _clash(self, module: str) -> str | None:
        files = filter(None, (_file_of(module, folders) for folders in self._folders))
        different = list({_identity(file): file for file in files}.values())
        if len(different) > 1:
            return f"{shown(different[0])} and {shown(different[1])} are both the module {module}"
        return None


def _custom_operators() -> dict[str, object]:
    """Those of `torch.library.custom_op`, which replaces an earlier one of a name in silence."""
    return dict(getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {}))


def _file_of(module: str, folders: Sequence[str]) -> Path | None:
    """The file that these folders hold for a module. A folder without `__init__.py` has none."""
    *packages, last = module.split(".")
    spec = PathFinder.find_spec(last, [str(Path(each, *packages)) for each in folders])
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _identity(file: Path) -> Path | bytes:
    """Copies of a module may stand for each other, unless they can find what lies beside them."""
    content = file.read_bytes()
    return file if file.name == "__init__.py" or b"__file__" in content else content
