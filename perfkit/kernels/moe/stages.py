"""Probes that each run one stage of the layer, on a copy of what the stages before it leave."""

import functools
from collections.abc import Callable

import numpy as np

from perfkit.driver import host_bytes
from perfkit.driver.views import view_of
from perfkit.dtypes import BFLOAT16
from perfkit.kernels.moe import layer
from perfkit.kernels.moe import routing as routes
from perfkit.kernels.moe.group import Grouping
from perfkit.kernels.moe.layer import Config, Sizes
from perfkit.kernels.parts.variants import planned_variant
from perfkit.lang import partial_launcher


@functools.cache
def preparation(bf16: bool) -> Callable[..., dict[str, object]]:
    def prepare(
        x: np.ndarray, ids: np.ndarray, experts: int, intermediate: int
    ) -> dict[str, object]:
        """`left` gets the true order. Its rows are ordinary numbers, read as bf16 or float32."""
        sizes = Sizes(experts, len(ids), ids.shape[1], x.shape[1], intermediate)
        left = np.resize(x.astype(BFLOAT16).view(np.uint8), layer.work_bytes(*sizes))
        parts = routes.carve(view_of(left), sizes.parts(bf16))
        order = routes.true_order(ids, experts)
        for name in ("sorted_ids", "offsets", "places"):
            host_bytes(*parts[name].extent).view(np.int32)[:] = getattr(order, name).ravel()
        return {"left": left, **layer.prepare(*sizes)}

    return prepare


def row_bytes(x: np.ndarray, top: int) -> int:
    """Grouping and combining each move a row for every token, and one for every route."""
    return (1 + top) * x.nbytes


PROBES = {
    "group_argsort": (
        Config(only="group", grouping=Grouping.ARGSORT),
        "It only groups, by sorting.",
    ),
    "group_counting": (Config(only="group"), "It only groups, by counting."),
    "experts_plain": (Config(only="experts"), "It runs only the two GEMMs, in float32."),
    "experts_tuned": (
        Config(only="experts", gemm="tensor_cores"),
        "It runs only the two GEMMs, on the tensor cores.",
    ),
    "experts_no_decode": (
        Config(only="experts", gemm="no_decode"),
        "This is experts_tuned without the dequantization.",
    ),
    "combine_separate": (
        Config(only="combine", fused_combine=False),
        "It only combines, in two launches.",
    ),
    "combine_fused": (Config(only="combine"), "It only combines, in one launch."),
}
probes = [
    planned_variant(
        partial_launcher(layer.moe_layer, config),
        layer.example_arguments,
        name=name,
        about=about,
        role="probe",
        prepare=preparation(config.bf16),
        bytes=layer.weight_bytes if config.only == "experts" else row_bytes,
    )
    for name, (config, about) in PROBES.items()
]
