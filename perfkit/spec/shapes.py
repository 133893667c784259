"""Checks the shapes that a problem is to be measured at."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from perfkit.errors import UsageError, require, unknown
from perfkit.spec import calls
from perfkit.spec.problem import Problem
from perfkit.spec.terms import Shape


def checked_shapes(problem: Problem, shapes: Any) -> list[Shape]:
    """The shapes as dicts of plain values, with keys in the order that `inputs` names them."""
    shapes = [shapes] if isinstance(shapes, Mapping) else shapes
    example = "such as shapes=[{'n': 4096}]"
    require(shapes is None or np.iterable(shapes), f"shapes must be a list of dicts, {example}.")
    shapes = [] if shapes is None else list(shapes)
    require(bool(shapes), f"No shapes were given for {problem.name!r}. Pass some, {example}.")
    found = calls.parameters(problem.inputs, problem.part("inputs"))
    require(bool(found), f"{problem.part('inputs')} must take a random generator first.")
    keys = [p for p in found[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    names = [key.name for key in keys]
    takes_any_key = found[-1].kind is found[-1].VAR_KEYWORD
    checked: list[Shape] = []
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
        twice = list(map(str, plain.items())) in [list(map(str, s.items())) for s in checked]
        require(not twice, f"The shape {plain} is given twice.")
        checked.append(plain)
    return checked


def with_defaults(problem: Problem, shape: Shape) -> Shape:
    """The shape as `inputs` sees it, so that the problem's other functions can name any key."""
    keys = calls.parameters(problem.inputs, problem.part("inputs"))[1:]
    defaults = {key.name: key.default for key in keys if key.default is not key.empty}
    return {**defaults, **shape}


def _plain(key: str, value: object) -> object:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str) or (isinstance(value, numbers.Real) and math.isfinite(value)):
        return value
    raise UsageError(f"Shape key {key!r} must be a finite number or text, not {value!r}.")
