"""A case: a problem at one shape, with one draw of its inputs, on the host."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from perfkit.errors import require, unknown
from perfkit.harness.check.inputs import checked_values, draw_inputs
from perfkit.harness.check.layout import Layout
from perfkit.harness.check.outputs import output_layouts
from perfkit.harness.check.reference import Reference
from perfkit.spec import Problem, Shape, Tolerance, Variant, calls, shape_text, with_defaults


class Case:
    """The inputs are drawn at once. All that follows from them is worked out when first needed.

    draw: the number of this draw for the seed.
    limit: the most bytes that one input may take.
    """

    def __init__(
        self, problem: Problem, shape: Shape, seed: int, draw: int = 0, limit: float = math.inf
    ) -> None:
        self.problem = problem
        self.shape = shape
        self.seed = seed
        self.draw = draw
        self.keys = with_defaults(problem, shape)
        self.text = shape_text(shape)
        self.inputs = draw_inputs(problem, shape, [seed, draw] if draw else seed, limit)
        self.arrays = {k: v for k, v in self.inputs.items() if isinstance(v, np.ndarray)}
        self.input_bytes = sum(array.nbytes for array in self.arrays.values())
        for name in problem.inplace:
            if name not in self.arrays:
                raise unknown("in-place input", name, self.arrays)
        self._prepared: dict[object, dict[str, Any]] = {}

    def another_draw(self) -> "Case":
        return Case(self.problem, self.shape, self.seed, self.draw + 1)

    @functools.cached_property
    def _reference(self) -> Reference:
        return Reference(self.problem, self.keys, self.inputs, self.seed, self.text)

    @property
    def expected(self) -> dict[str, np.ndarray]:
        return self._reference.expected

    @functools.cached_property
    def outputs(self) -> dict[str, Layout]:
        return output_layouts(self.problem, self.keys, self.inputs, self.expected)

    def allowed(self, name: str, given: Tolerance | None, conditioned: bool = False) -> np.ndarray:
        return self._reference.allowed(name, self.outputs[name].dtype, given, conditioned)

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
