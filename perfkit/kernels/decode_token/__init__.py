"""One token of a quantised transformer: a token id in, and its logits and the greedy token out.

The inputs are `token`, its `position`, and a float16 cache of `keys` and `values`, each shaped
(layers, kv_heads, capacity, head_size). The cache's new entries go to `new_keys` and `new_values`.
Those are either arrays of a capacity of 1, or the cache itself, and then the token is appended.

    separate       Every step is a launch of its own: 17 a layer.
    fused          The products' epilogues do the norms, the quantising, the gate and the residual.
    fused_pdl      The same five launches a layer overlap by PDL.
    staged_pdl     The weights wait in shared memory, so DRAM works several launches ahead.
    products_only  This probe leaves attention out.
    read_weights   This probe only reads the weights.

`transformer` reads a model's structure, and `reference` is its forward pass. `problems` judges a
token, to the tolerance from `calibration`. `layout` places the weights, `plans` lists the launches,
and `launchers` makes variants of those. The kernels are in `fused`, on top of `cluster_product`,
and in `attention` and `greedy`. `generation` runs many tokens, and `timeline` reads a trace.
"""

from perfkit.kernels.decode_token import launchers, problems
from perfkit.kernels.decode_token.generation import agreement, tokens_per_s
from perfkit.kernels.decode_token.problems import why_too_large
from perfkit.kernels.decode_token.transformer import Transformer
from perfkit.kernels.quant_gemv.model import random_model
from perfkit.spec.problem import Problem
from perfkit.spec.variant import Variant

__all__ = ["Transformer", "agreement", "of_model", "tokens_per_s", "why_too_large"]


def of_model(model: Transformer) -> tuple[Problem, dict[str, Variant]]:
    """The problem and its variants, as `pk.builtin` gives them for the default random model."""
    return problems.problem(model), {each.name: each for each in launchers.variants(model)}


def build(name: str) -> tuple[Problem, list[Variant]]:
    problem, variants = of_model(Transformer(random_model()))
    return problem, list(variants.values())
