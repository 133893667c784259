"""Fills a template with values, and leaves out each sentence whose data are missing."""

import numbers
import re
import string
from collections.abc import Callable, Mapping

import pandas as pd

from perfkit.errors import unknown
from perfkit.runs.versus import Versus

FORMATTER = string.Formatter()
ABBREVIATIONS = ("vs", "e.g", "i.e", "cf", "approx", "etc", "ca", "Fig", "incl")
NOT_ABBREVIATED = "".join(rf"(?<!\b{re.escape(each)}\.)" for each in ABBREVIATIONS)
SENTENCE_END = re.compile(rf"(?<=[.?!]){NOT_ABBREVIATED}\s+(?![^{{}}]*\}})")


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
        for words, field, form, conversion in pieces:
            value = "" if field is None else FORMATTER.convert_field(found[field], conversion)
            form = FORMATTER.vformat(form or "", (), values)
            is_plain_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            text += words + (number(value) if is_plain_number and not form else format(value, form))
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
