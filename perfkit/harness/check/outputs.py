"""Works out the shape, type and strides of a case's outputs."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from perfkit import dtypes
from perfkit.dtypes import is_float
from perfkit.errors import UsageError, require, unknown
from perfkit.harness.check.layout import Layout
from perfkit.spec import Output, Problem, Shape, calls

Arrays = Mapping[str, np.ndarray]


def output_layouts(
    problem: Problem, keys: Shape, inputs: Mapping[str, object], expected: Arrays
) -> dict[str, Layout]:
    """What the problem declares counts first. The rest follows the reference and the inputs."""
    declared = problem.outputs
    if callable(declared) and not isinstance(declared, type):
        declared = calls.call(declared, problem.part("outputs"), keys)
    if not isinstance(declared, Mapping):
        declared = dict.fromkeys(expected or problem.inplace or ["out"], declared)
    names = list(expected or dict.fromkeys([*declared, *problem.inplace]))
    for name in [*declared, *problem.inplace]:
        if name not in names:
            raise unknown(f"output of {problem.name!r},", name, names)
    arrays = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
    layouts = {}
    for name in names:
        what = f"output {name!r} of {problem.name!r}"
        if name in problem.inplace:
            layout = Layout.of(arrays[name])
        else:
            require(name not in inputs, f"The {what} is also an input. Say inplace=[{name!r}].")
            layout = _layout(what, declared.get(name), expected.get(name), arrays)
        if name in expected:
            both = f"{layout.shape}, and the reference gives {expected[name].shape}"
            require(layout.shape == expected[name].shape, f"The {what} has the shape {both}.")
        layouts[name] = layout
    return layouts


def _layout(what: str, declared: Any, expected: np.ndarray | None, inputs: Arrays) -> Layout:
    output = declared if isinstance(declared, Output) else Output(declared)
    given = getattr(expected, "shape", None) if output.shape is None else output.shape
    require(given is not None, f"The {what} needs a shape, as there is no reference.")
    shape = _counts(given, f"The shape of {what}") or (1,)
    dtype = _dtype(what, output, expected, inputs)
    if output.strides is None:
        return Layout.packed(shape, dtype)
    steps = _counts(output.strides, f"The strides of {what}")
    strides = tuple(step * dtype.itemsize for step in steps)
    require(_separate(shape, strides, dtype.itemsize), f"The {what} has bad strides.")
    return Layout(shape, dtype, strides)


def _dtype(what: str, output: Output, expected: np.ndarray | None, inputs: Arrays) -> np.dtype:
    if output.dtype is not None:
        advice = f"Use {dtypes.SUPPORTED}."
        try:
            dtype = np.dtype(output.dtype)
        except TypeError:
            raise UsageError(f"The {what} has the type {output.dtype!r}. {advice}") from None
        require(dtypes.is_supported(dtype), f"The {what} has the type {dtype}. {advice}")
        return dtype
    if expected is not None and not is_float(expected.dtype):
        return expected.dtype
    floats = [array.dtype for array in inputs.values() if is_float(array.dtype)]
    fallback = np.dtype(np.float32) if expected is None else expected.dtype
    return max(floats, key=lambda dtype: dtype.itemsize, default=fallback)


def _counts(value: Any, what: str) -> tuple[int, ...]:
    items = list(value) if np.iterable(value) else [value]
    usable = all(isinstance(item, numbers.Integral) and int(item) >= 0 for item in items)
    require(usable, f"{what} must be whole numbers, not {value!r}.")
    return tuple(map(int, items))


def _separate(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    """Whether these strides give every element a place of its own."""
    if len(strides) != len(shape):
        return False
    reach = itemsize
    for stride, count in sorted(zip(strides, shape, strict=True)):
        if stride < 0 or (count > 1 and stride < reach):
            return False
        reach += stride * (count - 1)
    return True
