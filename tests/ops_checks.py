"""Checks of perfkit.ops that run both on the GPU and in the simulator."""

import gguf
import numpy as np
import torch
from torch.nn import functional

from perfkit import ops
from perfkit.kernels.quant_gemv.formats import FORMATS, random_weights

REFERENCES = {
    "rms_norm": lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
    "softmax": lambda x: x.softmax(-1),
    "silu_gate": lambda gate, up: functional.silu(gate) * up,
    "gelu_gate": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
}
# Each turns a maker of contiguous tensors into one of another layout.
LAYOUTS = {
    "contiguous": lambda make, shape: make(shape),
    "half of each row": lambda make, shape: make((*shape[:-1], 2 * shape[-1])).chunk(2, -1)[1],
    "leading axes swapped": lambda make, shape: make((shape[1], shape[0], shape[2])).transpose(
        0, 1
    ),
    "columns apart": lambda make, shape: make(shape[::-1]).permute(2, 1, 0),
}


def arguments(name, shape, dtype, device, layout="contiguous"):
    def make(shape):
        return torch.randn(shape, dtype=dtype, device=device)

    x, other = (LAYOUTS[layout](make, shape) for _ in range(2))
    return {"softmax": (x,), "rms_norm": (x, make(shape[-1:]))}.get(name, (x, other))


def assert_right(name, got, given):
    want = REFERENCES[name](*(each.double() for each in given))
    assert got.is_contiguous()
    torch.testing.assert_close(got, want.to(given[0].dtype))


def check(name, shape, dtype, device, layout="contiguous"):
    torch.manual_seed(0)
    given = arguments(name, shape, dtype, device, layout)
    assert_right(name, getattr(ops, name)(*given), given)


def linear_layer(quantization, n, k, device):
    """Returns the layer, and its weights as floats."""
    rows = random_weights(FORMATS[quantization], np.random.default_rng(0), n, k)
    kind = gguf.GGMLQuantizationType[quantization.upper()]
    weights = torch.tensor(gguf.dequantize(rows, kind), device=device)
    return ops.GGUFLinear(rows, kind, np.linspace(-1, 1, n, dtype="f4")).to(device), weights


def check_linear(quantization, leading, n, k, dtype, device):
    """Each block of x has whole numbers up to 127, so quantising it loses nothing."""
    layer, weights = linear_layer(quantization, n, k, device)
    torch.manual_seed(0)
    x = torch.randint(-127, 128, (*leading, k), device=device).to(dtype)
    x[..., ::32] = 127
    x /= 128
    want = x.double() @ weights.double().T + layer.bias
    rtol = 1e-4 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(layer(x), want.to(dtype), rtol=rtol, atol=rtol * want.std().item())
