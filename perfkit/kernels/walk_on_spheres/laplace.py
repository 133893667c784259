"""The problem: a statistical check of the estimates, and a cost model from the walks' lengths.

With z = x + iy, the solution is Re z³, and an estimate e is cos 3θ at the point where its walk
ends. So every moment of e is known exactly for each start, and the check need not repeat any walk.
"""

import math
import numbers
from typing import Any

import numpy as np

from perfkit.errors import UsageError
from perfkit.kernels.parts import operands
from perfkit.spec.problem import Output, Problem

# Both coordinates of a start lie between -REACH and REACH.
REACH = 0.7
MAX_MEAN_ERROR = 0.02
# The square of starts is cut into CELLS² cells for the picture, and REGIONS² regions for the gate.
CELLS, REGIONS = 16, 4
# Correct estimates fail any one of the gate's comparisons with a chance of about exp(-SURPRISE).
SURPRISE = 25
# The lengths of this many walks are recorded one by one.
SHOWN = 128
# This caches the results of `_exact_moments` for the gate's two draws of inputs.
_cached_moments: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []


def check_settings(epsilon: float, cap: int, seed_a: int, seed_b: int) -> None:
    if not isinstance(epsilon, numbers.Real) or not 0 < float(epsilon) < 1:
        raise UsageError(f"epsilon must lie between 0 and 1, not {epsilon!r}.")
    limits = {
        "cap": (cap, 1, 2**20),
        "seed_a": (seed_a, 0, 2**32 - 1),
        "seed_b": (seed_b, 0, 2**32 - 1),
    }
    for name, (value, least, most) in limits.items():
        if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
            raise UsageError(
                f"{name} must be a whole number from {least} to {most:,}, not {value!r}."
            )


def inputs(
    rng: np.random.Generator, walks: int, epsilon: float, cap: int, seed_a: int = 1, seed_b: int = 2
) -> dict[str, np.ndarray]:
    operands.counts(walks=walks)
    check_settings(epsilon, cap, seed_a, seed_b)
    return {"starts": (2 * rng.random((walks, 2), np.float32) - 1) * np.float32(REACH)}


def _by_cell(cells: np.ndarray, *values: np.ndarray | None) -> np.ndarray:
    """Sums each array over each cell's walks. None counts the walks."""
    return np.array([np.bincount(cells, each, CELLS**2) for each in values], float)


def _exact_moments(starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each walk's cell, and five sums over each cell's walks.

    Those are the count, the means of e and of e², and the variances of e and of e².
    """
    for known, cells, sums in _cached_moments:
        if known is starts:
            return cells, sums
    place = ((starts + REACH) * (CELLS / 2 / REACH)).astype(np.intp).clip(0, CELLS - 1)
    cells = place[:, 1] * CELLS + place[:, 0]
    z = starts[:, 0] + 1j * starts[:, 1]
    cube = z * z * z
    # The mean of cos nθ over the ends of walks from z is Re zⁿ, and powers of cos 3θ expand into
    # such terms. `first`, `second` and `fourth` are the means of e, e² and e⁴.
    first = cube.real
    sixth = (cube * cube).real
    twelfth = 2 * sixth**2 - np.abs(cube) ** 4
    second = (1 + sixth) / 2
    fourth = (3 + 4 * sixth + twelfth) / 8
    sums = _by_cell(cells, None, first, second, second - first**2, fourth - second**2)
    _cached_moments[:] = [*_cached_moments[-1:], (starts, cells, sums)]
    return cells, sums


def _noise(variance: np.ndarray | float) -> np.ndarray:
    """Bernstein's bound on how far a sum of errors, each at most 2, may be from 0 by chance."""
    return np.sqrt(2 * SURPRISE * np.maximum(variance, 0)) + 4 * SURPRISE / 3


def _max_capped_share(epsilon: float, cap: int) -> float:
    """A generous bound on the share of walks that reach the cap."""
    return 2 * math.exp(-cap / (2 - 2 * math.log(epsilon)))


def errors(
    starts: np.ndarray, estimates: np.ndarray, steps: np.ndarray, epsilon: float, cap: int
) -> dict[str, Any]:
    """Returns the mean error, and the worst region's errors in e and e² relative to their limit."""
    cells, truth = _exact_moments(starts)
    got = _by_cell(cells, estimates, estimates * estimates)
    side = (-1, REGIONS, CELLS // REGIONS, REGIONS, CELLS // REGIONS)
    by_region = np.concatenate([truth, got]).reshape(side).sum(axis=(2, 4))
    count, expected, variance, found = np.split(by_region, [1, 3, 5])
    off = found - expected
    # Stopping short of the edge biases e and e² by at most 3·epsilon, and reaching the cap by 2.
    # The share of capped walks is limited, so that a kernel gains no slack by claiming more.
    capped = min(float(np.mean(steps >= cap)), _max_capped_share(epsilon, cap))
    allowed = _noise(variance) + count * (3 * epsilon + 2 * capped)
    worst = (np.abs(off) / allowed).max(axis=(1, 2))
    mean, exact = (np.round(sums / truth[0].clip(1), 4) for sums in (got[0], truth[1]))
    return {
        "mean_error": off[0].sum() / len(cells),
        # A few walks are too noisy for the fixed limit.
        "mean_allowed": max(MAX_MEAN_ERROR, _noise(variance[0].sum()) / len(cells)),
        "worst_region": worst[0],
        "worst_region_squared": worst[1],
        "solution": mean.reshape(CELLS, CELLS),
        "exact": exact.reshape(CELLS, CELLS),
    }


def check(
    starts: np.ndarray, estimates: np.ndarray, steps: np.ndarray, epsilon: float, cap: int
) -> str | None:
    if not (np.abs(estimates) <= 1.001).all() or steps.min() < 0 or steps.max() > cap:
        return "an estimate is no value of the edge, or a count of steps is not from 0 to the cap"
    found = errors(starts, estimates, steps, epsilon, cap)
    if not abs(found["mean_error"]) <= found["mean_allowed"]:
        return f"the mean error is {found['mean_error']:.3g}, allowed ±{found['mean_allowed']:.3g}"
    for key, what in (("worst_region", "mean"), ("worst_region_squared", "mean square")):
        if not found[key] <= 1:
            return f"a region's {what} is off by {found[key]:.3g} times what chance and bias allow"
    if (1 - np.hypot(*starts[steps == 0].T) > epsilon + 1e-6).any():
        return "a walk that starts far from the edge took no step"
    most = len(steps) * _max_capped_share(epsilon, cap)
    if (capped := np.count_nonzero(steps == cap)) > most + _noise(most):
        return f"{capped:,} walks met the cap, far more than can"
    return None


def cost_model(steps: np.ndarray, cap: int) -> dict[str, Any]:
    """A walk costs `fold` the cap, `while_loop` its warp's longest walk, `persistent` the mean."""
    histogram = np.bincount(steps.clip(0, cap))
    percentiles = np.searchsorted(histogram.cumsum(), np.array([0.5, 0.9, 0.99]) * len(steps))
    mean = steps.mean()
    longest = np.maximum.reduceat(steps, np.arange(0, len(steps), 32)).mean()
    with np.errstate(all="ignore"):
        return {
            "mean": mean,
            **dict(zip(("p50", "p90", "p99"), percentiles, strict=True)),
            "max": steps.max(),
            "capped": np.count_nonzero(steps >= cap),
            "warp_longest": longest,
            "predicted": cap / longest,
            "headroom": longest / mean,
            "histogram": histogram,
            "first": steps[:SHOWN].copy(),
        }


def observe(
    starts: np.ndarray, estimates: np.ndarray, steps: np.ndarray, epsilon: float, cap: int
) -> dict[str, Any]:
    return errors(starts, estimates, steps, epsilon, cap) | cost_model(steps, cap)


problem = Problem(
    "walk_on_spheres",
    inputs,
    check=check,
    observe=observe,
    outputs=lambda walks: {
        "estimates": Output("float32", [walks]),
        "steps": Output("int32", [walks]),
    },
    identical=True,
    unit="none",
    edge_cases={"zero": lambda starts: {"starts": np.zeros_like(starts)}},
)
