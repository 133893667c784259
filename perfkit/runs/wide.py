"""A run's frame with a column for each shape key and each parameter of a grid."""

import ast
import re
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from perfkit.runs.entries import Entry, by_row
from perfkit.runs.frame import COLUMNS
from perfkit.runs.records import VariantRecord

GRID_NAME = re.compile(r"[^(]*(\(\w+=.*\))")
GRID_VALUE = re.compile(r"(\w+)=(.*?)(?=, \w+=|\)\(\w+=|\)$)")


def parameters_of(variant: VariantRecord) -> dict[str, Any]:
    """What `grid` set for it. Older files have that only in the variant's name."""
    if "grid" in variant or not (name := GRID_NAME.fullmatch(variant["name"])):
        return variant.get("grid") or {}
    return {key: _literal(text) for key, text in GRID_VALUE.findall(name[1])}


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return text


def key_columns(entries: Sequence[Entry]) -> tuple[dict[str, str], dict[str, str]]:
    """The column of each shape key, and of each parameter. A name that is taken gets a prefix."""
    keys = dict.fromkeys(key for entry in entries for key in entry.shape)
    variants = {id(each): each for entry in entries for each in entry.variants.values()}
    names = dict.fromkeys(name for each in variants.values() for name in parameters_of(each))
    taken = {*COLUMNS, "ties"}  # `best` adds that column.
    return (
        {key: f"shape_{key}" if key in taken else key for key in keys},
        {name: f"grid_{name}" if name in taken or name in keys else name for name in names},
    )


def wide(frame: pd.DataFrame, entries: Sequence[Entry]) -> pd.DataFrame:
    """The new columns follow the shape and the variant. They are empty where they do not apply."""
    keys, parameters = key_columns(entries)
    entry_of = by_row(entries)
    rows = list(zip(frame["problem"], frame["shape"], frame["variant"], strict=True))
    shapes = [entry_of[row].shape for row in rows]
    settings = [parameters_of(entry_of[row].variants[row[2]]) for row in rows]
    found = frame.copy()
    for before, columns, values in (("variant", keys, shapes), ("mode", parameters, settings)):
        for name, column in columns.items():
            own = _column(each.get(name, pd.NA) for each in values)
            found.insert(found.columns.get_loc(before), column, own.set_axis(found.index))
    return found


def _column(values: Iterable[object]) -> pd.Series:
    """Whole numbers stay whole beside gaps, and lists become tuples, which can be grouped."""
    column = pd.Series([_hashable(each) for each in values], dtype=object)
    if any(each is None for each in column):  # It is a value like any other.
        return column
    return column.convert_dtypes() if column.isna().any() else column.infer_objects()


def _hashable(value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return str(value) if isinstance(value, dict) else value
