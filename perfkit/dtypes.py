"""The element types that arrays may have."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class FloatType(NamedTuple):
    """What the gate needs to know of a floating-point type.

    sentinel: the bits of a NaN that no arithmetic produces, which marks an unwritten element.
    accumulator: the type that kernels are assumed to compute in.
    """

    sentinel: int
    accumulator: type[np.floating]


FLOATS: dict[np.dtype, FloatType] = {
    BFLOAT16: FloatType(0x7FE5, np.float32),
    np.dtype(np.float16): FloatType(0x7EA5, np.float32),
    np.dtype(np.float32): FloatType(0x7FE5A5A5, np.float32),
    np.dtype(np.float64): FloatType(0x7FFDA5A5A5A5A5A5, np.float64),
}
SUPPORTED = f"{', '.join(map(str, FLOATS))}, an integer type or bool"


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype in FLOATS


def is_supported(dtype: np.dtype) -> bool:
    return dtype in FLOATS or (dtype.kind in "iub" and dtype.isnative)


def bits(array: np.ndarray) -> np.ndarray:
    """Views the elements as unsigned integers of the same size."""
    return array.view(f"u{array.dtype.itemsize}")
