"""Reads source code: what a function or a module says, and which names and files it mentions."""

import ast
import dis
import functools
import hashlib
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
WITH_DOCSTRINGS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Module
COSMETIC_FIELDS = {"ctx", "kind", "type_comment", "type_ignores"}
ANNOTATIONS = {"annotation", "returns"}
WRITING_METHODS = {"add", "append", "clear", "extend", "insert", "pop", "setdefault", "update"}


def digest(text: str | bytes) -> str:
    data = text.encode("utf-8", "backslashreplace") if isinstance(text, str) else text
    return hashlib.sha256(data).hexdigest()[:16]


@dataclass
class Summary:
    """What one function or module contains.

    text: its syntax tree, without what is cosmetic.
    chains: the dotted names that it uses, such as `np.linalg.norm`. One that starts with a dot
        hangs off an expression.
    decorators: the names that its decorators use.
    imports: the modules that it may import. A relative one starts with dots.
    writes: the names and attributes under which it changes a container.
    rebinds: the names that it declares `global` or `nonlocal`.
    """

    text: str = ""
    chains: set[str] = field(default_factory=set)
    decorators: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    rebinds: set[str] = field(default_factory=set)


class _Reader:
    """Fills a `Summary`. With `skips_prose`, every string that has a space counts as a message."""

    def __init__(self, node: ast.AST, skips_prose: bool) -> None:
        self.skips_prose = skips_prose
        self.summary = Summary()
        self.summary.text = self.read(node, noting=True)
        for decorator in getattr(node, "decorator_list", ()):
            names = (each for each in ast.walk(decorator) if isinstance(each, ast.Name))
            self.summary.decorators |= {name.id for name in names}

    def read(self, node: object, noting: bool) -> str:
        """Returns the tree as text. `ast.dump` will not do: it differs between Python versions."""
        if isinstance(node, list):
            return "[" + ",".join(self.read(item, noting) for item in node) + "]"
        if not isinstance(node, ast.AST):
            return ascii(node)
        if self.skips_prose and _is_prose(node):
            return "prose"
        if chain := _chain(node):
            if noting:
                self.summary.chains.add(chain)
            return chain
        fields = dict(ast.iter_fields(node))
        match node:
            case ast.Raise(exc=ast.Call(func=error)):
                fields["exc"] = error
            case ast.Assert():
                del fields["msg"]
            case ast.JoinedStr(values):  # Some versions pad an f-string with empty constants.
                fields["values"] = [each for each in values if getattr(each, "value", None) != ""]
            case ast.Call(func=ast.Name("open"), args=[_, ast.Constant(str(mode)), *_]):
                noting = noting and mode.startswith("r")  # A file that is written is no input.
        if isinstance(node, WITH_DOCSTRINGS) and ast.get_docstring(node, clean=False) is not None:
            fields["body"] = node.body[1:]
        if noting:
            self.note(node)
        kept = (
            f"{name}={self.read(value, noting and name not in ANNOTATIONS)}"
            for name, value in sorted(fields.items())
            if name not in COSMETIC_FIELDS and value is not None and value != []
        )
        return f"{type(node).__name__}({','.join(kept)})"

    def note(self, node: ast.AST) -> None:
        found = self.summary
        match node:
            case ast.Constant(str(text)):
                found.strings.add(text)
            case ast.Attribute(attr=name):
                found.chains.add(f".{name}")
            case ast.Import(names):
                found.imports |= {each.name for each in names}
            case ast.ImportFrom(module, names, level):
                prefix = "." * level + (f"{module}." if module else "")
                found.imports |= {prefix + each.name for each in names}
            case ast.Global(names) | ast.Nonlocal(names):
                found.rebinds |= set(names)
            case ast.Subscript(container, ctx=ast.Store() | ast.Del()):
                found.writes.add(_chain(container).rpartition(".")[2])
            case ast.Call(func=ast.Attribute(container, method)) if method in WRITING_METHODS:
                found.writes.add(_chain(container).rpartition(".")[2])


def _chain(node: ast.AST) -> str:
    """`a.b.c` for a name with its attributes, and otherwise nothing."""
    if isinstance(node, ast.Attribute) and (base := _chain(node.value)):
        return f"{base}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _is_prose(node: ast.AST) -> bool:
    if isinstance(node, ast.JoinedStr):
        return any(map(_is_prose, node.values))
    return isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value


def source_of(filename: str) -> str:
    """The file's present text. IPython keeps its cells in the same cache."""
    linecache.checkcache(filename)
    return "".join(linecache.getlines(filename))


@functools.lru_cache(maxsize=512)
def parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@functools.lru_cache(maxsize=512)
def summarize_module(source: str, skips_prose: bool = False) -> Summary:
    return _Reader(parse(source), skips_prose).summary


@functools.lru_cache(maxsize=4096)
def summarize_function(code: CodeType, source: str, skips_prose: bool) -> Summary:
    if node := definition_of(code, source):
        return _Reader(node, skips_prose).summary
    # It was typed at a prompt or built by exec, or its file has been edited since it was imported.
    # Its bytecode is then all that there is, though that differs between Python versions.
    steps = [step for step in _instructions(code) if not isinstance(step.argval, CodeType)]
    found = Summary(text=repr([code.co_varnames, *((s.opname, _stable(s.argval)) for s in steps)]))
    found.strings = {s.argval for s in steps if s.opname == "LOAD_CONST" and type(s.argval) is str}
    chain = imported = ""
    for step in steps:
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain += f".{step.argval}"
            continue
        found.chains.add(chain)
        chain = step.argval if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF") else ""
        if step.opname == "IMPORT_NAME":
            imported = step.argval or "."
            found.imports.add(imported)
        elif step.opname == "IMPORT_FROM":
            found.imports.add(f"{imported.rstrip('.')}.{step.argval}")
    return found


def _stable(constant: object) -> object:
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for each in nested(code) for step in dis.get_instructions(each)]


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> frozenset[str]:
    loads = (step for step in _instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return frozenset(step.argval for step in loads)


def first_line(node: ast.stmt | Definition) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


@functools.lru_cache(maxsize=512)
def _index(source: str) -> tuple[dict[int, list[Definition]], dict[int, list[CodeType]]]:
    """The source's functions by their first line: as syntax trees, and as compiled code."""
    nodes: dict[int, list[Definition]] = {}
    codes: dict[int, list[CodeType]] = {}
    try:
        module = compile(parse(source), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
    except SyntaxError:
        return nodes, codes
    for node in ast.walk(parse(source)):
        if isinstance(node, Definition):
            nodes.setdefault(first_line(node), []).append(node)
    for code in nested(module):
        codes.setdefault(code.co_firstlineno, []).append(code)
    return nodes, codes


def _operations(code: CodeType) -> list[object]:
    """The bytecode, less what depends on whether it was compiled with its module or on its own."""
    return [
        (step.opname.replace("METHOD", "ATTR"), _stable(step.argval))
        for step in _instructions(code)
        if step.opname.startswith(("LOAD_", "STORE_", "BINARY_", "COMPARE_", "UNARY_", "RETURN_"))
        and not isinstance(step.argval, CodeType)
    ]


def definition_of(code: CodeType, source: str) -> Definition | None:
    """The syntax tree that `code` was compiled from, provided that `source` still holds it."""
    nodes_by_line, codes_by_line = _index(source)
    codes = codes_by_line.get(code.co_firstlineno, [])
    if not any(each == code or _operations(each) == _operations(code) for each in codes):
        return None
    nodes = nodes_by_line.get(code.co_firstlineno, [])
    named = [node for node in nodes if getattr(node, "name", "<lambda>") == code.co_name]
    if len(named) > 1:  # Lambdas share the line, and ours is the last to start before its code.
        starts = [(line, column) for line, _, column, end in code.co_positions() if line and end]
        before = [n for n in named if not starts or (n.lineno, n.col_offset) < max(starts)]
        named = sorted(before, key=lambda node: node.col_offset)
    return named[-1] if named else None


@functools.lru_cache(maxsize=512)
def overloads(source: str) -> list[tuple[str, str]]:
    """Finds Numba's `@overload(stub)`. Each pair names the stub, and its implementation."""
    return [
        (_chain(decorator.args[0]), node.name)
        for node in parse(source).body
        if isinstance(node, ast.FunctionDef)
        for decorator in node.decorator_list
        if isinstance(decorator, ast.Call) and decorator.args
        if _chain(decorator.func).endswith("overload")
    ]
