"""The small operations of a decode step, as a PyTorch user would write them."""

from collections.abc import Callable

from perfkit.peers import Tensor, pytorch
from perfkit.spec.variant import Variant


def scale(x: Tensor, factor: float) -> Tensor:
    return x * float(factor)


def unary(x: Tensor, op: str) -> Tensor:
    import torch

    if op == "gelu":
        return torch.nn.functional.gelu(x, approximate="tanh")
    return torch.nn.functional.silu(x) if op == "silu" else getattr(torch, op)(x)


def glu(gate: Tensor, up: Tensor, op: str) -> Tensor:
    return unary(gate, op) * up


def norm(x: Tensor, eps: float, op: str) -> Tensor:
    import torch

    if op == "rms":
        return torch.nn.functional.rms_norm(x, x.shape[-1:], None, eps)
    return torch.nn.functional.normalize(x, dim=-1, eps=eps)


def binary(a: Tensor, b: Tensor, op: str) -> Tensor:
    return getattr(a, op)(b)


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    fn.__name__: fn for fn in (scale, unary, glu, norm, binary)
}
FUNCTIONS["norm_mul"] = pytorch.rms_norm


def peers(problem: str) -> list[Variant]:
    if problem not in FUNCTIONS:
        return []
    about = "PyTorch's own operators, eagerly."
    return [Variant(FUNCTIONS[problem], name="torch", arrays="torch", role="peer", about=about)]
