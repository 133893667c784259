"""llama.cpp's speed, and its GEMV kernels' times, measured separately. docs/results.md says how."""

import math

import pandas as pd

from perfkit.files import BUILT_IN
from perfkit.report.run import DisplayedVersus, Run
from perfkit.runs.versus import COLUMNS

# For each card's short name, this is what llama-bench gave for 128 tokens of Qwen3-4B Q4_K_M.
TOKENS_PER_S = {"h200": 319, "h100": 323}


def times(card: str) -> pd.DataFrame:
    """A row for each format, n, k and m that was measured on a card of this short name.

    `cold_us` is the time without PDL, and `cold_pdl_us` with it. `warm_us` was not measured.
    """
    table = pd.read_csv(BUILT_IN / "docs" / "llama-cpp-gemv.csv")
    return table[table["gpu"] == card].assign(warm_us=math.nan)


def versus(run: Run, variant: str, pdl: bool = False) -> DisplayedVersus:
    """A variant's cold times against llama.cpp's. They come from two runs, so have no intervals."""
    theirs = times(run.card_record["short_name"] if run.card_record else "")
    theirs = theirs.assign(
        problem="gemv_" + theirs["format"], other_us=theirs["cold_pdl_us" if pdl else "cold_us"]
    )
    keys = ["problem", "n", "k", "m"]
    ours = run.wide().query("variant == @variant and mode == 'cold' and status == 'ok'")
    ours = ours.reindex(columns=[*keys, "shape", "mode", "variant", "median_us"])
    both = theirs[[*keys, "other_us"]].merge(ours, on=keys)
    both = both.assign(other="llama.cpp", speedup=both["other_us"] / both["median_us"], verdict="")
    return DisplayedVersus(both.reindex(columns=COLUMNS), [], run=run)
