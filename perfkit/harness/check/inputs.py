"""Draws a problem's inputs, and checks the arrays that users' functions return."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from perfkit import arrays, dtypes
from perfkit.arrays import Array
from perfkit.errors import UsageError, describe, require, unknown
from perfkit.harness.check.layout import INPUT_GUARD, Layout
from perfkit.spec import RESERVED, DeviceKind, Problem, Scratch, Shape, calls, shape_text

# Each of the generator's common methods takes its size at this position.
SIZE_POSITIONS = {"standard_normal": 0, "random": 0, "normal": 2, "uniform": 2, "integers": 2}


class BoundedGenerator(np.random.Generator):
    """Refuses a huge draw at once. The system might grant the memory, and kill us for using it."""

    limit: float = math.inf

    def __getattribute__(self, name: str) -> Any:
        method = super().__getattribute__(name)
        if name not in SIZE_POSITIONS:
            return method

        def bounded(*args: Any, **kwargs: Any) -> Any:
            size = [*args[SIZE_POSITIONS[name] :], kwargs.get("size")][0]
            count = math.prod(map(int, size)) if np.iterable(size) else int(size or 1)
            nbytes = count * np.dtype(kwargs.get("dtype", np.float64)).itemsize
            if nbytes > self.limit:
                raise MemoryError(f"one input alone takes {nbytes / 1e9:,.1f} GB")
            return method(*args, **kwargs)

        return bounded


def checked_values(
    values: Any, what: str, scratch: bool = False, tensors: bool = False
) -> dict[str, Any]:
    """Checks named arrays and scalars. The arrays come back read-only, so that none can change."""
    require(isinstance(values, Mapping), f"{what} must return a dict of names to arrays.")
    checked = {}
    for name, value in values.items():
        usable = isinstance(name, str) and name.isidentifier() and name not in RESERVED
        require(usable, f"{what} gave the name {name!r}, which a variant cannot take.")
        if isinstance(value, np.ndarray):
            refusal = f"{what} gave {name!r} the type {value.dtype}. Use {dtypes.SUPPORTED}."
            require(dtypes.is_supported(value.dtype), refusal)
            value = np.atleast_1d(value).view()
            value.flags.writeable = False
        elif arrays.is_tensor(value):
            advice = 'Say pk.Problem(..., arrays="torch"), or use pk.bench.'
            require(tensors, f"{what} gave {name!r} as a Tensor. {advice}")
        else:
            allowed = (numbers.Real, np.generic, str, *([Scratch] if scratch else []))
            refusal = f"{what} gave {name!r} as a {type(value).__name__}."
            require(isinstance(value, allowed), f"{refusal} Use a NumPy array or a scalar.")
        checked[name] = value
    return checked


def draw_inputs(
    problem: Problem, shape: Shape, seed: int | list[int], limit: float, kind: DeviceKind
) -> dict[str, Any]:
    rng = BoundedGenerator(np.random.PCG64(seed))
    rng.limit = limit
    what = f"{problem.part('inputs')} at {shape_text(shape)}"

    def draw() -> object:
        try:
            return problem.inputs(rng, **shape)
        except (UsageError, MemoryError):
            raise
        except Exception as error:
            raise UsageError(f"{what} raised {describe(error)}") from error

    return _checked_draw(problem, draw, what, seed, kind)


def edge_inputs(
    problem: Problem, name: str, inputs: Mapping[str, Any], keys: Shape, seed: int, kind: DeviceKind
) -> dict[str, Any]:
    """The inputs that an edge case replaces."""
    what = f"the edge case {name!r} of problem {problem.name!r}"
    fn = problem.edge_cases[name]
    seeds = [seed, *name.encode()]
    extra = {**keys, "rng": np.random.default_rng(seeds)}
    taken = calls.taken(fn, what, inputs, extra)
    # The function gets copies, so it may write into them.
    copies = {
        k: arrays.copy(v) if arrays.is_array(v) else v for k, v in inputs.items() if k in taken
    }
    made = _checked_draw(problem, lambda: calls.call(fn, what, copies, extra), what, seeds, kind)
    for key, value in made.items():
        if key not in inputs:
            raise UsageError(f"In {what}: {unknown('input', key, inputs)}")
        if arrays.is_array(old := inputs[key]):
            fits = arrays.is_array(value) and value.shape == old.shape
            require(fits, f"In {what}, {key!r} must be an array of the shape {tuple(old.shape)}.")
            made[key] = _like(old, value)
    return made


def _like(model: Array, values: Array) -> Array:
    """`values` with the type, the strides and the other settings of `model`."""
    if not arrays.is_tensor(model):
        layout = Layout.of(model)
        array = layout.array(layout.image(values.astype(model.dtype), INPUT_GUARD))
        array.flags.writeable = False
        return array
    tensor = values.detach().to(model)
    if 0 not in model.stride():  # An expanded axis has no room for different values.
        tensor = model.new_empty_strided(model.shape, model.stride()).copy_(tensor)
    return tensor.requires_grad_(model.requires_grad)


def _checked_draw(
    problem: Problem, draw: Callable[[], object], what: str, seed: int | list[int], kind: DeviceKind
) -> dict[str, Any]:
    if problem.arrays != "torch":
        return checked_values(draw(), what)
    from perfkit.harness.check import tensors

    device = tensors.device_of(kind)
    with tensors.seeded(device, int(np.random.SeedSequence(seed).generate_state(1)[0])):
        return tensors.checked_inputs(draw(), device, what)
