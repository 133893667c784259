"""Summaries, the bootstrap and verdicts.

Samples come in blocks. A block shares buffer addresses and graph instances, which bias its times
together, so the bootstrap draws whole blocks first and samples within them second.
"""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

CONFIDENCE = 0.95
RESAMPLES = 2000
# A difference matters if it is over this share of the time, and over this many microseconds.
THRESHOLD = 0.02
THRESHOLD_US = 0.05
# With fewer blocks than this, a bootstrap interval says nothing about the next run.
FEWEST_BLOCKS = 4
# With fewer rounds than this, chance alone puts all but one on the same side over 1% of the time.
FEW_ROUNDS = 12

Blocks = Sequence[Sequence[float]]
Verdict = Literal["improved", "regressed", "within-noise", "inconclusive"]


class Interval(NamedTuple):
    """An estimate with its 95% confidence interval."""

    estimate: float
    low: float
    high: float


class Ratio(NamedTuple):
    """A speedup with its 95% confidence interval, and what that shows."""

    speedup: float
    low: float
    high: float
    verdict: Verdict


@functools.lru_cache(maxsize=16)
def _draws(blocks: int, rounds: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    which = rng.integers(blocks, size=(RESAMPLES, blocks, 1))
    return which, rng.random((RESAMPLES, blocks, rounds))


def median_interval(blocks: Blocks, seed: int = 0) -> Interval:
    """The median of all samples, with its two-level percentile bootstrap interval."""
    return _median_interval(tuple(map(tuple, blocks)), seed)


@functools.lru_cache(maxsize=2**14)  # Each selection of a run asks for the same rows again.
def _median_interval(blocks: Blocks, seed: int) -> Interval:
    sizes = np.array([len(block) for block in blocks])
    values = np.concatenate(blocks)
    which, within = _draws(len(sizes), math.ceil(sizes.mean()), seed)
    starts = np.cumsum(sizes) - sizes
    picked = values[starts[which] + (within * sizes[which]).astype(int)].reshape(RESAMPLES, -1)
    picked.sort(axis=1)
    count = picked.shape[1]
    medians = (picked[:, (count - 1) // 2] + picked[:, count // 2]) / 2
    low, high = np.quantile(medians, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    middle = float(np.median(values))
    return Interval(middle, min(float(low), middle), max(float(high), middle))


def summary(blocks: Blocks, seed: int = 0) -> dict[str, float]:
    """The time columns of a frame's row."""
    values = np.concatenate(blocks)
    median, low, high = median_interval(blocks, seed)
    return {
        "median_us": median,
        "ci_low_us": low,
        "ci_high_us": high,
        "min_us": float(values.min()),
        "mean_us": float(values.mean()),
        "p95_us": float(np.percentile(values, 95)),
        "max_us": float(values.max()),
    }


def verdict(low: float, high: float, baseline_us: float) -> Verdict:
    """What a speedup's interval shows, given the smallest difference that matters."""
    upper = 1 + max(THRESHOLD, THRESHOLD_US / baseline_us)
    if low > upper:
        return "improved"
    if high < 1 / upper:
        return "regressed"
    return "within-noise" if 1 / upper <= low and high <= upper else "inconclusive"


def speedup(baseline: Blocks, candidate: Blocks, seed: int = 0) -> Ratio:
    """How many times faster `candidate` is, from samples that pair up round by round."""
    logs = [np.log(np.divide(b, c)).tolist() for b, c in zip(baseline, candidate, strict=True)]
    middle, low, high = (math.exp(value) for value in median_interval(logs, seed))
    if len(logs) < FEWEST_BLOCKS:
        return Ratio(middle, low, high, "inconclusive")
    found = verdict(low, high, float(np.median(np.concatenate(baseline))))
    rounds = np.concatenate(logs)
    disagree = len(rounds) < FEW_ROUNDS and rounds.min() <= 0 <= rounds.max()
    if disagree and found in ("improved", "regressed"):
        found = "inconclusive"
    return Ratio(middle, low, high, found)


def geometric_mean(values: Sequence[float]) -> float:
    """The geometric mean, or NaN if there are no values."""
    return math.exp(np.mean(np.log(values))) if len(values) else math.nan


def proportion_interval(hits: int, tries: int) -> Interval:
    """A share of successes, with its exact (Clopper-Pearson) interval."""
    from scipy.stats import binomtest

    if not tries:
        return Interval(math.nan, 0, 1)
    low, high = binomtest(hits, tries).proportion_ci(CONFIDENCE)
    return Interval(hits / tries, float(low), float(high))
