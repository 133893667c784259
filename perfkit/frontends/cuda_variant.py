"""`pk.cuda_kernel`: a variant from a kernel of CUDA C++."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from perfkit import driver, dtypes
from perfkit.arrays import is_torch_dtype, numpy_dtype
from perfkit.driver import LaunchConfig, View, Work, view_of
from perfkit.errors import UsageError, require, unknown
from perfkit.fingerprint import trace
from perfkit.lang import cpp_source
from perfkit.lang.cache import compile_kernels
from perfkit.lang.compiler import Artifact
from perfkit.lang.cuda_cpp import TYPES, CppKernel, CppParameter
from perfkit.spec import Adapter, Variant, calls

Dimensions = int | Sequence[int] | Callable[..., int | Sequence[int]]
MAX_GRID = 2**31 - 1, 2**16 - 1, 2**16 - 1
MAX_BLOCK = 1024, 1024, 64
MAX_THREADS = 1024


def cuda_kernel(
    source: str | os.PathLike[str],
    entry: str,
    *,
    grid: Dimensions,
    block: Dimensions,
    shared_bytes: int | Callable[..., int] = 0,
    arguments: Sequence[object] | Mapping[str, object] | None = None,
    defines: Mapping[str, object] | None = None,
    template: Mapping[str, object] | None = None,
    include: Sequence[str | os.PathLike[str]] = (),
    options: Sequence[str] = (),
    **settings: Any,
) -> Variant:
    """A variant that launches the `__global__` function `entry`, of a file or of text.

    grid, block, shared_bytes: values, or functions that name shape keys, constants or arguments.
    arguments: by default, each parameter gets the input, output or shape key of its name, in any
        case. A dict gives others for some parameters, and a list for all. Each is such a name, a
        number, or a function as above.
    defines, template: the constants, by name. Each is a value, or a function of the shape's keys.
        `pk.grid` sweeps them.
    include, options: further folders of headers, and NVRTC's options, such as "--use_fast_math".
    settings: these go to `Variant`.
    """
    is_text = isinstance(source, str) and bool(re.search(r"[\n{;]|#\s*include", source))
    path = None if is_text else os.path.abspath(os.path.expanduser(source))
    require(not path or os.path.isfile(path), f"There is no file {source}, seen from {Path.cwd()}.")
    for name, given in (("defines", defines), ("template", template)):
        require(isinstance(given or {}, Mapping), f"{name} must be a dict of names to values.")
    folders = [include] if isinstance(include, str | os.PathLike) else include
    launcher = CudaLauncher(
        str(source) if is_text else None,
        path,
        entry,
        grid,
        block,
        shared_bytes,
        arguments or {},
        {**(defines or {}), **(template or {})},
        tuple(map(os.path.abspath, folders)),
        tuple(options.split() if isinstance(options, str) else options),
    )
    for name in template or ():
        if name not in launcher.declaration().template:
            raise unknown(f"template parameter of {entry},", name, launcher.declaration().template)
    defaults: dict[str, Any] = {"name": entry, "about": f"The CUDA C++ kernel {entry}."}
    return Variant(launcher, kernels=launcher.kernels, **defaults | settings)


@dataclass(frozen=True, eq=False)
class CudaLauncher(Adapter):
    """The function of such a variant. Its fields are the arguments of `cuda_kernel`."""

    text: str | None
    path: str | None
    entry: str
    grid: Dimensions
    block: Dimensions
    shared_bytes: int | Callable[..., int]
    arguments: Sequence[object] | Mapping[str, object]
    constants: Mapping[str, object]
    include: tuple[str, ...]
    options: tuple[str, ...]
    _kernels: dict[str, CppKernel] = field(default_factory=dict, init=False, repr=False)

    needs_gpu = True

    def __fingerprint__(self) -> object:
        return [getattr(self, each.name) for each in dataclasses.fields(self) if each.init]

    def _source(self) -> str:
        """A file is read each time, so that an edit counts in a running notebook too."""
        return cpp_source.read(Path(self.path)) if self.path else self.text or ""

    def _folders(self) -> list[Path]:
        return [Path(self.path).parent if self.path else Path.cwd(), *map(Path, self.include)]

    def _code(self) -> str:
        return cpp_source.with_headers(self._source(), self._folders())

    def declaration(self) -> cpp_source.Declaration:
        found = cpp_source.kernels(self._code())
        name = self.entry.partition("<")[0].rpartition(":")[2].strip()
        if name not in found and isinstance(self.arguments, Mapping):
            error = unknown("kernel", name, found)
            raise UsageError(f"{error} If a macro declares it, pass its arguments as a list.")
        return found.get(name, cpp_source.Declaration([], {}))

    def settings_for(self, values: Mapping[str, object]) -> dict[str, Any]:
        functions = [each for each in (self.grid, self.block, self.shared_bytes) if callable(each)]
        named = [p.name for fn in functions for p in calls.parameters(fn, self.entry)]
        known = dict.fromkeys([*self.constants, *named, *re.findall(r"[A-Za-z_]\w*", self._code())])
        for name in values:
            if name not in known:
                capitals = [each for each in known if each.isupper() or each in self.constants]
                raise unknown(f"define or template parameter of {self.entry},", name, capitals[:20])
        fixed = dataclasses.replace(self, constants={**self.constants, **values})
        return {"fn": fixed, "kernels": fixed.kernels}

    # Compiling

    def _constants(self, values: Mapping[str, object]) -> dict[str, object]:
        return {
            name: self._value(given, name, values) if not isinstance(given, type) else given
            for name, given in self.constants.items()
        }

    def _value(self, given: Any, what: str, values: Mapping[str, object]) -> Any:
        return calls.call(given, f"`{what}` of {self.entry}", values) if callable(given) else given

    def kernels(self, /, **shape: object) -> list[CppKernel]:
        constants = {name: _as_cpp(value) for name, value in self._constants(shape).items()}
        declared = self.declaration()
        template = {} if "<" in self.entry else declared.template
        entry = f"{self.entry}<{self._instance(template, constants)}>" if template else self.entry
        taken = [*template, *declared.parameters]
        defines = {name: value for name, value in constants.items() if name not in taken}
        kernel = CppKernel(self._source(), self.path, entry, defines, self._folders(), self.options)
        return [self._kernels.setdefault(trace(kernel).digest, kernel)]

    def _instance(self, template: Mapping[str, str | None], constants: Mapping[str, str]) -> str:
        """The template's arguments. Defaults at its end are left to the compiler."""
        names = list(template)
        while names and names[-1] not in constants and template[names[-1]]:
            names.pop()
        for name in names:
            advice = f"Pass template={{{name!r}: ...}}, or sweep it with pk.grid."
            require(
                name in constants or bool(template[name]), f"{self.entry} needs {name}. {advice}"
            )
        return ", ".join(constants.get(name) or template[name] or "" for name in names)

    def compile(self, arch: int = 90, **shape: object) -> Artifact:
        """Compiles it for an architecture, with no GPU. The result has its registers and spills."""
        (kernel,) = self.kernels(**shape)
        compile_kernels([kernel], arch)
        return kernel.artifacts[arch]

    # Launching

    def names(self, inputs: list[str], outputs: list[str], keys: list[str]) -> list[str]:
        sources = self._sources([*keys, *inputs, *outputs])
        for name in outputs:
            advice = f"Say which one with arguments={{'its name': {name!r}}}."
            require(name in sources, f"No parameter of {self.entry} gets {name!r}. {advice}")
        return list(dict.fromkeys([*keys, *inputs, *outputs, "stream"]))

    def _sources(self, offered: list[str]) -> list[object]:
        """For each parameter: a name among the `offered` ones or the constants, or else a value."""
        known = [*self.constants, *offered]
        if isinstance(self.arguments, Mapping):
            parameters = self.declaration().parameters
            for name in set(self.arguments) - set(parameters):
                raise unknown(f"parameter of {self.entry},", name, parameters)
            listed = [self.arguments.get(name, _match(name, known)) for name in parameters]
        else:
            listed = list(self.arguments)
        for source in listed:
            if isinstance(source, str) and source not in known:
                error = unknown("argument", source, [each for each in known if each.isidentifier()])
                raise UsageError(f"In {self.entry}: {error} Say what it gets in arguments=.")
        return listed

    def bind(self, /, **arguments: Any) -> Work:
        driver.require_current_card(arguments)
        work = self.bind_copies(lambda copy: arguments, 1)[0]
        return driver.ordered(work, arguments, _stream_of(arguments))

    def bind_copies(
        self, arguments_of: Callable[[int], Mapping[str, Any]], count: int
    ) -> list[Work]:
        first = dict(arguments_of(0))
        stream = _stream_of(first)
        first.pop("stream", None)
        kernel, config, cells = self.plan(first, arguments_of, count, driver.card().arch)
        if 0 in config.grid:
            return [lambda: None] * count
        return driver.bind_launches(
            kernel.load(config.shared_bytes), config, stream, cells, {}, kernel
        )

    def plan(
        self,
        first: Mapping[str, Any],
        arguments_of: Callable[[int], Mapping[str, Any]],
        count: int,
        arch: int,
    ) -> tuple[CppKernel, LaunchConfig, np.ndarray]:
        """Checks the arguments against the signature, and packs a row of them for each copy."""
        (kernel,) = self.kernels(**first)
        constants = self._constants(first)
        values = {**first, **constants}
        config = LaunchConfig(
            self._dimensions("grid", values, MAX_GRID),
            self._dimensions("block", values, MAX_BLOCK),
            int(self._value(self.shared_bytes, "shared_bytes", values)),
            pdl=False,
            cluster=1,
        )
        threads = math.prod(np.atleast_1d(config.threads))
        require(
            0 < threads <= MAX_THREADS, f"A block has 1 to {MAX_THREADS} threads, not {threads}."
        )
        sources = self._sources(list(first))
        parameters = kernel.parameters(arch)
        counts = (
            f"{len(parameters)} arguments ({', '.join(map(str, parameters))}), not {len(sources)}"
        )
        require(len(sources) == len(parameters), f"{kernel.entry} takes {counts}.")
        rows = []
        for copy in range(count):
            values = {**arguments_of(copy), **constants}
            row = []
            for at, (source, parameter) in enumerate(zip(sources, parameters, strict=True), 1):
                named = isinstance(source, str)
                value = values[str(source)] if named else self._value(source, "arguments", values)
                what = f"Parameter {at} of {kernel.entry} is {parameter}, but gets"
                row.append(_cell(value, parameter, f"{what} {source!r}," if named else what))
            rows.append(row)
        return kernel, config, np.array(rows, np.int64).reshape(count, len(parameters))

    def _dimensions(
        self, name: str, values: Mapping[str, object], limits: tuple[int, ...]
    ) -> tuple[int, ...]:
        given = self._value(getattr(self, name), name, values)
        sizes = tuple(given) if np.iterable(given) else (given,)
        whole = all(isinstance(size, numbers.Integral) for size in sizes)
        fits = whole and all(0 <= size <= most for size, most in zip(sizes, limits, strict=False))
        rule = f"one to three whole numbers, of at most {limits}"
        require(
            fits and 0 < len(sizes) <= 3, f"The {name} of {self.entry} is {given}. Give {rule}."
        )
        return tuple(map(int, sizes))


def _stream_of(arguments: Mapping[str, Any]) -> int:
    array = next((each for each in arguments.values() if hasattr(each, "dtype")), None)
    return driver.stream_handle(arguments.get("stream"), array)


def _match(parameter: str, known: list[str]) -> str:
    alike = [name for name in dict.fromkeys(known) if name.lower() == parameter.lower()]
    return alike[0] if len(alike) == 1 else parameter


def _as_cpp(value: object) -> str:
    """A constant as source code. A NumPy or PyTorch type becomes the C++ type of its elements."""
    if is_torch_dtype(value) or isinstance(value, np.dtype | type):
        value = numpy_dtype(value).name
    if isinstance(value, float) and not math.isfinite(value):
        return f"({value})".replace("inf", "INFINITY").replace("nan", "NAN")
    if isinstance(value, bool):
        return str(value).lower()
    return next((name for name, dtype in TYPES.items() if dtype and dtype == value), str(value))


def _cell(value: Any, parameter: CppParameter, what: str) -> int:
    """An argument as 64 bits. `what` starts the message for one that does not fit."""
    wanted = parameter.dtype
    if parameter.is_pointer:
        if value is None:
            return 0
        require(not isinstance(value, numbers.Number | str), f"{what} the value {value!r}.")
        view: View = view_of(value)
        require(not view.on_host, f"{what} an array in host memory.")
        # Integers of the same size may stand for narrow floats and bools, as their bits.
        as_bits = (
            wanted is not None and wanted.kind in "iu" and wanted.itemsize == view.dtype.itemsize
        )
        as_bits = as_bits and not (dtypes.is_float(view.dtype) and view.dtype.itemsize > 2)
        fits = wanted is None or wanted == view.dtype or as_bits or parameter.name == "char"
        require(fits, f"{what} an array of {view.dtype}.")
        return view.address
    require(isinstance(value, numbers.Real | np.generic), f"{what} no number.")
    if wanted is None:  # An enumeration is an int. Structures cannot be passed.
        is_int = parameter.nbytes == 4 and isinstance(value, numbers.Integral)
        require(is_int, f"{what} a number. Only pointers and numbers can be passed.")
        wanted = np.dtype(np.int32)
    require(wanted.itemsize == parameter.nbytes, f"{what} a single number.")
    if wanted.kind in "iu":
        limits = np.iinfo(wanted)
        fits = isinstance(value, numbers.Integral) and limits.min <= int(value) <= limits.max
        require(fits, f"{what} {value!r}, which it cannot hold.")
    return int(np.array(value, wanted).view(f"i{wanted.itemsize}"))
