"""Edge cases that several problems share. Each replaces the input `x`, whose draws are mild."""

import numpy as np

Replaced = dict[str, np.ndarray]


def large(x: np.ndarray) -> Replaced:
    """These overflow float16, and their squares fit float32. In float16, their squares overflow."""
    return {"x": (300 if x.dtype == np.float16 else 1e6) * x}


def past_exp(x: np.ndarray) -> Replaced:
    """In float32, exp(x) overflows from 89 on, and is 0 below -104."""
    return {"x": 100 * x}


def small(x: np.ndarray) -> Replaced:
    """Their squares are far below a norm's eps, so it matters where that is added."""
    return {"x": 1e-4 * x}


def zero(x: np.ndarray) -> Replaced:
    return {"x": np.zeros_like(x)}


def negative(x: np.ndarray) -> Replaced:
    """A maximum that starts from 0 misses all of these, and their exp is 0."""
    return {"x": -200 - np.abs(x)}


def constant(x: np.ndarray) -> Replaced:
    """Sums of this value are exact in any order."""
    return {"x": np.full_like(x, -2)}


def masked(x: np.ndarray, rng: np.random.Generator) -> Replaced:
    """Each row is -inf outside one window, as the scores of sliding-window attention are."""
    *rows, cols = x.shape
    start = rng.integers(cols // 4, cols // 2 + 1, (*rows, 1))
    end = start + rng.integers(1, cols // 2 + 2, (*rows, 1))
    columns = np.arange(cols)
    x[(columns < start) | (columns >= end)] = -np.inf
    return {"x": x}


OF_NORMS = {"large": large, "small": small, "zero": zero, "constant": constant}
