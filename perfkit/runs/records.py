"""The records that a run consists of. docs/run-format.md says what each field means.

These types are also the schema that `schema.misfit` holds a file's records to.
"""

import math
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import numpy as np

from perfkit.arrays import is_array
from perfkit.runs import checks
from perfkit.spec import Clock, DeviceKind, LaunchedKernel, Mode, Role, Shape, Unit

FORMAT = 1

Number = Annotated[float, checks.is_number]
Count = Annotated[int, checks.is_number]
# An error may be infinite, and is then written as null.
Error = Annotated[float | None, checks.is_error]


class CardRecord(TypedDict):
    kind: DeviceKind
    name: str
    short_name: str
    arch: NotRequired[Count]
    processors: Count
    cache_bytes: Count
    memory_bytes: Count
    driver: str


class RunStart(TypedDict):
    record: Literal["run_start"]
    format: int
    method: NotRequired[Count]
    multi_stream: NotRequired[bool]
    started: NotRequired[str]
    card: NotRequired[CardRecord | None]
    versions: NotRequired[dict[str, Any]]
    commit: NotRequired[str | None]
    parameters: NotRequired[dict[str, Any]]


class VariantRecord(TypedDict):
    """`unknown` says why a change to its code could go unnoticed. A replay may add `stale`."""

    name: str
    role: Role
    pdl: bool
    faulty: bool
    about: str
    tolerance: NotRequired[str | None]
    limits: NotRequired[dict[str, str]]
    unit: NotRequired[Unit]
    prepared: bool
    grid: NotRequired[dict[str, Any]]
    fingerprint: str
    stale: NotRequired[bool]
    unknown: NotRequired[str]


class SweepRecord(TypedDict):
    """A replay that lacks some of its rows adds `recorded`, which says what the recording has."""

    record: Literal["sweep"]
    problem: str
    unit: Unit
    tolerance: str
    edge_cases: NotRequired[list[str]]
    ranks: NotRequired[Count]
    cards: NotRequired[Count]
    modes: Annotated[list[Mode], checks.has_known_mode]
    warmup: Number
    rounds: Count
    seed: Annotated[int, checks.is_seed]
    shapes: list[Shape]
    variants: Annotated[list[VariantRecord], bool]
    explained: NotRequired[bool]
    space: NotRequired[Count]
    recorded: NotRequired[str]


class SourceRecord(TypedDict):
    record: Literal["source"]
    problem: str
    variants: list[str]
    path: str
    line: Count
    name: str
    text: str


class ArtifactRecord(TypedDict):
    record: Literal["artifact"]
    problem: str
    variant: str
    kernel: str
    arch: NotRequired[Count]
    registers: NotRequired[Number]
    spill_bytes: NotRequired[Number]
    stack_bytes: NotRequired[Number]
    shared_bytes: NotRequired[Number]
    ptx_bytes: NotRequired[Number]
    cubin_bytes: NotRequired[Number]
    compile_s: NotRequired[Number]
    load_s: NotRequired[Number | None]
    cached: NotRequired[bool]


class RoofRecord(TypedDict):
    record: Literal["roof"]
    name: str
    work: Number
    us: Annotated[list[float], checks.are_times]


class CaseKey(TypedDict):
    """A record with these fields belongs to the latest sweep that has this problem and shape."""

    problem: str
    shape: str


class Build(TypedDict):
    """The digests of what a variant launched at one shape."""

    plan: str
    machine_code: str


class CaseRecord(CaseKey):
    record: Literal["case"]
    bytes: NotRequired[Number]
    flops: NotRequired[Number | None]
    probe_bytes: NotRequired[dict[str, Number]]
    declared_bytes: NotRequired[bool]
    same_draws: NotRequired[bool]
    similar_answers: NotRequired[bool]
    unit: NotRequired[Unit]
    precision: NotRequired[str]
    unjudged_grads: NotRequired[bool]
    toolchain: NotRequired[str]
    builds: NotRequired[dict[str, Build]]


class GateMetrics(TypedDict):
    error_ratio: NotRequired[Error]
    max_error: NotRequired[Error]
    differing: NotRequired[Count]
    hidden_terms: NotRequired[Count]
    observed: NotRequired[Any]
    launched: NotRequired[list[LaunchedKernel]]


class GateRecord(CaseKey, GateMetrics):
    record: Literal["gate"]
    variant: str
    status: Literal["ok", "failed"]
    reason: NotRequired[str]


class SkipRecord(CaseKey):
    record: Literal["skip"]
    reason: str
    variant: NotRequired[str]
    mode: NotRequired[Mode]
    clock: NotRequired[Clock]


class KeptRecord(CaseKey):
    """A variant keeps arrays on the card, of which `name` is the largest."""

    record: Literal["kept"]
    variant: str
    name: str
    bytes: Number


class SeriesRecord(TypedDict):
    variant: str
    clock: Annotated[Clock, checks.is_clock]
    launches: Count
    copies: Count


class TimingRecord(CaseKey):
    """Each sample is the index of its series, and the microseconds of one launch."""

    record: Literal["timing"]
    mode: Mode
    block: Count
    series: list[SeriesRecord]
    samples: list[Annotated[tuple[int, float], checks.is_sample]]


class ConditionsRecord(CaseKey):
    record: Literal["conditions"]
    throttled: NotRequired[list[str]]
    others: NotRequired[Count | None]
    sm_mhz: NotRequired[Count | None]
    unseen: NotRequired[str | None]


class TracedLaunch(TypedDict):
    """A kernel, a copy or a fill. Only a kernel has the fields that are not required."""

    kernel: str
    start_us: Number
    us: Number
    stream: Count
    symbol: NotRequired[str]
    grid: NotRequired[list[Count]]
    block: NotRequired[list[Count]]
    registers: NotRequired[Count]
    shared_bytes: NotRequired[Count]
    spill_bytes: NotRequired[Count]
    waves: NotRequired[Number]
    occupancy: NotRequired[Number]
    limited_by: NotRequired[str]


class TraceRecord(CaseKey):
    record: Literal["trace"]
    variant: str
    in_graph: bool
    launches: list[TracedLaunch]


class SourceLine(TypedDict):
    file: str
    line: Count
    code: str


class CountersRecord(CaseKey):
    """One profiled launch.

    launch: its place in the trace. Without it, a kernel's records stand for its first launches.
    lines: the line with the most of each of some counts.
    """

    record: Literal["counters"]
    variant: str
    kernel: str
    launch: NotRequired[Count]
    metrics: dict[str, float | None]
    lines: dict[str, SourceLine]


class UnexplainedRecord(CaseKey):
    record: Literal["unexplained"]
    variant: str
    reason: str


class ScreeningRecord(CaseKey):
    """The rough time of each configuration that `tune` could launch."""

    record: Literal["screening"]
    us: dict[str, Annotated[float, checks.is_time]]


class ObservationRecord(TypedDict):
    record: Literal["observation"]
    name: str
    fingerprint: str
    value: Any


class RunEnd(TypedDict):
    record: Literal["run_end"]
    seconds: NotRequired[Number]


EntryRecord = (
    CaseRecord
    | GateRecord
    | SkipRecord
    | KeptRecord
    | TimingRecord
    | ConditionsRecord
    | TraceRecord
    | CountersRecord
    | UnexplainedRecord
    | ScreeningRecord
)
Record = (
    RunStart
    | SweepRecord
    | SourceRecord
    | ArtifactRecord
    | RoofRecord
    | EntryRecord
    | ObservationRecord
    | RunEnd
)

EMULATION = "An emulation: the ranks are streams on one card, so no link was measured."

# The text of these fields may quote a path of the machine, and with it a user's name.
SCRUBBED = ("reason", "parameters", "unknown", "precision")
FOLDERS = re.compile(r"(?<![\w.)\]/])/(?:[^\s/'\"<>|,;()]+/)+")
QUOTED_FOLDERS = re.compile(r"(?:^|(?<=['\"]))/[^'\"\n]*/")


def plain(value: Any, scrub: bool = False) -> Any:
    """Returns `value` as strict JSON holds it. NaN and infinities become null."""
    if is_array(value) or isinstance(value, np.generic):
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
