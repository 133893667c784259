"""Two variants, or the best of two groups, set against each other shape by shape."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import pandas as pd

from perfkit import stats
from perfkit.runs.entries import Entry
from perfkit.spec import HEADLINE_MODES, Mode

COLUMNS = [
    *("problem", "shape", "mode", "variant", "other", "median_us", "other_us"),
    *("speedup", "speedup_low", "speedup_high", "verdict"),
]
# Prose and tables say this for each verdict, since a rival that is slower has not regressed.
WORDS = {"improved": "faster", "regressed": "slower", "within-noise": "within noise"}
WORDS |= {"inconclusive": "inconclusive", "baseline": "baseline", "": ""}


@dataclass(frozen=True, repr=False)
class Versus:
    """`frame` has a row for each shape where both sides were timed. `missing` names the rest."""

    frame: pd.DataFrame
    missing: list[str]
    emulated: bool = False

    @property
    def geomean(self) -> float:
        return stats.geometric_mean(self.frame["speedup"].tolist())

    @property
    def worst(self) -> pd.Series:
        """The row with the lowest speedup. With no rows, its values are NaN."""
        if self.frame.empty:
            return pd.Series(dict.fromkeys(COLUMNS, math.nan))
        return self.frame.loc[self.frame["speedup"].idxmin()]

    @property
    def best(self) -> pd.Series:
        """The row with the highest speedup. With no rows, its values are NaN."""
        return self.worst if self.frame.empty else self.frame.loc[self.frame["speedup"].idxmax()]

    def __str__(self) -> str:
        if self.frame.empty:
            return "no shape has times for both sides"
        worst = self.worst
        count = len(self.frame)
        modes = ", ".join(dict.fromkeys(self.frame["mode"]))
        where = f"{worst['problem']} {worst['shape']}"
        interval = interval_text(worst)
        left_out = f"; {len(self.missing)} more could not be compared" if self.missing else ""
        if self.emulated:
            modes += ", emulated on one card"
        if count == 1:
            return f"{self.geomean:.2f}× at {where} ({modes}; {interval}){left_out}"
        return (
            f"{self.geomean:.2f}× (geometric mean of {count} cases, {modes}{left_out}), "
            f"and at worst {worst['speedup']:.2f}× at {where} ({interval})"
        )

    __repr__ = __str__


def interval_text(row: pd.Series) -> str:
    if pd.isna(row["speedup_low"]):
        return "no interval"
    return f"{row['speedup_low']:.2f} to {row['speedup_high']:.2f}, {WORDS[row['verdict']]}"


def versus(
    entries: Sequence[Entry], ours: Sequence[str], theirs: Sequence[str], mode: Mode | None
) -> Versus:
    rows: dict[str, dict[str, object]] = {}
    missing: dict[str, None] = {}
    emulated = False
    wrong: dict[str, set[str]] = {entry.problem: set() for entry in entries}
    for entry in entries:
        wrong[entry.problem] |= {k for k, gate in entry.gates.items() if gate["status"] == "failed"}
    for entry in entries:
        if set(ours) & set(entry.variants) and set(theirs) & set(entry.variants):
            modes = [mode] if mode else HEADLINE_MODES
            found = (_pair(entry, ours, theirs, each, wrong[entry.problem]) for each in modes)
            if row := next(filter(None, found), None):
                rows[entry.title] = row
                emulated = emulated or entry.emulated
            else:
                missing[entry.title] = None
    frame = pd.DataFrame(list(rows.values()), columns=COLUMNS)
    return Versus(frame, [case for case in missing if case not in rows], emulated)


def _fastest(
    entry: Entry, names: Sequence[str], mode: Mode, wrong: Collection[str] = ()
) -> tuple[float, str] | None:
    """A variant that is suspect, or `wrong` at another shape, counts only if there is no other."""
    times = [
        (name in wrong or entry.is_suspect(name, mode), timed.median_us, name)
        for name in names
        if (timed := entry.timed(name, mode))
    ]
    return min(times)[1:] if times else None


def _pair(
    entry: Entry, ours: Sequence[str], theirs: Sequence[str], mode: Mode, wrong: Collection[str]
) -> dict[str, object] | None:
    """A rival counts wherever it is right, so that a failure of its own flatters nobody."""
    first = _fastest(entry, ours, mode, wrong)
    second = _fastest(entry, theirs, mode)
    if not (first and second and (ratio := entry.ratio(first[1], second[1], mode))):
        return None
    values = [entry.problem, entry.text, mode, first[1], second[1], first[0], second[0], *ratio]
    return dict(zip(COLUMNS, values, strict=True))
