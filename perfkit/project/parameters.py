"""Parameters from the command line, read by the type of each one's default.

papermill only warns of an unknown name, and would pass `false` or `1e-3` on as text.
"""

import contextlib
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from perfkit.errors import UsageError, describe

MAX_BYTES = 1 << 20
DEEPEST = 16
TRUTHS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(
    ["false", "no", "off", "0"], False
)
CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
PARENTHESES = str.maketrans("()", "[]")
# This matches what may be one number with commas between its thousands, such as 4,096.
THOUSANDS = re.compile(r"(?<![\w.])[1-9]\d{0,2}(,\d{3})+(?![\w.])")
# Sizes are mostly multiples of this, and a list's digits seldom happen to be.
ROUND = 128


class Unusable(ValueError):
    """A value is of the right type, but is ambiguous or cannot be passed. The message says why."""


def _as_text(source: str | bytes) -> Any:
    """YAML whose plain values all stay text, so that `no` and `1.10` can still be names."""
    if len(source) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES >> 20} MiB, which is the limit")
    depth = 0
    for event in yaml.parse(source):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > DEEPEST or isinstance(event, yaml.AliasEvent):
            raise ValueError(f"it may not use aliases, or nest over {DEEPEST} deep")
    return yaml.load(source, yaml.BaseLoader)


def gather(file: Path | None, assignments: Sequence[str]) -> dict[str, object]:
    """Values as they were given. A `-p` wins over the file."""
    given: dict[str, object] = {}
    if file is not None:
        try:
            with file.open("rb") as opened:
                loaded = _as_text(opened.read(MAX_BYTES + 1))
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise UsageError(f"Cannot read {file}: {describe(error)}") from None
        if not isinstance(loaded, dict | None):
            raise UsageError(f"{file} must hold lines such as `rounds: 40`.")
        given |= {str(name): value for name, value in (loaded or {}).items()}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise UsageError(f"-p takes NAME=VALUE, not {assignment!r}.")
        given[name.strip()] = value
    return given


def changed(given: Mapping[str, object], defaults: Mapping[str, object]) -> dict[str, object]:
    """Those of the given values that this notebook has, and that differ from its defaults."""
    values = {}
    for name in (name for name in given if name in defaults):
        try:
            values[name] = _like(defaults[name], given[name])
        except Unusable as error:
            raise UsageError(f"In {name}, {error}") from None
        except (KeyError, TypeError, ValueError, OverflowError, yaml.YAMLError):
            example = f"{defaults[name]!r:.80}"
            raise UsageError(
                f"{name} takes a value like {example}, not {given[name]!r:.200}."
            ) from None
    return {name: value for name, value in values.items() if value != _listed(defaults[name])}


def _listed(value: object) -> object:
    """The value with lists in place of its tuples, as `_like` gives them."""
    if isinstance(value, dict):
        return {key: _listed(item) for key, item in value.items()}
    return [_listed(item) for item in value] if isinstance(value, list | tuple) else value


def _like(default: object, value: Any) -> object:
    """Converts a value that was given as text to the type of `default`."""
    if isinstance(default, list | tuple):
        items = _items(value) if isinstance(value, str) else value
        items = items if isinstance(items, list) else [items]
        examples = _examples(default, len(items))
        return [_like(example, item) for example, item in zip(examples, items, strict=True)]
    if isinstance(default, dict):
        value = _as_text(value) if isinstance(value, str) else value
        example = next(iter(default.values()), None)
        if not all(isinstance(key, str) for key in default):
            raise Unusable("the default needs keys of text, because papermill passes keys as text.")
        return {key: _like(default.get(key, example), item) for key, item in dict.items(value)}
    if default is None:
        text = value.strip() if isinstance(value, str) else ""
        if text.startswith(("[", "(")) or THOUSANDS.fullmatch(text):
            return _untyped(_items(text))
        return _untyped(_as_text(text) if text.startswith("{") else value)
    if not isinstance(value, str):
        raise ValueError
    if isinstance(default, bool):
        return TRUTHS[value.strip().lower()]
    if isinstance(default, int | float):
        found = _number(value)
        if isinstance(default, int) and found != int(found):
            raise ValueError
        return type(default)(found)
    return value


def _items(text: str) -> Any:
    """Reads a list, with or without its brackets. Python's tuples count as lists."""
    for grouped in THOUSANDS.finditer(text):
        _check_commas(grouped[0])
    if text.lstrip().startswith(("(", "[(")):
        text = text.translate(PARENTHESES)
    return _as_text(text if text.lstrip().startswith("[") else f"[{text}]")


def _check_commas(text: str) -> None:
    """Refuses digits that look like one number, and warns of those that may be one."""
    parts = text.split(",")
    whole = "".join(parts)
    has_leading_zero = any(part.startswith("0") for part in parts)
    if not has_leading_zero and all(int(part).bit_count() == 1 for part in parts):
        return
    advice = f"Write {whole} for one, or put a space after each comma."
    if has_leading_zero or int(whole) % ROUND == 0:
        raise Unusable(f"{text} could be one number or several. {advice}")
    warnings.warn(f"{text} is read as {len(parts)} numbers. {advice}", stacklevel=2)


def _examples(default: Sequence[object], count: int) -> Sequence[object]:
    """The item of `default` that gives each item's type. One of mixed types is a record."""
    kinds = {type(item) for item in default}
    if len(kinds) <= 1:
        return [default[0] if default else None] * count
    if kinds == {int, float}:
        return [None] * count
    return default if len(default) == count and type(None) not in kinds else [None] * count


def _number(text: str) -> int | float:
    with contextlib.suppress(ValueError):
        return int(text)
    if not math.isfinite(found := float(text)):
        raise ValueError
    return found


def _untyped(value: Any) -> object:
    """For a parameter whose default has no type to go by: None, or an empty list."""
    if isinstance(value, list):
        return [_untyped(item) for item in value]
    if isinstance(value, dict):
        return {key: _untyped(item) for key, item in value.items()}
    with contextlib.suppress(ValueError):
        return _number(value)
    return CONSTANTS.get(value.strip().lower(), value)
