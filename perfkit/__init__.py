"""Is a GPU kernel right, is it faster, and how far is it from the card's limit?"""

import importlib
from typing import TYPE_CHECKING, Any

import perfkit.device  # noqa: F401  It mends NumPy for numba-cuda.
from perfkit.errors import (
    DeviceError,
    Error,
    RequirementError,
    RunFileError,
    UnsupportedError,
    UsageError,
)

if TYPE_CHECKING:
    from perfkit.catalog import builtin
    from perfkit.harness.compare import compare, launch_once
    from perfkit.harness.problem import Output, Problem
    from perfkit.harness.study import Study
    from perfkit.harness.tolerance import Tolerance
    from perfkit.harness.variant import Scratch, Variant, grid
    from perfkit.peers.compiled import torch_compile
    from perfkit.runs.reading import load
    from perfkit.runs.run import Run
else:
    # These modules bring in pandas, so each is imported only when one of its names is first used.
    _HOMES = {
        "catalog": ("builtin",),
        "harness.compare": ("compare", "launch_once"),
        "harness.problem": ("Output", "Problem"),
        "harness.study": ("Study",),
        "harness.tolerance": ("Tolerance",),
        "harness.variant": ("Scratch", "Variant", "grid"),
        "peers.compiled": ("torch_compile",),
        "runs.reading": ("load",),
        "runs.run": ("Run",),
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
    "builtin",
    "compare",
    "grid",
    "launch_once",
    "load",
    "torch_compile",
]
