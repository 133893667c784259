"""The built-in problems, each with its ladder of kernels and its peers."""

import importlib
from collections.abc import Iterable

from perfkit.errors import unknown
from perfkit.harness.problem import Problem
from perfkit.harness.variant import Variant
from perfkit.peers import pytorch

NAMES = ("scale", "rms_norm", "silu_gate", "gelu_gate", "softmax", "row_sum", "row_max")


def builtin(name: str, variants: Iterable[str] | None = None) -> tuple[Problem, dict[str, Variant]]:
    """A built-in problem and its variants by name: the baseline first, and the peers last.

    `variants` picks some of them, in that order.
    """
    if name not in NAMES:
        raise unknown("built-in problem", name, NAMES)
    module = importlib.import_module(f"perfkit.kernels.{name}")
    known = {variant.name: variant for variant in [*module.variants, *pytorch.peers(name)]}
    chosen = [variants] if isinstance(variants, str) else list(variants or known)
    for missing in (each for each in chosen if each not in known):
        raise unknown(f"variant of {name!r},", missing, known)
    return module.problem, {each: known[each] for each in chosen}
