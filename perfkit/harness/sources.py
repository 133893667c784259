"""Finds the source of a sweep's variants, and its paths in the project, for the run to record."""

import ast
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import NamedTuple

from perfkit.files import PACKAGE, project_root
from perfkit.fingerprint import origins, syntax, trace
from perfkit.fingerprint.source_files import SOURCE_TEXT
from perfkit.runs.records import SourceRecord

MAX_CHARACTERS = 100_000


class Piece(NamedTuple):
    """A function, a class or a whole file. Code from a notebook's cell has no path of its own."""

    path: str
    line: int
    name: str
    text: str


def source_records(
    problem: str, code: Mapping[str, Sequence[object]], notebook: str = ""
) -> list[SourceRecord]:
    """`code` has each variant's kernels, or else its function. Shared pieces are recorded once."""
    users: dict[Piece, dict[str, None]] = {}
    for variant, roots in code.items():
        found = trace(*roots)
        pieces = [piece for fn in found.functions if (piece := _around(fn))]
        pieces += [piece for path in found.files for piece in _of_file(path)]
        inline = (each for each in roots if getattr(each, "path", "") is None)  # It is CUDA C++.
        pieces += [Piece("", 1, "source.cu", vars(each)["text"]) for each in inline]
        for piece in pieces:
            users.setdefault(piece, {})[variant] = None
    return [
        SourceRecord(
            record="source",
            problem=problem,
            variants=list(variants),
            path=piece.path or notebook,
            line=piece.line,
            name=piece.name,
            text=piece.text[:MAX_CHARACTERS],
        )
        for piece, variants in users.items()
    ]


def _around(fn: FunctionType) -> Piece | None:
    """The top-level definition that holds `fn`, and with it the constants that `fn` is built of."""
    code = fn.__code__
    if Path(code.co_filename).is_relative_to(PACKAGE / "lang"):
        return None  # The PTX primitives are the language, and not the kernel.
    source = syntax.source_of(code.co_filename)
    if syntax.definition_of(code, source) is None:
        return None
    in_file = fn.__globals__.get("__file__") is not None
    for statement in syntax.parse(source).body:
        if syntax.first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
            path = _path_in_project(Path(code.co_filename)) if in_file else ""
            return _piece(path, source, statement, code.co_name)
    return None


def _of_file(file: Path) -> Iterator[Piece]:
    """Gives a CUDA C++ file whole, and of a Python module its kernels."""
    path = _path_in_project(file)
    if SOURCE_TEXT.search(file.name):
        yield Piece(path, 1, file.name, file.read_text("utf-8", errors="replace"))
    elif file.suffix == ".py" and not file.is_relative_to(PACKAGE / "lang"):
        source = syntax.source_of(str(file))
        for statement in syntax.parse(source).body:
            if any("jit" in ast.unparse(each) for each in getattr(statement, "decorator_list", ())):
                yield _piece(path, source, statement, "")


def _piece(path: str, source: str, statement: ast.stmt, name: str) -> Piece:
    first = syntax.first_line(statement)
    text = "\n".join(source.split("\n")[first - 1 : statement.end_lineno])
    return Piece(path, first, getattr(statement, "name", name), textwrap.dedent(text))


def _path_in_project(file: Path) -> str:
    """A file outside the project gives only its name, since its folders may name the user."""
    file = file.resolve()
    root = PACKAGE.parent if origins.in_perfkit(str(file)) else project_root().resolve()
    inside = file.is_relative_to(root) and root != root.parent
    return file.relative_to(root).as_posix() if inside else file.name
