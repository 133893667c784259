"""Finds notebooks, and reads what they say about themselves."""

import ast
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat

from perfkit.errors import UsageError, describe, unknown

# A notebook with no budget of its own, in seconds on an H200.
BUDGET_S = 120


@dataclass(frozen=True)
class Notebook:
    """Its metadata may hold {"perfkit": {"budget_s": 60, "cpu": true}}.

    `cpu` says that it can measure on the CPU where there is no GPU.
    """

    path: Path
    _content: Any

    @classmethod
    def read(cls, path: Path) -> "Notebook":
        try:
            return cls(path.resolve(), nbformat.reads(path.read_text("utf-8-sig"), 4))
        except OSError:
            raise
        except Exception as error:
            raise UsageError(f"{path} is not a notebook: {describe(error, 120)}") from None

    @property
    def name(self) -> str:
        return self.path.stem

    def content(self) -> Any:
        return copy.deepcopy(self._content)

    @property
    def budget_s(self) -> float:
        return float(self._content.metadata.get("perfkit", {}).get("budget_s", BUDGET_S))

    @property
    def runs_on_cpu(self) -> bool:
        return bool(self._content.metadata.get("perfkit", {}).get("cpu"))

    @property
    def code_cells(self) -> list[Any]:
        return [cell for cell in self._content.cells if cell.cell_type == "code"]

    def defaults(self) -> dict[str, Any]:
        """What the cell tagged `parameters` assigns."""
        cells = [cell for cell in self.code_cells if "parameters" in cell.metadata.get("tags", ())]
        values: dict[str, Any] = {}
        try:
            tree = ast.parse(cells[0].source if cells else "")
            exec(compile(tree, self.path.name, "exec"), values)
        except Exception as error:
            raise UsageError(
                f"The parameters cell of {self.path.name} must run on its own: {describe(error)}"
            ) from None
        return {name: value for name, value in values.items() if not name.startswith("_")}


def find(root: Path, names: Sequence[str]) -> list[Notebook]:
    """Notebooks by name or by path. With no names, all of the project's, the shortest first."""
    known = {path.stem: path for path in sorted((root / "notebooks").glob("*.ipynb"))}
    paths = [] if names else list(known.values())
    for name in names:
        if name.endswith(".ipynb") and Path(name).is_file():
            paths.append(Path(name))
        elif name.removesuffix(".ipynb") in known:
            paths.append(known[name.removesuffix(".ipynb")])
        else:
            raise unknown("notebook", name, known)
    found = [Notebook.read(path) for path in dict.fromkeys(path.resolve() for path in paths)]
    return found if names else sorted(found, key=lambda notebook: notebook.budget_s)
