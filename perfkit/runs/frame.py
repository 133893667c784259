"""A run's tables: its roofs, its rows and its raw samples."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from perfkit import stats
from perfkit.runs.entries import DRAM_ROOFS, ROOF_MARGIN, Entry
from perfkit.runs.records import RoofRecord
from perfkit.spec import HOST_MODES, Mode, Unit

# This is one row of a frame, by column.
Row = Mapping[str, Any]
KEY = ["problem", "shape", "variant", "mode"]
TEXTS = ["role", "status", "reason", "verdict", "baseline", "clock", "roof", "tolerance"]
FLAGS = ["pdl", "faulty", "headline", "above_roof", "stale", "emulated", "suspect", "noisy"]
NUMBERS = [
    *("median_us", "ci_low_us", "ci_high_us", "min_us", "mean_us", "p95_us", "max_us"),
    *("bytes", "flops", "gb_s", "gflop_s", "floor_us", "roof_share"),
    *("speedup", "speedup_low", "speedup_high", "samples", "launches", "copies"),
    *("error_ratio", "max_error", "differing"),
]
# A notebook shows only the first ten columns of a wide table, so these lead.
LEADING = [*KEY, "status", "median_us", "roof_share", "speedup", "verdict", "gb_s"]
COLUMNS = list(dict.fromkeys([*LEADING, *TEXTS, *FLAGS, *NUMBERS]))
SAMPLE_COLUMNS = [*KEY, "clock", "block", "round", "us"]
BANDWIDTHS = (*DRAM_ROOFS, "l2")
# From Blackwell on, these roofs' instructions are not the tensor cores' fastest.
TENSOR_ROOFS = ("tf32", "bf16", "fp8", "int8")
BLACKWELL = 100
# A row is noisy if the ends of its median's interval are this many times apart, or if its speedup
# and the ratio of the two medians are.
NOISY = 1.5


def roofs_frame(records: Iterable[RoofRecord], arch: int) -> pd.DataFrame:
    """Rates in GB/s or GFLOP/s, and empty launches in µs, by name."""
    rows = {}
    for record in records:
        name = record["name"]
        us = statistics.median(record["us"])
        unit = "GB/s" if name in BANDWIDTHS else "GFLOP/s"
        rows[name] = (record["work"] / us / 1e3, unit) if record["work"] else (us, "µs")
    frame = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="roof"), ["value", "unit"])
    return frame.assign(lower_bound=frame.index.isin(TENSOR_ROOFS) & (arch >= BLACKWELL))


def rows_frame(entries: Iterable[Entry], roofs: pd.DataFrame, cache_bytes: int) -> pd.DataFrame:
    """Where sweeps overlap, the later row stands, in its own sweep's place."""
    values = roofs["value"].to_dict()
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for entry in entries:
        for variant in entry.variants:
            for mode in entry.modes:
                row = _row(entry, variant, mode)
                if row["status"] == "ok":
                    row |= _against_roofs(row, entry.unit(variant), values, cache_bytes)
                key = entry.problem, entry.text, variant, mode
                rows.pop(key, None)
                rows[key] = row
    frame = pd.DataFrame(list(rows.values()), columns=COLUMNS)
    for name in (*KEY, *TEXTS):  # Even an empty column must be text, to be added to others.
        frame[name] = frame[name].astype(object).where(frame[name].notna(), "").astype(str)
    frame[FLAGS] = frame[FLAGS].eq(True)
    frame["above_roof"] &= ~frame["roof"].isin(roofs.index[roofs["lower_bound"]])
    return frame.astype(dict.fromkeys(NUMBERS, float))


def _row(entry: Entry, variant: str, mode: Mode) -> dict[str, Any]:
    declared = entry.variants[variant]
    gate: Mapping[str, object] = entry.gates.get(variant, {})
    status, reason = entry.status(variant, mode)
    probe = declared["role"] == "probe"
    tolerance = declared.get("tolerance") or entry.sweep["tolerance"]
    row: dict[str, Any] = {
        "problem": entry.problem,
        "shape": entry.text,
        "variant": variant,
        "mode": mode,
        **{name: declared.get(name) for name in ("role", "pdl", "faulty", "stale")},
        **{name: gate.get(name) for name in ("error_ratio", "max_error", "differing")},
        "status": status,
        "reason": reason,
        "baseline": entry.baseline,
        "emulated": entry.emulated,
        "headline": mode == entry.headline_mode(variant),
        "tolerance": "guards only" if probe else tolerance,
        "bytes": entry.bytes_of(variant),
        "flops": None if probe else entry.case.get("flops"),
    }
    if not (timed := entry.timed(variant, mode)):
        return row
    blocks = list(timed.blocks.values())
    row |= stats.summary(blocks, entry.seed)
    row |= {"clock": timed.clock, "launches": timed.launches, "copies": timed.copies}
    row["samples"] = sum(map(len, blocks))
    row["suspect"] = entry.is_suspect(variant, mode)
    row["noisy"] = row["ci_high_us"] > NOISY * row["ci_low_us"]
    for count, rate in (("bytes", "gb_s"), ("flops", "gflop_s")):
        row[rate] = None if row[count] is None else row[count] / row["median_us"] / 1e3
    if variant == entry.baseline:
        row |= {"speedup": 1, "speedup_low": 1, "speedup_high": 1, "verdict": "baseline"}
    elif ratio := entry.ratio(variant, entry.baseline, mode):
        row |= {"speedup": ratio.speedup, "speedup_low": ratio.low, "speedup_high": ratio.high}
        row["verdict"] = "" if probe else ratio.verdict
        if pair := entry.paired(variant, entry.baseline, mode):
            of_medians = pair[1].median_us / pair[0].median_us
            row["noisy"] |= not 1 / NOISY <= of_medians / ratio.speedup <= NOISY
    return row


def _against_roofs(
    row: Row, unit: Unit, roofs: Mapping[str, float], cache_bytes: int
) -> dict[str, Any]:
    nbytes = row["bytes"] or 0
    mode = row["mode"]
    # Every mode but `cold` launches again and again on the same buffers.
    cached = mode != "cold" and nbytes <= cache_bytes
    drams = [name for name in DRAM_ROOFS if name in roofs]
    memory = "l2" if cached else max(drams, key=roofs.__getitem__, default="")
    amounts = {memory: nbytes, unit: row["flops"] or 0}
    times = {name: amount / roofs[name] / 1e3 for name, amount in amounts.items() if name in roofs}
    if not times:
        return {}
    roof = max(times, key=times.__getitem__)
    launch = mode if mode in HOST_MODES else "pdl" if row["pdl"] else "graph"
    share = times[roof] / row["median_us"]
    return {
        "roof": roof,
        "floor_us": max(times[roof], roofs.get(f"launch_{launch}", -math.inf)),
        "roof_share": share,
        "above_roof": share > ROOF_MARGIN,
    }


def samples_frame(entries: Iterable[Entry]) -> pd.DataFrame:
    rows = (row for entry in entries for row in _samples(entry))
    return pd.DataFrame(list(rows), columns=SAMPLE_COLUMNS)


def _samples(entry: Entry) -> Iterator[tuple[object, ...]]:
    rounds: dict[tuple[str, str, str], int] = {}
    for record in entry.records:
        if record["record"] != "timing":
            continue
        for index, us in record["samples"]:
            series = record["series"][index]
            key = variant, mode, clock = series["variant"], record["mode"], series["clock"]
            if entry.timed(variant, mode, [clock]):
                rounds[key] = rounds.get(key, -1) + 1
                yield entry.problem, entry.text, *key, record["block"], rounds[key], us
