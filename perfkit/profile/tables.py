"""`run.kernels` and `run.counters`: what the explaining pass recorded, as tables."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from perfkit.profile.ncu_reader import COUNTS
from perfkit.profile.occupancy import WARP
from perfkit.runs.entries import Entry
from perfkit.runs.records import CountersRecord, TracedLaunch

ROW = ["problem", "shape", "variant"]
LAUNCH_FACTS = ["grid", "block", "registers", "shared_bytes", "spill_bytes", "waves", "occupancy"]
LAUNCH_FACTS += ["limited_by"]
KERNEL_COLUMNS = [*ROW, "kernel", "launches", "us", "share", *LAUNCH_FACTS]
LEADING = [*ROW, "kernel", "grid", "us", "dram_bytes", "dram_ratio", "sector_ratio"]
LEADING += ["wavefront_ratio", "achieved_occupancy", "active_threads", "top_stall", "busiest"]
# These add up over a kernel's launches. Any other metric is averaged over their times.
SUMMED = {*COUNTS, "ns", "us", "cycles", "active_cycles", "dram_read_bytes", "dram_write_bytes"}


def explained(entries: Iterable[Entry]) -> dict[tuple[str, str, str], Entry]:
    """The entry of each row that has a trace, or a reason for having none. A later one stands."""
    return {
        (entry.problem, entry.text, name): entry
        for entry in entries
        for name in entry.variants
        if name in entry.traces or name in entry.unexplained
    }


def launches_of(entry: Entry, variant: str) -> list[TracedLaunch]:
    return entry.traces[variant]["launches"] if variant in entry.traces else []


def _facts_of(launch: Mapping[str, Any]) -> dict[str, Any]:
    facts = {name: launch.get(name) for name in ["kernel", *LAUNCH_FACTS]}
    return facts | {name: tuple(launch[name]) for name in ("grid", "block") if facts[name]}


def kernels_of(launches: Sequence[TracedLaunch]) -> list[dict[str, Any]]:
    """Launches that differ only in their times count as one kernel."""
    found: dict[str, dict[str, Any]] = {}
    total = sum(launch["us"] for launch in launches) or math.nan
    for launch in launches:
        facts = _facts_of(launch)
        row = found.setdefault(repr(facts), facts | {"launches": 0, "us": 0.0})
        row["launches"] += 1
        row["us"] += launch["us"]
    return [row | {"share": row["us"] / total} for row in found.values()]


def kernels(entries: Iterable[Entry]) -> pd.DataFrame:
    rows = [
        dict(zip(ROW, key, strict=True)) | row
        for key, entry in explained(entries).items()
        for row in kernels_of(launches_of(entry, key[2]))
    ]
    found = pd.DataFrame(rows, columns=KERNEL_COLUMNS)
    return found.astype(
        dict.fromkeys(["launches", "registers", "shared_bytes", "spill_bytes"], "Int64")
    )


def combined(launches: Sequence[Mapping[str, float | None]], scale: float = 1) -> dict[str, float]:
    """The metrics of several launches as one. The sums are multiplied by `scale`."""
    table = pd.DataFrame(launches, dtype=float)
    stalls = [name for name in table if name.startswith("stall_")]
    table[stalls] = table[stalls].fillna(0)
    weights = table.get("ns", pd.Series(1.0, table.index)).fillna(1) + 1e-9
    return {
        name: scale * column.sum(min_count=1)
        if name in SUMMED or name.endswith(".sum")
        else (column * weights).sum(min_count=1) / weights.sum()
        for name, column in table.items()
    }


class Counted(NamedTuple):
    """The counters of one of a variant's kernels.

    metrics: over all of its launches.
    longest: the longest launch that ncu took.
    is_estimate: ncu took the same code, but only with another grid.
    """

    kernel: dict[str, Any]
    metrics: dict[str, float]
    longest: CountersRecord
    is_estimate: bool


def counters_of(entry: Entry, variant: str) -> Iterator[Counted]:
    """Where ncu took only the first launches of a kernel, those stand for the rest."""
    launches = launches_of(entry, variant)
    profiled = list(_paired(launches, entry.counters.get(variant, ())))
    for kernel in kernels_of(launches):
        same_code = [each for each in profiled if _code_of(each[0]) == _code_of(kernel)]
        own = [each for each in same_code if _facts_of(each[0]) == _facts_of(kernel)]
        if taken := own or same_code:
            records = [record for _, record in taken]
            scale = kernel["us"] / (sum(launch["us"] for launch, _ in taken) or 1) or 1
            metrics = combined([each["metrics"] for each in records], scale) | {"us": kernel["us"]}
            longest = max(records, key=lambda each: each["metrics"].get("ns") or 0)
            yield Counted(kernel, metrics, longest, not own)


def _paired(
    launches: Sequence[TracedLaunch], records: Sequence[CountersRecord]
) -> Iterator[tuple[TracedLaunch, CountersRecord]]:
    """Each record with its traced launch. Different kernels may share a readable name."""
    for name in dict.fromkeys(each["kernel"] for each in records):
        places = [at for at, each in enumerate(launches) if each["kernel"] == name]
        own = (each for each in records if each["kernel"] == name)
        for in_order, record in zip(places, own, strict=False):
            if (at := record.get("launch", in_order)) in places:
                yield launches[at], record


def _code_of(launch: Mapping[str, Any]) -> tuple[object, ...]:
    return launch["kernel"], launch.get("registers"), tuple(launch.get("block") or ())


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan


def with_ratios(metrics: Mapping[str, float], problem_bytes: float) -> dict[str, Any]:
    def of(*names: str) -> float:
        return sum(metrics.get(name, math.nan) for name in names)

    def largest(prefix: str, *but: str) -> str:
        own = {
            k.removeprefix(prefix): v for k, v in metrics.items() if k.startswith(prefix) and v > 0
        }
        return max((name for name in own if name not in but), key=own.__getitem__, default="")

    dram_bytes = of("dram_read_bytes", "dram_write_bytes")
    ideal_sectors = of("ideal_load_sectors", "ideal_store_sectors")
    return {
        **metrics,
        "dram_bytes": dram_bytes,
        "dram_ratio": ratio(dram_bytes, problem_bytes),
        "sector_ratio": ratio(of("load_sectors", "store_sectors"), ideal_sectors),
        "wavefront_ratio": ratio(of("wavefronts"), of("ideal_wavefronts")),
        "active_threads": WARP - ratio(of("idle_threads"), of("instructions")),
        "top_stall": largest("stall_", "selected", "not_selected"),
        "busiest": largest("busy_"),
    }


def counters(entries: Iterable[Entry]) -> pd.DataFrame:
    rows = [
        dict(zip(ROW, key, strict=True))
        | {name: counted.kernel[name] for name in ("kernel", "grid")}
        | with_ratios(counted.metrics, entry.bytes_of(key[2]) or 0)
        for key, entry in explained(entries).items()
        for counted in counters_of(entry, key[2])
        if not counted.is_estimate
    ]
    others = sorted({name for row in rows for name in row} - {*LEADING, "ns"})
    return pd.DataFrame(rows, columns=[*LEADING, *others])
