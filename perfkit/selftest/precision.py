"""Honest and wrong ways to compute attention and products, which the default tolerance must part.

The honest ones differ from the reference only in the order and the places of their roundings.
PyTorch is imported inside the functions, so that a replay does not need it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from perfkit.arrays import Array
from perfkit.spec import Variant


def _normal(shape: tuple[int, ...], dtype: str, device: str) -> Array:
    import torch

    return torch.randn(shape, dtype=getattr(torch, dtype), device=device)


def _variant(fn: Callable[..., Array], name: str, about: str, **settings: Any) -> Variant:
    faulty = settings.pop("faulty", False)
    return Variant(functools.partial(fn, **settings), name=name, about=about, faulty=faulty)


# Causal attention in bfloat16


def attention_inputs(batch: int, heads: int, length: int, size: int, device: str = "cuda") -> Any:
    return [_normal((batch, heads, length, size), "bfloat16", device) for _ in "qkv"]


def attention_flops(batch: int, heads: int, length: int, size: int) -> int:
    """Those of the unmasked scores alone. PyTorch would count all that the reference computes."""
    return 2 * batch * heads * length * (length + 1) * size


def attention(
    q: Array,
    k: Array,
    v: Array,
    scale: float = 1.0,
    dropped_key: int | None = None,
    fp8_weights: bool = False,
) -> Array:
    """It takes one sequence at a time, since the scores of all would fill the card."""
    import torch

    length = q.shape[-2]
    hidden = torch.ones(length, length, dtype=torch.bool, device=q.device).triu(1)
    if dropped_key is not None:
        hidden[dropped_key + 1 :, dropped_key] = True
    results = []
    for queries, keys, values in zip(q, k, v, strict=True):
        scores = queries @ keys.mT * (scale / math.sqrt(q.shape[-1]))
        weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
        if fp8_weights:
            step = weights.amax(-1, keepdim=True) / 256
            weights = (weights / step).to(torch.float8_e4m3fn).to(weights.dtype) * step
        results.append(weights @ values)
    return torch.stack(results)


def scaled_first(q: Array, k: Array, v: Array) -> Array:
    root = math.sqrt(q.shape[-1])
    return attention(q / root, k, v, scale=root)


def fused_attention(q: Array, k: Array, v: Array, backend: str) -> Array:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(getattr(SDPBackend, backend)):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def flawed_attention(q: Array, k: Array, v: Array, flaw: str) -> Array:
    """It computes in float32, so that the flaw is its only error."""
    late = q.shape[-2] * 3 // 4
    settings: dict[str, dict[str, Any]] = {
        "scale": {"scale": 1.01},
        "fp8": {"fp8_weights": True},
        "key": {"dropped_key": q.shape[-2] // 2},
    }
    out = attention(q.float(), k.float(), v.float(), **settings.get(flaw, {}))
    if flaw == "element":
        out[0, 0, late, 0] += out[0, 0, late].square().mean().sqrt() / 4
    return out.to(q.dtype)


def attention_variants() -> list[Variant]:
    wrong = functools.partial(_variant, flawed_attention, faulty=True)
    return [
        _variant(attention, "eager", "Rounds the scores and the weights to bfloat16."),
        _variant(scaled_first, "scaled_first", "Scales the queries, and not the scores."),
        _variant(fused_attention, "flash", "FlashAttention.", backend="FLASH_ATTENTION"),
        _variant(fused_attention, "cudnn", "cuDNN's attention.", backend="CUDNN_ATTENTION"),
        wrong("scale_off", "Its scale is 1% too large.", flaw="scale"),
        wrong("fp8_weights", "Rounds the weights to fp8.", flaw="fp8"),
        wrong("one_element", "One element is off by a quarter of its row's RMS.", flaw="element"),
        wrong("one_key", "Later queries miss one key.", flaw="key"),
    ]


# Products


def product_inputs(size: int, dtype: str, device: str = "cuda") -> Any:
    return [_normal((size, size), dtype, device) for _ in "ab"]


def product(a: Array, b: Array, parts: int = 1) -> Array:
    """Adds up `parts` partial products, each rounded to the inputs' type."""
    first, *rest = zip(a.chunk(parts, 1), b.chunk(parts, 0), strict=True)
    total = first[0] @ first[1]
    for left, right in rest:
        total += left @ right
    return total


def without_a_term(a: Array, b: Array) -> Array:
    return a[:, 1:] @ b[1:]


def through(a: Array, b: Array, dtype: str) -> Array:
    import torch

    return a.to(getattr(torch, dtype)).to(a.dtype) @ b


def as_tf32(a: Array, b: Array) -> Array:
    """TF32 keeps 10 of float32's 23 bits of fraction. This rounds the others away."""
    import torch

    a, b = (((each.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32) for each in (a, b))
    return a @ b


def product_variants() -> list[Variant]:
    """These are for bfloat16."""
    return [
        _variant(product, "whole", "Sums in float32, and rounds once."),
        _variant(product, "4_parts", "Sums 4 partial products in bfloat16.", parts=4),
        _variant(product, "16_parts", "Sums 16 partial products in bfloat16.", parts=16),
        _variant(without_a_term, "one_term", "Drops one term of each sum.", faulty=True),
        _variant(through, "through_fp8", "Rounds A to fp8.", dtype="float8_e4m3fn", faulty=True),
    ]


def float32_product_variants() -> list[Variant]:
    return [
        _variant(product, "whole", "Sums in float32."),
        _variant(product, "16_parts", "Sums 16 partial products.", parts=16),
        _variant(as_tf32, "tf32", "Passes TF32 off as float32.", faulty=True),
    ]
