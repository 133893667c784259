"""Is a GPU kernel right, is it faster, and how far is it from the card's limit?"""

from perfkit.catalog import builtin
from perfkit.errors import (
    DeviceError,
    Error,
    RequirementError,
    RunFileError,
    UnsupportedError,
    UsageError,
)
from perfkit.harness.compare import compare, launch_once
from perfkit.harness.problem import Output, Problem
from perfkit.harness.study import Study
from perfkit.harness.tolerance import Tolerance
from perfkit.harness.variant import Scratch, Variant, grid
from perfkit.peers.compiled import torch_compile
from perfkit.runs.reading import load
from perfkit.runs.run import Run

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
