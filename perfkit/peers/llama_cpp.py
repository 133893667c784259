"""The times of llama.cpp's GEMV kernel, measured separately. docs/results.md says how."""

import pandas as pd

from perfkit.files import BUILT_IN


def times(card: str) -> pd.DataFrame:
    """A row for each format, n, k and m that was measured on a card of this short name."""
    table = pd.read_csv(BUILT_IN / "docs" / "llama-cpp-gemv.csv")
    return table[table["gpu"] == card]
