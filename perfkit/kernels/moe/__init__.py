"""A mixture of experts: grouping routes by expert, the experts' GEMMs, and combining.

A route is one token's choice of one expert, and its place is its index in expert order. Three
modules each hold a problem, and list its variants:

group    moe_group gathers the routes' rows into expert order.
combine  moe_combine adds up each token's weighted results.
layer    moe_layer does both, with the experts' 4-bit GEMMs between them.

`routing` has what they share, and `stages` has probes that time one stage of the layer. `experts`
chooses among the layer's GEMMs, and `ungrouped` is the whole layer for a few tokens.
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
