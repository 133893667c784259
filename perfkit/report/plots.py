"""`run.plot`: the figures that every study has."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from perfkit.errors import require, unknown
from perfkit.report import crowding, figures, roofline, sweep_plot, timeline, tuning
from perfkit.report.figures import GREY, INK, LABEL_LETTERS, NO_ROWS, Figure, Look, literal
from perfkit.report.markup import number
from perfkit.report.verdicts import modes_of
from perfkit.runs.data import Names, RunData, as_list
from perfkit.runs.frame import KEY
from perfkit.runs.versus import Versus
from perfkit.spec import Mode

# It gets a panel, one variant's rows, their heights in it, their look, and the height of a line.
Draw = Callable[[Figure, Axes, pd.DataFrame, np.ndarray, Look, float], None]
MAX_COMPARED = 40
MAX_MODE_PANELS = 8
NAMED_OUTLIERS = 10


class Plots:
    """Each method gives a matplotlib figure. Without a `mode`, rows use their headline mode."""

    def __init__(self, run: RunData) -> None:
        self._run = run

    def _rows(self, mode: Mode | None, problem: Names | None, wide: bool = False) -> pd.DataFrame:
        self._run.check_mode(mode)
        frame = self._run.wide() if wide else self._run.frame
        chosen = frame["mode"] == mode if mode else frame["headline"]
        chosen = chosen & frame["problem"].isin(self._run.checked_names("problem", problem))
        return frame[chosen & (frame["status"] == "ok")]

    def _by_shape(
        self,
        title: str,
        rows: pd.DataFrame,
        draw: Draw,
        finish: Callable[[Axes, pd.DataFrame], None],
    ) -> Figure:
        """A panel for each problem, a band in it for each shape, and a line in that per variant."""
        if rows.empty:
            return figures.empty(self._run, title, "", NO_ROWS)
        rows, left_out = crowding.thinned(rows)
        looks = figures.distinct_styles(self._run, rows["variant"].unique())
        problems = list(rows.groupby("problem", sort=False))
        labels = {shape: _wrapped(shape) for shape in rows["shape"].unique()}
        label_inches = max(0.06 + 0.145 * len(lines) for lines in labels.values())
        height = max(
            part["shape"].nunique() * max(0.095 * (part["variant"].nunique() + 1), label_inches)
            for _, part in problems
        )
        description = figures.described(self._run, title, modes_of(rows), left_out)
        made, panels = figures.blank(description, len(problems), max(0.7 + height, 1.5))
        for panel, (problem, part) in zip(panels, problems, strict=True):
            shapes = list(part["shape"].unique())
            names = list(part["variant"].unique())
            pitch = 1 / (len(names) + 1)
            for at, name in enumerate(names):
                own = part[part["variant"] == name]
                y = own["shape"].map(shapes.index).to_numpy() - 0.5 + (at + 1) * pitch
                draw(made, panel, own, y, looks[name], pitch)
            _bands(panel, ["\n".join(labels[shape]) for shape in shapes])
            figures.name_panel(panel, problem)
            finish(panel, part)
        figures.legend(made, figures.variant_keys(rows, looks))
        return made

    def speedup(self, mode: Mode | None = None, *, problem: Names | None = None) -> Figure:
        """Each variant's speedup over the baseline, with its interval."""
        rows = self._rows(mode, problem).dropna(subset=["speedup"])
        alone = (rows["variant"] == rows["baseline"]).all()

        def draw(
            made: Figure, panel: Axes, own: pd.DataFrame, y: np.ndarray, look: Look, _: float
        ) -> None:
            _speedups(made, panel, own, y, look)

        def finish(panel: Axes, part: pd.DataFrame) -> None:
            _speedup_axis(panel, ", ".join(part["baseline"].unique()))

        shown = rows if alone else rows[rows["variant"] != rows["baseline"]]
        return self._by_shape("Speedup, with 95% intervals", shown, draw, finish)

    def versus(self, rival: str, comparisons: Versus | Mapping[str, Versus]) -> Figure:
        """The speedups of one `run.versus`, or of several by name, with a line for each case."""
        named = {"": comparisons} if isinstance(comparisons, Versus) else comparisons
        usable = isinstance(named, Mapping) and all(isinstance(v, Versus) for v in named.values())
        require(usable, "plot.versus takes the rival's name, and then what run.versus gives.")
        title = f"Speedup over {rival}"
        parts = [each.frame.assign(line=name) for name, each in named.items() if len(each.frame)]
        if not parts:
            return figures.empty(self._run, title, "", "No case has times for both sides.")
        rows = pd.concat(parts, ignore_index=True).rename(columns={"other": "baseline"})
        rows = rows.merge(self._run.frame[[*KEY, "roof", "roof_share"]], "left", KEY)
        several = rows["problem"].nunique() > 1
        rows["case"] = rows["problem"] + " " + rows["shape"] if several else rows["shape"]
        cases = list(rows["case"].unique())
        left_out = ""
        if len(cases) > MAX_COMPARED:
            ranked = list(rows.groupby("case")["speedup"].min().sort_values(kind="stable").index)
            left_out = f"Shows {MAX_COMPARED} of {len(cases)} cases, from the worst to the best."
            cases = crowding.evenly(ranked, MAX_COMPARED)
            rows = rows[rows["case"].isin(cases)]
        title += ", with 95% intervals" if rows["speedup_low"].notna().any() else ""
        description = figures.described(self._run, title, modes_of(rows), left_out)
        made, (panel,) = figures.blank(description, height=0.6 + 0.2 * max(len(cases), 4))
        looks = {
            name: figures.nth_look(1 + 2 * at) for at, name in enumerate(rows["line"].unique())
        }
        for name, own in rows.groupby("line", sort=False):
            _speedups(made, panel, own, own["case"].map(cases.index).to_numpy(), looks[name])
        _bands(panel, [literal(case, 2 * LABEL_LETTERS) for case in cases])
        _speedup_axis(panel, rival)
        if any(looks):
            figures.legend(made, looks.items())
        return made

    def throughput(self, mode: Mode | None = None, *, problem: Names | None = None) -> Figure:
        """Each variant's GB/s, beside the measured roof."""

        def draw(
            made: Figure, panel: Axes, own: pd.DataFrame, y: np.ndarray, look: Look, pitch: float
        ) -> None:
            bars = panel.barh(y, own["gb_s"], 0.8 * pitch, color=look["color"])
            panel.plot(own["gb_s"], y, linestyle="", markersize=4.5, mec=INK, mew=0.4, **look)
            made.name_bars(bars, figures.tooltips(own))
            flagged = own["above_roof"].to_numpy()
            for rate, place in zip(own["gb_s"][flagged], y[flagged], strict=True):
                panel.annotate(
                    "above the roof!  ", (rate, place), ha="right", va="center", fontsize=7
                )

        def finish(panel: Axes, part: pd.DataFrame) -> None:
            roofs = roofline.bandwidths(self._run, part)
            for rate, dashes in zip(roofs.values(), ("--", ":"), strict=False):
                panel.axvline(rate, color=INK, linestyle=dashes, linewidth=1)
            named = [f"{roofline.roof_title(self._run, k)} {number(v)}" for k, v in roofs.items()]
            panel.set_xlabel(f"GB/s (roof: {'; '.join(named) or 'none'})", fontsize=8.5)

        rows = self._rows(mode, problem).dropna(subset=["gb_s"])
        return self._by_shape("Throughput", rows, draw, finish)

    def roofline(
        self, mode: Mode | None = None, *, problem: Names | None = None, label: Names | None = None
    ) -> Figure:
        """Each row's rate of operations against its operations per byte, under the roofs.

        label: the variants or shapes whose marks get a label; by default, the verdict's.
        """
        names = None if label is None else as_list(label)
        known = [*self._run.variants(), *self._run.checked_names("shape", None)]
        for name in (name for name in names or () if name not in known):
            raise unknown("variant or shape", name, known)
        return roofline.roofline(self._run, self._rows(mode, problem), names)

    def sweep(
        self,
        key: str,
        column: str = "median_us",
        mode: Mode | None = None,
        *,
        problem: Names | None = None,
    ) -> Figure:
        """A column of the frame against a shape key, a grid parameter, "bytes" or "flops"."""
        return sweep_plot.sweep(self._run, self._rows(mode, problem, wide=True), key, column)

    def parameters(self, *, problem: Names | None = None) -> Figure:
        """For a tuning or a grid: the best time that each value of each parameter allows."""
        return tuning.parameters(self._run.select(problem) if problem else self._run)

    def timeline(self, *, problem: Names | None = None) -> Figure:
        """With `explain=True`: each variant's launches, and the gaps between them."""
        return timeline.timeline(self._run.select(problem) if problem else self._run)

    def modes(self, *, problem: Names | None = None) -> Figure:
        """Each variant's time in every mode, with a panel for each shape."""
        title = "Time per launch in each mode"
        rows = self._run.frame.query("status == 'ok'")
        rows = rows[rows["problem"].isin(self._run.checked_names("problem", problem))]
        if rows.empty:
            return figures.empty(self._run, title, "", NO_ROWS)
        most_shapes = max(MAX_MODE_PANELS // rows["problem"].nunique(), 1)
        rows, left_out = crowding.thinned(rows, most_shapes, most_variants=10)
        looks = figures.distinct_styles(self._run, rows["variant"].unique())
        cases = list(rows.groupby(["problem", "shape"], sort=False))
        description = figures.described(self._run, title, "", left_out)
        made, panels = figures.blank(description, len(cases), 2.8)
        modes = modes_of(rows).split(", ")
        for panel, ((problem, shape), part) in zip(panels, cases, strict=True):
            width = 0.8 / part["variant"].nunique()
            for at, (name, own) in enumerate(part.groupby("variant", sort=False)):
                x = own["mode"].map(modes.index) - 0.4 + (at + 0.5) * width
                bars = panel.bar(x, own["median_us"], 0.95 * width, color=looks[name]["color"])
                panel.plot(x, own["median_us"], linestyle="", ms=4, mec=INK, mew=0.4, **looks[name])
                made.name_bars(bars, figures.tooltips(own))
                times = [number(us) for us in own["median_us"]]
                upright = 90 if width < 0.2 else 0
                panel.bar_label(bars, times, fontsize=8, padding=4, rotation=upright)
            panel.margins(y=0.15)
            panel.set_xticks(range(len(modes)), modes)
            panel.grid(axis="x", visible=False)
            panel.set_ylabel("µs", fontsize=9)
            figures.name_panel(panel, f"{problem}, {shape}")
        figures.legend(made, figures.variant_keys(rows, looks))
        return made

    def noise(self, mode: Mode | None = None, *, problem: Names | None = None) -> Figure:
        """Every sample against its row's median, in the order of the rounds."""
        title = "Noise: each sample against its row's median"
        rows = self._rows(mode, problem)
        if rows.empty:
            return figures.empty(self._run, title, "", NO_ROWS)
        rows, left_out = crowding.thinned(rows, len(rows), most_variants=24)
        rows = rows[[*KEY, "clock", "median_us"]].assign(tooltip=figures.tooltips(rows))
        samples = self._run.samples.merge(rows, on=[*KEY, "clock"])
        samples["off"] = 100 * (samples["us"] / samples["median_us"] - 1)
        limit = max(float(samples["off"].abs().quantile(0.995)), 1.0)
        samples["y"] = samples["off"].clip(-limit, limit)  # Outliers are drawn on the edge.
        groups = list(samples.groupby("variant", sort=False))
        description = figures.described(self._run, title, modes_of(rows), left_out)
        made, (panel,) = figures.blank(description, height=0.6 + 0.3 * max(len(groups), 3))
        looks = figures.distinct_styles(self._run, rows["variant"].unique())
        for at, (name, own) in enumerate(groups):
            height = at - 0.35 + 0.7 * own["round"] / max(own["round"].max(), 1)
            dots: dict[str, Any] = {"ms": 3, "alpha": 0.6, "color": looks[name]["color"]}
            panel.plot(own["y"], height, ".", rasterized=True, **dots)
            far = own.loc[own["off"].abs().nlargest(NAMED_OUTLIERS).index]
            texts = far["tooltip"] + far["off"].map("; this sample is {:+.1f}% off".format)
            made.name_points(panel, far["y"], height[far.index], texts)
        _bands(panel, [literal(name, LABEL_LETTERS) for name, _ in groups])
        panel.set_xlabel("% from the median (within a band, later rounds are lower)", fontsize=9)
        return made


def _wrapped(shape: str) -> list[str]:
    """A shape's label, in at most three lines."""
    words = shape.split()
    lines = [words] if len(shape) < 22 else np.array_split(words, min(len(words), 3))
    return [literal(" ".join(line), LABEL_LETTERS // 2 + 8) for line in lines]


def _bands(panel: Axes, labels: list[str]) -> None:
    panel.set_yticks(range(len(labels)), labels)
    panel.tick_params(axis="y", length=0)
    panel.set_ylim(len(labels) - 0.5, -0.5)
    panel.grid(axis="y", visible=False)
    for band in range(1, len(labels), 2):
        panel.axhspan(band - 0.5, band + 0.5, color="#f5f5f5", linewidth=0, zorder=0)


def _speedups(made: Figure, panel: Axes, rows: pd.DataFrame, y: np.ndarray, look: Look) -> None:
    spans = [rows["speedup"] - rows["speedup_low"], rows["speedup_high"] - rows["speedup"]]
    widths = np.nan_to_num(np.array(spans, float))
    panel.errorbar(rows["speedup"], y, xerr=widths, linestyle="", markersize=5, **look)
    made.name_points(panel, rows["speedup"], y, figures.tooltips(rows))


def _speedup_axis(panel: Axes, rival: str) -> None:
    panel.axvline(1, color=GREY, linewidth=1.2)
    panel.update_datalim([(0.95, 0), (1.05, 0)])
    figures.log_axis(panel, "x", "×")
    panel.set_xlabel(
        f"speedup over {literal(rival, LABEL_LETTERS)} (right is faster)", fontsize=8.5
    )
