"""Fingerprints of code: the same on every machine, and blind to comments, docstrings and layout.

A function's fingerprint covers its syntax tree and, in turn, whatever it reads from its closure
and its globals. Installed libraries count by name only. A dict, list or set under a name with a
leading underscore is taken to be a cache, and is left out.
"""

import ast
import dataclasses
import dis
import enum
import functools
import hashlib
import importlib.util
import linecache
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

PACKAGE = f"{Path(__file__).parent}/"
# The parts of perfkit that a variant's own code is made of. The rest counts by name, as a library.
FOLLOWED = tuple(
    PACKAGE + part
    for part in ("kernels/", "peers/", "device/ptx", "device/inline.py", "device/kernel.py")
)
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Module)
CONSTANTS = (int, float, str, tuple, list, dict)
COSMETIC_FIELDS = {"ctx", "kind", "type_comment", "type_ignores"}


def fingerprint(*values: Any, follow: str | None = None) -> str:
    """Sixteen hexadecimal digits that change when the behaviour of `values` may have.

    The code of the package named by `follow` counts, even if that is an installed library.
    """
    return _digest("\n".join(_Walk(follow).parts(values)))


@functools.cache
def of_modules(*names: str) -> str:
    """The fingerprint of whole modules' source. They are read, not imported."""
    specs = [importlib.util.find_spec(name) for name in names]
    sources = [Path(spec.origin).read_text("utf-8") for spec in specs if spec and spec.origin]
    return _digest("\n".join(_canonical(ast.parse(source)) for source in sources))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:16]


def _canonical(node: Any) -> str:
    """A syntax tree as text. `ast.dump` will not do: it differs between Python versions."""
    if isinstance(node, list):
        return "[" + ",".join(map(_canonical, node)) + "]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = dict(ast.iter_fields(node))
    if isinstance(node, DEFINITIONS) and ast.get_docstring(node, clean=False) is not None:
        fields["body"] = node.body[1:]
    if isinstance(node, ast.JoinedStr):  # Some versions pad f-strings with empty constants.
        fields["values"] = [v for v in node.values if getattr(v, "value", None) != ""]
    kept = (
        f"{name}={_canonical(value)}"
        for name, value in sorted(fields.items())
        if name not in COSMETIC_FIELDS and value is not None and value != []
    )
    return f"{type(node).__name__}({','.join(kept)})"


def _is_library(filename: str | None) -> bool:
    if filename is None or filename.startswith("<frozen"):
        return True
    if filename.startswith(PACKAGE):
        return not filename.startswith(FOLLOWED)
    return "-packages" in filename or filename.startswith(STANDARD_LIBRARY)


@functools.lru_cache(maxsize=256)
def _functions_by_line(source: str) -> dict[int, list[ast.FunctionDef | ast.Lambda]]:
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return {}
    found: dict[int, list[ast.FunctionDef | ast.Lambda]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            found.setdefault(first, []).append(node)
    return found


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _definition(code: CodeType, source: str) -> ast.AST | None:
    nodes = _functions_by_line(source).get(code.co_firstlineno, [])
    nodes = [node for node in nodes if getattr(node, "name", "<lambda>") == code.co_name]
    if len(nodes) > 1:  # Lambdas share a line: ours is the last that starts before its own code.
        starts = [(line, column) for line, _, column, end in code.co_positions() if line and end]
        before = [n for n in nodes if not starts or (n.lineno, n.col_offset) < max(starts)]
        nodes = sorted(before, key=lambda node: node.col_offset)
    return nodes[-1] if nodes else None


@functools.lru_cache(maxsize=4096)
def _read(code: CodeType, source: str) -> tuple[str, frozenset[str], list[str]]:
    """A function's digest, the globals that it loads, and the attribute names that it uses."""
    codes = list(_nested(code))
    steps = [step for each in codes for step in dis.get_instructions(each)]
    loaded = frozenset(s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    attributes = sorted({s.argval for s in steps if s.opname in ("LOAD_ATTR", "LOAD_METHOD")})
    if node := _definition(code, source):
        return _digest(_canonical(node)), loaded, attributes
    # Typed at a prompt, or built by exec: bytecode is all there is, though it is not portable.
    plain = [(s.opname, s.argval) for s in steps if not isinstance(s.argval, CodeType)]
    return _digest(repr(plain)), loaded, attributes


class _Walk:
    """Describes values and all that they lead to, each once."""

    def __init__(self, follow: str | None) -> None:
        self.follow = follow
        self.seen: dict[int, tuple[int, Any]] = {}

    def enters(self, module: str | None, filename: str | None) -> bool:
        return (module or "").partition(".")[0] == self.follow or not _is_library(filename)

    def parts(self, value: Any) -> Iterator[str]:
        if isinstance(value, int) and not isinstance(value, bool):
            yield str(int(value))  # An enumeration's own text varies with its library's version.
        elif value is None or isinstance(value, bool | float | complex | str | bytes | range):
            yield ascii(value.item() if isinstance(value, np.generic) else value)
        elif isinstance(value, np.dtype):
            yield str(value)
        elif isinstance(value, np.ndarray | np.generic):
            yield f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
        elif isinstance(value, set | frozenset):
            yield from sorted(fingerprint(item) for item in value)
        elif isinstance(value, tuple):
            yield f"({len(value)}"
            for item in value:
                yield from self.parts(item)
        elif id(value) in self.seen:
            yield f"again {self.seen[id(value)][0]}"
        else:
            # The value is held so that its id cannot pass to another object during the walk.
            self.seen[id(value)] = len(self.seen), value
            yield from self.object(value)

    def object(self, value: Any) -> Iterator[str]:
        if isinstance(value, list):
            yield from self.parts(tuple(value))
        elif isinstance(value, dict):
            yield from self.parts(tuple(value.items()))
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, type):
            yield from self.members(value)
        elif hasattr(type(value), "__fingerprint__"):
            yield from self.parts(value.__fingerprint__())
        elif isinstance(value, functools.partial):
            yield from self.parts((value.func, value.args, value.keywords))
        elif isinstance(value, MethodType):
            yield from self.parts((value.__func__, value.__self__))
        elif isinstance(value, FunctionType) and self.enters(
            value.__globals__.get("__name__"), value.__code__.co_filename
        ):
            yield from self.function(value)
        elif inner := _wrapped(value):
            yield from self.parts(inner)
        elif isinstance(value, enum.Enum):
            yield from self.parts((value.name, value.value))
        elif type(value).__module__ == "torch":  # A tensor counts by content, and a type by name.
            yield from self.parts(value.tolist() if hasattr(value, "tolist") else str(value))
        elif dataclasses.is_dataclass(value) or _is_plain(type(value)):
            yield from self.parts(type(value))
            yield from self.named(getattr(value, "__dict__", {}))
        else:
            yield str(getattr(value, "__name__", type(value).__name__))

    def members(self, cls: type) -> Iterator[str]:
        yield cls.__name__
        yield from self.named(_own_methods(cls))
        if _is_plain(cls):
            constants = {k: v for k, v in vars(cls).items() if isinstance(v, CONSTANTS)}
            yield from self.named({k: v for k, v in constants.items() if not k.startswith("_")})

    def function(self, fn: FunctionType) -> Iterator[str]:
        code = fn.__code__
        digest, loaded, attributes = _read(code, "".join(linecache.getlines(code.co_filename)))
        yield digest
        yield from self.parts((fn.__defaults__, fn.__kwdefaults__))
        scope = {name: fn.__globals__[name] for name in loaded if name in fn.__globals__}
        for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            try:
                scope[name] = cell.cell_contents
            except ValueError:  # Not assigned yet.
                continue
        for name, value in list(scope.items()):
            if isinstance(value, ModuleType) and self.enters(
                value.__name__, vars(value).get("__file__")
            ):
                scope |= {f"{name}.{a}": vars(value)[a] for a in attributes if a in vars(value)}
        yield from self.named(scope)

    def named(self, values: Mapping[str, Any]) -> Iterator[str]:
        for name, value in sorted(values.items()):
            private = name.rpartition(".")[2].startswith("_")
            if not (private and isinstance(value, dict | list | set)):
                yield name
                yield from self.parts(value)


def _wrapped(value: Any) -> tuple[Any, ...]:
    """The user's code inside a library's wrapper: Numba's, Triton's, CuPy's or functools'."""
    library = (type(value).__module__ or "").partition(".")[0]
    if library == "triton" and hasattr(value, "fn"):
        return (value.fn,)
    if library == "cupy":
        return tuple(getattr(value, name) for name in ("code", "operation") if hasattr(value, name))
    if isinstance(value, np.vectorize):
        return (value.pyfunc,)
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" not in attributes:
        return ()
    # Numba's defaults come and go between versions, so only these options count.
    options = attributes.get("targetoptions", {})
    chosen = [options.get(key) or None for key in ("fastmath", "parallel", "max_registers")]
    return attributes["__wrapped__"], *chosen


def _is_plain(cls: type) -> bool:
    """Whether a class is a namespace or the user's own, so that its attributes are code too."""
    home = getattr(sys.modules.get(cls.__module__), "__file__", None)
    own = cls.__module__ == "__main__" or cls.__module__ not in sys.modules or not _is_library(home)
    return own or cls is SimpleNamespace or bool(_own_methods(cls))


def _own_methods(cls: type) -> dict[str, FunctionType]:
    """The methods that were written for a class outside any library, generated ones aside."""
    methods = {}
    for base in reversed(cls.__mro__):
        for name, member in vars(base).items():
            for wrapper in ("fget", "func", "__func__"):
                member = getattr(member, wrapper, member)
            if isinstance(member, FunctionType):
                filename = member.__code__.co_filename
                if filename != "<string>" and not _is_library(filename):
                    methods[name] = member
    return methods
