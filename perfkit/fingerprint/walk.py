"""Walks from some values to all the code and data that they reach, and digests what it meets."""

import ast
import builtins
import copyreg
import dataclasses
import enum
import functools
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from perfkit.files import PACKAGE, project_root
from perfkit.fingerprint import origins, syntax, wrappers
from perfkit.fingerprint.source_files import SourceFiles
from perfkit.fingerprint.syntax import Summary, digest

# Every digest starts with this. Raise it whenever unchanged code would get another digest.
SCHEME = "2-"
MAX_VALUES = 1_000_000
# Code that uses one of these depends on something that is known only as it runs.
DYNAMIC = re.compile(
    r"^(eval|exec|globals|__import__)$|^sys\.(argv|modules|path)\b|^subprocess\.|^os\.(system|popen)"
    r"|\b(environ|getenv|import_module|run_path|spec_from_file_location)\b|^torch\.ops\.(?!aten)"
)
READS_FILES = re.compile(
    r"\b(open|read_text|read_bytes|read_csv|loadtxt|fromfile|load_file|load_library|CDLL)$"
    r"|^(np|numpy|cp|cupy|torch)\.load$|cpp_extension\.load$"
)
# Python puts these into classes, and they differ between its versions.
GENERATED_MEMBERS = {"_abc_impl", "_asdict", "_make", "_replace", "_is_protocol"}


@dataclass(frozen=True)
class Trace:
    """What a walk found.

    opaque: a sentence for each thing that it could not follow. If there is one, an equal digest
        does not show that nothing has changed.
    functions: the functions that it followed.
    files: the source files that those read, and the modules that they import only as they run.
    """

    digest: str
    opaque: tuple[str, ...]
    functions: tuple[FunctionType, ...]
    files: tuple[Path, ...]


def is_comparable(first: str, second: str) -> bool:
    """Whether two digests were made by the same scheme, so that a difference means a change."""
    return first.rpartition("-")[0] == second.rpartition("-")[0]


def trace(
    *values: object,
    follow: Collection[str] = (),
    skip: Collection[object] = (),
    local: bool = False,
) -> Trace:
    """Digests `values`, and all that they reach.

    follow: packages whose code counts even though they are installed libraries.
    skip: objects that do not count.
    local: the digest is for this machine's cache of cubins. It then also covers file names and
        line numbers, which a cubin holds, and the dates of the libraries' files.
    """
    walk = _Walk(follow, skip, local)
    with warnings.catch_warnings(action="ignore"):
        walk.value(values, "it")
        walk.private_values()
    return walk.result()


class _Walk:
    """Describes values as a list of words, whose digest is the fingerprint.

    `value` is the way in. It writes plain data down, and hands anything else to the method for its
    kind, which calls `value` on the parts. Each method's `name` is what messages call the value.
    """

    def __init__(self, follow: Collection[str], skip: Collection[object], local: bool) -> None:
        self.follow = follow
        self.skip = skip
        self.local = local
        self.words: list[str] = []
        self.opaque: list[str] = []
        self.functions: list[FunctionType] = []
        self.files = SourceFiles()
        self.code_folders = {str(project_root())}
        self.imported: dict[str, Path] = {}
        # Each value is kept alive, so that its id cannot pass to another object during the walk.
        self.seen: dict[int, tuple[int, object]] = {id(each): (-1, each) for each in skip}
        # Values under names that start with "_" wait here, each with the file whose variable it is.
        self.private: list[tuple[str, object, str | None]] = []
        # These map a name to the files whose code changes a container of that name, or assigns to
        # it as a global or nonlocal.
        self.mutated_in: defaultdict[str, set[str]] = defaultdict(set)
        self.rebound_in: defaultdict[str, set[str]] = defaultdict(set)

    def result(self) -> Trace:
        files, missing = self.files.resolve()
        text = "\n".join([*self.words, *sorted(files.values())])
        if not self.local:  # Moving the project must change nothing, so its folders do not count.
            for folder in sorted(self.code_folders - {"/"}, key=len, reverse=True):
                text = text.replace(ascii(folder)[1:-1], "")
        opaque = tuple(dict.fromkeys(self.opaque + missing))
        paths = (*self.imported.values(), *sorted(files))
        return Trace(SCHEME + digest(text), opaque, tuple(self.functions), paths)

    def enters(self, module: str | None, filename: str | None) -> bool:
        """Whether code from there is followed.

        If it is not, a local digest gets the file's date instead, so that an upgrade changes it.
        """
        if (module or "").partition(".")[0] in self.follow:
            return True
        if filename and not origins.is_library(filename):
            return True
        if self.local and filename and os.path.isfile(filename):
            self.words.append(str(os.stat(filename).st_mtime_ns))
        return False

    def enters_module(self, module: ModuleType) -> bool:
        known = vars(module)
        if filename := known.get("__file__") or next(iter(known.get("__path__", ())), None):
            return self.enters(module.__name__, filename)
        made_by_hand = type(module) is ModuleType and module.__spec__ is None
        return made_by_hand and any(not name.startswith("__") for name in known)

    # Data

    def value(self, value: object, name: str) -> None:
        if len(self.words) > MAX_VALUES:
            self.opaque[:] = [f"it reaches over {MAX_VALUES:,} values"]
        elif value is None or type(value) in (bool, int, float, complex, bytes, range, type(...)):
            self.words.append(hex(value) if type(value) is int else ascii(value))
        elif type(value) is str or isinstance(value, PurePath):
            self.words.append(ascii(str(value)))
            self.files.note(str(value))
        elif type(value) is tuple:
            self.words.append(f"({len(value)}")
            for item in value:
                self.value(item, name)
        elif isinstance(value, np.dtype):
            self.words.append(str(value))
        elif isinstance(value, np.generic):
            self.words.append(f"{value.dtype} {value.tobytes().hex()}")
        elif id(value) in self.seen:
            self.words.append(f"again {self.seen[id(value)][0]}")
        else:
            self.seen[id(value)] = len(self.seen), value
            try:
                self.reference(value, name)
            except Exception:  # Looking into a foreign object can raise anything.
                self.opaque.append(f"{name} is a {type(value).__name__}, which cannot be read")

    def reference(self, value: Any, name: str) -> None:
        if isinstance(value, ModuleType):
            self.module(value)
        elif isinstance(value, type):
            self.class_(value)
        elif describe := _own_description(value):
            self.value(describe(), name)
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            content = hashlib.sha256(value.tobytes()).hexdigest()
            self.words.append(f"{value.dtype} {value.shape} {content}")
        elif type(value) is list:
            self.value(("list", *value), name)
        elif type(value) is dict:
            self.value(("dict", *value.items()), name)
        elif type(value) in (set, frozenset):
            # A set's order differs between processes. Its items may refer back to it.
            alone = functools.partial(trace, follow=self.follow, skip=[*self.skip, value])
            self.value(("set", *sorted(value, key=lambda item: alone(item).digest)), name)
        elif isinstance(value, FunctionType):
            self.function(value, name)
        elif (contents := wrappers.contents(value)) is not None:
            self.value(contents, name)
            # A variant's function may carry a `bind`, which makes the launch that is timed.
            self.named({"bind": getattr(value, "__dict__", {}).get("bind")})
        elif isinstance(value, enum.Enum):
            self.value((type(value), value.name, value.value), name)
        elif isinstance(value, BuiltinFunctionType | np.ufunc):
            self.words.append(value.__name__)
            self.value(getattr(value, "__self__", None), name)
        elif "__wrapped__" in getattr(value, "__dict__", ()) and not self.is_own(type(value)):
            self.wrapper(value, name, settings=[value])
        else:
            self.instance(value, name)

    def instance(self, value: Any, name: str) -> None:
        cls = type(value)
        self.value(cls, name)
        if dataclasses.is_dataclass(cls) and not self.is_own(cls):
            self.named(_chosen_fields(value))
            return
        # The pickle protocol gives the whole state of an object, or raises.
        reduce = copyreg.dispatch_table.get(cls, lambda value: value.__reduce_ex__(4))
        reduced: Any = reduce(value)
        if isinstance(reduced, str):
            self.words.append(reduced)
            return
        _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        self.value((arguments, tuple(items or ()), tuple(pairs or ())), name)
        attributes = dict(getattr(value, "__dict__", {}))
        for part in state if type(state) is tuple else [state]:
            if type(part) is dict and all(type(key) is str for key in part):
                attributes |= part
            elif part is not None:
                self.value(part, name)
        # A cached property's value follows from the rest, and exists only after its first use.
        cached = functools.cached_property
        self.named({k: v for k, v in attributes.items() if type(getattr(cls, k, 0)) is not cached})

    def named(self, values: Mapping[str, object], filename: str | None = None) -> None:
        """Walks attributes, or the variables of `filename`. A dotted name is an attribute."""
        for name, value in sorted(values.items()):
            if name.rpartition(".")[2].startswith("_"):
                self.private.append((name, value, None if "." in name else filename))
            else:
                self.words.append(name)
                self.value(value, name)

    def private_values(self) -> None:
        """Walks the values under private names, except for caches: those that the code writes.

        Private functions come first, because only then is it known what the code writes. A variable
        is a cache only if its own file writes it, while any file may write an attribute.
        """
        while self.private:
            code = (at for at, (_, value, _) in enumerate(self.private) if callable(value))
            name, value, filename = self.private.pop(next(code, 0))
            last = name.rpartition(".")[2]
            writers = self.rebound_in[last]
            if isinstance(value, dict | list | set):
                writers = writers | self.mutated_in[last]
            is_cache = filename in writers if filename else bool(writers)
            if not is_cache:
                self.words.append(name)
                self.value(value, name)

    # Code

    def is_own(self, cls: type) -> bool:
        module = sys.modules.get(cls.__module__)
        return module is None or cls.__module__ == "__main__" or self.enters_module(module)

    def class_(self, cls: type) -> None:
        self.words.append(cls.__name__)
        if not self.is_own(cls):
            self.words.append(origins.public_module(cls.__module__))
            return
        self.value(cls.__bases__, cls.__name__)
        members: dict[str, object] = {}
        for name, member in vars(cls).items():
            fn = getattr(member, "__func__", member)
            written_out = isinstance(fn, FunctionType) and not _is_generated(fn, cls)
            machinery = name.startswith("__") or (issubclass(cls, enum.Enum) and name[0] == "_")
            slot = inspect.isdatadescriptor(member) and not isinstance(member, property)
            if written_out or not (machinery or slot or name in GENERATED_MEMBERS):
                members[name] = member
        for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
            defaults = field.default, field.default_factory
            members[field.name] = [each for each in defaults if each is not dataclasses.MISSING]
        self.named(members)

    def module(self, module: ModuleType) -> None:
        """A module that is passed around as a value counts with all that it holds."""
        filename = vars(module).get("__file__") or ""
        if not self.enters_module(module):
            self.words.append(module.__name__)
        elif filename and not filename.endswith(".py"):
            self.files.note(filename)  # It is a compiled extension.
        else:
            self.named({k: v for k, v in vars(module).items() if not k.startswith("__")})

    def function(self, fn: FunctionType, name: str) -> None:
        code = fn.__code__
        if not self.enters(fn.__globals__.get("__name__"), code.co_filename):
            self.words += [code.co_name, origins.public_module(fn.__module__)]
            if "registry" in vars(fn):  # functools.singledispatch made it.
                self.value(vars(fn)["registry"], name)
            elif "__wrapped__" in vars(fn) or fn.__closure__:
                self.wrapper(fn, name, list(wrappers.closure(fn).values()))
            return
        self.functions.append(fn)
        source = syntax.source_of(code.co_filename)
        skips_prose = _skips_prose(code.co_filename)
        summary = syntax.summarize_function(code, source, skips_prose)
        self.code(summary, code.co_filename, fn.__globals__.get("__package__"), code.co_name)
        for written in summary.writes:
            self.mutated_in[written].add(code.co_filename)
        for written in summary.rebinds:
            self.rebound_in[written].add(code.co_filename)
        if self.local:
            lines = [[line for *_, line in each.co_lines()] for each in syntax.nested(code)]
            self.words.append(f"{code.co_filename} {lines}")

        names = (syntax.global_names(code) | summary.decorators) - {"__file__", "__name__"}
        scope = {each: fn.__globals__[each] for each in names if each in fn.__globals__}
        scope |= wrappers.closure(fn)
        chains = (chain for chain in sorted(summary.chains) if chain.partition(".")[0] in scope)
        reached = dict(self.resolve(chain, scope) for chain in chains)
        if skips_prose:  # A constant that holds a message does not count either.
            reached = {k: v for k, v in reached.items() if not (type(v) is str and " " in v)}
        # Numba compiles an `@overload` in place of its stub, though the stub never mentions it.
        for stub, implementation in syntax.overloads(source):
            if stub == code.co_name:
                reached[implementation] = fn.__globals__.get(implementation)
        self.value((fn.__defaults__, fn.__kwdefaults__), name)
        self.named(reached, code.co_filename)
        self.named({f".{k}": v for k, v in vars(fn).items() if not k.startswith("__")})

    def resolve(self, chain: str, scope: Mapping[str, object]) -> tuple[str, object]:
        """Follows `a.b.c` through modules, to the first value of the user's that is no module."""
        first, *attributes = chain.split(".")
        found = first, scope[first]
        name, value = found
        for attribute in attributes:
            if not isinstance(value, ModuleType):
                break
            own = self.enters_module(value)
            if attribute not in vars(value):
                if own:
                    self.opaque.append(f"{name}.{attribute} does not exist until the code runs")
                break
            name, value = f"{name}.{attribute}", vars(value)[attribute]
            if own:
                found = name, value
        return found

    def code(self, summary: Summary, filename: str, package: str | None, name: str) -> None:
        """Notes what a function or a module says, and follows its imports."""
        self.words.append(digest(summary.text))
        if not origins.in_perfkit(filename):  # perfkit's own code reads no source files.
            if os.path.isfile(filename):
                self.files.folders.add(Path(filename).resolve().parent)
                self.code_folders.add(str(Path(filename).resolve().parent))
            for text in summary.strings:
                self.files.note(text)
            for chain in sorted(summary.chains):
                if DYNAMIC.search(chain):
                    self.opaque.append(f"{name} uses {chain}")
                elif READS_FILES.search(chain):
                    self.files.readers.append(name)
        for imported in sorted(summary.imports):
            try:
                self.imported_module(importlib.util.resolve_name(imported, package))
            except ImportError:
                self.opaque.append(f"{name} imports {imported}, which cannot be found")

    def imported_module(self, dotted: str) -> None:
        """Reads a module that a function imports, without importing it: it may need a GPU."""
        for name, filename in origins.module_files(dotted):
            if name in self.imported or not self.enters(name, filename):
                continue
            self.imported[name] = Path(filename)
            if not filename.endswith(".py"):
                self.files.note(filename)
                continue
            source = syntax.source_of(filename)
            package = name if filename.endswith("__init__.py") else name.rpartition(".")[0]
            summary = syntax.summarize_module(source, _skips_prose(filename))
            self.code(summary, filename, package, name)
            self.named(_reassigned(sys.modules.get(name), source))

    def wrapper(self, wrapper: Any, name: str, settings: list[object]) -> None:
        """Walks a callable that a library made, as its decorators do, and the function inside it.

        `settings` are what the wrapper holds besides, such as the decorator's arguments.
        """
        inner = inspect.unwrap(wrapper)
        if isinstance(inner, FunctionType) and inner is not wrapper:
            filename = inner.__code__.co_filename
            if not self.enters(inner.__globals__.get("__name__"), filename):
                self.words += [inner.__name__, origins.public_module(inner.__module__)]
                return
            self.value(inner, name)
            summary = syntax.summarize_function(inner.__code__, syntax.source_of(filename), False)
            visible = (
                inner.__globals__.keys() | wrappers.closure(inner).keys() | vars(builtins).keys()
            )
            if summary.decorators and summary.decorators <= visible:
                return  # The settings stand in its decorators, which count with its code.
        elif "<locals>" not in getattr(wrapper, "__qualname__", "") and wrapper.__module__:
            return  # It is one of the library's own functions.
        for each in settings:
            if each is None or isinstance(each, int | float | str | FunctionType | type):
                self.value(each, name)
            else:
                self.opaque.append(f"{name} was made by a library, whose settings cannot be read")


def _own_description(value: object) -> Any:
    """Its `__fingerprint__`. A wrapper that merely copied that of another function has none."""
    attributes = getattr(value, "__dict__", {})
    if hasattr(type(value), "__fingerprint__"):
        return value.__fingerprint__  # type: ignore[attr-defined]
    found = attributes.get("__fingerprint__")
    copied = found is getattr(attributes.get("__wrapped__"), "__dict__", {}).get("__fingerprint__")
    return None if copied else found


def _chosen_fields(value: Any) -> dict[str, object]:
    """A library's dataclass counts by the fields that were set, so that it can gain others."""
    chosen = {}
    for field in dataclasses.fields(value):
        given = getattr(value, field.name)
        made = field.default_factory
        default = field.default if made is dataclasses.MISSING else made()
        unset = type(given) is type(default) and given == default
        if field.metadata.get("fingerprint", True) and not unset:
            chosen[field.name] = given
    return chosen


def _is_generated(method: FunctionType, cls: type) -> bool:
    """Whether `dataclass`, `NamedTuple`, `Enum` or the like wrote this method."""
    code = method.__code__
    return not code.co_qualname.startswith(cls.__qualname__ + ".") and (
        code.co_filename == "<string>" or origins.is_library(code.co_filename)
    )


def _skips_prose(filename: str) -> bool:
    """Whether strings with spaces are left out of the digest, as messages.

    That holds for perfkit's own code, apart from lang/, where such a string may be PTX. In a user's
    code it may be CUDA C++, so it counts.
    """
    return origins.in_perfkit(filename) and PACKAGE / "lang" not in Path(filename).resolve().parents


def _reassigned(module: ModuleType | None, source: str) -> dict[str, object]:
    """The constants of an imported module that no longer have the value that its source gives."""
    found = {}
    for statement in syntax.parse(source).body if module else ():
        match statement:
            case ast.Assign([ast.Name(name)], ast.Constant(constant)):
                present = vars(module).get(name, constant)
                if type(present) is not type(constant) or present != constant:
                    found[name] = present
    return found
