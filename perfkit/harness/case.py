"""A problem at one shape, on the host: its inputs, their true answer, and the allowed error."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from perfkit.device.views import is_float
from perfkit.errors import UsageError, describe, unknown
from perfkit.harness import calls, conditioning, tolerance
from perfkit.harness.calls import require
from perfkit.harness.layout import Layout
from perfkit.harness.problem import Output, Problem, Shape, with_defaults
from perfkit.harness.tolerance import Tolerance
from perfkit.harness.variant import Scratch, Variant
from perfkit.runs.records import shape_text

RESERVED = ("stream", "streams")
# Where each of the generator's common methods takes its size.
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


def checked_values(values: Any, what: str, scratch: bool = False) -> dict[str, Any]:
    """Named arrays and scalars. The arrays come back read-only, so that nobody can change them."""
    require(isinstance(values, Mapping), f"{what} must return a dict of names to arrays.")
    checked = {}
    for name, value in values.items():
        usable = isinstance(name, str) and name.isidentifier() and name not in RESERVED
        require(usable, f"{what} gave the name {name!r}, which a variant cannot take.")
        if isinstance(value, np.ndarray):
            require(
                _supported(value.dtype), f"{what} gave {name!r} the type {value.dtype}. {TYPES}"
            )
            value = np.atleast_1d(value).view()
            value.flags.writeable = False
        else:
            allowed = (numbers.Real, np.generic, str, *([Scratch] if scratch else []))
            kind = type(value).__name__
            require(isinstance(value, allowed), f"{what} gave {name!r} as a {kind}. {VALUES}")
        checked[name] = value
    return checked


TYPES = "Use bfloat16, float16, float32, float64, an integer type or bool."
VALUES = "Use a NumPy array or a scalar."


def _supported(dtype: np.dtype) -> bool:
    return (is_float(dtype) or dtype.kind in "iub") and dtype.itemsize <= 8 and dtype.isnative


def _widened(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and is_float(value.dtype):
        return value.astype(np.float64)
    return value.copy() if isinstance(value, np.ndarray) else value


class Case:
    """One draw of inputs. Everything that follows from them is worked out when first needed."""

    def __init__(
        self, problem: Problem, shape: Shape, seed: int, draw: int = 0, limit: float = math.inf
    ) -> None:
        self.problem, self.shape, self.seed, self.draw = problem, shape, seed, draw
        self.keys = with_defaults(problem, shape)
        self.text = shape_text(shape)
        rng = BoundedGenerator(np.random.PCG64([seed, draw] if draw else seed))
        rng.limit = limit
        what = f"{problem.part('inputs')} at {self.text}"
        try:
            made = problem.inputs(rng, **shape)
        except (UsageError, MemoryError):
            raise
        except Exception as error:
            raise UsageError(f"{what} raised {describe(error)}") from error
        self.inputs = checked_values(made, what)
        self.arrays = {k: v for k, v in self.inputs.items() if isinstance(v, np.ndarray)}
        self.input_bytes = sum(array.nbytes for array in self.arrays.values())
        for name in problem.inplace:
            if name not in self.arrays:
                raise unknown("in-place input", name, self.arrays)
        self._allowed: dict[tuple[str, Tolerance | None, bool], np.ndarray] = {}
        self._prepared: dict[Callable[..., Any], dict[str, Any]] = {}

    def another_draw(self) -> "Case":
        return Case(self.problem, self.shape, self.seed, self.draw + 1)

    def _on_wide_inputs(self, part: str, replaced: Mapping[str, np.ndarray]) -> Any:
        fn, what = getattr(self.problem, part), self.problem.part(part)
        names = calls.taken(fn, what, self.inputs, self.keys)
        inputs = {k: _widened(v) for k, v in {**self.inputs, **replaced}.items() if k in names}
        with np.errstate(all="ignore"):
            return calls.call(fn, what, inputs, self.keys)

    def _answer(self, replaced: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        what, inplace = self.problem.part("reference"), self.problem.inplace
        found = self._on_wide_inputs("reference", replaced)
        if not isinstance(found, Mapping):
            single = found is not None and not isinstance(found, tuple | list)
            require(single, f"{what} must return an array, or a dict of names to arrays.")
            found = {inplace[0] if len(inplace) == 1 else "out": found}
        answer = checked_values({name: np.asarray(value) for name, value in found.items()}, what)
        require(any(v.size for v in answer.values()), f"{what} gave no elements at {self.text}.")
        return {name: np.ascontiguousarray(value) for name, value in answer.items()}

    @functools.cached_property
    def expected(self) -> dict[str, np.ndarray]:
        return self._answer({}) if self.problem.reference else {}

    @functools.cached_property
    def outputs(self) -> dict[str, Layout]:
        problem, declared = self.problem, self.problem.outputs
        if callable(declared) and not isinstance(declared, type):
            declared = calls.call(declared, problem.part("outputs"), self.keys)
        if not isinstance(declared, Mapping):
            names = self.expected or problem.inplace or ["out"]
            declared = dict.fromkeys(names, declared)
        names = list(self.expected or dict.fromkeys([*declared, *problem.inplace]))
        for name in [*declared, *problem.inplace]:
            if name not in names:
                raise unknown(f"output of {problem.name!r},", name, names)
        return {name: self._layout(name, declared.get(name)) for name in names}

    def _layout(self, name: str, declared: Any) -> Layout:
        what, expected = f"output {name!r} of {self.problem.name!r}", self.expected.get(name)
        output = declared if isinstance(declared, Output) else Output(declared)
        if name in self.problem.inplace:
            layout = Layout.of(self.arrays[name])
        else:
            require(
                name not in self.inputs, f"The {what} is also an input. Say inplace=[{name!r}]."
            )
            shape = getattr(expected, "shape", None) if output.shape is None else output.shape
            require(shape is not None, f"The {what} needs a shape, as there is no reference.")
            shape = _counts(shape, f"The shape of {what}") or (1,)
            layout = Layout.packed(shape, self._dtype(what, output.dtype, expected))
            if output.strides is not None:
                steps = _counts(output.strides, f"The strides of {what}")
                strides = tuple(step * layout.dtype.itemsize for step in steps)
                require(
                    _separate(shape, strides, layout.dtype.itemsize), f"The {what} has bad strides."
                )
                layout = Layout(shape, layout.dtype, strides)
        if expected is not None:
            both = f"{layout.shape}, and the reference gives {expected.shape}"
            require(layout.shape == expected.shape, f"The {what} has the shape {both}.")
        return layout

    def _dtype(self, what: str, declared: Any, expected: np.ndarray | None) -> np.dtype:
        if declared is not None:
            try:
                dtype = np.dtype(declared)
            except TypeError:
                raise UsageError(f"The {what} has the type {declared!r}. {TYPES}") from None
            require(_supported(dtype), f"The {what} has the type {dtype}. {TYPES}")
            return dtype
        if expected is not None and not is_float(expected.dtype):
            return expected.dtype
        floats = [array.dtype for array in self.arrays.values() if is_float(array.dtype)]
        fallback = np.dtype(np.float32) if expected is None else expected.dtype
        return max(floats, key=lambda dtype: dtype.itemsize, default=fallback)

    def cost(self, fn: Callable[..., float], what: str) -> int:
        value = calls.call(fn, what, self.keys, self.inputs)
        usable = isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
        require(usable, f"{what} must give a count, not {value!r}.")
        return round(value)

    @functools.cached_property
    def flops(self) -> int | None:
        fn = self.problem.flops
        return self.cost(fn, self.problem.part("flops")) if fn else None

    @functools.cached_property
    def bytes(self) -> int:
        if self.problem.bytes:
            return self.cost(self.problem.bytes, self.problem.part("bytes"))
        written = (math.prod(out.shape) * out.dtype.itemsize for out in self.outputs.values())
        return self.input_bytes + sum(written)

    def prepared(self, variant: Variant) -> dict[str, Any]:
        """What the variant's `prepare` gives. An exception in it is the variant's failure."""
        if (prepare := variant.prepare) is None:
            return {}
        if prepare not in self._prepared:
            what = variant.part("prepare")
            values = {**self.keys, **self.inputs}
            names = calls.taken(prepare, what, self.inputs, self.keys)
            made = checked_values(prepare(**{n: values[n] for n in names}), what, scratch=True)
            for name in made:
                require(name not in self.outputs, f"{what} may not replace the output {name!r}.")
            self._prepared[prepare] = made
        return self._prepared[prepare]

    def allowed(self, name: str, given: Tolerance | None, conditioned: bool = False) -> np.ndarray:
        """The largest error that each element of an output may have.

        The `conditioned` default is the wider one, and costs several more runs of the reference.
        """
        key, dtype = (name, given, conditioned), self.outputs[name].dtype
        if key in self._allowed:
            return self._allowed[key]
        if given:
            found = given.allowed(self.expected[name])
        elif conditioned:
            size, probed = tolerance.sizes(self.expected[name]), self._conditioning[name]
            found = self.allowed(name, None) + tolerance.conditioned_extra(size, dtype, *probed)
        else:
            magnitude = self._given_magnitude(name) if self.problem.magnitude else None
            found = tolerance.default_allowed(
                tolerance.sizes(self.expected[name]), dtype, magnitude
            )
        return self._allowed.setdefault(key, found)

    def _given_magnitude(self, name: str) -> np.ndarray | None:
        given = self._on_wide_inputs("magnitude", {})
        given = given.get(name) if isinstance(given, Mapping) else given
        if given is None:
            return None
        shape = self.expected[name].shape
        try:
            return np.broadcast_to(tolerance.sizes(np.atleast_1d(given)), shape)
        except (TypeError, ValueError):
            raise UsageError(
                f"{self.problem.part('magnitude')} must fit the shape {shape}."
            ) from None

    @functools.cached_property
    def _conditioning(self) -> dict[str, tuple[np.ndarray, float]]:
        floats = {name: array for name, array in self.arrays.items() if is_float(array.dtype)}
        return conditioning.probe(self._answer, floats, self.expected, self.seed)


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
