"""Compiles a sweep's perfkit kernels together before it starts, and records what came out."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from typing import TYPE_CHECKING

from perfkit.device.base import Device
from perfkit.harness import identity, progress
from perfkit.harness.check.case import Case
from perfkit.harness.devices import why_skipped
from perfkit.runs.records import ArtifactRecord, Build
from perfkit.spec import Shape, Variant

if TYPE_CHECKING:
    from perfkit.lang import Kernel

Needed = Mapping[str, Sequence["Kernel"]]


def needed_kernels(variants: Sequence[Variant], shapes: Sequence[Shape], device: Device) -> Needed:
    """Each variant's kernels, at the shapes that it can run."""
    needed: dict[str, dict[Kernel, None]] = {}
    for variant in variants if device.card.kind == "gpu" else ():
        for keys in shapes:
            if variant.kernels and not why_skipped(variant, keys, device):
                kernels = identity.kernels_of(variant, keys)
                needed.setdefault(variant.name, {}).update(dict.fromkeys(kernels))
    return {name: list(kernels) for name, kernels in needed.items()}


def compile_and_load(needed: Needed, device: Device, shows_progress: bool) -> None:
    from perfkit.lang.cache import compile_kernels

    kernels = [kernel for own in needed.values() for kernel in own]
    try:
        with redirect_stderr(progress.screen()):
            compile_kernels(kernels, device.card.arch, shows_progress)
        for kernel in kernels:
            kernel.load()
    except Exception:  # Each kernel is tried again at its gate, which blames the right variant.
        device.synchronize()


def artifact_records(problem: str, needed: Needed, arch: int) -> Iterator[ArtifactRecord]:
    for variant, kernels in needed.items():
        for kernel in kernels:
            if artifact := kernel.artifacts.get(arch):
                yield ArtifactRecord(
                    record="artifact",
                    problem=problem,
                    variant=variant,
                    kernel=kernel.name,
                    arch=arch,
                    registers=artifact.registers,
                    spill_bytes=artifact.spill_bytes,
                    stack_bytes=artifact.stack_bytes,
                    shared_bytes=artifact.shared_bytes,
                    ptx_bytes=len(artifact.ptx),
                    cubin_bytes=len(artifact.cubin),
                    compile_s=artifact.compile_s,
                    load_s=kernel.load_s,
                    cached=artifact.cached,
                )


def builds(case: Case, variants: Sequence[Variant], device: Device) -> dict[str, Build]:
    """The build of each variant whose kernels have all been compiled."""
    found = {}
    for variant in variants:
        if needed_kernels([variant], [case.keys], device):
            kernels = identity.kernels_of(variant, case.keys)
            if kernels and all(device.card.arch in kernel.artifacts for kernel in kernels):
                found[variant.name] = Build(
                    plan=identity.plan_digest(case.problem, variant, case.keys),
                    machine_code=identity.machine_code_digest(kernels, device.card),
                )
    return found
