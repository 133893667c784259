"""The built-in problems, each with its kernels and its peers."""

import importlib
import pkgutil
from collections.abc import Iterable

from perfkit import kernels
from perfkit.errors import unknown
from perfkit.spec import Problem, Variant

# A module's function `build` makes each of these problems. Any other has a module of its own.
FAMILIES = {
    "decode_token": "decode_token",
    **dict.fromkeys(["gemv_q4_k", "gemv_q5_k", "gemv_q6_k", "gemv_q8_0"], "quant_gemv"),
    **dict.fromkeys(["gemv_q8", "gemv_q4"], "group_gemv"),
    **dict.fromkeys(["moe_group", "moe_combine", "moe_layer"], "moe"),
}
# These modules of `kernels` hold no built-in problem of their own name.
OTHERS = ("parts", *FAMILIES.values())
PEERS = ("pytorch", "products", "decode", "attention", "moe")


def names() -> list[str]:
    modules = [module.name for module in pkgutil.iter_modules(kernels.__path__)]
    return [*(each for each in modules if each not in OTHERS), *FAMILIES]


def builtin(name: str, variants: Iterable[str] | None = None) -> tuple[Problem, dict[str, Variant]]:
    """A built-in problem and its variants by name: the baseline first, and the peers last.

    `variants` picks some of them, in that order.
    """
    if name not in names():
        raise unknown("built-in problem", name, names())
    module = importlib.import_module(f"perfkit.kernels.{FAMILIES.get(name, name)}")
    problem, ours = module.build(name) if name in FAMILIES else (module.problem, module.variants)
    libraries = (importlib.import_module(f"perfkit.peers.{part}") for part in PEERS)
    peers = [peer for library in libraries for peer in library.peers(name)]
    known = {variant.name: variant for variant in [*ours, *peers]}
    chosen = [variants] if isinstance(variants, str) else list(variants or known)
    for missing in (each for each in chosen if each not in known):
        raise unknown(f"variant of {name!r},", missing, known)
    return problem, {each: known[each] for each in chosen}


def builtins(
    problems: Iterable[str], keep: Iterable[str] = ()
) -> dict[str, tuple[Problem, dict[str, Variant]]]:
    """Several built-in problems by name. With `keep`, each has just its baseline and those of them.

    A name in `keep` must be a variant of at least one of the problems.
    """
    found = {
        name: builtin(name) for name in ([problems] if isinstance(problems, str) else problems)
    }
    kept = [keep] if isinstance(keep, str) else list(keep)
    known = dict.fromkeys(name for _, variants in found.values() for name in variants)
    for missing in (each for each in kept if each not in known):
        raise unknown("variant", missing, known)
    for _, variants in found.values():
        for name in list(variants)[1:]:
            if kept and name not in kept:
                del variants[name]
    return found
