"""Compiles many kernels at once: in parallel, and through a cache on disk."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from tqdm import tqdm

from perfkit import files
from perfkit.errors import Error
from perfkit.fingerprint import trace
from perfkit.lang.compiler import Artifact, compile_kernel, toolchain
from perfkit.threads import core_count

# Starting the worker processes takes about as long as compiling this many kernels.
MIN_KERNELS_FOR_WORKERS = 4


class Compilable(Protocol):
    """A kernel in Python or in CUDA C++."""

    artifacts: dict[int, Artifact]

    def compile(self, arch: int) -> Artifact: ...

    def cache_key(self) -> tuple[tuple[object, ...], list[str]]:
        """The values that decide its cubin, and the packages whose code counts among those."""


def compile_kernels(kernels: Iterable[Compilable], arch: int, progress: bool = False) -> None:
    """Puts `arch` into each kernel's `artifacts`. It raises if one does not compile."""
    missing = []
    for kernel in dict.fromkeys(kernels):
        if arch not in kernel.artifacts:
            path = _cache_path(kernel, arch)
            if path and (artifact := _fetch(path)):
                kernel.artifacts[arch] = artifact
            else:
                missing.append((kernel, path))
    workers = core_count()
    if workers > 1 and len(missing) >= MIN_KERNELS_FOR_WORKERS:
        from joblib import Parallel, delayed

        jobs = (delayed(_try_compile)(kernel, arch) for kernel, _ in missing)
        artifacts = Parallel(workers, return_as="generator", batch_size=1)(jobs)
    else:
        artifacts = (compile_afresh(kernel, arch) for kernel, _ in missing)
    shown = tqdm(artifacts, "compiling", len(missing), leave=False, delay=1, disable=not progress)
    failed = []
    for artifact, (kernel, path) in zip(shown, missing, strict=True):
        if artifact is None:
            failed.append(kernel)
            continue
        kernel.artifacts[arch] = artifact
        if path:
            _store(path, artifact)
    for kernel in failed:  # Compiling it again here raises its error, with the whole traceback.
        compile_kernels([kernel], arch)


def compile_afresh(kernel: Compilable, arch: int) -> Artifact:
    try:
        return kernel.compile(arch)
    except RuntimeError as error:
        if "Unsupported .version" in str(error):
            raise Error(_mismatched_toolchain()) from None
        raise


def _mismatched_toolchain() -> str:
    """PyTorch pins the linker, which then cannot read the PTX of a newer NVVM."""
    from cuda.bindings import nvjitlink

    major, minor = nvjitlink.version()
    packages = ["nvidia-nvvm", "nvidia-cuda-crt"] if major >= 13 else ["nvidia-cuda-nvcc-cu12"]
    wanted = " ".join(f"'{name}=={major}.{minor}.*'" for name in packages)
    return (
        f"No kernel can be compiled, because NVVM is newer than nvJitLink ({toolchain()}). "
        f"Installing PyTorch after perfkit can cause that. Run: pip install {wanted}"
    )


def _try_compile(kernel: Compilable, arch: int) -> Artifact | None:
    """An exception in a worker would cancel the other kernels."""
    try:
        return kernel.compile(arch)
    except Exception:
        return None


@functools.cache
def _compiler_digest() -> str:
    return trace(compile_kernel, toolchain(), follow=["perfkit"], local=True).digest


def _cache_path(kernel: Compilable, arch: int) -> Path | None:
    """Where the kernel's artifact is cached, or None if a change to its code could go unnoticed."""
    values, packages = kernel.cache_key()
    found = trace(*values, arch, _compiler_digest(), follow=packages, local=True)
    return None if found.opaque else files.cache_folder() / "kernels" / f"{found.digest}.json"


def _fetch(path: Path) -> Artifact | None:
    try:
        fields = json.loads(path.read_text("utf-8"))
        return Artifact(**{**fields, "cubin": bytes.fromhex(fields["cubin"]), "cached": True})
    except (OSError, ValueError, TypeError, KeyError):  # The entry is absent or damaged.
        return None


def _store(path: Path, artifact: Artifact) -> None:
    fields = {**dataclasses.asdict(artifact), "cubin": artifact.cubin.hex()}
    with contextlib.suppress(OSError):  # A full or read-only cache only costs time.
        files.replace(path, json.dumps(fields))
