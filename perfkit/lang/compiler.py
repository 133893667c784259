"""Compiles a kernel from Python to a cubin. It needs no GPU.

perfkit loads cubins and not PTX, because a driver refuses PTX from a newer toolchain.
"""

import functools
import hashlib
import importlib.metadata
import re
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from perfkit.lang import numba_internals
from perfkit.lang.types import Parameter


@dataclass(frozen=True)
class Artifact:
    """A compiled kernel. `compile_s` is what compiling took, even if it now came from the cache."""

    entry: str
    arch: int
    ptx: str
    cubin: bytes
    compile_s: float
    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int
    cached: bool = False

    @functools.cached_property
    def machine_code(self) -> str:
        """A digest of the instructions and their constants. It ignores names and line numbers."""
        sections = _elf_sections(self.cubin)
        code = [data for name, data in sections if name.startswith((b".text", b".nv.constant"))]
        return hashlib.sha256(b"".join(code) + b"%d" % self.shared_bytes).hexdigest()[:16]


class PythonKernel(Protocol):
    """What the compiler needs of a `Kernel`."""

    fn: Callable[..., None]
    parameters: list[Parameter]
    bounds: tuple[int, ...]
    arch_specific: bool
    shared_bytes: int

    @property
    def symbol(self) -> str: ...


@functools.cache
def toolchain() -> str:
    """Names the versions that decide the machine code. It raises ImportError without CUDA."""
    from cuda.bindings import nvjitlink

    frontend = importlib.metadata.version("numba-cuda")
    assembler = "{}.{}".format(*nvjitlink.version())
    return f"numba-cuda {frontend}, NVVM {numba_internals.nvvm_release()}, nvJitLink {assembler}"


def compile_kernel(kernel: PythonKernel, arch: int) -> Artifact:
    start = time.perf_counter()
    suffix = "a" if kernel.arch_specific else ""
    ptx = numba_internals.compile_ptx(kernel.fn, kernel.parameters, kernel.bounds, arch, suffix)
    mangled = re.findall(r"\.entry\s+([\w$]+)", ptx)[0]
    ptx = ptx.replace(mangled, kernel.symbol)
    for position, parameter in enumerate(kernel.parameters):
        if parameter.kind == "tensor_map":
            ptx = _pass_tensor_map_by_value(ptx, position)
    cubin, log = _assemble(ptx, f"sm_{arch}{suffix}")
    registers, spill_bytes, stack_bytes, static_bytes = resource_usage(log)
    usage = registers, spill_bytes, stack_bytes, static_bytes + kernel.shared_bytes
    return Artifact(kernel.symbol, arch, ptx, cubin, time.perf_counter() - start, *usage)


def resource_usage(log: str) -> tuple[int, int, int, int]:
    """Reads the registers, and the bytes of spills, stack and shared memory, from ptxas's log."""

    def logged(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    return (
        logged(r"[Uu]sed (\d+) registers"),
        logged(r"(\d+) bytes spill stores"),
        logged(r"(\d+) bytes stack frame"),
        logged(r"(\d+) bytes smem"),
    )


def _pass_tensor_map_by_value(ptx: str, position: int) -> str:
    """Turns an integer parameter into a 128-byte tensor map, and each load of it into its address.

    That is CUDA's `__grid_constant__`, which Numba lacks. A tensor map in global memory would need
    an allocation and an upload for each launch.
    """
    name = rf"([\w$]+_param_{position})\b"
    ptx = re.sub(rf"\.param \.[bsu]64 {name}", r".param .align 64 .b8 \1[128]", ptx)
    load = rf"ld\.param\.[bsu]64\s+(%\w+), \[{name}\];"
    return re.sub(load, r"mov.b64 \1, \2; cvta.param.u64 \1, \1;", ptx)


def _assemble(ptx: str, target: str) -> tuple[bytes, str]:
    """Returns the cubin, and the log in which ptxas counts registers and spills."""
    from cuda.bindings import nvjitlink

    def text(size: Callable[[int], int], get: Callable[[int, bytearray], None]) -> str:
        buffer = bytearray(size(linker))
        get(linker, buffer)
        return buffer.decode(errors="replace").strip("\0")

    # A cubin from the linker's own cache would come without the log.
    options = [f"-arch={target}", "-lineinfo", "-verbose", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        source = ptx.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        return bytes(cubin), text(nvjitlink.get_info_log_size, nvjitlink.get_info_log)
    except nvjitlink.nvJitLinkError as error:
        log = text(nvjitlink.get_error_log_size, nvjitlink.get_error_log)
        raise RuntimeError(f"PTX did not assemble for {target}: {log}") from error
    finally:
        nvjitlink.destroy(linker)


def _elf_sections(cubin: bytes) -> list[tuple[bytes, bytes]]:
    """The name and the contents of each section. A cubin is a little-endian ELF64 file."""
    table, entry_bytes, count, names_index = struct.unpack_from("<40xQ10xHHH", cubin)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + i * entry_bytes) for i in range(count)]
    contents = [cubin[offset : offset + size] for _, offset, size in headers]
    names = [contents[names_index][start:].partition(b"\0")[0] for start, _, _ in headers]
    return list(zip(names, contents, strict=True))
