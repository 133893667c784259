"""The parts of a report that say why variants are slow."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from perfkit.errors import require
from perfkit.profile import findings, tables
from perfkit.profile.findings import Finding
from perfkit.report import verdicts
from perfkit.report.markup import NOTHING, Block, bullets, fold, joined, number, say, table
from perfkit.report.timeline import NOT_EXPLAINED, timeline
from perfkit.report.verdicts import percent
from perfkit.runs.data import RunData
from perfkit.runs.entries import Entry
from perfkit.runs.frame import Row

UNITS = {"dram": "DRAM", "l2": "L2", "l1": "L1 and shared memory", "issue": "instruction issue"}
UNITS |= {"alu": "the integer pipe", "fma": "the float32 pipe", "fp64": "the float64 pipe"}
UNITS |= {"tensor": "the tensor cores", "xu": "the special function pipe"}
UNITS |= {"lsu": "the load and store pipe", "atomic": "L2's atomic unit"}
STALLS = {"long_scoreboard": "global memory", "short_scoreboard": "shared memory or a slow pipe"}
STALLS |= {"barrier": "a barrier", "wait": "the last instruction", "drain": "their stores"}
STALLS |= {"math_pipe_throttle": "a busy pipe", "mio_throttle": "the queue of shared memory"}
STALLS |= {"lg_throttle": "the queue of global memory", "no_instructions": "their instructions"}
STALLS |= {"dispatch_stall": "the dispatcher", "branch_resolving": "a branch", "membar": "a fence"}
COUNTERS = {
    "us": "µs in kernels",
    "dram_bytes": "DRAM bytes",
    "sector_ratio": "sectors over the ideal",
    "wavefront_ratio": "shared-memory wavefronts over the ideal",
    "local_sectors": "sectors of local memory",
    "instructions": "warp instructions",
    "float64_instructions": "those in float64",
    "atomic_instructions": "atomics",
    "active_threads": "active threads in a warp",
    "achieved_occupancy": "achieved occupancy",
}
# Two variants' counters differ if one is this many times the other, or a share moves this much.
CHANGED = 1.15
CHANGED_SHARE = 0.1


def why(run: RunData, most: int | None = None) -> Block:
    """A paragraph for each explained row, and then what could not be measured."""
    rows = list(findings.explained_rows(run))
    if not rows:
        was_asked = any(entry.sweep.get("explained") for entry in run.entries)
        return say("This run has no trace or counters." if was_asked else NOT_EXPLAINED, "note")
    told = joined(_of_row(run, row, entry) for row, entry in rows[:most])
    reasons = verdicts.grouped(
        (reason, row["variant"])
        for row, entry in rows
        for reason in entry.unexplained.get(row["variant"], ())
    )
    notes = (f"For {verdicts.listed(names)}, {text}." for text, names in reasons.items())
    return told + joined(say(note, "note") for note in notes)


def details(run: RunData) -> Block:
    """Folded: the kernels, the counters, and the timeline of any variant of several launches."""
    launched = tables.kernels(run.entries)
    if launched.empty:
        return Block()
    found = fold("Kernels", _kernels(launched))
    if len(counted := tables.counters(run.entries)):
        found += fold("Counters", _counters(counted))
    if launched.groupby(tables.ROW)["launches"].sum().max() > 1:
        drawn = fold("Timeline", timeline(run))
        found += Block(drawn.html)
    return found


def _of_row(run: RunData, row: Row, entry: Entry) -> Block:
    time = number(row["median_us"], " µs")
    opening = f"{row['variant']} at {row['problem']} {row['shape']} takes {time}"
    if pd.notna(row["floor_us"]):
        opening += f", and its floor is {number(row['floor_us'], ' µs')}"
    if findings.is_at_floor(row):
        return say(f"{opening}. That is near enough to have no finding.")
    if row["variant"] not in entry.traces:
        return say(f"{opening}.")
    limit = "" if row["variant"] in entry.counters else " from the trace alone"
    if not (found := findings.findings_of(run, row, entry)):
        state = _state(entry, row["variant"])
        return say(" ".join([f"{opening}. No rule explains the gap{limit}.", *state]))
    several = len({each["kernel"] for each in entry.traces[row["variant"]]["launches"]}) > 1
    return say(f"{opening}.") + bullets(_sentence(each, several) for each in found)


def _sentence(found: Finding, names_kernel: bool) -> str:
    kernel = f" in {found.kernel}" if names_kernel and found.kernel else ""
    cost = (
        f"{found.cost_us:.2g}" if found.cost_us < 100 else f"{float(f'{found.cost_us:.2g}'):,.0f}"
    )
    heading = f"{found.kind}{kernel}, about {cost} µs"
    return f"{heading}: {found.evidence}{_place(found.place)}. {found.advice}"


def _place(place: Mapping[str, Any] | None) -> str:
    if not place:
        return ""
    file = f"{place['file']}, " if place["file"] else ""
    return f" ({file}line {place['line']}" + (f": {place['code']})" if place["code"] else ")")


def _state(entry: Entry, variant: str) -> Iterator[str]:
    """What the counters say of its longest kernel."""
    counted = list(tables.counters_of(entry, variant))
    if not counted:
        return
    kernel, metrics, record, _ = max(counted, key=lambda each: each.metrics["us"])
    name = kernel["kernel"]
    found = tables.with_ratios(metrics, 0)
    if unit := found["busiest"]:
        share = found[f"busy_{unit}"]
        yield f"In {name}, the busiest unit is {UNITS.get(unit, unit)}, at {share:.0%}."
    if stall := found["top_stall"]:
        cause = STALLS.get(stall, stall.replace("_", " "))
        yield f"Warps wait for {cause} {found[f'stall_{stall}']:.0%} of the time."
    if place := _place(record["lines"].get("samples")):
        yield f"Of all lines, they spend the most time on this one{place}."


def _sizes(value: object) -> str:
    text = "×".join(map(str, value)) if isinstance(value, tuple) else NOTHING
    return text.removesuffix("×1").removesuffix("×1")


def _kernels(launched: pd.DataFrame) -> Block:
    shown = launched.astype(object).where(launched.notna(), None)
    shown = shown.assign(
        **{name: launched[name].map(_sizes) for name in ("grid", "block")},
        **{name: launched[name].map(percent) for name in ("share", "occupancy")},
    )
    return table(shown.rename(columns=lambda name: name.replace("_", " ").replace("us", "µs")), 3)


def _counters(counted: pd.DataFrame) -> Block:
    titles = {"us": "µs", "dram_ratio": "DRAM bytes over the problem's"}
    titles |= {
        name: COUNTERS[name] for name in ("sector_ratio", "wavefront_ratio", "active_threads")
    }
    asked = [name for name in counted if "__" in name]
    shown = counted[[*tables.ROW, "kernel", "grid", *titles, *asked]].rename(columns=titles)
    shown["grid"] = counted["grid"].map(_sizes)
    shown["achieved occupancy"] = counted["achieved_occupancy"].map(percent)
    for column, prefix in (("top_stall", "stall_"), ("busiest", "busy_")):
        shown[column.replace("_", " ")] = [
            f"{row[column]} ({row[prefix + row[column]]:.0%})" if row[column] else NOTHING
            for row in counted.to_dict("records")
        ]
    return table(shown, 3)


def side_by_side(run: RunData, variant: str, other: str) -> Block:
    """The counters that differ between two variants, at each shape that has both."""
    run.checked_names("variant", [variant, other])
    require(variant != other, "Name two different variants.")
    entries = tables.explained(run.entries)
    found = Block()
    for (problem, shape, name), entry in entries.items():
        if name == variant and (second := entries.get((problem, shape, other))):
            rows = list(_changes({variant: _totals(entry, variant), other: _totals(second, other)}))
            if rows:
                found += say(f"What differs at {problem} {shape}:") + table(rows)
    if found.html:
        return found
    for name in (variant, other):
        if not any(name in entry.counters for entry in run.entries):
            return say(f"{name} has no counters. They need a GPU, ncu and explain=True.", "note")
    return say(f"No counters tell {variant} and {other} apart.", "note")


def _totals(entry: Entry, variant: str) -> dict[str, Any]:
    launches = tables.launches_of(entry, variant)
    counted = [each.metrics for each in tables.counters_of(entry, variant)]
    totals = tables.with_ratios(tables.combined(counted), 0) if counted else {}
    return totals | {
        "us": sum(each["us"] for each in launches) or math.nan,
        "launches": len(launches),
    }


def _changes(sides: Mapping[str, Mapping[str, Any]]) -> Iterator[dict[str, object]]:
    names = sorted({name for side in sides.values() for name in side})
    titles = {"launches": "launches", **COUNTERS, **{name: name for name in names if "__" in name}}
    titles |= {f"busy_{unit}": f"busy: {title}" for unit, title in UNITS.items()}
    stalls = (name.removeprefix("stall_") for name in names if name.startswith("stall_"))
    titles |= {f"stall_{name}": f"waiting for {STALLS[name]}" for name in stalls if name in STALLS}
    both_counted = all("dram_bytes" in side for side in sides.values())
    for name, title in titles.items():
        # A stall that never occurs is not recorded.
        absent = 0 if name.startswith("stall_") and both_counted else math.nan
        values = [side.get(name, absent) for side in sides.values()]
        if pd.isna(values).any():
            continue
        is_share = name.startswith(("busy_", "stall_", "achieved"))
        low, high = sorted(values)
        if high - low > CHANGED_SHARE if is_share else high > CHANGED * low:
            cells = [f"{value:.0%}" if is_share else value for value in values]
            yield {"counter": title, **dict(zip(sides, cells, strict=True))}
