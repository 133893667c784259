"""Parameters from the command line, read by the type of each one's default.

papermill only warns of an unknown name, and would pass `false` or `1e-3` on as text.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from perfkit.errors import UsageError, describe


def gather(file: Path | None, assignments: Sequence[str]) -> dict[str, Any]:
    """Values as they were given. A `-p` wins over the file."""
    given: dict[str, Any] = {}
    if file is not None:
        try:
            loaded = yaml.safe_load(file.read_bytes())
        except (OSError, yaml.YAMLError, RecursionError) as error:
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


def changed(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the given values that this notebook has, and that differ from its defaults."""
    values = {}
    for name in (name for name in given if name in defaults):
        try:
            values[name] = _like(defaults[name], given[name])
        except (TypeError, ValueError, OverflowError, yaml.YAMLError):
            example = f"{defaults[name]!r:.80}"
            raise UsageError(f"{name} takes a value like {example}, not {given[name]!r}.") from None
    return {name: value for name, value in values.items() if value != defaults[name]}


def _like(default: Any, value: Any) -> Any:
    if isinstance(default, str):
        return str(value)
    if isinstance(default, list | tuple):
        if isinstance(value, str):
            value = yaml.safe_load(value if value.lstrip().startswith("[") else f"[{value}]")
        items = value if isinstance(value, list) else [value]
        return [_like(default[0] if default else None, item) for item in items]
    if isinstance(value, str):
        value = yaml.safe_load(value)
    if isinstance(default, dict) and isinstance(value, dict):
        example = next(iter(default.values()), None)
        return {key: _like(default.get(key, example), item) for key, item in value.items()}
    if default is None or (isinstance(default, bool) and isinstance(value, bool)):
        return value
    if (
        isinstance(default, bool | dict)
        or isinstance(value, bool)
        or not math.isfinite(float(value))
    ):
        raise ValueError
    if isinstance(default, float) or isinstance(value, int):
        return type(default)(value)
    if not float(value).is_integer():
        raise ValueError
    return int(float(value))
