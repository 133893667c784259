"""A mixture of experts: grouping routes by expert, the experts' products, and combining.

`group`, `combine` and `layer` each hold a problem and its rungs. `routing` is what they share.
"""

from perfkit.kernels.moe import combine, group, layer, stages
from perfkit.kernels.moe.routing import check
from perfkit.spec.problem import Problem
from perfkit.spec.variant import Variant

__all__ = ["check", "combine", "group", "layer"]


def build(name: str) -> tuple[Problem, list[Variant]]:
    if name == "moe_layer":
        return layer.problem, [*layer.variants, *stages.probes]
    part = group if name == "moe_group" else combine
    return part.problem, part.variants
