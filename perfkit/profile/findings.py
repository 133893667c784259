"""`run.findings`: for each explained row, the flaws that cost it most."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from perfkit.profile import tables
from perfkit.profile.rules import LAST_RULES, RULES, SECTOR_BYTES, Profile, Rule
from perfkit.runs.data import RunData
from perfkit.runs.entries import DRAM_ROOFS, Entry
from perfkit.runs.frame import Row
from perfkit.runs.records import SourceLine
from perfkit.spec import HOST_MODES

MAX_FINDINGS = 3
# A finding must cost this share of its row's time.
LEAST_SHARE = 0.2
# A row is at its floor from this share of it, or within a launch and a wait for DRAM of it.
AT_FLOOR = 0.8
LATENCY_US = 2
# Shares of the time say little of a launch that is shorter than this.
SHORT_US = 4
# With its start and its end, a launch costs this many times what an empty one does.
LAUNCH_FACTOR = 2.5
EXTRA_TRAFFIC = 1.25
TRITON_MASKS = (
    " Under a mask, Triton uses vectors only if the limit is a multiple of 16, "
    "so mask only the last block."
)
COLUMNS = [*tables.ROW, "rank", "kind", "evidence", "line", "advice", "cost_us", "kernel"]
COLUMNS += ["file", "code"]


class Finding(NamedTuple):
    """`cost_us` is an estimate, and the costs of one row overlap."""

    kind: str
    cost_us: float
    evidence: str
    advice: str
    kernel: str = ""
    place: SourceLine | None = None


def explained_rows(run: RunData) -> Iterator[tuple[Row, Entry]]:
    """The headline row of each variant that was to be explained, with its entry."""
    entries = tables.explained(run.entries)
    for row in run.frame[run.frame["headline"] & (run.frame["status"] == "ok")].to_dict("records"):
        if entry := entries.get((row["problem"], row["shape"], row["variant"])):
            yield row, entry


def is_at_floor(row: Row) -> bool:
    floor = row["floor_us"]
    return bool(floor >= AT_FLOOR * row["median_us"] or row["median_us"] - floor < LATENCY_US)


def findings(run: RunData) -> pd.DataFrame:
    rows = []
    for row, entry in explained_rows(run):
        for rank, found in enumerate(findings_of(run, row, entry), 1):
            place: Mapping[str, Any] = found.place or {}
            where = f" (line {place['line']})" if place else ""
            fields = {**row, "file": "", "code": "", **found._asdict(), **place, "rank": rank}
            rows.append(fields | {"evidence": f"{found.evidence}{where}."})
    return pd.DataFrame(rows, columns=COLUMNS).astype({"rank": int, "line": "Int64"})


def findings_of(run: RunData, row: Row, entry: Entry) -> list[Finding]:
    """At most one of each kind, the costliest first."""
    if is_at_floor(row):
        return []
    found = [*_in_kernels(run, row, entry, RULES), *_launch_bound(run, row, entry)]
    # Uncoalesced accesses and spills cause extra traffic, which is then no second flaw.
    causes = sum(each.cost_us for each in found if each.kind in ("uncoalesced", "spills"))
    found += [each for each in _extra_traffic(run, row, entry) if each.cost_us > 2 * causes]
    return _costliest(found, row) or _costliest(_in_kernels(run, row, entry, LAST_RULES), row)


def _costliest(found: Iterable[Finding], row: Row) -> list[Finding]:
    costs: dict[str, float] = {}
    worst: dict[str, Finding] = {}
    for each in sorted(found, key=lambda each: -each.cost_us):
        costs[each.kind] = costs.get(each.kind, 0) + each.cost_us
        worst.setdefault(each.kind, each)
    ranked = sorted(costs, key=costs.__getitem__, reverse=True)[:MAX_FINDINGS]
    gap = row["median_us"] - (row["floor_us"] if pd.notna(row["floor_us"]) else 0)
    return [
        worst[kind]._replace(cost_us=min(costs[kind], gap))
        for kind in ranked
        if costs[kind] >= LEAST_SHARE * row["median_us"]
    ]


def _in_kernels(run: RunData, row: Row, entry: Entry, rules: list[Rule]) -> Iterator[Finding]:
    name = row["variant"]
    counted = {repr(each.kernel): each for each in tables.counters_of(entry, name)}
    for launch in tables.kernels_of(tables.launches_of(entry, name)):
        if not launch["grid"] or launch["us"] < SHORT_US * launch["launches"]:
            continue
        own = counted.get(repr(launch))
        profile = Profile(
            launch,
            own.metrics if own else {},
            processors=run.card_record["processors"] if run.card_record else 1,
            roof_share=row["roof_share"] if pd.notna(row["roof_share"]) else 0,
            problem_bytes=(entry.bytes_of(name) or 0) * launch["launches"],
            needs_float64=entry.unit(name) == "fp64",
        )
        for flaw in filter(None, (rule(profile) for rule in rules)):
            cost = min(flaw.share, 1) * launch["us"]
            place = own.longest["lines"].get(flaw.located_by) if own else None
            is_masked = place and re.search(r"tl\.(load|store)\(.*mask", place["code"])
            advice = flaw.advice + (
                TRITON_MASKS if is_masked and flaw.kind == "uncoalesced" else ""
            )
            yield Finding(flaw.kind, cost, flaw.evidence, advice, launch["kernel"], place)


def _launch_bound(run: RunData, row: Row, entry: Entry) -> Iterator[Finding]:
    times = [launch["us"] for launch in tables.launches_of(entry, row["variant"])]
    count = len(times)
    if count and row["mode"] in HOST_MODES and sum(times) < row["median_us"] / 2:
        evidence = (
            f"The GPU works for only {sum(times):.3g} of the host's {row['median_us']:.3g} µs"
        )
        advice = "Do not wait for the card between launches, and capture them in a CUDA graph."
        yield Finding("launch_bound", row["median_us"] - sum(times), evidence, advice)
    elif count > 1:
        empty = run.roofs["value"].get("launch_pdl" if row["pdl"] else "launch_graph", 0)
        cost = sum(min(us + empty, LAUNCH_FACTOR * empty) for us in times) * (count - 1) / count
        evidence = (
            f"Its {count:,} launches take {sum(times) / count:.3g} µs on average, "
            f"and an empty one takes {empty:.2g} µs"
        )
        advice = "Fuse the kernels, or give each launch more of the work."
        yield Finding("launch_bound", cost, evidence, advice)


def _extra_traffic(run: RunData, row: Row, entry: Entry) -> Iterator[Finding]:
    name = row["variant"]
    kernels = [each.metrics for each in tables.counters_of(entry, name)]
    # L2 may still hold what was written when a kernel ends, so the stores count too.
    stored = [SECTOR_BYTES * each.get("ideal_store_sectors", 0) for each in kernels]
    moved = sum(
        each.get("dram_read_bytes", math.nan) + max(each.get("dram_write_bytes", 0), own)
        for each, own in zip(kernels, stored, strict=True)
    )
    needed = entry.bytes_of(name)
    if not needed or not moved > EXTRA_TRAFFIC * needed:
        return
    rate = run.roofs["value"].reindex(DRAM_ROOFS).max()
    busy_us = sum(each["us"] for each in kernels)
    # Few kernels move their bytes at more than half of the roof.
    cost = min((1 - needed / moved) * busy_us, 2 * (moved - needed) / rate / 1e3)
    evidence = f"It moves {moved / 1e6:,.1f} MB, {moved / needed:.1f} times the problem's bytes"
    if len(tables.launches_of(entry, name)) > 1:
        advice = "Fuse the kernels, so that what one computes need not go through memory."
    else:
        advice = "Read each value once, and keep it in registers or in shared memory."
    yield Finding("extra_traffic", cost, evidence, advice)
