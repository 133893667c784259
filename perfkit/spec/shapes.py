"""Checks the shapes that a problem is to be measured at."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from perfkit.errors import UsageError, require, unknown
from perfkit.spec import calls
from perfkit.spec.problem import Problem
from perfkit.spec.terms import Shape, is_type, shape_text


def checked_shapes(problem: Problem, shapes: Any) -> list[Shape]:
    """The shapes as dicts of plain values, with keys in the order that `inputs` names them."""
    shapes = [shapes] if isinstance(shapes, Mapping) else _rows_of(shapes)
    example = "such as shapes=[{'n': 4096}]"
    require(shapes is None or np.iterable(shapes), f"shapes must be a list of dicts, {example}.")
    shapes = [] if shapes is None else list(shapes)
    require(bool(shapes), f"No shapes were given for {problem.name!r}. Pass some, {example}.")
    found = calls.parameters(problem.inputs, problem.part("inputs"))
    require(bool(found), f"{problem.part('inputs')} must take a random generator first.")
    keys = [p for p in found[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    names = [key.name for key in keys]
    takes_any_key = found[-1].kind is found[-1].VAR_KEYWORD
    checked: dict[str, Shape] = {}
    for shape in shapes:
        require(isinstance(shape, Mapping), f"A shape is a dict, {example}, not {shape!r}.")
        for key in shape:
            if key not in names and not (takes_any_key and isinstance(key, str)):
                raise unknown(f"shape key of {problem.name!r},", key, names)
        for key in keys:
            given = key.name in shape or key.default is not key.empty
            require(given, f"The shape {dict(shape)} of {problem.name!r} lacks {key.name!r}.")
        ordered = [name for name in names if name in shape] + [k for k in shape if k not in names]
        plain = {key: _plain(key, shape[key]) for key in ordered}
        text = shape_text(plain)
        if text in checked:
            require(repr(checked[text]) != repr(plain), f"The shape {plain} is given twice.")
            both = f"The shapes {checked[text]} and {plain} both print as {text!r}"
            raise UsageError(f"{both}, so their rows could not be told apart.")
        checked[text] = plain
    return list(checked.values())


def _rows_of(shapes: Any) -> Any:
    """Turns a DataFrame into a dict for each row, without its empty cells. All else is kept."""
    if not hasattr(shapes, "columns") or not hasattr(shapes, "to_dict"):
        return shapes
    columns = {}
    for name, column in shapes.items():
        is_given = column.notna() | column.map(lambda value: value is None)
        # A column of whole numbers turns into floats where it has gaps.
        columns[name] = (column if is_given.all() else column.convert_dtypes()).tolist(), is_given
    return [
        {name: values[row] for name, (values, is_given) in columns.items() if is_given.iloc[row]}
        for row in range(len(shapes))
    ]


def with_defaults(problem: Problem, shape: Shape) -> Shape:
    """The shape as `inputs` sees it, so that the problem's other functions can name any key."""
    keys = calls.parameters(problem.inputs, problem.part("inputs"))[1:]
    defaults = {key.name: key.default for key in keys if key.default is not key.empty}
    return {**defaults, **shape}


def _plain(key: str, value: object) -> object:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple | list):
        for item in value:
            _plain(key, item)
        return value
    is_number = isinstance(value, numbers.Real) and math.isfinite(value)
    if is_number or isinstance(value, str | None) or is_type(value):
        return value
    kinds = "a finite number, text, an element type, None, or a tuple of those"
    raise UsageError(f"Shape key {key!r} must be {kinds}, not {value!r}.")
