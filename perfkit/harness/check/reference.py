"""The true answer for one draw of inputs, and how far a variant's may lie from it."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from perfkit import arrays
from perfkit.arrays import Array
from perfkit.dtypes import Unit, is_float, unit_of
from perfkit.errors import UsageError, require
from perfkit.harness.check import default_tolerance
from perfkit.harness.check.conditioning import Conditioning
from perfkit.harness.check.float64_copies import float64_copy
from perfkit.harness.check.inputs import checked_values
from perfkit.spec import Problem, Shape, calls
from perfkit.spec.tolerance import Scale, Tolerance, sizes

# It takes a slice of the flat output, and the true magnitudes there. It gives the allowed errors.
Bound = Callable[[slice, Array], Array]


class Reference:
    """Runs a NumPy reference on inputs widened to float64.

    arrays: those of the `inputs` that are arrays.
    where: names the shape.
    """

    def __init__(
        self,
        problem: Problem,
        keys: Shape,
        inputs: Mapping[str, Any],
        arrays: Mapping[str, Array],
        seed: int,
        where: str,
    ) -> None:
        self._problem = problem
        self._keys = keys
        self._inputs = inputs
        self._arrays = arrays
        self._seed = seed
        self._where = where
        self._scales: dict[str, Scale] = {}
        self._magnitudes: dict[str, Array | None] = {}
        # The true outputs are contiguous, and have at least one axis.
        self.expected: dict[str, Array] = {}
        self.inplace = tuple(problem.inplace)
        # Only a PyTorch reference tells what follows. `TorchReference` explains it.
        self.dtypes: dict[str, np.dtype] = {}
        self.native: dict[str, Array] = {}
        self.aliases: set[str] = set()
        self.updates_weights = False
        self.precision: str | None = None
        self.unjudged_grads = False
        if problem.reference:
            self._solve()

    def _solve(self) -> None:
        self.expected = self._answer({})

    def operations(self) -> tuple[int | None, Unit]:
        """The flops if they can be counted, and the highest roof that the inputs' types suggest."""
        by_size = sorted(self._arrays.values(), key=arrays.count, reverse=True)
        types = [arrays.dtype_of(array) for array in by_size if arrays.count(array) > 1]
        if types[:1] == [np.int8]:
            return None, "int8"
        narrowest = min(filter(is_float, types), key=lambda dtype: dtype.itemsize, default=None)
        return None, "fp32" if narrowest is None else unit_of(narrowest)

    def scale(self, name: str) -> Scale:
        return self._scales.setdefault(name, Scale(self.expected[name]))

    def bounds(
        self, name: str, dtype: np.dtype, given: Tolerance | None
    ) -> Iterator[tuple[Bound, float]]:
        """An output's allowed errors. Each later bound is wider, and may run the reference again.

        One that allows for a long sum comes with how many of the terms could hide in it, and any
        other with 0.
        """
        scale = self.scale(name)
        if given or not is_float(dtype):
            tolerance = given or Tolerance()
            shared = tolerance.shared(scale)
            yield lambda part, size: tolerance.rtol * size + shared, 0
            return
        declared = self._magnitude(name)
        usual = default_tolerance.usual_magnitude(scale) if declared is None else 0.0

        def default(part: slice, size: Array) -> Array:
            magnitude = usual if declared is None else declared[part]
            return default_tolerance.default_allowed(size, dtype, magnitude)

        yield default, 0
        for conditioning in self._refined_conditioning():
            sensitivity = conditioning.sensitivity[name]
            whole = scale.rms, Scale(sensitivity).typical
            bound = functools.partial(_conditioned, default, dtype, sensitivity, *whole)
            terms = conditioning.terms[name]
            if (hidden := default_tolerance.hidden_terms(dtype, *whole, terms)) >= 1:
                yield functools.partial(bound, default_tolerance.REDUCTION), 0
            yield functools.partial(bound, terms), hidden

    def precision_bounds(self, name: str, dtype: np.dtype) -> Iterator[tuple[Bound, float]]:
        """Ever wider bounds that most elements must also meet, with how many need not."""
        return iter(())

    def _refined_conditioning(self) -> Iterator[Conditioning]:
        conditioning = self._conditioning
        if conditioning.sensitivity:
            yield conditioning
        while not conditioning.is_complete:
            conditioning.refine()
            yield conditioning

    @functools.cached_property
    def _conditioning(self) -> Conditioning:
        floats = {k: v for k, v in self._arrays.items() if is_float(v.dtype)}
        return Conditioning(self._answer, floats, self.expected, self._seed)

    def _call(self, part: Literal["reference", "magnitude"], replaced: Mapping[str, Array]) -> Any:
        fn = getattr(self._problem, part)
        what = self._problem.part(part)
        names = calls.taken(fn, what, self._inputs, self._keys)
        kept = {k: _widened(v) for k, v in self._inputs.items() if k in names and k not in replaced}
        with np.errstate(all="ignore"):
            return calls.call(fn, what, {**kept, **replaced}, self._keys)

    def _answer(self, replaced: Mapping[str, Array]) -> dict[str, Array]:
        what = self._problem.part("reference")
        found = self._call("reference", replaced)
        if not isinstance(found, Mapping):
            single = found is not None and not isinstance(found, tuple | list)
            require(single, f"{what} must return an array, or a dict of names to arrays.")
            found = {self.inplace[0] if len(self.inplace) == 1 else "out": found}
        answer = checked_values({name: np.asarray(value) for name, value in found.items()}, what)
        require(any(v.size for v in answer.values()), f"{what} gave no elements at {self._where}.")
        return {name: np.ascontiguousarray(value) for name, value in answer.items()}

    def _magnitude(self, name: str) -> Array | None:
        """The problem's own `magnitude` of each element, as a flat array."""
        if self._problem.magnitude is None or name in self._magnitudes:
            return self._magnitudes.get(name)
        given = self._call("magnitude", {})
        given = given.get(name) if isinstance(given, Mapping) else given
        expected = self.expected[name]
        xp = arrays.namespace(expected)
        try:
            if given is not None:
                given = xp.asarray(given, device=expected.device)
                given = xp.broadcast_to(sizes(xp.atleast_1d(given)), expected.shape).reshape(-1)
        except (TypeError, ValueError, RuntimeError):
            what = self._problem.part("magnitude")
            raise UsageError(f"{what} must fit the shape {tuple(expected.shape)}.") from None
        return self._magnitudes.setdefault(name, given)


def _conditioned(
    default: Bound,
    dtype: np.dtype,
    sensitivity: Array,
    rms: float,
    typical: float,
    terms: float,
    part: slice,
    size: Array,
) -> Array:
    extra = default_tolerance.conditioned_extra(size, dtype, rms, sensitivity[part], typical, terms)
    return default(part, size) + extra


def _widened(value: object) -> object:
    if isinstance(value, np.generic) and is_float(value.dtype):
        return value.astype(np.float64)
    if isinstance(value, np.ndarray):
        return float64_copy(value) if is_float(value.dtype) else value.copy()
    return value
