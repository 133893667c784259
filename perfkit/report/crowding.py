"""Chooses what a figure shows when a run has too much for it, and says what it leaves out."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import pandas as pd

MAX_PROBLEMS = 12
MAX_VARIANTS = 16
MAX_SHAPES = 24
# A panel with a line for each variant at each shape has room for this many lines.
MAX_LINES = 150
T = TypeVar("T")


def evenly(items: Sequence[T], most: int) -> list[T]:
    """At most `most` of them, evenly spaced, with the first and the last."""
    places = np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    return [items[at] for at in places]


def thinned(
    rows: pd.DataFrame, most_shapes: int | None = None, most_variants: int = MAX_VARIANTS
) -> tuple[pd.DataFrame, str]:
    """Those of a frame's rows that fit, and a sentence about the rest, if there are any.

    Without `most_shapes`, as many shapes stay as leave room for a line for each variant.
    """
    notes = []
    problems = rows["problem"].unique()
    if len(problems) > MAX_PROBLEMS:
        rows = rows[rows["problem"].isin(problems[:MAX_PROBLEMS])]
        notes.append(f"the first {MAX_PROBLEMS} of {len(problems)} problems")
    if (count := rows["variant"].nunique()) > most_variants:
        rows = rows[rows["variant"].isin(_chosen_variants(rows, most_variants))]
        notes.append(f"{most_variants} of {count} variants (the fastest, and the slowest one)")
    kept = []
    for _, own in rows.groupby("problem", sort=False):
        room = most_shapes or min(MAX_SHAPES, MAX_LINES // (own["variant"].nunique() + 1))
        kept += list(own.index[own["shape"].isin(_chosen_shapes(own, room))])
    if len(kept) < len(rows):
        before, after = (
            each.groupby(["problem", "shape"]).ngroups for each in (rows, rows.loc[kept])
        )
        notes.append(f"{after} of {before} shapes (evenly spaced, with the best and the worst)")
    return rows[rows.index.isin(kept)], f"Shows {' and '.join(notes)}." if notes else ""


def _chosen_variants(rows: pd.DataFrame, most: int) -> list[str]:
    """The baseline, the slowest and the fastest, by their times over each shape's best."""
    best = rows.groupby(["problem", "shape", "mode"])["median_us"].transform("min")
    slowness = np.log(rows["median_us"] / best).groupby(rows["variant"]).mean()
    ranked = list(slowness.sort_values(kind="stable").index)
    baselines = rows[rows["variant"] == rows["baseline"]]["variant"].unique()[:1]
    return list(dict.fromkeys([*baselines, ranked[-1], *ranked]))[:most]


def _chosen_shapes(rows: pd.DataFrame, most: int) -> list[str]:
    shapes = list(rows["shape"].unique())
    if len(shapes) <= most:
        return shapes
    ordered = rows.sort_values(["speedup", "median_us"], kind="stable", na_position="first")
    extremes = list(dict.fromkeys(ordered["shape"].iloc[[0, -1]]))
    others = [shape for shape in shapes if shape not in extremes]
    return [*extremes, *evenly(others, max(most - len(extremes), 0))][:most]
