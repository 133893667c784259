"""Figures of a notebook's own tables: heat maps, and bars made of parts."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.patches import Rectangle

from perfkit.report import crowding, figures
from perfkit.report.figures import COLOURS, LABEL_LETTERS, Figure, literal
from perfkit.report.markup import number
from perfkit.runs.data import RunData

# A heat map with more cells than this in a row leaves their numbers to the tooltips.
MAX_NUMBERED = 16


def heat_maps(
    run: RunData, title: str, mode: str, tables: Mapping[str, pd.DataFrame], unit: str = ""
) -> Figure:
    """A panel for each table, all on one scale from zero, in which a stronger colour is larger."""
    values = np.concatenate([[], *(table.to_numpy(float).ravel() for table in tables.values())])
    if not np.isfinite(values).any():
        return figures.empty(run, title, mode, figures.NO_ROWS)
    low = min(np.nanmin(values), 0)
    span = np.nanmax(values) - low or 1
    height = 1 + 0.3 * min(max(map(len, tables.values())), 24)
    made, panels = figures.figure(run, title, mode, len(tables), height, 3)
    room = MAX_NUMBERED // min(len(tables), 3)
    for panel, (name, table) in zip(panels, tables.items(), strict=True):
        for (row, col), value in np.ndenumerate(table.to_numpy(float)):
            strength = 0.7 * np.nan_to_num(value - low) / span
            cell = Rectangle((col - 0.5, row - 0.5), 1, 1, color=COLOURS[1], alpha=strength, lw=0)
            panel.add_artist(cell)
            sides = ((table.index, row), (table.columns, col))
            where = ", ".join(f"{labels.name or ''} {labels[at]}".strip() for labels, at in sides)
            made.name_bars([cell], [f"{name}, {where}: {number(value, unit)}"])
            if table.shape[1] <= room and len(table) <= 24:
                text = literal(number(value, unit))
                panel.text(col, row, text, ha="center", va="center", fontsize=9, in_layout=False)
        for axis, labels, most in (
            (panel.xaxis, table.columns, room),
            (panel.yaxis, table.index, 24),
        ):
            places = crowding.evenly(range(len(labels)), most)
            axis.set_ticks(places, labels=[literal(labels[at], 20) for at in places])
            axis.set_label_text(literal(labels.name or ""), fontsize=9)
        panel.set(xlim=(-0.5, table.shape[1] - 0.5), ylim=(len(table) - 0.5, -0.5))
        figures.name_panel(panel, name)
        panel.grid(visible=False)
    return made


def stacked_bars(
    run: RunData, title: str, mode: str, tables: Mapping[str, pd.DataFrame], unit: str = "µs"
) -> Figure:
    """A panel for each table, with a bar for each of its rows, whose parts are the columns."""
    parts = list(dict.fromkeys(part for table in tables.values() for part in table))
    if not any(table.notna().to_numpy().any() for table in tables.values()):
        return figures.empty(run, title, mode, figures.NO_ROWS)
    looks = {part: figures.nth_look(at) for at, part in enumerate(parts)}
    height = 0.75 + 0.24 * max(map(len, tables.values()))
    made, panels = figures.figure(run, title, mode, len(tables), height)
    for panel, (name, table) in zip(panels, tables.items(), strict=True):
        sizes = table.astype(float).fillna(0)
        totals = table.astype(float).sum(axis=1, min_count=1)
        places = range(len(table))
        for part, starts in (sizes.cumsum(axis=1) - sizes).items():
            own = sizes[part]
            bars = panel.barh(places, own, left=starts, color=looks[part]["color"], ec="white")
            shown = np.flatnonzero(own)
            texts = (
                f"{name}, {own.index[at]}: {part}, {number(own.iloc[at])} {unit}" for at in shown
            )
            made.name_bars([bars[at] for at in shown], texts)
            if len(parts) > len(COLOURS):  # The colours repeat, so a marker tells the parts apart.
                middles = (starts + own / 2).iloc[shown]
                panel.plot(middles, shown, linestyle="", mec="white", **looks[part])
        for place, total in zip(places, totals, strict=True):
            panel.text(np.nan_to_num(total), place, f" {number(total)}", va="center", fontsize=8.5)
        panel.set_yticks(places, [literal(label, LABEL_LETTERS + 8) for label in table.index])
        panel.set(xlim=(0, 1.15 * max([*totals.dropna(), 0]) or 1), ylim=(len(table) - 0.4, -0.6))
        panel.set_xlabel(literal(unit), fontsize=9)
        figures.name_panel(panel, name)
        panel.grid(axis="y", visible=False)
    if len(parts) > 1:
        square = {"marker": "s"} if len(parts) <= len(COLOURS) else {}
        figures.legend(made, [(part, looks[part] | square) for part in parts])
    return made
