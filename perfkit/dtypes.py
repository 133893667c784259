"""The element types that arrays may have."""

from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8_E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT8_E5M2 = np.dtype(ml_dtypes.float8_e5m2)

# A unit names the compute roof that applies. With "none", only the memory roofs do.
Unit = Literal["fp64", "fp32", "tf32", "bf16", "fp8", "int8", "none"]


class FloatType(NamedTuple):
    """What the harness needs to know of a floating-point type.

    sentinel: the bits of a NaN that no arithmetic produces, which marks an unwritten element.
        e4m3 has only two NaNs, and this is the one that the GPU's conversions never give.
    accumulator: the type that kernels are assumed to compute in.
    unit: the roof of its arithmetic. float16 runs at the rate of bfloat16.
    """

    sentinel: int
    accumulator: type[np.floating]
    unit: Unit


FLOATS: dict[np.dtype, FloatType] = {
    FLOAT8_E4M3: FloatType(0xFF, np.float32, "fp8"),
    FLOAT8_E5M2: FloatType(0x7D, np.float32, "fp8"),
    BFLOAT16: FloatType(0x7FE5, np.float32, "bf16"),
    np.dtype(np.float16): FloatType(0x7EA5, np.float32, "bf16"),
    np.dtype(np.float32): FloatType(0x7FE5A5A5, np.float32, "fp32"),
    np.dtype(np.float64): FloatType(0x7FFDA5A5A5A5A5A5, np.float64, "fp64"),
}
SUPPORTED = f"{', '.join(map(str, FLOATS))}, an integer type or bool"


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype in FLOATS


def is_supported(dtype: np.dtype) -> bool:
    return dtype in FLOATS or (dtype.kind in "iub" and dtype.isnative)


def eps(dtype: np.dtype | type[np.floating]) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def unit_of(dtype: np.dtype) -> Unit:
    if dtype in FLOATS:
        return FLOATS[dtype].unit
    return "int8" if dtype == np.int8 else "fp32"
