"""Registers the operators in `torch.ops.perfkit`, with their shape functions and autograd rule."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from perfkit.errors import UnsupportedError, UsageError, unknown
from perfkit.kernels import gelu_gate, quantize_q8, rms_norm, silu_gate, softmax
from perfkit.kernels.parts.typed import TYPES
from perfkit.kernels.quant_gemv import tensor
from perfkit.kernels.quant_gemv.formats import FORMATS, Format
from perfkit.kernels.quant_gemv.problems import MAX_COLUMNS
from perfkit.lang import Launcher
from perfkit.ops.plans import launch

# `torch.library.custom_op` would be shorter, but its checks cost more than a launch does.
_library = torch.library.Library("perfkit", "DEF")
_FLOATS = {getattr(torch, name) for name in TYPES}


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"perfkit::{name}", fake, lib=_library)
    return getattr(torch.ops.perfkit, name).default


def _refuse_backward(gradient: torch.Tensor, sizes: list[int], name: str) -> torch.Tensor:
    raise UnsupportedError(
        f"{name} is for inference, and has no backward pass. Train with PyTorch's own operators."
    )


# torch.compile traces the backward pass of whatever needs a gradient, even if it never runs. So the
# error comes from an operator of its own, which raises only when it is run.
_NO_BACKWARD = _define(
    "no_backward(Tensor gradient, SymInt[] sizes, str name) -> Tensor",
    _refuse_backward,
    lambda gradient, sizes, name: gradient.new_empty(sizes),
)


def _for_inference(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    operator = _define(schema, run, fake)

    def remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.shapes = [each.shape if isinstance(each, torch.Tensor) else None for each in inputs]

    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return tuple(
            _NO_BACKWARD(gradient, shape, operator.name()) if needed else None
            for needed, shape in zip(ctx.needs_input_grad, ctx.shapes, strict=False)
        )

    torch.library.register_autograd(operator, backward, setup_context=remember_shapes, lib=_library)
    return operator


def call(operator: Any, *arguments: Any) -> torch.Tensor:
    """Skips the autograd rule where it has nothing to do, since it is half of a call's cost."""
    if torch.compiler.is_compiling():
        return operator(*arguments)
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", 0) for each in arguments):
        return operator(*arguments)
    with torch._C._AutoDispatchBelowAutograd():  # noqa: SLF001
        return operator(*arguments)


def _like(x: torch.Tensor, *_: object) -> torch.Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _in_rows(x: torch.Tensor) -> torch.Tensor:
    """Returns x, or a copy if its rows are not each contiguous and equally far apart."""
    if x.is_contiguous() or x.stride(-1) != 1:
        return x.contiguous()
    return x.reshape(-1, x.shape[-1]).view(x.shape)


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    out = _like(x)
    launch(rms_norm.tuned, (_in_rows(x), weight.contiguous(), out), eps)
    return out


def _softmax(x: torch.Tensor) -> torch.Tensor:
    out = _like(x)
    launch(softmax.tuned, (_in_rows(x), out))
    return out


def _gate(launcher: Launcher[...], gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    out = _like(gate)
    launch(launcher, (_in_rows(gate), _in_rows(up), out))
    return out


def format_of(name: str) -> Format:
    if name not in FORMATS:
        raise unknown("quantization", name, FORMATS)
    return FORMATS[name]


@functools.cache
def _gemv(quantization: str) -> Any:
    return tensor.variants(format_of(quantization))[0].fn


def _linear_result(
    x: torch.Tensor, tiles: torch.Tensor, quantization: str, k: int, n: int
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], n))


def _gguf_linear(
    x: torch.Tensor, tiles: torch.Tensor, quantization: str, k: int, n: int
) -> torch.Tensor:
    if x.dtype not in _FLOATS:
        raise UsageError(f"x must be float32, bfloat16 or float16, not {x.dtype}.")
    if x.shape[-1:] != (k,):
        raise UsageError(f"x must have the shape (..., {k}), not {tuple(x.shape)}.")
    rows = x.reshape(-1, k).float().contiguous()
    out = rows.new_empty((len(rows), n))
    for first in range(0, len(rows), MAX_COLUMNS):
        part = rows[first : first + MAX_COLUMNS]
        codes = part.new_empty(part.shape, dtype=torch.int8)
        scales, sums = (part.new_empty((len(part), k // quantize_q8.BLOCK)) for _ in range(2))
        launch(quantize_q8.wide_loads, (part, codes, scales, sums))
        launch(_gemv(quantization), (tiles, codes, scales, sums, out[first : first + MAX_COLUMNS]))
    return out.to(x.dtype).view(*x.shape[:-1], n)


RMS_NORM = _for_inference(
    "rms_norm(Tensor x, Tensor weight, float eps) -> Tensor", _rms_norm, _like
)
SOFTMAX = _for_inference("softmax(Tensor x) -> Tensor", _softmax, _like)
SILU_GATE = _for_inference(
    "silu_gate(Tensor gate, Tensor up) -> Tensor", functools.partial(_gate, silu_gate.tuned), _like
)
GELU_GATE = _for_inference(
    "gelu_gate(Tensor gate, Tensor up) -> Tensor", functools.partial(_gate, gelu_gate.tuned), _like
)
GGUF_LINEAR = _for_inference(
    "gguf_linear(Tensor x, Tensor tiles, str quantization, int k, int n) -> Tensor",
    _gguf_linear,
    _linear_result,
)
