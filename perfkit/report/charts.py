"""Figures of a notebook's own tables: heat maps, and bars made of parts."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from perfkit.report import figures
from perfkit.report.figures import COLOURS, INK, Figure, literal
from perfkit.report.markup import number
from perfkit.runs.data import RunData


def heat_maps(
    run: RunData, title: str, mode: str, tables: Mapping[str, pd.DataFrame], unit: str = ""
) -> Figure:
    """A panel for each table, all on one scale from zero, in which darker is larger."""
    values = np.concatenate([[], *(table.to_numpy(float).ravel() for table in tables.values())])
    if not np.isfinite(values).any():
        return figures.empty(run, title, mode, figures.NO_ROWS)
    made, panels = figures.figure(run, title, mode, len(tables), 2.3, 3)
    for panel, (name, table) in zip(panels, tables.items(), strict=True):
        cells = table.to_numpy(float)
        scale = min(np.nanmin(values), 0), np.nanmax(values)
        panel.imshow(cells, cmap="Blues", aspect="auto", alpha=0.6, clim=scale)
        for (row, col), value in np.ndenumerate(cells):
            panel.text(col, row, literal(number(value, unit)), ha="center", va="center", fontsize=9)
        for axis, labels in ((panel.xaxis, table.columns), (panel.yaxis, table.index)):
            axis.set_ticks(range(len(labels)), labels=map(literal, labels))
            axis.set_label_text(literal(labels.name or ""), fontsize=9)
        panel.set_title(literal(name), loc="left", fontsize=10, color=INK)
        panel.grid(visible=False)
    return made


def stacked_bars(
    run: RunData, title: str, mode: str, tables: Mapping[str, pd.DataFrame], unit: str = "µs"
) -> Figure:
    """A panel for each table, with a bar for each of its rows, whose parts are the columns."""
    parts = list(dict.fromkeys(part for table in tables.values() for part in table))
    if not any(table.notna().to_numpy().any() for table in tables.values()):
        return figures.empty(run, title, mode, figures.NO_ROWS)
    colours = dict(zip(parts, COLOURS * len(parts), strict=False))
    height = 0.75 + 0.24 * max(map(len, tables.values()))
    made, panels = figures.figure(run, title, mode, len(tables), height)
    for panel, (name, table) in zip(panels, tables.items(), strict=True):
        sizes = table.astype(float).fillna(0)
        totals = table.astype(float).sum(axis=1, min_count=1)
        places = range(len(table))
        for part, starts in (sizes.cumsum(axis=1) - sizes).items():
            panel.barh(places, sizes[part], left=starts, color=colours[part], edgecolor="white")
        for place, total in zip(places, totals, strict=True):
            panel.text(np.nan_to_num(total), place, f" {number(total)}", va="center", fontsize=8.5)
        panel.set_yticks(places, map(literal, table.index))
        panel.set(xlim=(0, 1.15 * max([*totals.dropna(), 0]) or 1), ylim=(len(table) - 0.4, -0.6))
        panel.set_xlabel(literal(unit), fontsize=9)
        panel.set_title(literal(name), loc="left", fontsize=10, color=INK)
        panel.grid(axis="y", visible=False)
    if len(parts) > 1:
        figures.legend(made, [(part, {"marker": "s", "color": colours[part]}) for part in parts])
    return made
