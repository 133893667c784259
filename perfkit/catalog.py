"""The built-in problems, each with its ladder of kernels and its peers."""

import importlib
from collections.abc import Iterable

from perfkit.errors import unknown
from perfkit.harness.problem import Problem
from perfkit.harness.variant import Variant

# Problems that share a module, whose `build` takes the name. Any other has a module of its own.
FAMILIES = {
    **dict.fromkeys(["gemv_q4_k", "gemv_q5_k", "gemv_q6_k", "gemv_q8_0"], "quant_gemv"),
    **dict.fromkeys(["gemv_q8", "gemv_q4"], "group_gemv"),
    **dict.fromkeys(["moe_group", "moe_combine", "moe_layer"], "moe"),
}
NAMES = (
    *("scale", "rms_norm", "silu_gate", "gelu_gate", "softmax", "row_sum", "row_max"),
    *("unary", "glu", "norm", "binary", "norm_mul", "decode_step", "walk_on_spheres"),
    *("quantize_q8", "gemm_i8_dequant", "all_reduce", *FAMILIES),
)
PEERS = ("pytorch", "products", "decode", "moe")


def builtin(name: str, variants: Iterable[str] | None = None) -> tuple[Problem, dict[str, Variant]]:
    """A built-in problem and its variants by name: the baseline first, and the peers last.

    `variants` picks some of them, in that order.
    """
    if name not in NAMES:
        raise unknown("built-in problem", name, NAMES)
    module = importlib.import_module(f"perfkit.kernels.{FAMILIES.get(name, name)}")
    problem, ours = module.build(name) if name in FAMILIES else (module.problem, module.variants)
    libraries = (importlib.import_module(f"perfkit.peers.{part}") for part in PEERS)
    peers = [peer for library in libraries for peer in library.peers(name)]
    known = {variant.name: variant for variant in [*ours, *peers]}
    chosen = [variants] if isinstance(variants, str) else list(variants or known)
    for missing in (each for each in chosen if each not in known):
        raise unknown(f"variant of {name!r},", missing, known)
    return problem, {each: known[each] for each in chosen}
