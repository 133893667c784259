"""A run's findings in sentences. Every number and word of direction comes from its frame."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import pandas as pd

from perfkit import stats
from perfkit.report.markup import NOTHING, number
from perfkit.runs.best import eligible
from perfkit.runs.data import RunData
from perfkit.runs.frame import Row
from perfkit.runs.records import EMULATION
from perfkit.runs.versus import interval_text
from perfkit.spec import HEADLINE_MODES, MODES, shape_text

NO_KEYS = shape_text({})
ROOFS = {"dram_read": "DRAM", "dram_copy": "DRAM", "l2": "cache", "fp32": "FP32"}
ROOFS |= {"fp64": "FP64", "tf32": "TF32"}
PDL = "Programmatic dependent launch (PDL) lets a kernel start before the last one has ended."
Key = TypeVar("Key")


def listed(items: list[str], most: int = 4) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def grouped(pairs: Iterable[tuple[Key, str]]) -> dict[Key, list[str]]:
    """Each key's distinct names. Both keys and names stay in the order of their first pair."""
    found: dict[Key, list[str]] = {}
    for key, name in dict.fromkeys(pairs):
        found.setdefault(key, []).append(name)
    return found


def cases(rows: pd.DataFrame) -> list[str]:
    return list(dict.fromkeys(rows["variant"] + " at " + rows["problem"] + " " + rows["shape"]))


def modes_of(rows: pd.DataFrame) -> str:
    return ", ".join(mode for mode in MODES if mode in set(rows["mode"]))


def ratio_text(row: Row) -> str:
    if pd.isna(row["speedup"]):
        return NOTHING
    if row["verdict"] == "baseline":
        return "1×"
    if pd.isna(row["speedup_low"]):
        return f"{row['speedup']:.2f}×"
    return f"{row['speedup']:.2f}× ({row['speedup_low']:.2f}–{row['speedup_high']:.2f})"


def percent(share: float) -> str:
    return NOTHING if pd.isna(share) else f"{share:.0%}" if share >= 0.01 else f"{share:.2%}"


def share_text(row: Row) -> str:
    return f"{percent(row['roof_share'])} of the {ROOFS.get(row['roof'], row['roof'])} roof"


def unexpected(run: RunData) -> list[str]:
    """The rows that make `perfkit report` exit 1: wrong variants, and faults that passed."""
    found = []
    for entry in run.entries:  # In the frame, a later sweep's row could hide an earlier one.
        for name, gate in entry.gates.items():
            faulty = entry.variants[name]["faulty"]
            case = f"{name} at {entry.title}"
            if gate["status"] == "failed" and not faulty:
                found.append(f"{case} failed its gate")
            elif gate["status"] == "ok" and faulty:
                found.append(f"{case} is an example of a fault, and passed its gate")
    return found


def caveat(run: RunData) -> str:
    """What every table, figure and verdict of ranks that shared a card must say."""
    return EMULATION if any(entry.emulated for entry in run.entries) else ""


def unknown_staleness(run: RunData) -> str:
    """Says so if a change to the code could go unnoticed, unless one is already known."""
    declared = [each for entry in run.entries for each in entry.variants.values()]
    if any(each.get("stale") for each in declared):
        return ""
    reason = next((each["unknown"] for each in declared if each.get("unknown")), None)
    return f"Whether the code has changed since is unknown: {reason}." if reason else ""


def precisions(run: RunData) -> dict[str, list[str]]:
    """The problems whose PyTorch reference ran in each type. A reason may follow, after a comma."""
    return grouped((text, e.problem) for e in run.entries if (text := e.case.get("precision")))


def verdict(problem: str, rows: pd.DataFrame) -> str:
    """`rows` are one problem's headline rows."""
    parts = list(_ranking(rows)) if len(_timed(rows)) else ["nothing that can win was timed."]
    if suspect := rows[rows["suspect"]]["variant"].unique().tolist():
        parts.append(f"Faster than DRAM allows, and so not ranked: {listed(suspect)}.")
    if failed := rows[rows["status"] == "failed"]["variant"].unique().tolist():
        parts.append(f"Failed the gate, and not timed there: {listed(failed)}.")
    skipped = rows[rows["status"] == "skipped"]
    for reason, own in list(skipped.groupby("reason", sort=False))[:3]:
        parts.append(f"Skipped {listed(own['variant'].unique().tolist())}: {reason}.")
    if rows["emulated"].any():
        parts.append(EMULATION)
    return f"{problem}: {' '.join(parts)}"


def plain_answer(rows: pd.DataFrame) -> str:
    """One problem's verdict in a sentence, without intervals. `rows` are its headline rows."""
    timed = _timed(rows)
    if timed.empty:
        return f"Nothing of {rows['problem'].iloc[0]} that can win was timed."
    baseline = timed["baseline"].iloc[0]
    best = _contender(timed, rows)
    rated = rated_row(rows)
    limit = "" if rated is None else f", and reaches {share_text(rated)}"
    if best is not None and _wins(best):
        return f"{best['variant'].iloc[0]} is {number(_mean(best))}× as fast as {baseline}{limit}."
    own = timed[timed["variant"] == baseline]
    if own.empty:
        return f"The baseline, {baseline}, has no time, so there are no speedups."
    if best is None:
        return f"{baseline} takes {listed([number(us, ' µs') for us in own['median_us']])}{limit}."
    return f"No variant is shown to beat {baseline}{limit.replace(', and', ', which', 1)}."


def rated_row(rows: pd.DataFrame) -> pd.Series | None:
    """The row whose share of the roof the verdict gives: the winner's, at its largest shape."""
    timed = _timed(rows)
    best = _contender(timed, rows) if len(timed) else None
    if best is None or not _wins(best):
        best = timed[timed["variant"] == timed["baseline"]]
    rated = best.dropna(subset=["roof_share"])
    return rated.loc[rated["bytes"].idxmax()] if len(rated) else None


def _timed(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[(rows["status"] == "ok") & (rows["role"] != "probe")]


def _mode(timed: pd.DataFrame) -> str:
    return next(mode for mode in HEADLINE_MODES if mode in set(timed["mode"]))


def _rivals(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows that could beat the baseline."""
    found = eligible(rows)
    return found[(found["variant"] != found["baseline"]) & found["speedup"].notna()]


def _contender(timed: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame | None:
    rivals = _rivals(rows)
    return _best(rivals[(rivals["mode"] == _mode(timed)) & ~rivals["pdl"]])


def _wins(own: pd.DataFrame) -> bool:
    return bool((own["verdict"] == "improved").any()) and _mean(own) > 1


def _ranking(rows: pd.DataFrame) -> Iterator[str]:
    timed = _timed(rows)
    baseline = timed["baseline"].iloc[0]
    mode = _mode(timed)
    rivals = _rivals(rows)
    here = rivals[rivals["mode"] == mode]
    best = _contender(timed, rows)
    if best is not None and _wins(best):
        yield f"{best['variant'].iloc[0]} is fastest, at {_speedup_text(best)}."
    else:
        own = timed[timed["variant"] == baseline]
        if best is not None:
            closest = f"{best['variant'].iloc[0]}, at {_speedup_text(best)}"
            yield f"no variant is shown to beat {baseline} overall. The closest is {closest}."
        elif own.empty:
            yield f"the baseline, {baseline}, has no time, so there are no speedups."
        else:
            times = listed([number(us, " µs") for us in own["median_us"]])
            yield f"{baseline} takes {times} ({mode})."
    if (row := rated_row(rows)) is not None:
        flag = ", which is suspect" if row["above_roof"] else ""
        where = "" if row["shape"] == NO_KEYS else f" at {row['shape']}"
        yield f"{row['variant']} reaches {share_text(row)}{where}{flag}."
    if (overlapped := _best(here[here["pdl"]])) is not None:
        yield f"With PDL, {overlapped['variant'].iloc[0]} is at {_mean(overlapped):.2f}×."
    for (name, other), own in rivals[rivals["mode"] != mode].groupby(
        ["variant", "mode"], sort=False
    ):
        yield f"{name} could be timed only in {other}: {_speedup_text(own)}."


def _mean(rows: pd.DataFrame) -> float:
    return stats.geometric_mean(rows["speedup"].tolist())


def _best(rows: pd.DataFrame) -> pd.DataFrame | None:
    """The rows of the fastest variant, among those that serve the most shapes."""
    groups = [own for _, own in rows.groupby("variant", sort=False)]
    return max(groups, key=lambda own: (len(own), _mean(own)), default=None)


def _speedup_text(own: pd.DataFrame) -> str:
    worst = own.loc[own["speedup"].idxmin()]
    against = f"{_mean(own):.2f}× the speed of {worst['baseline']}"
    interval = interval_text(worst)
    if len(own) == 1:
        where = "" if worst["shape"] == NO_KEYS else f"{worst['shape']}, "
        return f"{against} ({where}{worst['mode']}; {interval})"
    return (
        f"{against} (geometric mean of {len(own)} shapes, {worst['mode']}); "
        f"its worst shape is {worst['shape']}, at {worst['speedup']:.2f}× ({interval})"
    )
