"""Counts a PyTorch function's flops by PyTorch's own formulas, and finds the roof that applies."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from perfkit import arrays
from perfkit.dtypes import Unit, unit_of
from perfkit.harness.check.widening import uncompiled

aten = torch.ops.aten
# PyTorch has no formula for attention on the CPU, whose first three arguments are those on a GPU.
CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu  # noqa: SLF001
GPU_ATTENTION = aten._scaled_dot_product_flash_attention  # noqa: SLF001
FORMULAS = {CPU_ATTENTION: flop_registry[GPU_ATTENTION], **flop_registry}


class _Counting(TorchDispatchMode):
    """PyTorch's own `FlopCounterMode` does not tell the operands' types, or the mask."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Unit] = Counter()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled meanwhile, and importing Dynamo would take seconds.

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operator = func.overloadpacket
        if operator not in FORMULAS and torch.is_inference_mode_enabled():
            with self:  # In that mode, an operator such as `linear` arrives whole.
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if operator in FORMULAS:
            flops = FORMULAS[operator](*args, out_val=result, **kwargs)
            self.counts[_unit(operator, args)] += round(flops * _unmasked(operator, args, kwargs))
        return result


def count_flops(work: Callable[[], object]) -> Counter[Unit]:
    """The flops of products, convolutions and attention, by the unit that does them."""
    with uncompiled(), _Counting() as counting:
        work()
    counts: Counter[Unit] = counting.counts
    return counts


def _unit(operator: object, args: tuple[Any, ...]) -> Unit:
    matrix = next(each for each in args if isinstance(each, torch.Tensor))
    if matrix.dtype == torch.float32 and matrix.is_cuda:
        backends = torch.backends
        setting = backends.cudnn.conv if "conv" in str(operator) else backends.cuda.matmul
        # Fused float32 attention uses the tensor cores whatever the setting.
        if setting.fp32_precision == "tf32" or "attention" in str(operator):
            return "tf32"
    return unit_of(arrays.dtype_of(matrix))


def _unmasked(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    """The share of the scores that a causal mask leaves. PyTorch's formulas count them all."""
    if "scaled_dot_product" not in str(operator):
        return 1.0
    names = [each.name for each in operator.default._schema.arguments]  # noqa: SLF001
    given = dict(zip(names, args, strict=False)) | kwargs
    if not given.get("is_causal"):
        return 1.0
    queries = given["query"].shape[-2]
    keys = given["key"].shape[-2]
    diagonal = min(queries, keys)
    return float(1 - (diagonal * keys - diagonal * (diagonal + 1) / 2) / (queries * keys))
