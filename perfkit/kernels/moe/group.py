"""Gathers the routes' rows into expert order, stably. `routing.Order` explains the outputs."""

from typing import Any

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.moe import counting as by_counting
from perfkit.kernels.moe import routing as routes
from perfkit.kernels.moe import rows, sorting
from perfkit.kernels.parts import operands
from perfkit.kernels.parts.variants import planned_variant
from perfkit.lang import Launch, launcher
from perfkit.spec.problem import Problem
from perfkit.spec.tolerance import Tolerance

__all__ = ["argsort", "counting", "problem", "work_bytes"]

OUTPUTS = ("gathered", "sorted_ids", "offsets", "places")


def inputs(
    rng: Any, experts: int, tokens: int, routing: str, top: int = 4, hidden: int = 64
) -> dict[str, np.ndarray]:
    routes.check_shape(experts, tokens, top, hidden)
    ids = routes.draw_ids(rng, experts, tokens, routing, top)
    return {"x": rng.standard_normal((tokens, hidden), np.float32), "ids": ids}


def reference(x: np.ndarray, ids: np.ndarray, experts: int) -> dict[str, np.ndarray]:
    order, *rest = routes.true_order(ids, experts)
    return dict(zip(OUTPUTS, [x[order // ids.shape[1]], *rest], strict=True))


problem = Problem("moe_group", inputs, reference, tolerance=Tolerance(), unit="none")


def outputs(experts: int, tokens: int, top: int, words: int) -> routes.Parts:
    shapes = [(tokens * top, words), (tokens * top,), (experts + 1,), (tokens, top)]
    return dict(zip(OUTPUTS, zip(shapes, ["f4", "i4", "i4", "i4"], strict=True), strict=True))


def own_parts(experts: int, count: int) -> routes.Parts:
    return {"keys": ((count,), "i8"), "table": (by_counting.table_shape(count, experts), "i4")}


def work_bytes(experts: int, tokens: int, top: int) -> int:
    return routes.bytes_of(own_parts(experts, tokens * top))


def plan(
    counts: bool, x: View, ids: View, errors: View, parts: dict[str, View], narrow: bool = False
) -> list[Launch]:
    """`parts` has the outputs and `own_parts`. `narrow` rows are for the tensor cores."""
    results, experts, hidden = (
        [parts[name] for name in OUTPUTS],
        parts["offsets"].size - 1,
        x.shape[1],
    )
    sizes = ids.size, experts, ids.shape[1], hidden, parts["gathered"].shape[1]
    grid, keys, table = rows.grid(ids.size, hidden), parts["keys"], parts["table"]
    if not counts:
        last = sorting.gather(narrow).over(grid, x, keys, *results, *sizes)
        return [*sorting.sort(ids, keys, errors, experts), last]
    ahead = by_counting.tabulate(ids, table, experts)
    kernel = by_counting.scatter(by_counting.bins_for(experts), narrow, bool(ahead))
    return [*ahead, kernel.over(grid, x, ids, table, errors, *results, *sizes)]


def grouping(counts: bool) -> Any:
    @launcher
    def launch(
        x: View,
        ids: View,
        gathered: View,
        sorted_ids: View,
        offsets: View,
        places: View,
        work: View,
        errors: View,
    ) -> list[Launch]:
        experts, given = offsets.size - 1, [gathered, sorted_ids, offsets, places]
        tokens, top, hidden = routes.checked_sizes("ids", ids, x, experts, errors)
        parts = dict(zip(OUTPUTS, given, strict=True))
        for name, (shape, dtype) in outputs(experts, tokens, top, hidden).items():
            operands.dense(shape, dtype, **{name: parts[name]})
        operands.dense((tokens, hidden), x=x)
        operands.aligned(x=x, gathered=gathered)
        operands.apart(parts | {"work": work, "errors": errors}, {"x": x, "ids": ids})
        return plan(
            counts, x, ids, errors, parts | routes.carve(work, own_parts(experts, ids.size))
        )

    return launch


argsort, counting = grouping(False), grouping(True)


def prepare(experts: int, tokens: int, top: int) -> dict[str, Any]:
    return routes.scratch(work_bytes(experts, tokens, top))


def example_arguments(
    experts: int, tokens: int, top: int = 4, hidden: int = 64, **_: Any
) -> dict[str, View]:
    parts = outputs(experts, tokens, top, hidden)
    return {
        "x": placeholder(tokens, hidden),
        "ids": placeholder(tokens, top, dtype="i4"),
        **{name: placeholder(*shape, dtype=dtype) for name, (shape, dtype) in parts.items()},
        **routes.blank_scratch(work_bytes(experts, tokens, top)),
    }


SORTS = "A bitonic sort of (expert, route) keys in shared memory, and then a gather."
COUNTS = (
    "Each block makes the histogram and its scan for itself, and scatters its own rows: one launch "
    "up to 2,048 routes, whose two waits for memory overlap."
)
variants = [
    planned_variant(argsort, example_arguments, prepare=prepare, name="argsort", about=SORTS),
    planned_variant(counting, example_arguments, prepare=prepare, name="counting", about=COUNTS),
]
