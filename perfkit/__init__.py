"""Is a GPU kernel right, is it faster, and how far is it from the card's limit?"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from perfkit.aliases import FormerModules
from perfkit.errors import (
    DeviceError,
    Error,
    RequirementError,
    RunFileError,
    UnsupportedError,
    UsageError,
)

sys.meta_path.append(FormerModules())
# numba-cuda 0.30 looks this name up at its first compile, and NumPy 2.5 no longer has it.
if not hasattr(np, "row_stack"):
    np.row_stack = np.vstack  # type: ignore[attr-defined, unused-ignore]

if TYPE_CHECKING:
    from perfkit.catalog import builtin, builtins
    from perfkit.frontends.benchmark import bench
    from perfkit.frontends.cuda_variant import cuda_kernel
    from perfkit.frontends.revisions import from_git
    from perfkit.frontends.torch_compile import torch_compile
    from perfkit.harness.compare import compare, launch_once
    from perfkit.harness.tuning.tune import tune
    from perfkit.project.study import Study
    from perfkit.report.run import Run, load
    from perfkit.spec.options import Explain
    from perfkit.spec.problem import Output, Problem
    from perfkit.spec.tolerance import Tolerance
    from perfkit.spec.variant import Scratch, Variant, grid
else:
    # These modules bring in pandas, so each is imported only when one of its names is first used.
    _HOMES = {
        "catalog": ("builtin", "builtins"),
        "harness.compare": ("compare", "launch_once"),
        "harness.tuning.tune": ("tune",),
        "spec.options": ("Explain",),
        "spec.problem": ("Output", "Problem"),
        "project.study": ("Study",),
        "spec.tolerance": ("Tolerance",),
        "spec.variant": ("Scratch", "Variant", "grid"),
        "frontends.benchmark": ("bench",),
        "frontends.cuda_variant": ("cuda_kernel",),
        "frontends.revisions": ("from_git",),
        "frontends.torch_compile": ("torch_compile",),
        "report.run": ("Run", "load"),
    }

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"perfkit.{module}"), name)
        raise AttributeError(f"module 'perfkit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "DeviceError",
    "Error",
    "Explain",
    "Output",
    "Problem",
    "RequirementError",
    "Run",
    "RunFileError",
    "Scratch",
    "Study",
    "Tolerance",
    "UnsupportedError",
    "UsageError",
    "Variant",
    "bench",
    "builtin",
    "builtins",
    "compare",
    "cuda_kernel",
    "from_git",
    "grid",
    "launch_once",
    "load",
    "torch_compile",
    "tune",
]
