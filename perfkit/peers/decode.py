"""The small operations of a decode step, as a PyTorch user would write them."""

from typing import Any

from perfkit.peers import pytorch
from perfkit.spec.variant import Variant


def scale(x: Any, factor: float) -> Any:
    return x * float(factor)


def unary(x: Any, op: str) -> Any:
    import torch

    if op == "gelu":
        return torch.nn.functional.gelu(x, approximate="tanh")
    return torch.nn.functional.silu(x) if op == "silu" else getattr(torch, op)(x)


def glu(gate: Any, up: Any, op: str) -> Any:
    return unary(gate, op) * up


def norm(x: Any, eps: float, op: str) -> Any:
    import torch

    if op == "rms":
        return torch.nn.functional.rms_norm(x, x.shape[-1:], None, eps)
    return torch.nn.functional.normalize(x, dim=-1, eps=eps)


def binary(a: Any, b: Any, op: str) -> Any:
    return getattr(a, op)(b)


FUNCTIONS: dict[str, Any] = {fn.__name__: fn for fn in (scale, unary, glu, norm, binary)}
FUNCTIONS["norm_mul"] = pytorch.rms_norm


def peers(problem: str) -> list[Variant]:
    if problem not in FUNCTIONS:
        return []
    about = "PyTorch's own operators, eagerly."
    return [Variant(FUNCTIONS[problem], name="torch", arrays="torch", role="peer", about=about)]
