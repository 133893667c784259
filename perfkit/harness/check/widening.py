"""Runs PyTorch code in a wider type than it was written for."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
# A cast to 8 bits is not among these. It quantises on purpose, and so is part of the operation.
WORKING_TYPES = (torch.bfloat16, torch.float16, torch.float32)
# These are left as they are: they read or set an attribute, or tell a fact about the tensor.
UNTOUCHED = ("__get__", "__set__", "size", "dim", "stride", "numel", "__len__", "__hash__")
IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class _Widening(TorchFunctionMode):
    """Replaces narrower float types and tensors in the arguments of every PyTorch call."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in UNTOUCHED:
            return func(*args, **kwargs)
        if name == "data_ptr" or (name == "view" and isinstance(args[-1], torch.dtype)):
            raise TypeError("it works on its tensors' bytes")
        if func in CASTS:
            return args[0].to(self._dtype)
        in_place = name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        target = args[:1] if in_place else ()
        args = (*target, *self._widened(args[len(target) :]))
        kwargs = {k: v if k == "out" else self._widened(v) for k, v in kwargs.items()}
        if name == "scaled_dot_product_attention":  # The back end that was asked for is 16-bit.
            with sdpa_kernel(SDPBackend.MATH):
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _widened(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._widened, value))
        if isinstance(value, torch.dtype) and value in WORKING_TYPES:
            return self._dtype
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.to(self._dtype) if value.itemsize < self._dtype.itemsize else value
        return value


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Switches `torch.compile` off. If nothing has used it, this spares its slow import."""
    in_use = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if in_use else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def widened_to(dtype: torch.dtype) -> Iterator[None]:
    """Inside, new float tensors, casts and captured weights all get `dtype`."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with uncompiled(), _Widening(dtype):
            yield
    finally:
        torch.set_default_dtype(default)
