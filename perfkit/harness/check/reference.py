"""The true answer for one draw of inputs, and how far a variant's may lie from it."""

import functools
from collections.abc import Mapping
from typing import Literal

import numpy as np

from perfkit.dtypes import is_float
from perfkit.errors import UsageError, require
from perfkit.harness.check import conditioning, default_tolerance
from perfkit.harness.check.inputs import checked_values
from perfkit.spec import Problem, Shape, calls
from perfkit.spec.tolerance import Tolerance, sizes


class Reference:
    """Runs the problem's reference on inputs widened to float64. `where` names the shape."""

    def __init__(
        self, problem: Problem, keys: Shape, inputs: Mapping[str, object], seed: int, where: str
    ) -> None:
        self._problem = problem
        self._keys = keys
        self._inputs = inputs
        self._seed = seed
        self._where = where
        self._allowed: dict[tuple[str, Tolerance | None, bool], np.ndarray] = {}

    @functools.cached_property
    def expected(self) -> dict[str, np.ndarray]:
        return self._answer({}) if self._problem.reference else {}

    def allowed(
        self, name: str, dtype: np.dtype, given: Tolerance | None, conditioned: bool = False
    ) -> np.ndarray:
        """The largest error that each element of an output may have.

        The `conditioned` default is the wider one, and costs several more runs of the reference.
        """
        key = name, given, conditioned
        if key in self._allowed:
            return self._allowed[key]
        expected = self.expected[name]
        if given:
            found = given.allowed(expected)
        elif conditioned:
            sensitivity, terms = self._conditioning[name]
            extra = default_tolerance.conditioned_extra(sizes(expected), dtype, sensitivity, terms)
            found = self.allowed(name, dtype, None) + extra
        else:
            magnitude = self._magnitude(name) if self._problem.magnitude else None
            found = default_tolerance.default_allowed(sizes(expected), dtype, magnitude)
        return self._allowed.setdefault(key, found)

    def _call(
        self, part: Literal["reference", "magnitude"], replaced: Mapping[str, np.ndarray]
    ) -> object:
        fn = getattr(self._problem, part)
        what = self._problem.part(part)
        names = calls.taken(fn, what, self._inputs, self._keys)
        inputs = {k: _widened(v) for k, v in {**self._inputs, **replaced}.items() if k in names}
        with np.errstate(all="ignore"):
            return calls.call(fn, what, inputs, self._keys)

    def _answer(self, replaced: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        what = self._problem.part("reference")
        inplace = self._problem.inplace
        found = self._call("reference", replaced)
        if not isinstance(found, Mapping):
            single = found is not None and not isinstance(found, tuple | list)
            require(single, f"{what} must return an array, or a dict of names to arrays.")
            found = {inplace[0] if len(inplace) == 1 else "out": found}
        answer = checked_values({name: np.asarray(value) for name, value in found.items()}, what)
        require(any(v.size for v in answer.values()), f"{what} gave no elements at {self._where}.")
        return {name: np.ascontiguousarray(value) for name, value in answer.items()}

    def _magnitude(self, name: str) -> np.ndarray | None:
        given = self._call("magnitude", {})
        given = given.get(name) if isinstance(given, Mapping) else given
        if given is None:
            return None
        shape = self.expected[name].shape
        try:
            return np.broadcast_to(sizes(np.atleast_1d(np.asarray(given))), shape)
        except (TypeError, ValueError):
            what = self._problem.part("magnitude")
            raise UsageError(f"{what} must fit the shape {shape}.") from None

    @functools.cached_property
    def _conditioning(self) -> dict[str, tuple[np.ndarray, float]]:
        arrays = {k: v for k, v in self._inputs.items() if isinstance(v, np.ndarray)}
        floats = {name: array for name, array in arrays.items() if is_float(array.dtype)}
        return conditioning.estimate(self._answer, floats, self.expected, self._seed)


def _widened(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic) and is_float(value.dtype):
        return value.astype(np.float64)
    return value.copy() if isinstance(value, np.ndarray) else value
