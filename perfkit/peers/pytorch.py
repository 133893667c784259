"""The built-in problems as a PyTorch user would write them."""

from perfkit.frontends.torch_compile import torch_compile
from perfkit.peers import Tensor
from perfkit.spec.variant import Variant


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    import torch

    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    import torch

    return torch.nn.functional.silu(gate) * up


def gelu_gate(gate: Tensor, up: Tensor) -> Tensor:
    import torch

    return torch.nn.functional.gelu(gate, approximate="tanh") * up


def softmax(x: Tensor) -> Tensor:
    return x.softmax(dim=-1)


def row_sum(x: Tensor) -> Tensor:
    return x.sum(dim=-1)


def row_max(x: Tensor) -> Tensor:
    return x.amax(dim=-1)


FUNCTIONS = {fn.__name__: fn for fn in (rms_norm, silu_gate, gelu_gate, softmax, row_sum, row_max)}


def peers(problem: str) -> list[Variant]:
    if problem not in FUNCTIONS:
        return []
    fn = FUNCTIONS[problem]
    about = "PyTorch's own operators, eagerly."
    return [Variant(fn, name="torch", arrays="torch", role="peer", about=about), torch_compile(fn)]
