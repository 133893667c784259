"""Python to cubin, with no GPU needed: in parallel, and through a cache on disk.

Cubins are loaded rather than PTX, because a driver refuses PTX from a newer toolchain.
"""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import os
import re
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from perfkit import cores
from perfkit.device.inlining import quick_inlining
from perfkit.fingerprint import fingerprint, of_modules

if TYPE_CHECKING:
    from perfkit.device.kernel import Kernel

# Starting workers takes about as long as compiling this many kernels. Once started, they stay.
WORTH_WORKERS = 4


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


def cache_folder() -> Path:
    if chosen := os.environ.get("PERFKIT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "perfkit"


def compile_kernels(kernels: Iterable["Kernel"], arch: int, progress: bool = False) -> None:
    """Makes sure that each kernel's `artifacts` holds `arch`."""
    missing = []
    for kernel in dict.fromkeys(kernels):
        if arch not in kernel.artifacts:
            path = _cache_path(kernel, arch)
            if artifact := _fetch(path):
                kernel.artifacts[arch] = artifact
            else:
                missing.append((kernel, path))
    workers = cores.count()
    if workers > 1 and len(missing) >= WORTH_WORKERS:
        from joblib import Parallel, delayed

        jobs = (delayed(_compile)(kernel, arch) for kernel, _ in missing)
        artifacts = Parallel(workers, return_as="generator", batch_size=1)(jobs)
    else:
        artifacts = (_compile(kernel, arch) for kernel, _ in missing)
    shown = tqdm(artifacts, "compiling", len(missing), leave=False, delay=1, disable=not progress)
    for artifact, (kernel, path) in zip(shown, missing, strict=True):
        kernel.artifacts[arch] = artifact
        _store(path, artifact)


@functools.cache
def _toolchain() -> tuple[Any, ...]:
    from cuda.bindings import nvjitlink, nvvm

    packages = [importlib.metadata.version(name) for name in ("numba", "numba-cuda", "llvmlite")]
    return *packages, nvvm.version(), nvjitlink.version(), of_modules(__name__)


def _cache_path(kernel: "Kernel", arch: int) -> Path:
    key = fingerprint(kernel, arch, _toolchain(), follow=kernel.fn.__module__.partition(".")[0])
    return cache_folder() / "kernels" / f"{key}.json"


def _fetch(path: Path) -> Artifact | None:
    try:
        fields = json.loads(path.read_text("utf-8"))
        return Artifact(**{**fields, "cubin": bytes.fromhex(fields["cubin"]), "cached": True})
    except (OSError, ValueError, TypeError, KeyError):  # Absent or damaged: compile it again.
        return None


def _store(path: Path, artifact: Artifact) -> None:
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):  # A full or read-only cache only costs time.
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            fields = {**dataclasses.asdict(artifact), "cubin": artifact.cubin.hex()}
            draft.write_text(json.dumps(fields), "utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _compile(kernel: "Kernel", arch: int) -> Artifact:
    from numba import cuda
    from numba.cuda import types

    start = time.perf_counter()
    signature = [
        types.CPointer(getattr(types, d.name)) if kind == "pointer" else getattr(types, d.name)
        for d, kind in kernel.parameters
    ]
    suffix = ["a"] * kernel.only
    target = {"cc": (*divmod(arch, 10), *suffix), "launch_bounds": kernel.bounds}
    with quick_inlining():
        ptx, _ = cuda.compile_ptx(kernel.fn, types.void(*signature), **target)
    for at, (_, kind) in enumerate(kernel.parameters):
        ptx = _with_tensor_map(ptx, at) if kind == "boxes" else ptx
    cubin, log = _assemble(ptx, "".join([str(arch), *suffix]))

    def figure(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    return Artifact(
        entry=re.findall(r"\.entry\s+([\w$]+)", ptx)[0],
        arch=arch,
        ptx=ptx,
        cubin=cubin,
        compile_s=time.perf_counter() - start,
        registers=figure(r"[Uu]sed (\d+) registers"),
        spill_bytes=figure(r"(\d+) bytes spill stores"),
        stack_bytes=figure(r"(\d+) bytes stack frame"),
        shared_bytes=figure(r"(\d+) bytes smem") + kernel.shared_bytes,
    )


def _with_tensor_map(ptx: str, at: int) -> str:
    """Turns an integer parameter into a tensor map, passed by value, and its uses into its address.

    That is CUDA's `__grid_constant__`, which Numba lacks. A map in global memory would need an
    allocation and an upload for each launch.
    """
    name = rf"([\w$]+_param_{at})\b"
    ptx = re.sub(rf"\.param \.[bsu]64 {name}", r".param .align 64 .b8 \1[128]", ptx)
    load = rf"ld\.param\.[bsu]64\s+(%\w+), \[{name}\];"
    return re.sub(load, r"mov.b64 \1, \2; cvta.param.u64 \1, \1;", ptx)


def _assemble(ptx: str, arch: str) -> tuple[bytes, str]:
    from cuda.bindings import nvjitlink

    def text(size: Any, get: Any) -> str:
        buffer = bytearray(size(linker))
        get(linker, buffer)
        return buffer.decode(errors="replace").strip("\0")

    # An answer from the linker's own cache would come without the log that holds the registers.
    options = [f"-arch=sm_{arch}", "-verbose", "-no-cache"]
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
        raise RuntimeError(f"PTX did not assemble for sm_{arch}: {log}") from error
    finally:
        nvjitlink.destroy(linker)
