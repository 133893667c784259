"""What all figures share: their look, their titles, and one colour for each variant."""

import base64
import html
import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Iterable
from typing import Any

import matplotlib.figure
import matplotlib.ticker
from matplotlib.axes import Axes
from matplotlib.font_manager import findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from perfkit.report import verdicts
from perfkit.report.markup import Block, Highlights, printable
from perfkit.runs.data import RunData

WIDTH_INCHES = 9
DPI = 120
GREY = "#8a8a8a"
INK = "#333333"
# These are Okabe and Ito's colours and then Tol's, which colour-blind readers can tell apart.
COLOURS = ["#56b4e9", "#0072b2", "#009e73", "#e69f00", "#d55e00", "#cc79a7", "#332288", "#999933"]
MARKERS = "osD^vP"
NO_ROWS = "No row was timed."


class Figure(matplotlib.figure.Figure):
    """Displays itself, with a description for readers who cannot see it."""

    description = ""

    def _repr_html_(self) -> str:
        return self.block().html

    def _repr_mimebundle_(self, **_: object) -> dict[str, object]:
        block = self.block()
        return {"text/html": block.html, **block._repr_mimebundle_()}

    def block(self) -> Block:
        """Draws the figure, as a block that has only HTML."""
        image = io.BytesIO()
        drawable = get_font(findfont("sans")).get_charmap()
        letters = {ord(letter) for text in self.findobj(Text) for letter in text.get_text()}
        if letters - {ord("\n")} <= drawable.keys():
            kind = "png"
            self.savefig(image, format="png", dpi=DPI, metadata={"Software": None})
        else:  # The font lacks a letter, such as a Chinese one, so the browser must draw the text.
            kind = "svg+xml"
            as_text = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "perfkit"})
            with as_text, warnings.catch_warnings(action="ignore"):
                self.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
        encoded = base64.b64encode(image.getvalue()).decode()
        attributes = (
            f'alt="{html.escape(self.description)}" src="data:image/{kind};base64,{encoded}"'
        )
        highlights = Highlights(figure_alt=self.description, figure_png=encoded)
        tag = f'<img style="max-width:100%" {attributes}>'
        return Block(tag, highlights=highlights if kind == "png" else {})


def literal(text: str) -> str:
    """Text that matplotlib will not read as mathematics."""
    return printable(str(text)).replace("$", r"\$")


def figure(
    run: RunData, title: str, mode: str, panels: int = 1, height: float = 3.4, columns: int = 2
) -> tuple[Figure, list[Axes]]:
    """A figure whose title names the card and the mode, and its panels, each `height` inches."""
    description = f"{title} · {run.card}" + (f", {mode}" if mode else "")
    return blank(
        ". ".join(filter(None, [description, verdicts.caveat(run)])), panels, height, columns
    )


def blank(
    description: str, panels: int = 1, height: float = 3.4, columns: int = 2
) -> tuple[Figure, list[Axes]]:
    columns = min(columns, max(panels, 1))
    rows = math.ceil(max(panels, 1) / columns)
    made = Figure(figsize=(WIDTH_INCHES, rows * height + 0.9), layout="constrained")
    made.description = printable(description)
    heading = "\n".join(textwrap.wrap(made.description, 92))
    made.suptitle(literal(heading), x=0.01, ha="left", fontsize=11, fontweight="bold", color=INK)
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
    panel.text(0, 0.5, why, color=GREY)
    made.description += f": {why}"
    return made


def styles(run: RunData) -> dict[str, dict[str, Any]]:
    """Each variant's colour and marker. One that is only ever a baseline is grey."""
    entries = run.whole.entries
    others = dict.fromkeys(name for entry in entries for name in list(entry.variants)[1:])
    found = {entry.baseline: {"color": GREY, "marker": "o"} for entry in entries}
    looks = itertools.cycle(itertools.product(MARKERS, COLOURS))
    return found | {
        name: dict(zip(("marker", "color"), next(looks), strict=True)) for name in others
    }


def legend(made: Figure, looks: Iterable[tuple[str, dict[str, Any]]]) -> None:
    """Below the panels. Labels are set afterwards, as matplotlib drops any that start with `_`."""
    pairs = list(looks)
    handles = [Line2D([], [], **{"linestyle": "", **look}) for _, look in pairs]
    longest = max((len(label) for label, _ in pairs), default=1)
    columns = max(min(len(pairs), 115 // (longest + 6)), 1)
    box = made.legend(
        handles,
        ["-"] * len(pairs),
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        fontsize=9,
    )
    for text, (label, _) in zip(box.get_texts(), pairs, strict=True):
        text.set_text(literal(label))


def log_axis(panel: Axes, which: str, suffix: str = "") -> None:
    """A logarithmic axis with plain numbers. Call it once the data are drawn."""
    axis = panel.xaxis if which == "x" else panel.yaxis
    (panel.set_xscale if which == "x" else panel.set_yscale)("log")
    panel.autoscale_view()
    low, high = axis.get_view_interval()
    spread = high / low
    if spread < 2.2:
        axis.set_major_locator(matplotlib.ticker.MaxNLocator(5))
    else:
        steps = (1, 1.5, 2, 3, 5, 7) if spread < 12 else (1, 2, 5) if spread < 400 else (1,)
        axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}{suffix}"))
    axis.set_minor_formatter(NullFormatter())
