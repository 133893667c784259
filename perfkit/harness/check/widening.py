"""Runs PyTorch code in a wider type than it was written for."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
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


class Widening(TorchFunctionMode):
    """Replaces narrower float types and tensors in the arguments of every PyTorch call."""

    def __init__(self, dtype: torch.dtype, native_eps: float) -> None:
        super().__init__()
        self._dtype = dtype
        self._native_eps = native_eps
        # The arguments come widened, so a narrow tensor that wants a gradient has been captured.
        self._captured: dict[int, torch.Tensor] = {}
        self._ran_backward = False

    def left_grads(self, returned: Iterable[object]) -> bool:
        """Whether a backward pass gave captured tensors gradients that were not `returned`."""
        grads = {id(each.grad) for each in self._captured.values() if each.grad is not None}
        return self._ran_backward and bool(grads - set(map(id, returned)))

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
        self._ran_backward |= name == "backward"
        # Its default eps follows the type, so widening would make it another function.
        if name == "rms_norm" and len(args) < 4 and kwargs.get("eps") is None:
            kwargs["eps"] = self._native_eps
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
            if value.itemsize >= self._dtype.itemsize:
                return value
            if value.is_leaf and value.requires_grad:
                self._captured[id(value)] = value
            return value.to(self._dtype)
        return value


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Switches `torch.compile` off. If nothing has used it, this spares its slow import."""
    in_use = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if in_use else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def widened_to(dtype: torch.dtype, native_eps: float) -> Iterator[Widening]:
    """Inside, new float tensors, casts and captured weights all get `dtype`."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with uncompiled(), Widening(dtype, native_eps) as widening:
            yield widening
    finally:
        torch.set_default_dtype(default)
