"""Shows a run of many configurations: the winners, and how each parameter matters."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from perfkit.report import crowding, figures, verdicts
from perfkit.report.figures import Figure, literal
from perfkit.report.markup import NOTHING, Block, bullets, number, say, table
from perfkit.runs.best import contenders, overall
from perfkit.runs.data import RunData
from perfkit.runs.entries import DROPPED, UNJUDGED, UNREACHED
from perfkit.runs.wide import key_columns

# A grid of more variants than this is shown as a tuning is.
MANY_VARIANTS = 24
MAX_REASONS = 5
MAX_PARAMETERS = 12
MAX_TICKS = 7


def is_search(run: RunData) -> bool:
    """Whether all of its sweeps are tunings, or large grids."""
    is_large = (e.sweep.get("space") or len(e.variants) > MANY_VARIANTS for e in run.entries)
    return bool(run.entries) and all(is_large) and bool(key_columns(run.entries)[1])


def winners_up_to(run: RunData) -> Callable[[int | None], Block]:
    """Each shape's winner and ties, the best over all shapes, and what became of the others.

    The ranking is done once. The function that this returns takes the most rows to list.
    """
    best = run.best()
    headlines = run.frame[run.frame["headline"]]
    speedups = headlines.set_index(["problem", "shape", "variant"]).to_dict("index")
    rows = [
        {
            "problem": row["problem"],
            "shape": row["shape"],
            "fastest": row["variant"],
            "µs": row["median_us"],
            "of roof": verdicts.percent(row["roof_share"]),
            "over the first": verdicts.ratio_text(
                speedups[row["problem"], row["shape"], row["variant"]]
            ),
            "tied with": verdicts.listed(row["ties"], 3) or NOTHING,
        }
        for row in best.to_dict("records")
    ]
    ties = best.drop_duplicates("problem").set_index("problem")["ties"].to_dict()
    problems = list(headlines.groupby("problem", sort=False))
    opening = bullets((f"{name}: {_verdict(own, ties)}" for name, own in problems), "verdict")
    closing = say(_counts(run), "note") + bullets(_reasons(headlines))
    return lambda most: opening + table(rows[:most], 1) + closing


def _verdict(rows: pd.DataFrame, ties: Mapping[str, list[str]]) -> str:
    """`ties` are those of each problem's first winner."""
    if not (won := set(contenders(rows)["shape"])):
        return "no configuration was right and could be timed."
    missing = [shape for shape in rows["shape"].unique() if shape not in won]
    told = [_overall(rows, ties, " that has a winner" if missing else "")]
    if missing:
        told.append(f"There is no winner at {verdicts.listed(missing)}.")
    if unjudged := rows[rows["reason"] == UNJUDGED]["variant"].nunique():
        told.append(f"Time ran out before the gate of {unjudged:,} that seemed as fast or faster.")
    return " ".join(told)


def _overall(rows: pd.DataFrame, ties: Mapping[str, list[str]], which: str) -> str:
    if (found := overall(rows)) is None:
        return f"no one configuration was timed at every shape{which}."
    if len(found.over_best) == 1:
        count = len(ties[rows["problem"].iloc[0]])
        tied = f", in a tie with {count} more" if count else ""
        where = f" at {found.over_best.index[0]}" if which else ""
        return f"{found.variant} is fastest{where}{tied}."
    loss = found.over_best - 1
    if loss.max() == 0:
        return f"{found.variant} is fastest at every shape{which}."
    shapes = f"{len(loss)} shapes" if which else "all shapes"
    return (
        f"{found.variant} is best over {shapes}. It takes {loss.mean():.1%} longer than each "
        f"shape's winner on average, and {loss.max():.1%} at {loss.idxmax()}."
    )


def _counts(run: RunData) -> str:
    # Sweeps of one function at several shapes share their space.
    sizes: dict[tuple[str, str], int] = {}
    for entry in run.entries:
        key = entry.problem, entry.baseline.partition("(")[0]
        sizes[key] = max(sizes.get(key, 0), entry.sweep.get("space") or len(entry.variants))
    rows = run.frame[run.frame["headline"]]
    tried = rows[rows["reason"] != UNREACHED].groupby(["problem", "variant"]).ngroups
    timed = contenders(rows).groupby(["problem", "variant"]).ngroups
    space = max(sum(sizes.values()), rows.groupby(["problem", "variant"]).ngroups)
    first = verdicts.listed(list(dict.fromkeys(entry.baseline for entry in run.entries)), 2)
    return (
        f"Of {space:,} configurations, {tried:,} were tried, and {timed:,} passed the gate and "
        f"were timed in full. The first is {first}."
    )


def _reasons(rows: pd.DataFrame) -> list[str]:
    untimed = rows[(rows["status"] != "ok") & (rows["reason"] != DROPPED)]
    # Reasons that differ only in their numbers are told once.
    kinds = untimed.groupby(["status", untimed["reason"].str.replace(r"[\d,.]+", "", regex=True)])
    groups = sorted((own for _, own in kinds), key=lambda own: (own["status"].iloc[0], -len(own)))
    told = []
    for own in groups[:MAX_REASONS]:
        first = own.iloc[0]
        others = own["variant"].nunique() - 1
        more = f" The like holds for {others:,} more." if others else ""
        words = "failed" if first["status"] == "failed" else "was skipped"
        told.append(f"{first['variant']} {words} at {first['shape']}: {first['reason']}.{more}")
    if len(groups) > MAX_REASONS:
        told.append(f"run.frame has {len(groups) - MAX_REASONS} further reasons.")
    return told


def _rough_times(run: RunData) -> pd.DataFrame:
    """The headline rows of `wide`, where `rough_us` is the screening's time if there is one."""
    rows = run.wide().query("headline")
    screened = {(e.problem, e.text, k): us for e in run.entries for k, us in e.screening.items()}
    keys = zip(rows["problem"], rows["shape"], rows["variant"], strict=True)
    rough = pd.Series([screened.get(key, np.nan) for key in keys], rows.index, float)
    failed = (rows["status"] == "failed").groupby([rows["problem"], rows["variant"]])
    rows = rows.assign(rough_us=rough.fillna(rows["median_us"]))
    return rows[~failed.transform("any")].dropna(subset=["rough_us"])


def parameters(run: RunData) -> Figure:
    """A panel for each parameter: the best time that each of its values allows, at each shape."""
    title = "What each parameter's value costs, with the others at their best"
    rows = _rough_times(run)
    names = list(key_columns(run.entries)[1].values())
    for name in (each for each in names if rows[each].dtype == object):
        rows[name] = [str(each) if each is None else each for each in rows[name]]
    names = [name for name in names if rows[name].nunique() > 1]
    if not names:
        return figures.empty(run, title, "", "No parameter was timed at two values.")
    several = rows["problem"].nunique() > 1
    rows["case"] = rows["problem"] + " " + rows["shape"] if several else rows["shape"]
    rows["over"] = rows["rough_us"] / rows.groupby("case")["rough_us"].transform("min")
    cases = crowding.evenly(rows["case"].unique(), len(figures.COLOURS))
    notes = []
    if len(cases) < (count := rows["case"].nunique()):
        notes.append(f"Shows {len(cases)} of {count} shapes.")
    if any(entry.screening for entry in run.entries):
        notes.append("The times are the screening's, so most were never checked by the gate.")
    names = names[:MAX_PARAMETERS]
    description = figures.described(run, title, verdicts.modes_of(rows), " ".join(notes))
    made, panels = figures.blank(description, len(names), 2.2, 2 if len(names) in (2, 4) else 3)
    looks = {case: figures.nth_look(at + 1) for at, case in enumerate(cases)}
    for panel, name in zip(panels, names, strict=True):
        values = list(rows[name].dropna().unique())
        if pd.api.types.is_numeric_dtype(rows[name]):
            values.sort()
        for case in cases:
            own = rows[rows["case"] == case].dropna(subset=[name])
            fastest = own.sort_values("over", kind="stable").drop_duplicates(name)
            fastest = fastest.assign(x=[values.index(each) for each in fastest[name]]).sort_values(
                "x"
            )
            panel.plot(fastest["x"], fastest["over"], markersize=4.5, linewidth=1.2, **looks[case])
            texts = fastest["variant"] + f" at {case}: " + fastest["rough_us"].map(number) + " µs"
            made.name_points(panel, fastest["x"], fastest["over"], texts)
        places = crowding.evenly(range(len(values)), MAX_TICKS)
        panel.set_xticks(places, [literal(values[at], 10) for at in places])
        panel.set_xlabel(literal(name), fontsize=9)
        panel.update_datalim([(0, 1), (0, 1.1)])
        figures.log_axis(panel, "y", "×")
    made.supylabel("time over the best", fontsize=9)
    figures.legend(made, looks.items())
    return made
