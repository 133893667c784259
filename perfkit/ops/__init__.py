"""The built-in kernels as PyTorch operators, for inference. docs/ops.md describes them.

`operators` registers them, and `plans` caches their launches. Importing this needs PyTorch.
"""

from typing import Any

import numpy as np
import torch

from perfkit.errors import require
from perfkit.kernels.quant_gemv import tiles
from perfkit.kernels.quant_gemv.formats import repacker
from perfkit.kernels.rms_norm import EPS
from perfkit.ops import operators

__all__ = ["GGUFLinear", "gelu_gate", "rms_norm", "silu_gate", "softmax"]


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = EPS) -> torch.Tensor:
    """x / sqrt(mean(x²) + eps) * weight, with the mean along the last dimension."""
    require(weight is not None, "rms_norm needs a weight. For none, pass a tensor of ones.")
    return operators.call(operators.RMS_NORM, x, weight, eps)


def softmax(x: torch.Tensor) -> torch.Tensor:
    """The softmax along the last dimension."""
    return operators.call(operators.SOFTMAX, x)


def silu_gate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up."""
    return operators.call(operators.SILU_GATE, gate, up)


def gelu_gate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """gelu(gate) * up, in the tanh form."""
    return operators.call(operators.GELU_GATE, gate, up)


class GGUFLinear(torch.nn.Module):
    """A linear layer over quantised weights, which it repacks once into the buffer `tiles`.

    weights: the uint8 rows of a GGUF tensor, one for each output, as an array or a tensor.
    quantization: "q4_k", "q5_k", "q6_k" or "q8_0", in either case, or gguf's own constant.
    bias: a value for each output, as an array or a tensor.
    """

    def __init__(self, weights: Any, quantization: Any, bias: Any = None) -> None:
        super().__init__()
        form = operators.format_of(str(getattr(quantization, "name", quantization)).lower())
        device = weights.device if isinstance(weights, torch.Tensor) else None
        rows = np.asarray(weights.cpu() if device else weights)
        packed = repacker("tiles", tiles.pack, form)(rows)["tiles"]
        self.quantization = form.name
        self.out_features = len(rows)
        self.in_features = rows.shape[1] // form.block_bytes * form.block
        bias = None if bias is None else torch.as_tensor(bias).detach()
        fits = bias is None or bias.shape == (self.out_features,)
        require(fits, f"bias must have the shape ({self.out_features},).")
        self.register_buffer("tiles", torch.as_tensor(packed, device=device))
        self.register_buffer("bias", bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        sizes = self.in_features, self.out_features
        out = operators.call(operators.GGUF_LINEAR, x, self.tiles, self.quantization, *sizes)
        return out if self.bias is None else (out + self.bias).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.quantization}"
