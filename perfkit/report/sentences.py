"""Fills a template with values, and leaves out each sentence whose data are missing."""

import numbers
import re
import string
from collections.abc import Callable, Mapping

import pandas as pd

from perfkit.errors import unknown
from perfkit.runs.versus import Versus

FORMATTER = string.Formatter()
SENTENCE_END = re.compile(r"(?<=[.?!])\s+(?![^{}]*\})")


def filled(
    template: str, values: Mapping[str, object], number: Callable[[object], str]
) -> tuple[list[str], int]:
    """Returns the sentences that could be filled, and the count of the others.

    A sentence with no field draws a conclusion from the one before it, so it goes with that one.
    """
    kept = []
    left_out = 0
    has_data = True
    for sentence in SENTENCE_END.split(template.strip()):
        pieces = list(FORMATTER.parse(sentence))
        found = {field: _value(field, values) for _, field, _, _ in pieces if field is not None}
        if found:
            has_data = not any(map(_is_missing, found.values()))
        if not has_data:
            left_out += 1
            continue
        text = ""
        for words, field, form, _ in pieces:
            value = "" if field is None else found[field]
            is_plain_number = isinstance(value, numbers.Real) and not form
            text += words + (number(value) if is_plain_number else format(value, form or ""))
        kept.append(text)
    return kept, left_out


def _value(field: str, values: Mapping[str, object]) -> object:
    name = re.split(r"[.\[]", field)[0]
    if name not in values:
        raise unknown("value in the text,", name, values)
    if values[name] is None:
        return None
    try:
        return FORMATTER.get_field(field, (), values)[0]
    except LookupError:
        return None


def _is_missing(value: object) -> bool:
    if isinstance(value, Versus):
        return bool(value.frame.empty)
    return pd.api.types.is_scalar(value) and (pd.isna(value) or value == "")
