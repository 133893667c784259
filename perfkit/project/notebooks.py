"""Finds notebooks, and reads what they say about themselves."""

import ast
import copy
import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import nbformat
from IPython.core.inputtransformer2 import TransformerManager

from perfkit.errors import UsageError, describe, unknown
from perfkit.files import BUILT_IN, project_root

# A notebook that states no budget should take this many seconds on an H200.
BUDGET_S = 120
TEMPLATES = {"numba": "your_kernel", "pytorch": "pytorch_kernel"}


@dataclass(frozen=True)
class Notebook:
    """A notebook file. Its metadata may hold {"perfkit": {"budget_s": 60, "cpu": true}}.

    `cpu` says that it can measure on the CPU where there is no GPU. `mock_imports` lists packages
    that it imports, but can do without when it replays. The index lists a `tutorial` apart.
    """

    path: Path
    _content: nbformat.NotebookNode

    @classmethod
    def read(cls, path: Path) -> "Notebook":
        try:
            found = cls(path.resolve(), nbformat.reads(path.read_text("utf-8-sig"), 4))
            if not 0 < found.budget_s < 1e9:
                raise ValueError("its budget_s must be a number of seconds over 0")
            return found
        except Exception as error:
            raise UsageError(f"Cannot read the notebook {path}: {describe(error, 120)}") from None

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def built_in(self) -> bool:
        return self.path.parent == BUILT_IN / "notebooks"

    @property
    def folder(self) -> Path:
        """Where it runs. A built-in notebook runs in the user's project."""
        return project_root() if self.built_in else self.path.parent

    @property
    def path_in_project(self) -> str:
        root = BUILT_IN if self.built_in else project_root().resolve()
        inside = self.path.is_relative_to(root)
        return self.path.relative_to(root).as_posix() if inside else self.path.name

    def content(self) -> nbformat.NotebookNode:
        return copy.deepcopy(self._content)

    @property
    def budget_s(self) -> float:
        return float(self._content.metadata.get("perfkit", {}).get("budget_s", BUDGET_S))

    @property
    def runs_on_cpu(self) -> bool:
        return bool(self._content.metadata.get("perfkit", {}).get("cpu"))

    @property
    def is_tutorial(self) -> bool:
        return bool(self._content.metadata.get("perfkit", {}).get("tutorial"))

    @property
    def mock_imports(self) -> list[str]:
        return [*map(str, self._content.metadata.get("perfkit", {}).get("mock_imports", ()))]

    @property
    def code_cells(self) -> list[nbformat.NotebookNode]:
        return [cell for cell in self._content.cells if cell.cell_type == "code"]

    def until_finished(self) -> "Notebook":
        """Its cells up to the last statement that finishes a study, which is all that measures."""
        content = self.content()
        ends = [
            at
            for at, cell in enumerate(content.cells)
            if cell.cell_type == "code" and ".finish()" in cell.source
        ]
        if ends:
            del content.cells[ends[-1] + 1 :]
            content.cells[-1].source = _until_finish(content.cells[-1].source)
        return Notebook(self.path, content)

    def with_findings(self) -> "Notebook":
        """Itself, with a last section that says why its variants are slow, unless it has one."""
        if any(".why(" in cell.source for cell in self.code_cells):
            return self
        content = self.content()
        code = (
            "import perfkit\n"
            "for study in [each for each in globals().values() if type(each) is perfkit.Study]:\n"
            "    display(study.finish().section.why())"
        )
        content.cells += [nbformat.v4.new_markdown_cell("## Why"), nbformat.v4.new_code_cell(code)]
        return Notebook(self.path, content)

    def defaults(self) -> dict[str, object]:
        """What the cell tagged `parameters` assigns."""
        cells = [cell for cell in self.code_cells if "parameters" in cell.metadata.get("tags", ())]
        values: dict[str, object] = {}
        try:
            tree = ast.parse(cells[0].source if cells else "")
            exec(compile(tree, self.path.name, "exec"), values)
        except Exception as error:
            raise UsageError(
                f"The parameters cell of {self.path.name} must run on its own: {describe(error)}"
            ) from None
        return {name: value for name, value in values.items() if not name.startswith("_")}


def _until_finish(source: str) -> str:
    """Cuts off what follows the last `.finish()`, since that only displays and may be slow."""
    python = TransformerManager().transform_cell(source)
    try:
        statements = ast.parse(python).body
    except SyntaxError:
        return source
    ends = [each.end_lineno for each in statements if ".finish()" in ast.unparse(each)]
    # The last statement keeps the run from being displayed.
    return "\n".join(python.split("\n")[: ends[-1]]) + "\npass" if ends else source


def _by_name(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.ipynb"))}


def home(root: Path) -> Path:
    """The folder of the project's own notebooks."""
    return root / "notebooks" if (root / "notebooks").is_dir() else root


def own_paths(root: Path) -> list[Path]:
    return [path.resolve() for path in _by_name(home(root)).values()]


def paths(root: Path, names: Sequence[str] = ()) -> list[Path]:
    """By name or by path. With no names: all of the project's, or else all the built-in ones."""
    own = _by_name(home(root))
    built_in = _by_name(BUILT_IN / "notebooks")
    known = built_in | _by_name(Path.cwd()) | own
    found = []
    for name in names:
        if name.endswith(".ipynb") and os.path.isfile(name):
            found.append(Path(name))
        elif name.removesuffix(".ipynb") in known:
            found.append(known[name.removesuffix(".ipynb")])
        else:
            raise unknown("notebook", name.removesuffix(".ipynb"), known)
    return list(dict.fromkeys(path.resolve() for path in found or (own or built_in).values()))


def create(name: str, template: str = "numba") -> int:
    """`perfkit new`: a tutorial, as a study of this name."""
    path = Path(name.removesuffix(".ipynb") + ".ipynb")
    if not path.name.removesuffix(".ipynb").strip(". ") or not name.isprintable():
        raise UsageError(f"{name!r} is no name for a notebook. Try `perfkit new mine`.")
    tutorial = TEMPLATES[template]
    content = Notebook.read(BUILT_IN / "notebooks" / f"{tutorial}.ipynb").content()
    for cell in content.cells:
        cell.source = cell.source.replace(
            f'"{tutorial}"', json.dumps(path.stem, ensure_ascii=False)
        )
    content.metadata.perfkit.budget_s = BUDGET_S
    del content.metadata.perfkit["tutorial"]
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            nbformat.write(content, file)
    except FileExistsError:
        raise UsageError(f"{path} exists, and was left as it is. Choose another name.") from None
    print(f"Wrote {path}. Edit it in JupyterLab, or run: perfkit report {shlex.quote(str(path))}")
    return 0
