"""Gathers the routes' rows into expert order, stably. `routing.Order` explains the outputs.

argsort   A bitonic sort orders (expert, route) keys, and a gather then copies the rows.
counting  A counting sort finds each route's place and copies its row, in one kernel.
"""

import enum

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.moe import counting as by_counting
from perfkit.kernels.moe import routing as routes
from perfkit.kernels.moe import rows, sorting
from perfkit.kernels.parts import operands
from perfkit.kernels.parts.variants import planned_variant
from perfkit.lang import Array, Launch, Stream, partial_launcher
from perfkit.spec.problem import Problem
from perfkit.spec.tolerance import Tolerance
from perfkit.spec.variant import Scratch

__all__ = ["argsort", "counting", "problem", "work_bytes"]

OUTPUTS = ("gathered", "sorted_ids", "offsets", "places")


class Grouping(enum.Enum):
    """How the routes are sorted by expert."""

    ARGSORT = "argsort"
    COUNTING = "counting"


def inputs(
    rng: np.random.Generator,
    experts: int,
    tokens: int,
    routing: str,
    top: int = 4,
    hidden: int = 64,
) -> dict[str, np.ndarray]:
    routes.check_shape(experts, tokens, top, hidden)
    ids = routes.draw_ids(rng, experts, tokens, routing, top)
    return {"x": rng.standard_normal((tokens, hidden), np.float32), "ids": ids}


def reference(x: np.ndarray, ids: np.ndarray, experts: int) -> dict[str, np.ndarray]:
    order, *rest = routes.true_order(ids, experts)
    return dict(zip(OUTPUTS, [x[order // ids.shape[1]], *rest], strict=True))


problem = Problem(
    "moe_group",
    inputs,
    reference,
    tolerance=Tolerance(),
    unit="none",
    edge_cases={"masked": routes.drop_most, "constant": routes.to_last_expert},
)


def outputs(experts: int, tokens: int, top: int, words: int) -> routes.Parts:
    """A gathered row takes `words` 32-bit words."""
    return {
        "gathered": ((tokens * top, words), "f4"),
        "sorted_ids": ((tokens * top,), "i4"),
        "offsets": ((experts + 1,), "i4"),
        "places": ((tokens, top), "i4"),
    }


def work_parts(experts: int, count: int) -> routes.Parts:
    return {"keys": ((count,), "i8"), "table": (by_counting.table_shape(count, experts), "i4")}


def work_bytes(experts: int, tokens: int, top: int) -> int:
    return routes.bytes_of(work_parts(experts, tokens * top))


def plan(
    grouping: Grouping, x: View, ids: View, errors: View, parts: dict[str, View], bf16: bool = False
) -> list[Launch]:
    """`parts` has the outputs and the `work_parts`. With `bf16`, the rows suit the tensor cores."""
    results = [parts[name] for name in OUTPUTS]
    keys, table = parts["keys"], parts["table"]
    experts = parts["offsets"].size - 1
    hidden = x.shape[1]
    sizes = ids.size, experts, ids.shape[1], hidden, parts["gathered"].shape[1]
    if grouping is Grouping.ARGSORT:
        gather = sorting.gather(bf16).over(rows.grid(ids.size, hidden), x, keys, *results, *sizes)
        return [*sorting.sort(ids, keys, errors, experts), gather]
    fill_table = by_counting.tabulate(ids, table, experts)
    turns = rows.turns_for(ids.size, hidden)
    grid = rows.grid(ids.size, hidden, turns)
    kernel = by_counting.scatter(by_counting.bins_for(experts), bf16, bool(fill_table), turns)
    return [*fill_table, kernel.over(grid, x, ids, table, errors, *results, *sizes)]


def moe_group(
    grouping: Grouping,
    x: Array,
    ids: Array,
    gathered: Array,
    sorted_ids: Array,
    offsets: Array,
    places: Array,
    work: Array,
    errors: Array,
    stream: Stream = None,
) -> list[Launch]:
    """Gathers the rows of `x` by expert. `work` has `work_bytes`, and `errors` counts bad ids."""
    experts = offsets.size - 1
    tokens, top, hidden = routes.checked_sizes("ids", ids, x, experts, errors)
    parts = dict(zip(OUTPUTS, [gathered, sorted_ids, offsets, places], strict=True))
    for name, (shape, dtype) in outputs(experts, tokens, top, hidden).items():
        operands.dense(shape, dtype, **{name: parts[name]})
    operands.dense((tokens, hidden), x=x)
    operands.aligned(x=x, gathered=gathered)
    operands.apart(parts | {"work": work, "errors": errors}, {"x": x, "ids": ids})
    parts |= routes.carve(work, work_parts(experts, ids.size))
    return plan(grouping, x, ids, errors, parts)


argsort = partial_launcher(moe_group, Grouping.ARGSORT)
counting = partial_launcher(moe_group, Grouping.COUNTING)


def prepare(experts: int, tokens: int, top: int) -> dict[str, Scratch]:
    return routes.scratch(work_bytes(experts, tokens, top))


def example_arguments(
    experts: int, tokens: int, top: int = 4, hidden: int = 64, **_: object
) -> dict[str, View]:
    parts = outputs(experts, tokens, top, hidden)
    return {
        "x": placeholder(tokens, hidden),
        "ids": placeholder(tokens, top, dtype="i4"),
        **{name: placeholder(*shape, dtype=dtype) for name, (shape, dtype) in parts.items()},
        **routes.example_scratch(work_bytes(experts, tokens, top)),
    }


SORTS = "A bitonic sort orders (expert, route) keys in shared memory, before a gather."
COUNTS = (
    "Each block makes the histogram and its scan for itself, and scatters its own rows. Up to "
    "2,048 routes take one launch, in which the loads of the ids and of the rows overlap."
)
variants = [
    planned_variant(argsort, example_arguments, prepare=prepare, name="argsort", about=SORTS),
    planned_variant(counting, example_arguments, prepare=prepare, name="counting", about=COUNTS),
]
