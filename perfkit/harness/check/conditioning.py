"""Learns how a problem amplifies rounding errors, by running its reference on nudged inputs."""

from collections.abc import Callable, Mapping

import numpy as np

from perfkit.errors import UsageError
from perfkit.spec.tolerance import sizes

Arrays = Mapping[str, np.ndarray]
TRIALS = 3
# All elements are nudged by this share, which is far under float32's eps and far over float64's.
NUDGE = 2.0**-32
# A single element is pushed by this share, so that every output that depends on it moves.
PUSH = 2.0**-12


def estimate(
    reference: Callable[[Arrays], Arrays], floats: Arrays, expected: Arrays, seed: int
) -> dict[str, tuple[np.ndarray, float]]:
    """For each output, returns its elements' sensitivity, and about how many terms each has.

    The sensitivity is how far an element moves per relative change of all the `floats`.
    """
    rng = np.random.default_rng(seed)

    def movement(replaced: Arrays) -> Arrays:
        try:
            moved = reference(replaced)
        except UsageError:  # The reference insists on something that the nudge broke.
            moved = expected
        with np.errstate(all="ignore"):
            return {
                name: sizes(np.subtract(moved.get(name, before), before, dtype=np.float64))
                if moved.get(name, before).shape == before.shape
                else np.zeros(before.shape)
                for name, before in expected.items()
            }

    wide = {name: array.astype(np.float64) for name, array in floats.items() if array.size}
    sensitivity = {name: np.zeros(before.shape) for name, before in expected.items()}
    terms = dict.fromkeys(expected, 1.0)
    for _ in range(TRIALS if wide else 0):
        nudged = {k: v * (1 + NUDGE * rng.uniform(-1, 1, v.shape)) for k, v in wide.items()}
        for name, moved in movement(nudged).items():
            np.maximum(sensitivity[name], moved / NUDGE, out=sensitivity[name])
        # If one input reaches r outputs, then an output is reached by r x inputs / outputs.
        largest = max(wide, key=lambda name: wide[name].size)
        pushed = wide[largest].copy()
        pushed.flat[rng.integers(pushed.size)] *= 1 + PUSH
        for name, moved in movement({largest: pushed}).items():
            reached = np.count_nonzero(moved) * pushed.size / max(moved.size, 1)
            terms[name] = max(terms[name], reached)
    return {name: (sensitivity[name], terms[name]) for name in expected}
