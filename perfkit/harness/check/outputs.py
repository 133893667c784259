"""Works out the shape, type and strides of a case's outputs."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from perfkit import arrays, dtypes
from perfkit.arrays import Array
from perfkit.dtypes import is_float
from perfkit.errors import UsageError, require, unknown
from perfkit.harness.check.layout import Layout
from perfkit.harness.check.reference import Reference
from perfkit.spec import Output, Problem, Shape, calls


def output_layouts(
    problem: Problem, keys: Shape, inputs: Mapping[str, Any], reference: Reference
) -> dict[str, Layout]:
    """What the problem declares counts first. The rest follows the reference and the inputs."""
    expected = reference.expected
    declared = problem.outputs
    if callable(declared) and not isinstance(declared, type):
        declared = calls.call(declared, problem.part("outputs"), keys)
    if not isinstance(declared, Mapping):
        declared = dict.fromkeys(expected or problem.inplace or ["out"], declared)
    names = list(expected or dict.fromkeys([*declared, *problem.inplace]))
    for name in [*declared, *problem.inplace]:
        if name not in names:
            raise unknown(f"output of {problem.name!r},", name, names)
    types = [arrays.dtype_of(value) for value in inputs.values() if arrays.is_array(value)]
    layouts = {}
    for name in names:
        what = f"output {name!r} of {problem.name!r}"
        if name in reference.inplace:
            layout = Layout.of(inputs[name])
        else:
            require(name not in inputs, f"The {what} is also an input. Say inplace=[{name!r}].")
            usual = reference.dtypes.get(name) or _usual_dtype(expected.get(name), types)
            layout = _layout(what, declared.get(name), expected.get(name), usual)
        if name in expected:
            both = f"{layout.shape}, and the reference gives {tuple(expected[name].shape)}"
            fits = (layout.shape or (1,)) == expected[name].shape
            require(fits, f"The {what} has the shape {both}.")
        layouts[name] = layout
    return layouts


def _layout(what: str, declared: Any, expected: Array | None, usual: np.dtype) -> Layout:
    output = declared if isinstance(declared, Output) else Output(declared)
    given = getattr(expected, "shape", None) if output.shape is None else output.shape
    require(given is not None, f"The {what} needs a shape, as there is no reference.")
    shape = _counts(given, f"The shape of {what}") or (1,)
    dtype = usual if output.dtype is None else _declared_dtype(what, output.dtype)
    if output.strides is None:
        return Layout.packed(shape, dtype)
    steps = _counts(output.strides, f"The strides of {what}")
    strides = tuple(step * dtype.itemsize for step in steps)
    require(_separate(shape, strides, dtype.itemsize), f"The {what} has bad strides.")
    return Layout(shape, dtype, strides)


def _declared_dtype(what: str, given: object) -> np.dtype:
    advice = f"Use {dtypes.SUPPORTED}."
    try:
        dtype = arrays.numpy_dtype(given)
    except TypeError:
        raise UsageError(f"The {what} has the type {given!r}. {advice}") from None
    require(dtypes.is_supported(dtype), f"The {what} has the type {dtype}. {advice}")
    return dtype


def _usual_dtype(expected: Array | None, inputs: list[np.dtype]) -> np.dtype:
    """A float output has the widest float type among the inputs."""
    own = np.dtype(np.float32) if expected is None else arrays.dtype_of(expected)
    if not is_float(own):
        return own
    return max(filter(is_float, inputs), key=lambda dtype: dtype.itemsize, default=own)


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
