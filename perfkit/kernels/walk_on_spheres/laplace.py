"""The problem: what the estimates must add up to, and what the walks' lengths say of the cost.

With z = x + iy, the solution is Re z³, and an estimate is cos 3θ at the place where its walk ends.
So the mean of every power of an estimate is known for each start, and no walk need be repeated.
"""

import math
import numbers
from typing import Any

import numpy as np

from perfkit.errors import UsageError
from perfkit.kernels.parts import operands
from perfkit.spec.problem import Output, Problem

REACH = 0.7
LARGEST_MEAN_ERROR = 0.02
# The square of starts has CELLS by CELLS for the picture, and REGIONS by REGIONS for the gate.
CELLS, REGIONS = 16, 4
# Right estimates fail one of the gate's comparisons with a chance of e to minus this.
SURPRISE = 25
# How many of the first walks' lengths are recorded.
SHOWN = 128
_last_truths: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []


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


def _by_cell(cells: np.ndarray, *values: Any) -> np.ndarray:
    return np.array([np.bincount(cells, each, CELLS**2) for each in values], float)


def _truth(starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each walk's cell; by cell their count, and the summed means and variances of e and e²."""
    for known, cells, sums in _last_truths:
        if known is starts:
            return cells, sums
    place = ((starts + REACH) * (CELLS / 2 / REACH)).astype(np.intp).clip(0, CELLS - 1)
    cells, z = place[:, 1] * CELLS + place[:, 0], starts[:, 0] + 1j * starts[:, 1]
    cube = z * z * z
    first, sixth = cube.real, (cube * cube).real
    twelfth = 2 * sixth**2 - np.abs(cube) ** 4
    second, fourth = (1 + sixth) / 2, (3 + 4 * sixth + twelfth) / 8
    sums = _by_cell(cells, None, first, second, second - first**2, fourth - second**2)
    _last_truths[:] = [*_last_truths[-1:], (starts, cells, sums)]  # The gate has two draws.
    return cells, sums


def _noise(variance: Any) -> Any:
    """How far a sum of errors, each at most 2, may be from 0 by chance: Bernstein's bound."""
    return np.sqrt(2 * SURPRISE * np.maximum(variance, 0)) + 4 * SURPRISE / 3


def _most_capped(epsilon: float, cap: int) -> float:
    """A generous bound on the share of walks that meet the cap."""
    return 2 * math.exp(-cap / (2 - 2 * math.log(epsilon)))


def errors(starts: Any, estimates: Any, steps: Any, epsilon: float, cap: int) -> dict[str, Any]:
    """The mean error, and the worst region's errors of e and of e², over what each may be."""
    cells, truth = _truth(starts)
    got = _by_cell(cells, estimates, estimates * estimates)
    side = (-1, REGIONS, CELLS // REGIONS, REGIONS, CELLS // REGIONS)
    count, *rest = np.concatenate([truth, got]).reshape(side).sum(axis=(2, 4))
    off, variance = np.subtract(rest[4:], rest[:2]), np.array(rest[2:4])
    # Ending short of the edge moves both by at most 3·epsilon, and meeting the cap by 2. A share of
    # capped walks beyond what such a cap can give earns nothing.
    capped = min(np.mean(steps >= cap), _most_capped(epsilon, cap))
    worst = (np.abs(off) / (_noise(variance) + count * (3 * epsilon + 2 * capped))).max(axis=(1, 2))
    mean, exact = (np.round(sums / truth[0].clip(1), 4) for sums in (got[0], truth[1]))
    return {
        "mean_error": off[0].sum() / len(cells),
        # A few walks are too noisy for the fixed limit.
        "mean_allowed": max(LARGEST_MEAN_ERROR, _noise(variance[0].sum()) / len(cells)),
        "worst_region": worst[0],
        "worst_region_squared": worst[1],
        "solution": mean.reshape(CELLS, CELLS),
        "exact": exact.reshape(CELLS, CELLS),
    }


def check(starts: Any, estimates: Any, steps: Any, epsilon: float, cap: int) -> str | None:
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
    most = len(steps) * _most_capped(epsilon, cap)
    if (capped := np.count_nonzero(steps == cap)) > most + _noise(most):
        return f"{capped:,} walks met the cap, far more than can"
    return None


def cost_model(steps: np.ndarray, cap: int) -> dict[str, Any]:
    """`fold` pays the cap for a walk, `while_loop` its warp's longest, `persistent` the mean."""
    histogram = np.bincount(steps.clip(0, cap))
    ranks = np.searchsorted(histogram.cumsum(), np.array([0.5, 0.9, 0.99]) * len(steps))
    mean, longest = steps.mean(), np.maximum.reduceat(steps, np.arange(0, len(steps), 32)).mean()
    with np.errstate(all="ignore"):
        return {
            "mean": mean,
            **dict(zip(("p50", "p90", "p99"), ranks, strict=True)),
            "max": steps.max(),
            "capped": np.count_nonzero(steps >= cap),
            "warp_longest": longest,
            "predicted": cap / longest,
            "headroom": longest / mean,
            "histogram": histogram,
            "first": steps[:SHOWN].copy(),
        }


def observe(starts: Any, estimates: Any, steps: Any, epsilon: float, cap: int) -> dict[str, Any]:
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
)
