"""The small vocabularies that all layers share. docs/concepts.md defines each word."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict, get_args

from perfkit.dtypes import Unit

DeviceKind = Literal["gpu", "cpu"]
Mode = Literal["solo", "batched", "warm", "cold"]
Clock = Literal["graph", "held", "flushed", "host"]
Role = Literal["kernel", "peer", "probe"]
Status = Literal["ok", "failed", "skipped"]
# A library is named by the arrays that it takes. On the CPU, "numba" means NumPy's.
Library = Literal["numba", "cupy", "torch"]
# A shape's values are numbers or text.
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
    """What may disturb a measurement: throttling, other processes, and the SM clock."""

    throttled: list[str]
    others: int | None
    sm_mhz: int | None


class LaunchedKernel(TypedDict):
    """What the driver knows of a kernel in a graph, whichever library compiled it."""

    blocks: int
    threads: int
    registers: int | None
    local_bytes: int | None


def shape_text(shape: Mapping[str, object]) -> str:
    return " ".join(f"{key}={value}" for key, value in shape.items()) or "-"
