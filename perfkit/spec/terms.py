"""The small vocabularies that all layers share. docs/concepts.md defines each word."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, Literal, TypedDict, get_args

import numpy as np

from perfkit.arrays import is_torch_dtype
from perfkit.dtypes import Unit

DeviceKind = Literal["gpu", "cpu"]
Mode = Literal["solo", "batched", "warm", "cold"]
Clock = Literal["graph", "held", "flushed", "host"]
Role = Literal["kernel", "peer", "probe"]
Status = Literal["ok", "failed", "skipped"]
# A library is named by the arrays that it takes. On the CPU, "numba" means NumPy's.
Library = Literal["numba", "cupy", "torch"]
# A shape's values are numbers, text, element types, None, or tuples of those.
Shape = dict[str, Any]

HOST_MODES: tuple[Mode, ...] = ("solo", "batched")
GPU_MODES: tuple[Mode, ...] = ("warm", "cold")
MODES = (*HOST_MODES, *GPU_MODES)
# These two are in order of preference: a row uses the first mode and clock that it has.
HEADLINE_MODES = MODES[::-1]
CLOCKS: tuple[Clock, ...] = get_args(Clock)
UNITS: tuple[Unit, ...] = get_args(Unit)
# The harness passes these to a variant that names them, so no array can have such a name.
RESERVED = ("stream", "streams")


class Default(str):
    """The value of a setting that the user left alone, and that may so follow from the problem."""


class Conditions(TypedDict, total=False):
    """What may disturb a measurement: throttling, other processes, and the SM clock.

    unseen: why other processes cannot be counted.
    """

    throttled: list[str]
    others: int | None
    sm_mhz: int | None
    unseen: str | None


class LaunchedKernel(TypedDict):
    """What the driver knows of a kernel in a graph, whichever library compiled it."""

    blocks: int
    threads: int
    registers: int | None
    local_bytes: int | None


def shape_text(shape: Mapping[str, object]) -> str:
    return " ".join(f"{key}={value}" for key, value in as_recorded(shape).items()) or "-"


def as_recorded(shape: Mapping[str, object]) -> Shape:
    """A run holds a type by its name, a tuple as text such as `2x3`, and None as `None`."""
    return {key: _recorded(value) for key, value in shape.items()}


def is_type(value: object) -> bool:
    """Whether it is an element type, such as `np.float32`, `np.dtype("f2")` or `torch.bfloat16`."""
    is_scalar_class = isinstance(value, type) and issubclass(value, np.generic | float | int)
    return is_scalar_class or isinstance(value, np.dtype) or is_torch_dtype(value)


def is_non_negative(value: object) -> bool:
    """Whether it is a finite number from 0 up."""
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf


def _recorded(value: Any) -> object:
    if isinstance(value, tuple | list):
        return "x".join(str(_recorded(item)) for item in value)
    if is_type(value):
        return str(value).removeprefix("torch.") if is_torch_dtype(value) else np.dtype(value).name
    return "None" if value is None else value
