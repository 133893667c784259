"""Learns how a problem amplifies rounding errors, by running its reference on nudged inputs."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from perfkit import arrays
from perfkit.arrays import Array
from perfkit.errors import UsageError
from perfkit.harness.check.float64_copies import float64_copy
from perfkit.spec.tolerance import sizes

Arrays = Mapping[str, Array]
TRIALS = 3
# All elements are nudged by this share, which is far under float32's eps and far over float64's.
NUDGE = 2.0**-32
# A single element is pushed by this share, so that every output that depends on it moves.
PUSH = 2.0**-12


class Conditioning:
    """Estimates that only grow as they are refined, so a variant that fits them early is right.

    sensitivity: how far each element of each output moves per relative change of all the `floats`.
    terms: about how many input elements reach one element of each output.
    """

    def __init__(
        self, reference: Callable[[Arrays], Arrays], floats: Arrays, expected: Arrays, seed: int
    ) -> None:
        self._floats = {name: array for name, array in floats.items() if arrays.count(array)}
        self._expected = expected
        self._rng = np.random.default_rng(seed)
        self._reference = reference
        self.sensitivity: dict[str, Array] = {}
        self.terms = dict.fromkeys(expected, 1.0)
        self.has_inputs = bool(self._floats)
        self.is_complete = not self.has_inputs

    def refine(self) -> None:
        """The first call runs the reference once, which may suffice. The second does the rest."""
        if not self.sensitivity:
            self._nudge_all()
            return
        for trial in range(TRIALS):
            if trial:
                self._nudge_all()
            self._push_one()
        self.is_complete = True

    def _nudge_all(self) -> None:
        nudged = {name: self._nudged(array) for name, array in self._floats.items()}
        for name, moved in self._movement(nudged).items():
            if name in self.sensitivity:
                arrays.namespace(moved).maximum(moved, self.sensitivity[name], out=moved)
            self.sensitivity[name] = moved

    def _nudged(self, array: Array) -> Array:
        flat = float64_copy(array).reshape(-1)
        seed = int(self._rng.integers(1 << 31))

        def nudge(part: slice) -> None:
            flat[part] *= 1 + NUDGE * _uniform(flat[part], seed + part.start)

        arrays.map_slices(nudge, flat)
        return flat.reshape(array.shape)

    def _push_one(self) -> None:
        """If one input reaches r outputs, then an output is reached by r x inputs / outputs."""
        name, largest = max(self._floats.items(), key=lambda item: arrays.count(item[1]))
        flat = float64_copy(largest).reshape(-1)
        flat[int(self._rng.integers(len(flat)))] *= 1 + PUSH
        for output, moved in self._movement({name: flat.reshape(largest.shape)}).items():
            reached = int(arrays.namespace(moved).count_nonzero(moved))
            self.terms[output] = max(self.terms[output], reached * len(flat) / max(len(moved), 1))

    def _movement(self, replaced: Arrays) -> dict[str, Array]:
        """How far each output's elements move, in units of NUDGE, as a flat array."""
        try:
            moved = self._reference(replaced)
        except (UsageError, MemoryError):  # It insists on something that the nudge broke.
            moved = {}
        return {name: _distance(moved.get(name, old), old) for name, old in self._expected.items()}


def _uniform(like: Array, seed: int) -> Array:
    """Random numbers from -1 to 1, made where `like` lies."""
    xp = arrays.namespace(like)
    if xp is np:
        return np.random.default_rng(seed).uniform(-1, 1, len(like))
    generator = xp.Generator(like.device).manual_seed(seed)
    return xp.empty_like(like).uniform_(-1, 1, generator=generator)


def _distance(new: Array, old: Array) -> Array:
    after = (new if new.shape == old.shape else old).reshape(-1)
    before = old.reshape(-1)
    xp = arrays.namespace(old)
    distance = xp.empty_like(before, dtype=xp.float64)
    widened = functools.partial(arrays.cast, dtype=np.float64)

    @np.errstate(all="ignore")
    def subtract(part: slice) -> None:
        distance[part] = sizes(widened(after[part]) - widened(before[part])) / NUDGE

    arrays.map_slices(subtract, before)
    return distance
