"""The vocabulary of run files. docs/run-format.md describes each record."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

FORMAT = 1
Record = dict[str, Any]

HOST_MODES = ("solo", "batched")
GPU_MODES = ("warm", "cold")
MODES = (*HOST_MODES, *GPU_MODES)
# In order of preference: a headline uses the first mode, and a row the first clock, that it has.
HEADLINE_MODES = MODES[::-1]
CLOCKS = ("graph", "held", "host")

EMULATION = "An emulation: the ranks are streams on one card, so no link was measured."

# Fields whose text may quote a path of the machine, and with it a user's name.
SCRUBBED = ("reason", "parameters")
FOLDERS = re.compile(r"(?<![\w.)\]/])/(?:[^\s/'\"<>|,;()]+/)+")
QUOTED_FOLDERS = re.compile(r"(?:^|(?<=['\"]))/[^'\"\n]*/")


def shape_text(shape: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in shape.items()) or "-"


def plain(value: Any, scrub: bool = False) -> Any:
    """`value` as strict JSON holds it. NaN and infinities become null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(k): plain(v, scrub or k in SCRUBBED) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, scrub) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    return FOLDERS.sub("", QUOTED_FOLDERS.sub("", text)) if scrub else text
