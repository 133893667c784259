"""The times of llama.cpp's GEMV kernels, measured separately. docs/results.md says how."""

import math

import pandas as pd

from perfkit.files import BUILT_IN


def times(card: str) -> pd.DataFrame:
    """A row for each format, n, k and m that was measured on a card of this short name.

    `cold_us` is the time without PDL, and `cold_pdl_us` with it. `warm_us` was not measured.
    """
    table = pd.read_csv(BUILT_IN / "docs" / "llama-cpp-gemv.csv")
    return table[table["gpu"] == card].assign(warm_us=math.nan)
