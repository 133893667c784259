"""Compiles a kernel of CUDA C++ with NVRTC. It needs neither a GPU nor nvcc."""

import codecs
import functools
import re
import struct
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from perfkit import driver
from perfkit.driver import Function
from perfkit.errors import UsageError, require
from perfkit.fingerprint.syntax import digest
from perfkit.lang import cpp_source
from perfkit.lang.cache import compile_kernels
from perfkit.lang.compiler import Artifact, resource_usage
from perfkit.lang.cpp_headers import HEADERS, PRELUDE

# The compiler describes the kernel's parameters in a table that follows this text in the cubin.
MARKER = b"perfkit signature table"
# A type's position here is its code in that table. Any other type has the code 0.
TYPES = {
    "void": None,
    "float": "float32",
    "float2": "float32",
    "float4": "float32",
    "double": "float64",
    "double2": "float64",
    "__half": "float16",
    "__half2": "float16",
    "__nv_bfloat16": "bfloat16",
    "__nv_bfloat162": "bfloat16",
    "__nv_fp8_e4m3": "float8_e4m3fn",
    "__nv_fp8_e5m2": "float8_e5m2",
    "bool": "bool",
    "char": "int8",
    "signed char": "int8",
    "unsigned char": "uint8",
    "short": "int16",
    "unsigned short": "uint16",
    "int": "int32",
    "unsigned": "uint32",
    "long": "int64",
    "unsigned long": "uint64",
    "long long": "int64",
    "unsigned long long": "uint64",
}
# The templates come before the source, where none of its macros can change them.
_PROBE_TEMPLATES = """
%(declarations)s
namespace perfkit_probe {
template <class T> struct Code { static constexpr int value = 0; };
%(codes)s
template <class T> struct Code<volatile T> : Code<T> {};
struct Row { int code, is_pointer, is_const, bytes; };
template <class T> struct Of { static constexpr Row row{Code<T>::value, 0, 0, sizeof(T)}; };
template <class T> struct Of<T*> { static constexpr Row row{Code<T>::value, 1, 0, 8}; };
template <class T> struct Of<const T*> { static constexpr Row row{Code<T>::value, 1, 1, 8}; };
template <class T> struct Of<T* __restrict__> : Of<T*> {};
template <int N> struct Table { char marker[24]; int count; Row rows[N + 1]; };
template <class... T> __device__ constexpr Table<sizeof...(T)> describe(void (*)(T...)) {
  return {"%(marker)s", sizeof...(T), {Of<T>::row...}};
}
}
"""
_PROBE = """
#line 1 "perfkit's check of the signature"
extern "C" { __device__ auto perfkit_signature =
  perfkit_probe::describe(static_cast<decltype(&%s)>(nullptr)); }
"""


class CppParameter(NamedTuple):
    """A parameter as the compiler sees it. For a pointer, `name` and `dtype` are its elements'."""

    name: str
    dtype: np.dtype | None
    is_pointer: bool
    is_const: bool
    nbytes: int

    def __str__(self) -> str:
        return ("const " if self.is_const else "") + self.name + ("*" if self.is_pointer else "")


@dataclass(eq=False)
class CppKernel:
    """One instance of a `__global__` function. It has what the harness needs of a `Kernel`.

    text, path: the source, and its file if it has one.
    entry: an expression for the function, such as `tiled<32>`.
    folders, options: where its headers lie, and NVRTC's options.
    """

    text: str
    path: str | None
    entry: str
    defines: dict[str, str]
    folders: list[Path]
    options: tuple[str, ...]
    artifacts: dict[int, Artifact] = field(default_factory=dict)
    load_s: float | None = None
    _functions: dict[tuple[int, int], Function] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return " ".join([self.entry, *(f"-D{k}={v}" for k, v in self.defines.items())])

    def __fingerprint__(self) -> object:
        includes = [f"-I{folder}" for folder in self.folders]
        return self.text, self.path, self.name, (*includes, *self.options)

    def __reduce__(self) -> tuple[object, ...]:
        return CppKernel, (
            self.text,
            self.path,
            self.entry,
            self.defines,
            self.folders,
            self.options,
        )

    def cache_key(self) -> tuple[tuple[object, ...], list[str]]:
        own_code = [Path(each).read_bytes() for each in (__file__, cpp_source.__file__)]
        return (self, _nvrtc().nvrtcVersion()[1:], digest(repr([HEADERS, own_code]))), []

    def compile(self, arch: int) -> Artifact:
        """NVRTC compiles only device code, so on failure this tries again without the rest."""
        try:
            return _compile(self, self.text, arch)
        except UsageError:
            headers = cpp_source.with_headers(self.text, self.folders)
            return _compile(self, cpp_source.without_host_functions(self.text, headers), arch)

    def parameters(self, arch: int) -> list[CppParameter]:
        compile_kernels([self], arch)
        table = self.artifacts[arch].cubin.partition(MARKER + b"\0")[2]
        (count,) = struct.unpack_from("<i", table)
        names = ["another type", *TYPES]
        found = []
        for code, is_pointer, is_const, nbytes in struct.iter_unpack(
            "<4i", table[4:][: 16 * count]
        ):
            dtype = np.dtype(name) if (name := TYPES.get(names[code])) else None
            found.append(CppParameter(names[code], dtype, bool(is_pointer), bool(is_const), nbytes))
        return found

    def load(self, shared_bytes: int = 0) -> Function:
        """Returns the driver's handle in this thread's context, allowed this much shared memory."""
        key = driver.context(), shared_bytes
        if key not in self._functions:
            arch = driver.card().arch
            compile_kernels([self], arch)
            start = time.perf_counter()
            artifact = self.artifacts[arch]
            self._functions[key] = driver.load_function(
                artifact.cubin, artifact.entry, shared_bytes
            )
            self.load_s = time.perf_counter() - start
        return self._functions[key]


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


@functools.cache
def _toolkit_includes() -> list[str]:
    from cuda.pathfinder import find_nvidia_header_directory

    # The runtime that pip installs with PyTorch lacks the folder crt, which a system's nvcc has.
    folders = (find_nvidia_header_directory(name) for name in ("cudart", "cccl", "nvcc"))
    return [f"-I{folder}" for folder in dict.fromkeys(folders) if folder]


def _prelude(defines: Mapping[str, str]) -> str:
    """As an option, a define such as T would also change NVRTC's own header."""
    templates = _PROBE_TEMPLATES % {
        "declarations": "".join(f"struct {name};" for name in TYPES if name.startswith("__")),
        "codes": "".join(
            f"template <> struct Code<{name}> {{ static constexpr int value = {code}; }};"
            for code, name in enumerate(TYPES, 1)
        ),
        "marker": MARKER.decode(),
    }
    macros = (f"#define {name} {value}\n" for name, value in defines.items())
    return HEADERS[PRELUDE] + templates + "".join(macros)


def _compile(kernel: CppKernel, text: str, arch: int) -> Artifact:
    start = time.perf_counter()
    nvrtc = _nvrtc()
    # From sm_90 on, this suffix adds the instructions that only this very architecture has.
    options = [f"-arch=sm_{arch}{'a' if arch >= 90 else ''}", "-lineinfo", "--ptxas-options=-v"]
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):
        options.append("--no-cache")  # A cubin from NVRTC's own cache would come without the log.
    # NVRTC cannot read a byte order mark, so a header that has one is handed over as text.
    local = cpp_source.local_headers(text, kernel.folders).items()
    marked = {path: name for path, name in local if path.read_bytes().startswith(codecs.BOM_UTF8)}
    options += ["-default-device", f"--pre-include={PRELUDE}", *kernel.options]
    options += [f"-I{folder}" for folder in [*kernel.folders, *(path.parent for path in marked)]]
    options += _toolkit_includes()
    source = text + _PROBE % kernel.entry
    texts = HEADERS | {PRELUDE: _prelude(kernel.defines)}
    texts |= {name: cpp_source.read(path) for path, name in marked.items()}
    headers = _encoded(list(texts.values())), _encoded(list(texts))
    filename = kernel.path or "source.cu"
    _, program = nvrtc.nvrtcCreateProgram(*_encoded([source, filename]), len(texts), *headers)

    def fetch(part: str) -> bytes:
        buffer = b" " * getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1]
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return bytes(buffer)

    try:
        nvrtc.nvrtcAddNameExpression(program, kernel.entry.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), _encoded(options))
        log = fetch("ProgramLog").decode(errors="replace").strip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise UsageError(_failure(kernel, log))
        for name in re.findall(r'redefinition of macro "(\w+)"', log):
            advice = f"Put its own #define inside #ifndef {name}."
            require(name not in kernel.defines, f"{filename} overrides the given {name}. {advice}")
        symbol = nvrtc.nvrtcGetLoweredName(program, kernel.entry.encode())[1].decode()
        own_log = log.partition(f"entry function '{symbol}'")[2].partition("entry function")[0]
        ptx = fetch("PTX").decode(errors="replace").strip("\0")
        seconds = time.perf_counter() - start
        return Artifact(symbol, arch, ptx, fetch("CUBIN"), seconds, *resource_usage(own_log))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _encoded(texts: Sequence[str]) -> list[bytes]:
    return [text.encode("utf-8", "surrogateescape") for text in texts]


def _failure(kernel: CppKernel, log: str) -> str:
    """The first errors, each with its file's name and its line."""
    errors = []
    for place, line, message in re.findall(r"^(.*)\((\d+)\): .*?error.*?: (.*)", log, re.M):
        ours = place.startswith(("perfkit's", "__nv_name_map"))
        errors.append(
            f"{kernel.entry}: {message}" if ours else f"{Path(place).name}:{line}: {message}"
        )
    errors = [each for each in errors if "perfkit_probe" not in each] or errors
    errors = list(dict.fromkeys(errors)) or re.findall(r".*(?:error|fatal).*", log) or [log]
    advice = ""
    if re.search("host|cannot open source file|separate compilation", errors[0]):
        advice = (
            ". Only device code is compiled, so put host code and its headers inside "
            "#ifndef __CUDACC_RTC__, and name other headers' folders in include="
        )
    elif errors[0].startswith(f"{kernel.entry}: identifier"):
        advice = ". Name a kernel with its namespaces, as in mine::kernel"
    more = f", and {len(errors) - 3} more errors" if len(errors) > 3 else ""
    return f"{kernel.name} does not compile: {'; '.join(errors[:3])}{more}{advice}"
