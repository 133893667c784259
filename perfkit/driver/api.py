"""The driver's Python bindings, and the check of what its calls return."""

import importlib
import os
from types import ModuleType
from typing import Any

from perfkit.errors import DeviceError

# Numba's simulator runs kernels on the CPU in place of a GPU.
SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0"
SUCCESS = 0


class _LazyModule(ModuleType):
    """Imports the module of its name on first use, so that perfkit imports without it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(importlib.import_module(self.__name__), name)
        setattr(self, name, value)
        return value


cu: Any = _LazyModule("cuda.bindings.driver")


def check(result: tuple[Any, ...]) -> Any:
    """Returns the value of a driver call, whose result starts with a status, or raises."""
    status, *values = result
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if status != SUCCESS:
        raise DeviceError(f"the CUDA driver answered {status.name}")
    return values[0] if len(values) == 1 else values
