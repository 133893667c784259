"""Keeps the import paths of earlier releases working. aliases.toml lists what has moved."""

import functools
import importlib
import sys
import tomllib
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any


@functools.cache
def table() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


class FormerModules(MetaPathFinder, Loader):
    """Imports a former path as a module with the present objects under their old names."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self) if package == "perfkit" and rest in table() else None

    def exec_module(self, module: ModuleType) -> None:
        renames = dict(table()[module.__name__.removeprefix("perfkit.")])
        homes = [importlib.import_module(f"perfkit.{home}") for home in renames.pop("now")]
        if len(homes) == 1 and not renames:
            sys.modules[module.__name__] = homes[0]
            return
        names = vars(module)
        for home in reversed(homes):
            names |= {name: value for name, value in vars(home).items() if name[0] != "_"}
        names |= {old: names[new] for old, new in renames.items()}
        # A fingerprint treats this module as it does the one that now holds the code.
        module.__file__ = homes[0].__file__
