"""Finds where a run's own kernels are behind a baseline or a peer."""

from collections.abc import Iterator

import pandas as pd

from perfkit.report import verdicts
from perfkit.runs.data import RunData
from perfkit.runs.versus import WORDS


def losses(run: RunData) -> Iterator[str]:
    """A sentence for each, first in the headline modes, and then in the others."""
    rows = run.frame[run.frame["status"] == "ok"]
    behind = rows[(rows["verdict"] == "regressed") & (rows["role"] == "kernel")]
    yield from _slower(behind[behind["headline"]], "baseline", ["problem"])
    yield from _behind_peers(run)
    yield from _slower(behind[~behind["headline"]], "baseline", [])
    yield from _without_baseline(run, rows)


def _slower(rows: pd.DataFrame, other: str, apart: list[str]) -> Iterator[str]:
    """One sentence for each pair of variants and each value of the columns in `apart`."""
    for (variant, rival, *_), own in rows.groupby(["variant", other, *apart], sort=False):
        worst = own.loc[own["speedup"].idxmin()]
        more = f" That is the worst of {len(own)} such cases." if len(own) > 1 else ""
        yield (
            f"{variant} is slower than {rival} at {worst['problem']} {worst['shape']}, "
            f"{worst['mode']}: {verdicts.ratio_text(worst)}.{more}"
        )


def _behind_peers(run: RunData) -> Iterator[str]:
    against = run.versus(run.variants("kernel", pdl=False), run.variants("peer")).frame
    best = "the best kernel without PDL" if run.variants(pdl=True) else "the best kernel"
    for row in against[against["verdict"] != "improved"].to_dict("records"):
        words = "is behind" if row["speedup_high"] < 1 else "is not clearly ahead of"
        yield (
            f"At {row['problem']} {row['shape']}, {best}, {row['variant']}, "
            f"{words} {row['other']}: {verdicts.ratio_text(row)}, {WORDS[row['verdict']]}."
        )


def _without_baseline(run: RunData, rows: pd.DataFrame) -> Iterator[str]:
    """In a mode that cannot time the baseline, the first variant with a time takes its place."""
    orphans = rows[rows["speedup"].isna() & (rows["role"] != "probe")]
    for (problem, mode), own in orphans.groupby(["problem", "mode"], sort=False):
        first, *others = own["variant"].unique()
        for name in (each for each in others if each in run.variants("kernel")):
            found = run.versus(name, first, mode).frame
            slower = found[(found["verdict"] == "regressed") & (found["problem"] == problem)]
            yield from _slower(slower, "other", [])
