"""`run.plot`: the figures that every study has."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from perfkit.report import figures
from perfkit.report.figures import GREY, INK, NO_ROWS, Figure, literal
from perfkit.report.markup import number
from perfkit.runs.data import RunData
from perfkit.runs.frame import KEY
from perfkit.spec import MODES, Mode

PROBLEM_MARKERS = "osD^vPX*<>"
ROOF_TITLES = {"dram_read": "DRAM read", "dram_copy": "DRAM copy", "l2": "L2", "fp32": "FP32"}
ROOF_TITLES |= {"int8": "int8 tensor cores", "bf16": "bfloat16 tensor cores"}
ROOF_TITLES |= {"fp8": "fp8 tensor cores", "tf32": "TF32 tensor cores", "fp64": "FP64"}
Draw = Callable[[Axes, pd.DataFrame, np.ndarray, dict[str, Any], float], None]


def modes_of(rows: pd.DataFrame) -> str:
    return ", ".join(mode for mode in MODES if mode in set(rows["mode"]))


class Plots:
    """Each method gives a matplotlib figure. Without a `mode`, rows use their headline mode."""

    def __init__(self, run: RunData) -> None:
        self._run = run
        self._styles = figures.styles(run)

    def _rows(self, mode: Mode | None) -> pd.DataFrame:
        self._run.checked_names("mode", mode)
        frame = self._run.frame
        chosen = frame["mode"] == mode if mode else frame["headline"]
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
        problems = list(rows.groupby("problem", sort=False))
        band = max(2 * len(shape.split()) for shape in rows["shape"])  # Its label needs this room.
        lines = max(
            part["shape"].nunique() * max(part["variant"].nunique() + 1, band)
            for _, part in problems
        )
        height = min(max(0.75 + 0.095 * lines, 1.7), 14)
        made, panels = figures.figure(self._run, title, modes_of(rows), len(problems), height)
        for panel, (problem, part) in zip(panels, problems, strict=True):
            shapes = list(part["shape"].unique())
            names = list(part["variant"].unique())
            pitch = 1 / (len(names) + 1)
            for at, name in enumerate(names):
                own = part[part["variant"] == name]
                y = own["shape"].map(shapes.index).to_numpy() - 0.5 + (at + 1) * pitch
                draw(panel, own, y, self._styles[name], pitch)
            panel.set_yticks(range(len(shapes)), [literal(s.replace(" ", "\n")) for s in shapes])
            panel.set_ylim(len(shapes) - 0.5, -0.5)
            panel.grid(axis="y", visible=False)
            for band in range(1, len(shapes), 2):
                panel.axhspan(band - 0.5, band + 0.5, color="#f5f5f5", zorder=0)
            panel.set_title(literal(str(problem)), loc="left", fontsize=10, color=INK)
            finish(panel, part)
        self._legend(made, rows)
        return made

    def _legend(self, made: Figure, rows: pd.DataFrame, *more: tuple[str, dict[str, Any]]) -> None:
        mixed = rows["mode"].nunique() > 1 and rows["headline"].all()
        labels = {}
        for name, own in rows.groupby("variant", sort=False):
            notes = ["probe"] if "probe" in set(own["role"]) else []
            if mixed:
                notes.append(modes_of(own))
            labels[name] = f"{name} ({', '.join(notes)})" if notes else name
        plain = [name for name in labels if self._styles[name]["color"] == GREY]
        looks = [(label, self._styles[name]) for name, label in labels.items() if name not in plain]
        if plain:
            label = labels[plain[0]] if len(plain) == 1 else "the baseline"
            looks.insert(0, (label, self._styles[plain[0]]))
        figures.legend(made, [*looks, *more])

    def speedup(self, mode: Mode | None = None) -> Figure:
        """Each variant's speedup over the baseline, with its interval."""
        rows = self._rows(mode).dropna(subset=["speedup"])
        alone = (rows["variant"] == rows["baseline"]).all()

        def draw(
            panel: Axes, own: pd.DataFrame, y: np.ndarray, look: dict[str, Any], _: float
        ) -> None:
            spans = [own["speedup"] - own["speedup_low"], own["speedup_high"] - own["speedup"]]
            panel.errorbar(
                own["speedup"], y, xerr=spans, linestyle="", markersize=4.5, capsize=3, **look
            )

        def finish(panel: Axes, part: pd.DataFrame) -> None:
            panel.axvline(1, color=GREY, linewidth=1)
            panel.update_datalim([(0.95, 0), (1.05, 0)])
            figures.log_axis(panel, "x", "×")
            baselines = ", ".join(part["baseline"].unique())
            panel.set_xlabel(literal(f"speedup over {baselines} (right is faster)"), fontsize=8.5)

        shown = rows if alone else rows[rows["variant"] != rows["baseline"]]
        return self._by_shape("Speedup, with 95% intervals", shown, draw, finish)

    def throughput(self, mode: Mode | None = None) -> Figure:
        """Each variant's GB/s, beside the measured roof."""

        def draw(
            panel: Axes, own: pd.DataFrame, y: np.ndarray, look: dict[str, Any], pitch: float
        ) -> None:
            panel.barh(y, own["gb_s"], 0.9 * pitch, color=look["color"])
            flagged = own["above_roof"].to_numpy()
            for rate, place in zip(own["gb_s"][flagged], y[flagged], strict=True):
                panel.annotate(
                    "above the roof! ", (rate, place), ha="right", va="center", fontsize=7
                )

        def finish(panel: Axes, part: pd.DataFrame) -> None:
            roofs = self._bandwidths(part)
            for rate, dashes in zip(roofs.values(), ("--", ":"), strict=False):
                panel.axvline(rate, color=INK, linestyle=dashes, linewidth=1)
            named = [f"{ROOF_TITLES[name]} {number(rate)}" for name, rate in roofs.items()]
            panel.set_xlabel(f"GB/s (measured roof: {'; '.join(named) or 'none'})", fontsize=8.5)

        return self._by_shape("Throughput", self._rows(mode).dropna(subset=["gb_s"]), draw, finish)

    def _bandwidths(self, rows: pd.DataFrame) -> dict[str, float]:
        roofs = self._run.roofs["value"]
        drams = roofs.reindex(["dram_read", "dram_copy"]).dropna()
        names = [drams.idxmax()] if len(drams) else []
        if "l2" in set(rows["roof"]):
            names.append("l2")
        return {name: roofs[name] for name in names}

    def roofline(self, mode: Mode | None = None) -> Figure:
        """Each row's rate of operations against its operations per byte, under the roofs."""
        title = "Roofline"
        timed = self._rows(mode)
        rows = timed[(timed["flops"] > 0) & (timed["bytes"] > 0)]
        if rows.empty:
            why = (
                NO_ROWS
                if timed.empty
                else "The problem gives no flops, and they are never guessed."
            )
            return figures.empty(self._run, title, modes_of(timed), why)
        made, (panel,) = figures.figure(self._run, title, modes_of(rows), height=4)
        markers = dict(zip(rows["problem"].unique(), PROBLEM_MARKERS * len(rows), strict=False))
        for (problem, name), own in rows.groupby(["problem", "variant"], sort=False):
            look: Any = self._styles[name] | (
                {"marker": markers[problem]} if len(markers) > 1 else {}
            )
            panel.plot(own["flops"] / own["bytes"], own["gflop_s"], linestyle="", alpha=0.8, **look)
        self._draw_roofs(panel, rows)
        figures.log_axis(panel, "x")
        figures.log_axis(panel, "y")
        panel.set_xlabel("operations per byte", fontsize=9)
        panel.set_ylabel("GFLOP/s", fontsize=9)
        hollow = {"color": INK, "fillstyle": "none"}
        keys = [(str(problem), {"marker": marker, **hollow}) for problem, marker in markers.items()]
        self._legend(made, rows, *(keys if len(keys) > 1 else []))
        return made

    def _draw_roofs(self, panel: Axes, rows: pd.DataFrame) -> None:
        roofs = self._run.roofs["value"]
        intensity = rows["flops"] / rows["bytes"]
        units = dict.fromkeys(
            each.unit(name) for each in self._run.entries for name in each.variants
        )
        peaks = {unit: roofs[unit] for unit in units if unit in roofs}
        bandwidths = self._bandwidths(rows)
        top = max(peaks.values(), default=np.inf)
        ridges = [peak / rate for peak in peaks.values() for rate in bandwidths.values()]
        left, right = min([intensity.min(), *ridges]) / 2, max([intensity.max(), *ridges]) * 3
        text: dict[str, Any] = {"fontsize": 8.5, "color": INK, "textcoords": "offset points"}
        for (name, rate), dashes in zip(bandwidths.items(), ("-", ":"), strict=False):
            x = np.array([left, min(top / rate, right)])
            panel.plot(x, rate * x, color=INK, linestyle=dashes, linewidth=1.2)
            middle = x[0] ** 0.25 * x[1] ** 0.75
            label = f"{ROOF_TITLES[name]}, {number(rate)} GB/s"
            above = name == "l2"
            side = {"xytext": (-8, 4), "ha": "right"} if above else {"xytext": (6, -10)}
            panel.annotate(label, (middle, rate * middle), **side, **text)
        for unit, peak in peaks.items():
            start = peak / max(bandwidths.values(), default=peak / left)
            panel.plot([start, right], [peak, peak], color=INK, linewidth=1.2)
            label = literal(f"{ROOF_TITLES.get(unit, unit)}, {number(peak)} GFLOP/s")
            panel.annotate(label, (right, peak), xytext=(0, 4), ha="right", **text)

    def modes(self) -> Figure:
        """Each variant's time in every mode, with a panel for each shape."""
        title = "Time per launch in each mode"
        rows = self._run.frame.query("status == 'ok'")
        if rows.empty:
            return figures.empty(self._run, title, "", NO_ROWS)
        cases = list(rows.groupby(["problem", "shape"], sort=False))
        made, panels = figures.figure(self._run, title, "", len(cases), 2.8)
        modes = modes_of(rows).split(", ")
        for panel, ((problem, shape), part) in zip(panels, cases, strict=True):
            width = 0.8 / part["variant"].nunique()
            for at, (name, own) in enumerate(part.groupby("variant", sort=False)):
                x = own["mode"].map(modes.index) - 0.4 + (at + 0.5) * width
                bars = panel.bar(
                    x, own["median_us"], 0.95 * width, color=self._styles[name]["color"]
                )
                times = [number(us) for us in own["median_us"]]
                upright = 90 if width < 0.2 else 0
                panel.bar_label(bars, times, fontsize=8, padding=2, rotation=upright)
            panel.margins(y=0.12)
            panel.set_xticks(range(len(modes)), modes)
            panel.grid(axis="x", visible=False)
            panel.set_ylabel("µs", fontsize=9)
            panel.set_title(literal(f"{problem}, {shape}"), loc="left", fontsize=10, color=INK)
        self._legend(made, rows)
        return made

    def noise(self, mode: Mode | None = None) -> Figure:
        """Every sample against its row's median, in the order of the rounds."""
        title = "Noise: each sample against its row's median"
        rows = self._rows(mode)
        samples = self._run.samples.merge(rows[[*KEY, "clock", "median_us"]], on=[*KEY, "clock"])
        if samples.empty:
            return figures.empty(self._run, title, "", NO_ROWS)
        samples["off"] = 100 * (samples["us"] / samples["median_us"] - 1)
        limit = max(float(samples["off"].abs().quantile(0.995)), 1.0)
        groups = list(samples.groupby("variant", sort=False))
        made, panels = figures.figure(self._run, title, modes_of(rows), len(groups), 1.5, 3)
        for panel, (name, own) in zip(panels, groups, strict=True):
            # Outliers are drawn on the edge rather than left out.
            off = own["off"].clip(-limit, limit)
            colour = self._styles[name]["color"]
            panel.plot(own["round"], off, ".", markersize=3, alpha=0.6, color=colour)
            panel.set_ylim(-1.1 * limit, 1.1 * limit)
            panel.set_title(literal(str(name)), loc="left", fontsize=9, color=INK)
        made.supxlabel("round", fontsize=9)
        made.supylabel("% from the median", fontsize=9)
        return made
