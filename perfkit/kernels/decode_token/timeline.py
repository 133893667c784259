"""Reads the fused variants' traces: what each step of a token costs, and one layer in time."""

import pandas as pd

from perfkit.kernels.decode_token.problems import cache_bytes
from perfkit.kernels.decode_token.transformer import GATE_AND_UP, PROJECTIONS, Transformer
from perfkit.profile import tables
from perfkit.report import figures
from perfkit.report.figures import COLOURS, GREY, Figure
from perfkit.report.markup import number
from perfkit.runs.data import RunData

# These are a layer's launches, each with the matrices that it reads.
LAYER_STEPS = {
    "q, k and v": PROJECTIONS,
    "attention": (),
    "attention's output": ("attn_output.weight",),
    "gate and up": GATE_AND_UP,
    "down": ("ffn_down.weight",),
}
COLUMNS = ["variant", "layer", "step", "bytes", "start_us", "ready_us", "end_us", "us"]


def launches(run: RunData, model: Transformer) -> pd.DataFrame:
    """A row for each traced launch of a model's fused variants.

    A launch is *ready* when the one before it ends. `us` runs from then to its own end, so those
    times add up to the token's, however the launches overlap.
    """
    sizes = model.model.tensors.set_index("name")["bytes"]
    rows = []
    for (_, _, variant), entry in tables.explained(run.entries).items():
        steps: list[tuple[int | None, str, int]] = [(None, "embedding", 0)]
        cached = cache_bytes(model, int(entry.shape["context"])) // model.layers
        for layer in range(model.layers):
            for step, names in LAYER_STEPS.items():
                weights = sum(sizes[f"blk.{layer}.{name}"] for name in names)
                steps.append((layer, step, weights or cached))
        steps += [(None, "logits", sizes[model.output]), (None, "greedy token", 0)]
        traced = tables.launches_of(entry, variant)
        if len(traced) != len(steps):
            continue
        ready = 0.0
        for described, launch in zip(steps, traced, strict=True):
            end = launch["start_us"] + launch["us"]
            rows.append((variant, *described, launch["start_us"], ready, end, end - ready))
            ready = end
    return pd.DataFrame(rows, columns=COLUMNS)


def of_a_layer(run: RunData, traced: pd.DataFrame) -> Figure:
    """Draws the middle layer of `traced`, which `launches` gave, with a panel for each variant."""
    title = "Timeline of one layer"
    if traced.empty:
        return figures.empty(run, title, "", "No fused variant was traced.")
    rows = traced[traced["layer"] == traced["layer"].max() // 2]
    variants = rows.groupby("variant", sort=False)
    made, panels = figures.figure(run, title, "cold", len(variants), 1.9, 1)
    for panel, (variant, own) in zip(panels, variants, strict=True):
        times = own[["start_us", "ready_us", "end_us"]] - own["ready_us"].iloc[0]
        start, end = times["start_us"], times["end_us"]
        working = times[["start_us", "ready_us"]].max(axis=1)
        panel.barh(own["step"], working - start, left=start, color=GREY, alpha=0.5)
        bars = panel.barh(own["step"], end - working, left=working, color=COLOURS[0])
        texts = (f"{variant}: {row.step} adds {number(row.us)} µs" for row in own.itertuples())
        made.name_bars(bars, texts)
        panel.invert_yaxis()
        panel.set_xlabel("µs since the end of the layer before", fontsize=9)
        panel.grid(axis="y", visible=False)
        figures.name_panel(panel, variant)
    limits = [panel.get_xlim() for panel in panels]
    for panel in panels:
        panel.set_xlim(min(low for low, _ in limits), max(high for _, high in limits))
    keys = {"fetching ahead, under PDL": GREY, "after the launch before has ended": COLOURS[0]}
    figures.legend(made, [(name, {"marker": "s", "color": c}) for name, c in keys.items()])
    return made
