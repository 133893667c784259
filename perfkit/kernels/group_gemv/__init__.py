"""y = W @ x, where a weight is scale * (code - zero), for codes of 8 or of 4 bits.

Each group of 32, 64 or 128 columns of a row has its own scale and zero. x and y are float32,
bfloat16 or float16, and the arithmetic is float32.

    row         A thread takes a row, so its warp's loads are not coalesced.
    tiled       A warp takes a row with coalesced loads, and a block stages x in shared memory.
    tuned       x is cut into four int8 digits for the tensor cores, with split-K.
    tuned_pdl   The same kernel loads its weights while the previous launch ends.
    read_floor  This probe only reads the inputs.

`problems` has the reference, `plain` the first two kernels, and `tensor` the tuned one.
"""

from typing import Any

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.group_gemv import plain, problems, tensor
from perfkit.kernels.parts import traffic, typed
from perfkit.kernels.parts.variants import planned_variant
from perfkit.lang import Array, Launch, Stream, launcher
from perfkit.spec.problem import Problem
from perfkit.spec.variant import Variant

__all__ = ["build"]


@launcher
def read_floor(flat: Array, y: Array, stream: Stream = None) -> Launch:
    """Reads the codes, scales, zeros and x in one flat sweep, and does nothing with them."""
    return traffic.flat_read(flat, y)


def flattened(
    codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, x: np.ndarray
) -> dict[str, np.ndarray]:
    return {"flat": np.concatenate([a.ravel().view(np.uint8) for a in (codes, scales, zeros, x)])}


def build(name: str) -> tuple[Problem, list[Variant]]:
    bits = int(name.removeprefix("gemv_q"))

    def bytes_read(rows: int, cols: int, group: int = 64, dtype: str = "float32") -> int:
        code_bytes = rows * cols * bits // 8
        scale_and_zero_bytes = rows * cols // group * 8
        return (code_bytes + scale_and_zero_bytes + typed.size_of(dtype) * cols) // 16 * 16

    def example_arguments(**shape: Any) -> dict[str, View]:
        flat = placeholder(bytes_read(**shape), dtype=np.uint8)
        return {"flat": flat, "y": placeholder(shape["rows"])}

    probe = planned_variant(
        read_floor, example_arguments, role="probe", prepare=flattened, bytes=bytes_read
    )
    return problems.problem(bits), [*plain.variants(bits), *tensor.variants(bits), probe]
