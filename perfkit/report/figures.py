"""What all figures share: their look, their titles, and one colour and marker for each variant."""

import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import matplotlib.figure
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from perfkit.report import svg, verdicts
from perfkit.report.markup import Block, Highlights, number, printable
from perfkit.runs.data import RunData
from perfkit.runs.frame import Row

WIDTH_INCHES = 9
GREY = "#8a8a8a"
INK = "#333333"
# These are Okabe and Ito's colours, which colour-blind readers can tell apart, and two more.
# Each can be seen on white and on black.
COLOURS = ["#56b4e9", "#0072b2", "#009e73", "#e69f00", "#d55e00", "#cc79a7", "#8866dd", "#999933"]
MARKERS = "osD^vPX*<>"
NO_ROWS = "No row was timed."
TITLE_LETTERS = 92
LABEL_LETTERS = 44
# The page's style sheet shows this switch on narrow screens.
ENLARGE = '<label hidden><input type="checkbox"> Enlarge</label>'
Look = dict[str, Any]


class Figure(matplotlib.figure.Figure):
    """Displays itself as SVG, with a description for readers who cannot see it."""

    description = ""
    _tooltips: Sequence[svg.Tooltip] = ()

    def name_points(
        self, panel: Axes, x: Iterable[float], y: Iterable[float], texts: Iterable[str]
    ) -> None:
        """Each text shows when its point is pointed at."""
        points = zip(x, y, texts, strict=True)
        more = (svg.Tooltip(printable(text), panel.transData, [at]) for *at, text in points)  # type: ignore[list-item]
        self._tooltips = [*self._tooltips, *more]

    def name_bars(self, bars: Iterable[Rectangle], texts: Iterable[str]) -> None:
        """Each text shows when its bar is pointed at."""
        more = (
            svg.Tooltip(printable(text), bar.get_transform(), [(0, 0), (1, 1)])
            for bar, text in zip(bars, texts, strict=True)
        )
        self._tooltips = [*self._tooltips, *more]

    def name_area(self, panel: Axes, corners: Sequence[tuple[float, float]], text: str) -> None:
        """The text shows when the rectangle between two corners is pointed at."""
        self._tooltips = [*self._tooltips, svg.Tooltip(printable(text), panel.transData, corners)]

    def _repr_html_(self) -> str:
        return self.block().html

    def _repr_mimebundle_(self, **_: object) -> dict[str, object]:
        block = self.block()
        return {"text/html": block.html, **block._repr_mimebundle_()}

    def block(self) -> Block:
        """Draws the figure, as a block that has only HTML."""
        drawing = svg.draw(self, self.description, self._tooltips)
        thumbnail = re.sub(r'<g class="marks".*</svg>$', "</svg>", drawing, flags=re.S)
        return Block(
            f'<figure class="tex2jax_ignore mathjax_ignore">{ENLARGE}<div>{drawing}</div></figure>',
            highlights=Highlights(figure_alt=self.description, figure_svg=thumbnail),
        )


def literal(text: object, most: int | None = None) -> str:
    """Text that matplotlib will not read as mathematics. Past `most` letters, its middle goes."""
    text = printable(str(text))
    if most and len(text) > most:
        text = f"{text[: most // 3]}…{text[most // 3 - most + 1 :]}"
    return text.replace("$", r"\$")


def tooltips(rows: pd.DataFrame) -> list[str]:
    """What each of these rows of a run's frame says when its mark is pointed at."""

    def text(row: Row) -> str:
        facts = [f"{number(row['median_us'], ' µs')} {row['mode']}"]
        if pd.notna(row["roof_share"]):
            facts.append(verdicts.share_text(row))
        if pd.notna(row["speedup"]) and row["variant"] != row["baseline"]:
            facts.append(f"{row['speedup']:.2f}× as fast as {row['baseline']}")
        return f"{row['variant']} at {row['problem']} {row['shape']}: {', '.join(facts)}"

    return [text(row) for row in rows.to_dict("records")]


def figure(
    run: RunData, title: str, mode: str, panels: int = 1, height: float = 3.4, columns: int = 2
) -> tuple[Figure, list[Axes]]:
    """A figure whose title names the card and the mode, and its panels, each `height` inches."""
    return blank(described(run, title, mode), panels, height, columns)


def described(run: RunData, title: str, mode: str, left_out: str = "") -> str:
    heading = f"{title} · {run.card}" + (f", {mode}" if mode else "")
    return "\n".join(filter(None, [heading, left_out, verdicts.caveat(run)]))


def blank(
    description: str, panels: int = 1, height: float = 3.4, columns: int = 2
) -> tuple[Figure, list[Axes]]:
    columns = min(columns, max(panels, 1))
    rows = math.ceil(max(panels, 1) / columns)
    parts = [printable(part) for part in description.split("\n")]
    lines = [line for part in parts for line in textwrap.wrap(part, TITLE_LETTERS)]
    size = WIDTH_INCHES, rows * height + 0.4 + 0.2 * len(lines)
    made = Figure(figsize=size, layout="constrained")
    made.description = ". ".join(part.rstrip(".") for part in parts)
    heading = literal("\n".join(lines))
    made.suptitle(heading, x=0.01, ha="left", fontsize=10.5, fontweight="bold", color=INK)
    axes = [made.add_subplot(rows, columns, at + 1) for at in range(max(panels, 1))]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8.5, colors=INK)
        panel.grid(color="#e6e6e6", linewidth=0.7)
        panel.set_axisbelow(True)
    return made, axes


def empty(run: RunData, title: str, mode: str, why: str) -> Figure:
    made, (panel,) = figure(run, title, mode, height=0.3)
    panel.axis("off")
    panel.text(0, 0.5, literal(why), color=GREY)
    made.description += f": {why}"
    return made


def name_panel(panel: Axes, title: object) -> None:
    columns = panel.get_gridspec().ncols  # type: ignore[union-attr]
    panel.set_title(literal(title, TITLE_LETTERS // columns), loc="left", fontsize=9.5, color=INK)


def nth_look(at: int) -> Look:
    """Neighbours differ in colour and in marker, and the first 80 looks are all different."""
    turn, colour = divmod(at, len(COLOURS))
    return {"color": COLOURS[colour], "marker": MARKERS[(colour + turn) % len(MARKERS)]}


def styles(run: RunData) -> dict[str, Look]:
    """Each variant's colour and marker. One that is only ever a baseline is grey."""
    entries = run.whole.entries
    others = dict.fromkeys(name for entry in entries for name in list(entry.variants)[1:])
    baselines = dict.fromkeys(entry.baseline for entry in entries if entry.baseline not in others)
    found = {name: nth_look(at) | {"color": GREY} for at, name in enumerate(baselines)}
    return found | {name: nth_look(at) for at, name in enumerate(others)}


def distinct_styles(run: RunData, names: Iterable[str]) -> dict[str, Look]:
    """As `styles`, but a variant whose colour is taken gets a free one, or else another marker."""
    usual = styles(run)
    wanted = {name: usual[name] for name in names}
    free = [colour for colour in COLOURS if all(colour != x["color"] for x in wanted.values())]
    found: dict[str, Look] = {}
    for name, look in wanted.items():
        if free and any(look["color"] == each["color"] != GREY for each in found.values()):
            look = look | {"color": free.pop(0)}
        spares = map(nth_look, range(len(COLOURS) * len(MARKERS)))
        found[name] = next(each for each in [look, *spares] if each not in found.values())
    return found


def legend(made: Figure, looks: Iterable[tuple[str, Look]]) -> None:
    """Below the panels. Labels are set afterwards, as matplotlib drops any that start with `_`."""
    pairs = [(literal(label, TITLE_LETTERS), look) for label, look in looks]
    handles = [Line2D([], [], **{"linestyle": "", **look}) for _, look in pairs]
    longest = max((len(label) for label, _ in pairs), default=1)
    columns = max(min(len(pairs), 112 // (longest + 7)), 1)
    made.set_figheight(made.get_figheight() + 0.2 * math.ceil(len(pairs) / columns))
    box = made.legend(
        handles,
        ["-"] * len(pairs),
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        fontsize=9,
    )
    for text, (label, _) in zip(box.get_texts(), pairs, strict=True):
        text.set_text(label)


def variant_keys(rows: pd.DataFrame, looks: Mapping[str, Look]) -> list[tuple[str, Look]]:
    """The legend's entries for these rows. They say which are probes, and which differ in mode."""
    mixed = rows["mode"].nunique() > 1 and rows["headline"].all()
    keys = []
    for name, own in rows.groupby("variant", sort=False):
        notes = ["probe"] if "probe" in set(own["role"]) else []
        if mixed:
            notes.append(verdicts.modes_of(own))
        keys.append((f"{name} ({', '.join(notes)})" if notes else name, looks[name]))
    return keys


def log_axis(panel: Axes, which: str, suffix: str = "") -> None:
    """A logarithmic axis with plain numbers. Call it once the data are drawn."""
    axis = panel.xaxis if which == "x" else panel.yaxis
    (panel.set_xscale if which == "x" else panel.set_yscale)("log")
    panel.autoscale_view()
    low, high = axis.get_view_interval()
    spread = high / low
    if spread < 2.6:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    else:
        steps: tuple[float, ...]
        steps = (1, 1.5, 2, 3, 5, 7) if spread < 10 else (1, 2, 5) if spread < 150 else (1,)
        if which == "x" and steps == (1, 2, 5) and high >= 2000:
            steps = 1, 3  # Labels this long would touch each other.
        axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{_compact(value)}{suffix}"))
    axis.set_minor_locator(NullLocator())


def _compact(value: float) -> str:
    for size, letter in ((1e12, "T"), (1e9, "G"), (1e6, "M")):
        if value >= size:
            return f"{value / size:.6g}{letter}"
    return f"{value:,.10g}"
