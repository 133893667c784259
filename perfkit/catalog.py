"""The built-in problems, each with its ladder of kernels and its peers."""

import importlib
from collections.abc import Iterable

from perfkit.errors import unknown
from perfkit.harness.problem import Problem
from perfkit.harness.variant import Variant
from perfkit.peers import pytorch

NAMES: tuple[str, ...] = (
    "scale",
    "rms_norm",
    "silu_gate",
    "gelu_gate",
    "softmax",
    "row_sum",
    "row_max",
)
NAMES += ("quantize_q8", "gemv_q4_k", "gemv_q5_k", "gemv_q6_k", "gemv_q8_0")


def builtin(name: str, variants: Iterable[str] | None = None) -> tuple[Problem, dict[str, Variant]]:
    """A built-in problem and its variants by name: the baseline first, and the peers last.

    `variants` picks some of them, in that order.
    """
    if name not in NAMES:
        raise unknown("built-in problem", name, NAMES)
    if name.startswith("gemv_"):
        problem, ours = importlib.import_module("perfkit.kernels.quant_gemv").build(name)
    else:
        module = importlib.import_module(f"perfkit.kernels.{name}")
        problem, ours = module.problem, module.variants
    known = {variant.name: variant for variant in [*ours, *pytorch.peers(name)]}
    chosen = [variants] if isinstance(variants, str) else list(variants or known)
    for missing in (each for each in chosen if each not in known):
        raise unknown(f"variant of {name!r},", missing, known)
    return problem, {each: known[each] for each in chosen}
