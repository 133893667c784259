"""y = W @ x in float32, where a weight is scale * (code - zero), for codes of 8 or of 4 bits.

Each group of a row's columns has a scale and a zero. `problems` has the truth, `plain` the first
two rungs, and `tensor` the tuned one.
"""

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.group_gemv import plain, problems, tensor
from perfkit.kernels.parts import traffic
from perfkit.kernels.parts.variants import planned_variant
from perfkit.lang import Launch, launcher
from perfkit.spec.problem import Problem
from perfkit.spec.variant import Variant

__all__ = ["build"]


@launcher
def read_floor(flat: View, y: View) -> Launch:
    """Reads the codes, scales, zeros and x in one flat sweep, and does nothing with them."""
    return traffic.flat_read(flat, y)


def joined(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, x: np.ndarray) -> dict:
    return {"flat": np.concatenate([a.ravel().view(np.uint8) for a in (codes, scales, zeros, x)])}


def build(name: str) -> tuple[Problem, list[Variant]]:
    bits = int(name.removeprefix("gemv_q"))

    def read(rows: int, cols: int, group: int = 64) -> int:
        return (rows * cols * bits // 8 + rows * cols // group * 8 + 4 * cols) // 16 * 16

    def example_arguments(**shape: int) -> dict[str, View]:
        return {"flat": placeholder(read(**shape), dtype=np.uint8), "y": placeholder(shape["rows"])}

    probe = planned_variant(read_floor, example_arguments, role="probe", prepare=joined, bytes=read)
    return problems.problem(bits), [*plain.variants(bits), *tensor.variants(bits), probe]
