"""The roofline plot: each row's rate of operations against its operations per byte."""

import math
from collections.abc import Collection, Mapping

import pandas as pd
from matplotlib.axes import Axes

from perfkit.report import crowding, figures, verdicts
from perfkit.report.figures import INK, LABEL_LETTERS, Figure, Look, literal
from perfkit.report.markup import number
from perfkit.runs.data import RunData
from perfkit.runs.entries import DRAM_ROOFS

TITLE = "Roofline"
ROOF_TITLES = {"dram_read": "DRAM read", "dram_copy": "DRAM copy", "l2": "L2", "fp32": "FP32"}
ROOF_TITLES |= {"int8": "int8 tensor cores", "bf16": "bfloat16 tensor cores"}
ROOF_TITLES |= {"fp8": "fp8 tensor cores", "tf32": "TF32 tensor cores", "fp64": "FP64"}
DASHES = ["-", ":", "--", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 4)), (0, (1, 4)), (0, (3, 5))]
# Past this many marks in a panel, each variant gets a panel of its own.
CROWD = 24
MAX_PANELS = 12
MAX_SHAPES = 60
MAX_LABELS = 4
# A panel reaches out to the ridge if that is no further than this factor from a mark.
RIDGE_REACH = 8
# It also reaches this factor past the last mark, to leave room for labels.
LABEL_ROOM = 8


def bandwidths(run: RunData, rows: pd.DataFrame) -> dict[str, float]:
    """The higher DRAM roof, and the cache's if any of these rows could be served from it."""
    roofs = run.roofs["value"]
    drams = roofs.reindex(DRAM_ROOFS).dropna()
    names = [drams.idxmax()] if len(drams) else []
    cache_bytes = run.card_record["cache_bytes"] if run.card_record else 0
    if "l2" in roofs and ((rows["mode"] != "cold") & (rows["bytes"] <= cache_bytes)).any():
        names.append("l2")
    return {name: roofs[name] for name in names}


def roof_title(run: RunData, name: str) -> str:
    on_cpu = bool(run.card_record and run.card_record["kind"] == "cpu")
    return "cache" if name == "l2" and on_cpu else ROOF_TITLES.get(name, name)


def roofline(run: RunData, timed: pd.DataFrame, labelled: Collection[str] | None) -> Figure:
    """`labelled` names variants or shapes. By default, the verdict's rows are labelled."""
    rows = timed[(timed["flops"] > 0) & (timed["bytes"] > 0)]
    if rows.empty:
        no_flops = "The problem gives no flops, and they are never guessed."
        why = figures.NO_ROWS if timed.empty else no_flops
        return figures.empty(run, TITLE, verdicts.modes_of(timed), why)
    rows, left_out = crowding.thinned(rows, MAX_SHAPES)
    rows = rows.assign(intensity=rows["flops"] / rows["bytes"], label=_is_labelled(rows, labelled))
    groups = _panels(rows)
    columns = 3 if len(groups) in (3, 5, 6) or len(groups) > 8 else 2
    description = figures.described(run, TITLE, verdicts.modes_of(rows), left_out)
    made, panels = figures.blank(description, len(groups), 3.4 if len(groups) < 3 else 2.3, columns)
    looks = figures.distinct_styles(run, rows["variant"].unique())
    rates = bandwidths(run, rows) | _peaks(run, rows)
    lines = {
        name: {"color": INK, "linewidth": 1.2, "linestyle": dashes}
        for name, dashes in zip(rates, DASHES, strict=False)
    }
    drawn: set[str] = set()
    for panel, (title, part) in zip(panels, groups.items(), strict=True):
        for name, own in part.groupby("variant", sort=False):
            panel.plot(own["intensity"], own["gflop_s"], "o", ms=5, alpha=0.85)[0].set(
                **looks[name]
            )
        made.name_points(panel, part["intensity"], part["gflop_s"], figures.tooltips(part))
        drawn |= _draw_roofs(run, panel, rows[rows["problem"] == part["problem"].iloc[0]], lines)
        _label(panel, part[part["label"]].head(MAX_LABELS))
        figures.name_panel(panel, title)
        panel.set_xlabel("operations per byte", fontsize=8.5)
    made.supylabel("GFLOP/s", fontsize=9)
    keys = []
    for name, rate in rates.items():
        label = f"{roof_title(run, name)} roof, {number(rate)} {run.roofs['unit'][name]}"
        keys.append((label if name in drawn else f"{label} (far above)", lines[name]))
    figures.legend(made, [*figures.variant_keys(rows, looks), *keys])
    return made


def _is_labelled(rows: pd.DataFrame, labelled: Collection[str] | None) -> pd.Series:
    if labelled is None:
        spoken_of = (verdicts.rated_row(own) for _, own in rows.groupby("problem"))
        return rows.index.isin([row.name for row in spoken_of if row is not None])
    chosen = pd.Series(True, rows.index)
    for column in ("variant", "shape"):
        if (named := rows[column].isin(labelled)).any():
            chosen &= named
    return chosen & (rows["variant"].isin(labelled) | rows["shape"].isin(labelled))


def _panels(rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """A panel for each problem, or where marks would pile up, for each of its variants."""
    by_problem = rows.groupby("problem", sort=False)
    by_variant = rows.groupby(["problem", "variant"], sort=False)
    if by_problem.size().max() > CROWD and by_variant.ngroups <= MAX_PANELS:
        return {f"{problem}: {variant}": own for (problem, variant), own in by_variant}
    return {str(problem): own for problem, own in by_problem}


def _peaks(run: RunData, rows: pd.DataFrame) -> dict[str, float]:
    drawn = set(zip(rows["problem"], rows["variant"], strict=True))
    units = (
        entry.unit(name)
        for entry in run.entries
        for name in entry.variants
        if (entry.problem, name) in drawn
    )
    return {unit: run.roofs["value"][unit] for unit in units if unit in run.roofs.index}


def _draw_roofs(
    run: RunData, panel: Axes, rows: pd.DataFrame, lines: Mapping[str, Look]
) -> set[str]:
    """Returns the roofs that it drew. The axes fit the marks, so a distant roof lies outside."""
    drawn = set()
    slopes = bandwidths(run, rows)
    peaks = _peaks(run, rows)
    low, high = rows["intensity"].min(), rows["intensity"].max()
    ridges = [peak / rate for peak in peaks.values() for rate in slopes.values()]
    near = [ridge for ridge in ridges if low / RIDGE_REACH < ridge < high * RIDGE_REACH]
    last = max([high, *near]) * 2
    left, right = min([low, *near]) / 1.5, max(last, high * LABEL_ROOM)
    highest = max(peaks.values(), default=math.inf)
    steepest = max(slopes.values(), default=math.inf)
    for name, rate in slopes.items():
        if (end := min(highest / rate, right)) > left:
            panel.plot([left, end], [rate * left, rate * end], **lines[name])
            drawn.add(name)
    for name, peak in peaks.items():
        if (start := max(peak / steepest, left)) < right:
            panel.plot([start, right], [peak, peak], **lines[name])
            drawn.add(name)
    top = max(filter(math.isfinite, [min(highest, steepest * last), rows["gflop_s"].max()]))
    bottom = min(rows["gflop_s"].min(), top)
    panel.set(xlim=(left, right), ylim=(bottom / 1.6, top * 1.3))
    figures.log_axis(panel, "x")
    figures.log_axis(panel, "y")
    return drawn


def _label(panel: Axes, rows: pd.DataFrame) -> None:
    """The labels are stacked in the lower right corner, each with a line to its mark."""
    letters = 2 * LABEL_LETTERS // panel.get_gridspec().ncols  # type: ignore[union-attr]
    for at, row in enumerate(rows.sort_values("gflop_s").to_dict("records")):
        share = f", {verdicts.percent(row['roof_share'])} of its roof"
        panel.annotate(
            f"{literal(row['variant'] + share, letters)}\n{literal(row['shape'], letters)}",
            (row["intensity"], row["gflop_s"]),
            (0.99, 0.03 + 0.2 * at),
            textcoords="axes fraction",
            ha="right",
            va="bottom",
            fontsize=7.5,
            color=INK,
            arrowprops={"arrowstyle": "-", "color": figures.GREY, "linewidth": 0.7, "shrinkB": 4},
        ).set_in_layout(False)
