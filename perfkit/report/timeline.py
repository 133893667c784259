"""The plot of each variant's launches in time, with the gaps between them."""

from typing import Any

import pandas as pd

from perfkit.profile import tables
from perfkit.report import crowding, figures
from perfkit.report.figures import LABEL_LETTERS, Figure, literal
from perfkit.report.markup import number
from perfkit.runs.data import RunData

NOT_EXPLAINED = "Nothing was explained in this run. Pass explain=True."
MAX_TIMELINES = 8
# A variant's later launches are drawn, but have no tooltip.
MAX_BARS = 400


def timeline(run: RunData) -> Figure:
    """A band for each variant, with a bar for each launch, and the gaps between them."""
    title = "Timeline of the launches"
    cases: dict[str, list[tuple[str, Any]]] = {}
    for (problem, shape, name), entry in tables.explained(run.entries).items():
        if launches := tables.launches_of(entry, name):
            cases.setdefault(f"{problem} {shape}", []).append((name, launches))
    if not cases:
        return figures.empty(run, title, "", NOT_EXPLAINED)
    several = [case for case, own in cases.items() if any(len(each) > 1 for _, each in own)]
    shown = crowding.evenly(several or list(cases), MAX_TIMELINES)
    bands = {case: cases[case][: crowding.MAX_VARIANTS] for case in shown}
    times = pd.Series(dtype=float)
    for launch in (each for own in bands.values() for _, launches in own for each in launches):
        times[launch["kernel"]] = times.get(launch["kernel"], 0) + launch["us"]
    colours = dict(zip(times.nlargest(len(figures.COLOURS)).index, figures.COLOURS, strict=False))
    is_cut = len(shown) < len(several or cases) or any(len(cases[c]) > len(bands[c]) for c in shown)
    left_out = "Shows only some of the shapes and variants." if is_cut else ""
    height = 0.8 + 0.3 * max(map(len, bands.values()))
    made, panels = figures.blank(figures.described(run, title, "", left_out), len(shown), height, 1)
    for panel, (case, own) in zip(panels, bands.items(), strict=True):
        for at, (name, launches) in enumerate(own):
            spans = [(each["start_us"], each["us"]) for each in launches]
            fills = [colours.get(each["kernel"], figures.GREY) for each in launches]
            panel.broken_barh(spans, (at - 0.35, 0.7), facecolors=fills)
            for each in launches[:MAX_BARS]:
                span = f"{number(each['us'])} µs from {number(each['start_us'])}"
                text = f"{name}: {each['kernel']}, {span}"
                corners = (each["start_us"], at - 0.35), (each["start_us"] + each["us"], at + 0.35)
                made.name_area(panel, corners, text)
        panel.set_yticks(range(len(own)), [literal(name, LABEL_LETTERS) for name, _ in own])
        panel.set(xlim=(0, None), ylim=(len(own) - 0.5, -0.5))
        panel.set_xlabel("µs", fontsize=9)
        panel.grid(axis="y", visible=False)
        figures.name_panel(panel, case)
    keys = colours | ({"others": figures.GREY} if len(times) > len(colours) else {})
    figures.legend(
        made, [(name, {"marker": "s", "color": colour}) for name, colour in keys.items()]
    )
    return made
