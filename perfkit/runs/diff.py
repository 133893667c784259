"""What changed from one run to another. Their rounds were not interleaved, so drift counts too."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from perfkit.fingerprint import is_comparable
from perfkit.runs.data import RunData
from perfkit.runs.entries import SUSPECT, Entry, by_row
from perfkit.runs.frame import KEY
from perfkit.spec import HOST_MODES
from perfkit.stats import FEWEST_BLOCKS

# Unchanged code has been seen to move this far between runs. docs/method.md has the measurements.
DRIFT = 0.08
DRIFT_US = 0.15
PEER_DRIFT = 0.20
HOST_DRIFT = 0.75
PEER_HOST_DRIFT = 3.0
# The multi-stream state adds at most this much to each kernel's launch.
MULTI_STREAM_US = 0.4
ONE_MULTI_STREAM = "only one of the runs is known to have been in the multi-stream state"
# Changes are listed in this order. Between different cards, a row is only faster or slower.
KINDS = (
    *("regressed", "improved", "slower", "faster", "new", "missing", "newly failing"),
    *("newly passing", "inconclusive", "unchanged"),
)
ALARMS = ("regressed", "newly failing")
COLUMNS = [
    *("change", "study", *KEY, "old_us", "new_us", "ratio", "ratio_low", "ratio_high"),
    *("allowed", "code", "reason"),
]


class Pair(NamedTuple):
    """Two runs of one study. Either may be absent."""

    study: str
    old: RunData | None
    new: RunData | None


def _rows(run: RunData | None) -> dict[tuple[str, ...], tuple[dict[str, Any], Entry]]:
    if run is None:
        return {}
    entry_of = by_row(run.entries)
    found = {tuple(row[name] for name in KEY): row for row in run.frame.to_dict("records")}
    return {key: (row, entry_of[key[:3]]) for key, row in found.items()}


def rows(pair: Pair, drift: float | None = None) -> Iterator[dict[str, Any]]:
    """A row with `COLUMNS` for each that either run has. `drift` replaces every allowance."""
    olds = _rows(pair.old)
    news = _rows(pair.new)
    hosts = _host_factor(pair)
    same_card = bool(pair.old and pair.new and pair.old.card == pair.new.card)
    for key in olds | news:
        (old, before), (new, after) = (side.get(key, ({}, None)) for side in (olds, news))
        row: dict[str, Any] = dict.fromkeys(COLUMNS, math.nan) | dict(zip(KEY, key, strict=True))
        row |= {"study": pair.study, "code": "", "reason": new.get("reason", "")}
        row |= {"old_us": old.get("median_us", math.nan), "new_us": new.get("median_us", math.nan)}
        if change := _by_status(old, new):
            yield row | {"change": change}
            continue
        assert before and after
        row["code"] = _code(before, after, row["variant"])
        alike = same_card and old["emulated"] == new["emulated"]
        row |= _by_time(old, new, _allowed(old, hosts) if drift is None else drift, alike)
        if row["change"] == "improved" and new["suspect"]:
            row |= {"change": "inconclusive", "reason": SUSPECT}
        elif row["change"] != "unchanged" and _is_multi_stream_cost(pair, row, after):
            row |= {"change": "inconclusive", "reason": ONE_MULTI_STREAM}
        yield row


def _is_multi_stream_cost(pair: Pair, row: dict[str, Any], entry: Entry) -> bool:
    """Whether the row may have moved only because one run was in the multi-stream state."""
    old, new = (bool(run and run.start.get("multi_stream")) for run in (pair.old, pair.new))
    if old == new or row["mode"] in HOST_MODES or row["reason"]:
        return False
    with_cost, without = (row["new_us"], row["old_us"]) if new else (row["old_us"], row["new_us"])
    kernels = len(entry.gates[row["variant"]].get("launched") or [None])
    return bool(without < with_cost <= (without + kernels * MULTI_STREAM_US) * (1 + row["allowed"]))


def _code(before: Entry, after: Entry, variant: str) -> str:
    """Whether the variant's code is the "same", has "changed", or that is "unknown"."""
    old, new = (entry.variants[variant] for entry in (before, after))
    old_build, new_build = ((e.case.get("builds") or {}).get(variant) for e in (before, after))
    if not is_comparable(old["fingerprint"], new["fingerprint"]):
        return "unknown"
    if old["fingerprint"] != new["fingerprint"]:
        return "same" if old_build and old_build == new_build else "changed"
    return "unknown" if old.get("unknown") or new.get("unknown") else "same"


def _is_wrong(row: dict[str, Any]) -> bool:
    """An example of a fault is at fault by passing."""
    return bool(row) and row["status"] == ("ok" if row["faulty"] else "failed")


def _by_status(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    was, now = (row.get("status", "skipped") for row in (old, new))
    if _is_wrong(new):
        return "unchanged" if _is_wrong(old) else "newly failing"
    if "skipped" in (was, now):
        return "unchanged" if was == now else "new" if was == "skipped" else "missing"
    if _is_wrong(old):
        return "newly passing"
    return None if was == now == "ok" else "unchanged"


def _host_factor(pair: Pair) -> float:
    """How far the two hosts differ in launching an empty kernel."""
    times = [run.roofs["value"].get("launch_batched") for run in pair[1:] if run]
    return max(times) / min(times) if len(times) == 2 and all(times) else 1


def _allowed(old: dict[str, Any], hosts: float) -> float:
    if old["mode"] in HOST_MODES:
        return (1 + (PEER_HOST_DRIFT if old["role"] == "peer" else HOST_DRIFT)) * hosts - 1
    return float(max(PEER_DRIFT if old["role"] == "peer" else DRIFT, DRIFT_US / old["median_us"]))


def _by_time(
    old: dict[str, Any], new: dict[str, Any], allowed: float, alike: bool
) -> dict[str, Any]:
    """The ratio is the new time over the old, and its interval spans both runs' own."""
    ratio = new["median_us"] / old["median_us"]
    low, high = new["ci_low_us"] / old["ci_high_us"], new["ci_high_us"] / old["ci_low_us"]
    found = {"ratio": ratio, "ratio_low": low, "ratio_high": high, "allowed": allowed}
    if old["clock"] != new["clock"]:
        reason = f"it was timed by the {old['clock']} clock, and now by the {new['clock']} clock"
        return found | {"change": "inconclusive", "reason": reason}
    if min(old["samples"], new["samples"]) < FEWEST_BLOCKS:
        return found | {"change": "inconclusive", "reason": "it has too few samples"}
    if low > 1 + allowed:
        return found | {"change": "regressed" if alike else "slower"}
    if high < 1 / (1 + allowed):
        return found | {"change": "improved" if alike else "faster"}
    inside = 1 / (1 + allowed) <= ratio <= 1 + allowed
    return found | {"change": "unchanged" if inside else "inconclusive"}


def facts(run: RunData) -> dict[str, str]:
    """What may explain a change, other than the code."""
    info = run.info
    found = {"card": run.card, "driver": (info.get("card") or {}).get("driver")}
    found |= {
        "commit": info.get("commit"),
        "method": info.get("method"),
        "launch state": "multi-stream" if info.get("multi_stream") else None,
        **(info.get("versions") or {}),
    }
    return {name: str(value) for name, value in found.items() if value}
