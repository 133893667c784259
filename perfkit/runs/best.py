"""Each shape's fastest variant, and the one that is fastest over all shapes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from perfkit.runs.entries import Entry, by_row
from perfkit.runs.wide import key_columns
from perfkit.spec import HEADLINE_MODES


class Overall(NamedTuple):
    """A problem's best variant over all shapes, and its time over each shape's winner's."""

    variant: str
    over_best: pd.Series


def eligible(rows: pd.DataFrame) -> pd.DataFrame:
    """The timed rows that can win. A variant that is wrong or suspect at one shape wins at none."""
    pairs = pd.MultiIndex.from_frame(rows[["problem", "variant"]])
    barred = pairs.isin(pairs[(rows["status"] == "failed") | rows["suspect"]])
    return rows[~barred & (rows["status"] == "ok") & (rows["role"] != "probe")]


def contenders(rows: pd.DataFrame) -> pd.DataFrame:
    """Of each shape's eligible rows, those in the first headline mode that any of them has."""
    timed = eligible(rows)
    rank = timed["mode"].map(list(HEADLINE_MODES).index)
    return timed[rank == rank.groupby([timed["problem"], timed["shape"]]).transform("min")]


def best(wide: pd.DataFrame, entries: Sequence[Entry]) -> pd.DataFrame:
    keys, parameters = (list(each.values()) for each in key_columns(entries))
    entry_of = by_row(entries)
    winners = []
    ties = []
    for (problem, shape), own in contenders(wide).groupby(["problem", "shape"], sort=False):
        ranked = own.sort_values("median_us", kind="stable")
        first, *others = ranked["variant"]
        entry = entry_of[problem, shape, first]
        ratios = {name: entry.ratio(name, first, ranked["mode"].iloc[0]) for name in others}
        winners.append(ranked.index[0])
        ties.append([name for name, x in ratios.items() if x and x.verdict != "regressed"])
    columns = ["problem", "shape", *keys, "variant", *parameters, "mode", "median_us", "roof_share"]
    found = wide.loc[winners, columns].reset_index(drop=True)
    return found.assign(ties=pd.Series(ties, dtype=object))


def overall(rows: pd.DataFrame) -> Overall | None:
    """Of one problem's rows. It is None if no variant was timed at every shape that has a time."""
    times = contenders(rows).pivot_table("median_us", "shape", "variant", sort=False)
    ratios = times.div(times.min(axis=1), axis=0).dropna(axis=1)
    if ratios.empty:
        return None
    name = ratios.map(math.log).sum().idxmin()
    return Overall(name, ratios[name])
