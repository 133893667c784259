"""Lets a notebook that imports PyTorch or Triton replay on a machine that lacks them.

Only the notebook's own `import` statements get the mocks. Libraries still see what is installed.
"""

import builtins
import importlib.util
from collections.abc import Sequence
from typing import Any

from perfkit.errors import UnsupportedError

# These packages are mocked in this process.
mocked: list[str] = []


class Mock:
    """Stands for a package and all that is in it. Launching its kernel skips the variant."""

    def __init__(self, package: str) -> None:
        self._package = package

    def __getattr__(self, name: str) -> "Mock":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> "Mock":
        return self

    def __getitem__(self, grid: object) -> None:
        raise UnsupportedError(f"{self._package} is not installed")


def missing(packages: Sequence[str]) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]


def mock_missing(packages: Sequence[str]) -> None:
    mocked.extend(missing(packages))
    real_import = builtins.__import__

    def mocking_import(name: str, globals: Any = None, *args: Any, **kwargs: Any) -> Any:
        package = name.partition(".")[0]
        if package in mocked and (globals or {}).get("__name__") == "__main__":
            return Mock(package)
        return real_import(name, globals, *args, **kwargs)

    if mocked:
        vars(builtins)["__import__"] = mocking_import
