"""A mixture of experts in PyTorch, with no wait for the host."""

from typing import Any

import numpy as np

from perfkit.driver import Card
from perfkit.dtypes import BFLOAT16
from perfkit.kernels.moe.layer import BFLOAT16_TOLERANCE, GROUP
from perfkit.peers import Tensor
from perfkit.spec.variant import Variant

# With more experts than this, running every expert on every token is plainly wasteful.
FEW_EXPERTS = 16
LIMITS = {"masked": "it spends no time on dropped routes, and takes none"}


def counts(experts: int, tokens: int, top: int) -> dict[str, np.ndarray]:
    """Returns the constants that a model would keep as buffers.

    `bounds` counts the experts from 0, and one past the last. `numbers` counts the routes.
    """
    return {
        "bounds": np.arange(experts + 1, dtype=np.int32),
        "numbers": np.arange(tokens * top, dtype=np.int32),
    }


def group(x: Tensor, ids: Tensor, bounds: Tensor, numbers: Tensor, top: int) -> dict[str, Tensor]:
    """A stable torch.sort, then searchsorted, index_select, and a scatter for the inverse order."""
    import torch

    sorted_ids, order = ids.flatten().sort(stable=True)
    return {
        "gathered": x.index_select(0, order // top),
        "sorted_ids": sorted_ids,
        "offsets": torch.searchsorted(sorted_ids, bounds, out_int32=True),
        "places": torch.empty_like(numbers).scatter_(0, order, numbers).view_as(ids),
    }


def combine(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """index_select, and then a batched product with the weights."""
    restored = rows.index_select(0, places.flatten()).view(*places.shape, -1)
    return weights.unsqueeze(1).bmm(restored).squeeze(1)


def embedding_bag(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """One operator that gathers rows and makes their weighted sums."""
    import torch

    return torch.nn.functional.embedding_bag(places, rows, mode="sum", per_sample_weights=weights)


def dequantised(
    experts: int,
    gate_up: np.ndarray,
    gate_up_scales: np.ndarray,
    gate_up_biases: np.ndarray,
    down: np.ndarray,
    down_scales: np.ndarray,
    down_biases: np.ndarray,
) -> dict[str, np.ndarray]:
    """Expands the 4-bit weights to bfloat16, once and outside the timing."""
    import torch

    prepared = counts(experts, tokens=0, top=0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    matrices = {
        "gate_up": (gate_up, gate_up_scales, gate_up_biases),
        "down": (down, down_scales, down_biases),
    }
    for name, parts in matrices.items():
        codes, scales, biases = (torch.tensor(part, device=device) for part in parts)
        grouped = torch.stack([codes & 15, codes >> 4], dim=-1).view(*scales.shape, GROUP)
        weights = biases[..., None].addcmul(grouped.float(), scales[..., None]).bfloat16()
        prepared[f"{name}_16"] = weights.flatten(2).view(torch.int16).cpu().numpy().view(BFLOAT16)
    return prepared


def grouped(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up_16: Tensor, down_16: Tensor, bounds: Tensor
) -> Tensor:
    """A sort, two of torch._grouped_mm on weights that are already bfloat16, and a weighted sum."""
    import torch

    sorted_ids, order = ids.flatten().sort(stable=True)
    ends = torch.searchsorted(sorted_ids, bounds[1:], out_int32=True)
    rows = x.bfloat16().index_select(0, order // ids.shape[1])
    gate, up = torch._grouped_mm(rows, gate_up_16.mT, offs=ends).chunk(2, dim=-1)
    results = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down_16.mT, offs=ends)
    restored = torch.empty_like(results).index_copy_(0, order, results)
    return (restored.view(*ids.shape, -1) * weights[..., None]).sum(dim=1)


def batched(x: Tensor, ids: Tensor, weights: Tensor, gate_up_16: Tensor, down_16: Tensor) -> Tensor:
    """Batched products of every expert with every token, which need no grouping at all."""
    import torch

    gate, up = x.bfloat16().expand(len(down_16), -1, -1).bmm(gate_up_16.mT).chunk(2, dim=-1)
    results = (torch.nn.functional.silu(gate) * up).bmm(down_16.mT).transpose(0, 1)
    chosen = results.gather(1, ids[..., None].expand(-1, -1, x.shape[1]))
    return (chosen * weights[..., None]).sum(dim=1)


def grouped_supports(card: Card) -> str | None:
    if card.kind == "cpu" or card.arch // 10 in (9, 10):
        return None
    return "PyTorch's grouped product loops on the host, except on sm_90 and sm_100"


def batched_supports(experts: int) -> str | None:
    return None if experts <= FEW_EXPERTS else f"it suits at most {FEW_EXPERTS} experts"


def peers(problem: str) -> list[Variant]:
    peer: dict[str, Any] = {"arrays": "torch", "role": "peer", "limits": LIMITS}
    if problem == "moe_group":
        return [Variant(group, name="torch", prepare=counts, **peer)]
    if problem == "moe_combine":
        return [Variant(combine, name="torch", **peer), Variant(embedding_bag, **peer)]
    if problem == "moe_layer":
        bfloat16: dict[str, Any] = {**peer, "prepare": dequantised, "tolerance": BFLOAT16_TOLERANCE}
        return [
            Variant(grouped, name="torch", supports=grouped_supports, **bfloat16),
            Variant(batched, name="torch_batched", supports=batched_supports, **bfloat16),
        ]
    return []
