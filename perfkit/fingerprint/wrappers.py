"""Looks into the objects in which Numba, Triton, CuPy and PyTorch keep the user's code and data."""

import functools
import sys
from types import FunctionType, MappingProxyType, MethodType
from typing import Any

import numpy as np

from perfkit import arrays

# These attributes define an object of that library and class, or of a subclass. Its others hold
# caches or addresses.
DEFINING_ATTRIBUTES = {
    ("triton", "JITFunction"): "fn do_not_specialize noinline",
    ("triton", "InterpretedFunction"): "fn",
    ("triton", "Autotuner"): "fn configs keys reset_to_zero restore_value early_config_prune",
    ("triton", "Heuristics"): "fn values",
    ("cupy", "RawKernel"): "code file_path name options backend",
    ("cupy", "RawModule"): "code file_path options backend name_expressions",
    ("cupy", "ElementwiseKernel"): "params operation preamble kwargs",
    ("cupy", "ReductionKernel"): "in_params map_expr reduce_expr post_map_expr identity preamble",
    ("cupy", "ParameterInfo"): "name dtype ctype raw",
    ("numpy", "vectorize"): "pyfunc otypes signature",
    ("ctypes", "CDLL"): "_name",
    ("logging", "Logger"): "name",
    ("functools", "cached_property"): "func",
    ("builtins", "property"): "fget fset",
    ("builtins", "staticmethod"): "__func__",
    ("builtins", "classmethod"): "__func__",
}
DEFINED_BY_TEXT = {
    ("numba", "Type"),
    ("numba", "Signature"),
    ("torch", "dtype"),
    ("torch", "device"),
}
# Numba's options come and go between its versions, so one counts only if it is not at its default.
NUMBA_DEFAULTS = {"opt": True, "nopython": True, "inline": "never", "abi": "numba"}
# Multiplying by this odd number spreads each bit over the higher ones.
MIXER = 0x1E3779B97F4A7C15


def contents(value: Any) -> tuple[object, ...] | None:
    """The values that define a library's object, or None if it is of no kind that is known here."""
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, MappingProxyType):
        return (dict(value),)
    if isinstance(value, type(functools.cache(len))):
        return (value.__wrapped__,)
    for cls in type(value).__mro__:
        key = (cls.__module__ or "").partition(".")[0], cls.__name__
        if key in DEFINING_ATTRIBUTES:
            return tuple(getattr(value, name, None) for name in DEFINING_ATTRIBUTES[key].split())
        if key in DEFINED_BY_TEXT:
            return (str(value),)
        if key == ("torch", "Tensor"):
            return value.dtype, tuple(value.shape), value.stride(), _checksum(value)
        if key == ("pandas", "NDFrame"):
            return (value.to_csv(lineterminator="\n"),)
        if key == ("numba", "ExternFunction"):
            return value.name, value.sig, _linked_files(value)
        if key[0] == "numba" and hasattr(value, "py_func"):
            return _numba_function(value)
    return None


def closure(fn: FunctionType) -> dict[str, object]:
    found = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # The variable has not been assigned yet.
            continue
    return found


def _checksum(tensor: Any) -> int:
    """Sums the elements' bits, each mixed with its position. Gigabytes need not leave the card."""
    flat = arrays.bits(tensor.detach()).reshape(-1)

    def total(part: slice) -> int:
        positions = sys.modules["torch"].arange(part.start, part.stop, device=flat.device)
        mixed = (arrays.cast(flat[part], np.int64) + positions * MIXER) * MIXER
        return int(((mixed ^ (mixed >> 29)) * MIXER).sum())

    return sum(arrays.map_slices(total, flat)) % 2**64


def _linked_files(declared: object) -> list[object]:
    """`cuda.declare_device(link=...)` keeps its files only in Numba's table of implementations."""
    context = sys.modules["numba.cuda.descriptor"].cuda_target.target_context
    ((_, implementation),) = vars(context)["_defns"][declared].versions
    return [set(vars(library)["_linking_files"]) for library in implementation.libs]


def _numba_function(dispatcher: Any) -> tuple[object, ...]:
    options = getattr(dispatcher, "targetoptions", {})
    chosen = {
        name: value
        for name, value in sorted(options.items())
        if value is not None and (value or False) != NUMBA_DEFAULTS.get(name, False)
    }
    # A function that was given its signatures compiles no others, so they belong to its code.
    declared = [] if getattr(dispatcher, "_can_compile", True) else dispatcher.nopython_signatures
    return dispatcher.py_func, chosen, getattr(dispatcher, "locals", None) or {}, declared
