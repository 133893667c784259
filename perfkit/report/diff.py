"""What `perfkit diff` shows: the answer, the changed rows by kind, and a plot."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from perfkit import stats
from perfkit.report import figures, verdicts, warnings
from perfkit.report.figures import COLOURS, GREY, Figure, literal
from perfkit.report.markup import NOTHING, Block, bullets, heading, number, say, table
from perfkit.runs import diff
from perfkit.runs.diff import COLUMNS, KINDS, Pair
from perfkit.spec import GPU_MODES

TITLES = {"regressed": "Regressions", "improved": "Improvements"}
# The rows of this kind that have times are counted apart.
WORDS = {"unchanged": "still without a time"}
MAX_PLOTTED = 20


class Diff:
    """What changed in some pairs of runs. `frame` has every row, the largest changes first."""

    def __init__(self, pairs: Sequence[Pair], drift: float | None = None) -> None:
        self.pairs = pairs
        found = [row for pair in pairs for row in diff.rows(pair, drift)]
        found.sort(key=lambda row: (KINDS.index(row["change"]), -_distance(row)))
        self.frame = pd.DataFrame(found, columns=COLUMNS)
        self._both = [(p.old, p.new) for p in pairs if p.old is not None and p.new is not None]

    @property
    def alarming(self) -> bool:
        return bool(self.frame["change"].isin(diff.ALARMS).any())

    def answer(self) -> Block:
        counts = self.frame["change"].value_counts(sort=False).to_dict()
        timed = self.frame.dropna(subset=["ratio"])
        within = timed[timed["change"] == "unchanged"]
        counts["unchanged"] = counts.get("unchanged", 0) - len(within)
        parts = [f"{counts[kind]:,} {WORDS.get(kind, kind)}" for kind in KINDS if counts.get(kind)]
        if len(within):
            parts.append(f"{len(within):,} within drift")
        on_card = timed[timed["mode"].isin(GPU_MODES)]  # The host's clock would drown these.
        mean = stats.geometric_mean((on_card if len(on_card) else timed)["ratio"].tolist())
        text = f"Of {len(self.frame):,} rows: {', '.join(parts) or 'none'}."
        if len(timed):
            clock = "GPU" if len(on_card) else "host"
            text += (
                f" The new times are {mean:.3f}× the old (geometric mean, on the {clock}'s clock)."
            )
        else:
            text += " No row has a time in both runs."
        if len(within):
            text += (
                " Within drift, two runs cannot tell whether a row has changed: that hides a loss "
                f"of up to {number(100 * within['allowed'].median(), '%')} in the typical row. "
                "To find a smaller one, time both versions in one run, with pk.from_git."
            )
        cards = {f"{old.card} to {new.card}": 0 for old, new in self._both if old.card != new.card}
        if cards:
            text += f" This compares cards, {', '.join(cards)}, so nothing there is a regression."
        return say(text, "answer")

    def warnings(self) -> Block:
        found = Block()
        for study, *runs in self.pairs:
            for side, run in zip(("old", "new"), runs, strict=True):
                for text in warnings.doubts(run) if run is not None else ():
                    found += say(f"in the {side} run of {study}, {text}", "warning")
            for text in dict.fromkeys(verdicts.caveat(run) for run in runs if run):
                found += say(f"{study}: {text}", "note") if text else Block()
        return found

    def environment(self) -> Block:
        rows: dict[tuple[str, ...], None] = {}
        for old, new in ([diff.facts(run) for run in runs] for runs in self._both):
            for name in (name for name in old | new if old.get(name) != new.get(name)):
                rows[name, old.get(name, NOTHING), new.get(name, NOTHING)] = None
        if not rows:
            return say("The card, driver and versions are the same.") if self._both else Block()
        return heading("What else differs") + table(
            pd.DataFrame(list(rows), columns=["what", "old", "new"])
        )

    def listed(self, most: int | None = None) -> Block:
        """A table for each kind of change, with at most `most` rows."""
        found = Block()
        several = len(self.pairs) > 1
        lone = {p.study: "new" if p.old is None else "missing" for p in self.pairs if None in p[1:]}
        for kind, every in self.frame[self.frame["change"] != "unchanged"].groupby(
            "change", sort=False
        ):
            whole = every["study"].map(lone) == kind
            rows = every[~whole]
            reasons = every["reason"].any()
            found += heading(f"{TITLES.get(kind, kind.capitalize())} ({len(every):,})")
            found += bullets(f"the whole run {study}" for study in every[whole]["study"].unique())
            found += table(_shown(row, several, reasons) for row in rows[:most].to_dict("records"))
            if left := len(rows) - len(rows[:most]):
                found += say(f"And {left:,} more, which --format csv lists.", "note")
        return found

    def details(self, most: int | None = None) -> Block:
        return self.listed(most) + self.environment() + self.warnings()

    def summary(self, most: int | None = None) -> Block:
        return self.answer() + self.details(most)

    def plot(self) -> Figure:
        timed = self.frame.dropna(subset=["ratio"])
        farthest = sorted(timed.to_dict("records"), key=_distance, reverse=True)[:MAX_PLOTTED]
        rows = pd.DataFrame(farthest, columns=COLUMNS).sort_values("ratio")
        cards = ", ".join(dict.fromkeys(run.card for runs in self._both for run in runs))
        title = f"New time over old: the {len(rows)} of {len(timed):,} rows that stand out most"
        made, (panel,) = figures.blank(f"{title} · {cards}", height=0.7 + 0.2 * len(rows))
        colours = dict(zip(KINDS, [COLOURS[4], COLOURS[1]] * 2, strict=False))
        for at, row in enumerate(rows.itertuples()):
            panel.fill_betweenx(
                [at - 0.4, at + 0.4], 1 / (1 + row.allowed), 1 + row.allowed, color="#e6e6e6"
            )
            spans = [[row.ratio - row.ratio_low], [row.ratio_high - row.ratio]]
            panel.errorbar(row.ratio, at, xerr=spans, fmt="o", color=colours.get(row.change, GREY))
        tooltips = (
            f"{r.variant} at {r.problem} {r.shape}: {number(r.old_us)} to {number(r.new_us)} µs"
            for r in rows.itertuples()
        )
        made.name_points(panel, rows["ratio"], range(len(rows)), tooltips)
        labels = [
            f"{r.variant}, {r.problem} {r.shape}"[:60] + f", {r.mode}" for r in rows.itertuples()
        ]
        panel.set_yticks(range(len(rows)), map(literal, labels))
        panel.axvline(1, color=GREY, linewidth=1)
        panel.update_datalim([(0.9, 0), (1.1, 0)])
        figures.log_axis(panel, "x", "×")
        panel.set_xlabel("left is faster; grey is the drift allowed", fontsize=9)
        return made


def _distance(row: dict[str, Any]) -> float:
    """How far it moved, in allowances."""
    return (
        0
        if pd.isna(row["ratio"])
        else abs(math.log(row["ratio"])) / math.log1p(row["allowed"] + 1e-6)
    )


def _shown(row: dict[str, Any], several: bool, reasons: bool) -> dict[str, Any]:
    study = f"{row['study']}: " if several else ""
    case = f"{study}{row['problem']} {row['shape']}, {row['mode']}"
    shown = {
        "case": case,
        "variant": row["variant"],
        "old µs": row["old_us"],
        "new µs": row["new_us"],
    }
    if not pd.isna(row["ratio"]):
        shown["new / old"] = f"{row['ratio']:.2f}× ({row['ratio_low']:.2f}–{row['ratio_high']:.2f})"
        shown |= {"drift allowed": number(100 * row["allowed"], "%"), "code": row["code"]}
    return shown | ({"why": row["reason"]} if reasons else {})
