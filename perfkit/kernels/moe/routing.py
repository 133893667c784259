"""What the operations share: the routes' reference order, error reports, and working memory.

Token t's j-th choice of expert is route t * top + j.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from perfkit import driver
from perfkit.driver import host_bytes
from perfkit.driver.views import View, placeholder, view_of
from perfkit.errors import UsageError
from perfkit.kernels.parts import operands
from perfkit.lang import Array, Pointer, ceil_div, device_function, i64, ptx, u32
from perfkit.spec.variant import Scratch

ROUTINGS = ("uniform", "skewed", "random")
MAX_EXPERTS = 1024
MAX_TOP = 32
MAX_ROUTES = 2**30
# This gives the shape and type of each array, such as those that lie in a launch's `work`.
Parts = Mapping[str, tuple[tuple[int, ...], DTypeLike]]


def check_shape(experts: int, tokens: int, top: int, hidden: int) -> None:
    operands.counts(experts=experts, tokens=tokens, top=top, hidden=hidden)
    limits = {
        "experts": (experts, MAX_EXPERTS),
        "top": (top, MAX_TOP),
        "tokens x top": (tokens * top, MAX_ROUTES),
    }
    for name, (count, most) in limits.items():
        if count > most:
            raise UsageError(f"{name} must be at most {most:,}, not {count:,}.")
    if hidden % 8:
        raise UsageError(f"hidden must be a multiple of 8, not {hidden}.")


def draw_ids(
    rng: np.random.Generator, experts: int, tokens: int, routing: str, top: int
) -> np.ndarray:
    operands.choice("routing", routing, ROUTINGS)
    route = np.arange(tokens * top).reshape(tokens, top)
    if routing == "uniform":
        ids = route % experts
    elif routing == "skewed":  # Expert 0 gets three routes in four, and the others share the rest.
        ids = np.where(route % 4 == 3, (1 + route // 4 % max(experts - 1, 1)) % experts, 0)
    else:  # A token's experts all differ, if there are enough experts.
        ids = rng.random((tokens, experts), np.float32).argsort()[:, np.arange(top) % experts]
    return np.ascontiguousarray(ids, np.int32)


def draw_weights(rng: np.random.Generator, tokens: int, top: int) -> np.ndarray:
    weights = rng.uniform(0.2, 1, (tokens, top))
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def drop_most(ids: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """An edge case: three routes in four are dropped, and so are all of the last token's."""
    ids[rng.random(ids.shape) < 0.75] = -1
    ids[-1] = -1
    return {"ids": ids}


def to_last_expert(ids: np.ndarray, experts: int) -> dict[str, np.ndarray]:
    """An edge case: every other expert is empty."""
    return {"ids": np.full_like(ids, experts - 1)}


class Order(NamedTuple):
    """The routes, sorted stably by expert. Dropped routes come last.

    routes: the route at each place.
    sorted_ids: the expert at each place, or -1 for a dropped route.
    offsets: expert e has the places from offsets[e] up to offsets[e + 1].
    places: the place of each route, or -1 if it is dropped.
    """

    routes: np.ndarray
    sorted_ids: np.ndarray
    offsets: np.ndarray
    places: np.ndarray


def true_order(ids: np.ndarray, experts: int) -> Order:
    kept = (ids >= 0) & (ids < experts)
    keys = np.where(kept, ids, experts).ravel()
    routes = np.argsort(keys, kind="stable")
    offsets = np.searchsorted(keys[routes], np.arange(experts + 1))
    places = np.where(kept, np.argsort(routes).reshape(ids.shape), -1)
    sorted_ids = np.where(kept, ids, -1).ravel()[routes]
    return Order(*(each.astype(np.int32) for each in (routes, sorted_ids, offsets, places)))


@device_function
def bin_of(expert: int, experts: int) -> int:
    """Returns a route's sort key. Any id out of range, negative ones too, becomes `experts`."""
    return i64(min(u32(expert), u32(experts)))


@device_function
def report_unless_valid(errors: Pointer, number: int, count: int) -> None:
    """Counts an error unless `number` is below `count`, and at least -1 (a dropped route)."""
    if number < -1 or number >= count:
        ptx.atom_inc(errors, 0, 2**31 - 1)


def check(errors: Array) -> None:
    """Waits for the card. If launches have counted bad routes in `errors`, clears it and raises."""
    view = view_of(errors, "errors")
    operands.dense((1,), np.int32, errors=view)
    word = host_bytes(view.address, 4) if view.on_host else driver.read_when_idle(view.address, 4)
    if count := int(word.view(np.int32)[0]):
        word[:] = 0
        if not view.on_host:
            driver.write(view.address, word)
        raise UsageError(
            f"{count:,} routes had an expert id or a place that is neither -1 nor in range. "
            "They were dropped."
        )


def _padded(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    return 256 * ceil_div(math.prod(shape) * np.dtype(dtype).itemsize, 256)


def bytes_of(parts: Parts) -> int:
    return sum(_padded(*part) for part in parts.values())


def carve(work: View, parts: Parts) -> dict[str, View]:
    """Lays the arrays out in `work`, one after another."""
    needed = bytes_of(parts)
    address = work.address
    if work.dtype != np.uint8 or not work.dense or work.size < needed or address % 16:
        raise UsageError(f"work must be at least {needed:,} contiguous uint8, aligned to 16.")
    found = {}
    for name, (shape, dtype) in parts.items():
        layout = placeholder(*shape, dtype=dtype)
        found[name] = replace(layout, address=address, on_host=work.on_host, owner=work.owner)
        address += _padded(shape, dtype)
    return found


def scratch(nbytes: int) -> dict[str, Scratch]:
    return {"work": Scratch(nbytes, np.uint8), "errors": Scratch(1, np.int32)}


def example_scratch(nbytes: int) -> dict[str, View]:
    return {"work": placeholder(nbytes, dtype=np.uint8), "errors": placeholder(1, dtype=np.int32)}


def checked_sizes(name: str, table: View, rows: View, experts: int, errors: View) -> list[int]:
    """Returns tokens, top and hidden, from a table of [tokens, top] and rows of `hidden` floats."""
    if len(table.shape) != 2 or len(rows.shape) != 2:
        raise UsageError(f"{name} and the tokens' rows must have two dimensions.")
    operands.dense(table.shape, np.int32, **{name: table})
    operands.dense((1,), np.int32, errors=errors)
    check_shape(experts, table.shape[0], table.shape[1], rows.shape[1])
    return [*table.shape, rows.shape[1]]
