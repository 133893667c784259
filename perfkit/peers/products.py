"""Other libraries' quantised products.

Neither of PyTorch's two operators returns float32. So each runs twice: with a conversion, as a peer
that the gate checks, and without one, as a probe. The probe's time is the one to beat.
"""

from typing import Any

import numpy as np

from perfkit.arrays import torch_dtype
from perfkit.driver import Card
from perfkit.dtypes import BFLOAT16
from perfkit.errors import why_not_importable
from perfkit.kernels.gemm_i8_dequant import transposed
from perfkit.peers import Tensor
from perfkit.spec.tolerance import Tolerance
from perfkit.spec.variant import Variant

# x, the scales, the offsets, every weight and y are each rounded to the 8 bits of a bfloat16.
BFLOAT16_TOLERANCE = Tolerance(rtol=2**-7, rms=2**-5)


def int4_layout(
    codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, x: np.ndarray
) -> dict[str, np.ndarray]:
    """Repacks the inputs for PyTorch, whose weight is (unsigned code - 8) * scale + offset.

    PyTorch expects the even column in the high nibble of each byte.
    """
    import torch

    unsigned = codes.view(np.uint8) ^ 0x88
    swapped = torch.from_numpy(unsigned << 4 | unsigned >> 4).cuda()
    scales_and_offsets = np.stack([scales.T, -(scales * zeros).T], axis=-1)
    return {
        "packed": torch._convert_weight_to_int4pack(swapped, 8).cpu().numpy(),
        "scales_and_offsets": np.ascontiguousarray(scales_and_offsets).astype(BFLOAT16),
        "x_16": x[None].astype(BFLOAT16),
    }


def int4pack_only(packed: Tensor, scales_and_offsets: Tensor, x_16: Tensor, group: int) -> Tensor:
    """torch._weight_int4pack_mm alone, which leaves y in bfloat16."""
    import torch

    return torch._weight_int4pack_mm(x_16, packed, group, scales_and_offsets)


def int4pack(
    packed: Tensor, scales_and_offsets: Tensor, x_16: Tensor, group: int, dtype: str
) -> Tensor:
    """torch._weight_int4pack_mm, on an x that is already bfloat16, and then y to the type of x."""
    return int4pack_only(packed, scales_and_offsets, x_16, group)[0].to(torch_dtype(dtype))


def int4_supports(card: Card, rows: int, cols: int) -> str | None:
    if card.kind != "gpu" or card.arch < 80:
        return "it needs sm_80 or later"
    return "it needs rows in eights and cols in 128s" if rows % 8 or cols % 128 else None


def int_mm_only(a: Tensor, b_t: Tensor) -> Tensor:
    """torch._int_mm alone, which leaves the int32 accumulators unscaled."""
    import torch

    return torch._int_mm(a, b_t.T)


def int_mm(a: Tensor, b_t: Tensor, scale: float, column_scales: Tensor | None = None) -> Tensor:
    """torch._int_mm, which is cuBLASLt, and then the scaling as a launch of its own."""
    factor = float(scale) if column_scales is None else float(scale) * column_scales
    return int_mm_only(a, b_t) * factor


def int_mm_supports(card: Card, m: int, n: int, k: int) -> str | None:
    if card.kind != "gpu" or card.arch < 80:
        return "it needs a GPU of sm_80 or later"
    return "it needs m over 16, and n and k in eights" if m <= 16 or n % 8 or k % 8 else None


def triton(
    a: Tensor, b_t: Tensor, scale: float, out: Tensor, column_scales: Tensor | None = None
) -> None:
    """A Triton kernel with the scaling fused, and its tile autotuned for each shape."""
    from perfkit.peers import triton_gemm

    triton_gemm.launch(a, b_t, scale, out, column_scales)


def triton_supports(card: Card, m: int, n: int, k: int) -> str | None:
    if card.kind != "gpu" or card.arch < 80:
        return "it needs a GPU of sm_80 or later"
    if max(m * n, m * k, n * k) >= 2**31:
        return "its indices have 32 bits"
    return why_not_importable("triton")


def peers(problem: str) -> list[Variant]:
    if problem == "gemv_q4":
        int4: dict[str, Any] = {
            "arrays": "torch",
            "prepare": int4_layout,
            "supports": int4_supports,
        }
        return [
            Variant(int4pack, name="torch", role="peer", tolerance=BFLOAT16_TOLERANCE, **int4),
            Variant(int4pack_only, role="probe", **int4),
        ]
    if problem == "gemm_i8_dequant":
        int8: dict[str, Any] = {"arrays": "torch", "prepare": transposed}
        return [
            Variant(int_mm, name="torch", role="peer", supports=int_mm_supports, **int8),
            Variant(int_mm_only, role="probe", supports=int_mm_supports, **int8),
            Variant(triton, role="peer", supports=triton_supports, **int8),
        ]
    return []
