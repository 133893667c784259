"""Probes that each run one stage of the layer, on a copy of what the stages before it leave."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from perfkit.driver import host_bytes
from perfkit.driver.views import view_of
from perfkit.dtypes import BFLOAT16
from perfkit.kernels.moe import layer
from perfkit.kernels.moe import routing as routes
from perfkit.kernels.moe.layer import Path, Sizes
from perfkit.kernels.parts.variants import planned_variant


@functools.cache
def preparation(narrow: bool) -> Callable[..., dict[str, Any]]:
    def prepare(x: Any, ids: Any, experts: int, intermediate: int) -> dict[str, Any]:
        """The order is the true one. The rows are ordinary numbers, in either of the two types."""
        sizes = Sizes(experts, len(ids), ids.shape[1], x.shape[1], intermediate)
        left = np.resize(x.astype(BFLOAT16).view(np.uint8), layer.work_bytes(*sizes))
        parts, order = (
            routes.carve(view_of(left), sizes.parts(narrow)),
            routes.true_order(ids, experts),
        )
        for name in ("sorted_ids", "offsets", "places"):
            host_bytes(*parts[name].extent).view(np.int32)[:] = getattr(order, name).ravel()
        return {"left": left, **layer.prepare(*sizes)}

    return prepare


def row_bytes(x: np.ndarray, top: int) -> int:
    return (1 + top) * x.nbytes


STAGES = {
    "group_argsort": ("group", Path(False, False, True), "The grouping of argsort."),
    "group_counting": ("group", Path(True, False, True), "The grouping of counting."),
    "experts_plain": ("experts", Path(True, False, True), "The two products in float32."),
    "experts_tuned": ("experts", Path(True, True, True), "The two products on the tensor cores."),
    "experts_no_decode": (
        "experts",
        Path(True, True, True, False),
        "The same, with the codes used as they are.",
    ),
    "combine_separate": ("combine", Path(True, False, False), "The combine in two launches."),
    "combine_fused": ("combine", Path(True, False, True), "The combine in one."),
}
probes = [
    planned_variant(
        layer.layer_launcher(path, stage),
        layer.example_arguments,
        name=name,
        about=about,
        role="probe",
        prepare=preparation(path.narrow),
        bytes=layer.weight_bytes if stage == "experts" else row_bytes,
    )
    for name, (stage, path, about) in STAGES.items()
]
