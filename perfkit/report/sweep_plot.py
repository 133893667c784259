"""The plot of a time or a rate against a swept shape key or grid parameter."""

import pandas as pd

from perfkit.errors import unknown
from perfkit.report import crowding, figures, verdicts
from perfkit.report.figures import Figure, literal
from perfkit.runs.data import RunData
from perfkit.runs.frame import NUMBERS
from perfkit.runs.wide import key_columns

AXIS_TITLES = {"median_us": "µs", "gb_s": "GB/s", "gflop_s": "GFLOP/s"}
AXIS_TITLES |= {"roof_share": "share of the roof"}
TITLES = {"median_us": "Time", "gb_s": "Throughput", "gflop_s": "Throughput"}
SIZES = ("bytes", "flops")
MAX_PANELS = 12
MAX_POINTS = 300
# An axis is logarithmic if its largest value is this many times its smallest.
LOG_SPREAD = 8


def sweep(run: RunData, rows: pd.DataFrame, key: str, column: str) -> Figure:
    """`rows` are timed rows of `run.wide()`."""
    shape_keys, parameters = (list(each.values()) for each in key_columns(run.entries))
    if key not in (known := [*shape_keys, *parameters, *SIZES]):
        raise unknown("shape key or grid parameter", key, known)
    if column not in NUMBERS:
        raise unknown("column", column, NUMBERS)
    title = f"{TITLES.get(column, column)} against {key}"
    rows = rows.dropna(subset=[key, column])
    if rows.empty:
        return figures.empty(run, title, "", figures.NO_ROWS)
    if key in parameters:  # A line then joins the variants that differ only in this parameter.
        rows = rows.assign(line=_families(rows, [each for each in parameters if each != key]))
        lines = list(rows.groupby("line", sort=False)["median_us"].min().sort_values().index)
        shown = lines[: crowding.MAX_VARIANTS]
        notes = [f"Shows the {len(shown)} fastest of {len(lines)} lines."] if shown != lines else []
        rows = rows[rows["line"].isin(shown)]
        looks = {name: figures.nth_look(at) for at, name in enumerate(rows["line"].unique())}
        keys = list(looks.items())
    else:
        rows, left_out = crowding.thinned(rows, MAX_POINTS)
        rows = rows.assign(line=rows["variant"])
        notes = [left_out]
        looks = figures.distinct_styles(run, rows["line"].unique())
        keys = figures.variant_keys(rows, looks)
    if any(entry.screening for entry in run.entries):
        notes.append("Shows only a tuning's finalists; plot.parameters() has the others.")
    groups = _panels(rows, key, [] if key in SIZES else shape_keys)
    if len(groups) > MAX_PANELS:
        notes.append(f"Shows {MAX_PANELS} of {len(groups)} panels, evenly spaced.")
        groups = crowding.evenly(groups, MAX_PANELS)
    description = figures.described(run, title, verdicts.modes_of(rows), " ".join(notes).strip())
    made, panels = figures.blank(description, len(groups), 3.2 if len(groups) == 1 else 2.5)
    for panel, (name, part) in zip(panels, groups, strict=True):
        numeric = pd.api.types.is_numeric_dtype(part[key])
        places, texts = pd.factorize(part[key].astype(str))
        part = part.assign(x=part[key].astype(float) if numeric else places)
        for line, own in part.sort_values("x", kind="stable").groupby("line", sort=False):
            panel.plot(own["x"], own[column], markersize=4.5, linewidth=1.2, **looks[line])
        made.name_points(panel, part["x"], part[column], figures.tooltips(part))
        for axis, values in (("x", part["x"]), ("y", part[column])):
            is_wide = values.min() > 0 and values.max() >= LOG_SPREAD * values.min()
            if is_wide and (axis == "x" or column == "median_us"):
                figures.log_axis(panel, axis)
            elif axis == "y":
                panel.set_ylim(0, 1.08 * values.max() or 1)
        if not numeric:
            shown_at = crowding.evenly(range(len(texts)), 8)
            panel.set_xticks(shown_at, [literal(texts[at], 12) for at in shown_at])
        figures.name_panel(panel, name)
        panel.set_xlabel(literal(key), fontsize=9)
        panel.set_ylabel(AXIS_TITLES.get(column, column), fontsize=9)
    figures.legend(made, keys)
    return made


def _families(rows: pd.DataFrame, others: list[str]) -> list[str]:
    def family(row: dict[str, object]) -> str:
        fixed = ", ".join(f"{name}={row[name]}" for name in others if pd.notna(row[name]))
        return str(row["variant"]).partition("(")[0] + (f"({fixed})" if fixed else "")

    return [family(row) for row in rows.to_dict("records")]


def _panels(rows: pd.DataFrame, key: str, shape_keys: list[str]) -> list[tuple[str, pd.DataFrame]]:
    """A panel for each problem and each value of the other keys, unless those follow from `key`."""
    found = []
    for problem, own in rows.groupby("problem", sort=False):
        texts = own[shape_keys].astype(str)
        along = own[key].astype(str)
        free = [name for name in shape_keys if (texts[name].groupby(along).nunique() > 1).any()]
        labels = [" ".join(f"{k}={row[k]}" for k in free) for _, row in texts.iterrows()]
        parts = own.groupby(pd.Series(labels, own.index), sort=False)
        found += [(f"{problem} {label}".strip(), part) for label, part in parts]
    return found
