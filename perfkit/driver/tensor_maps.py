"""Tensor maps, which describe a matrix to the Tensor Memory Accelerator (TMA) of sm_90."""

from dataclasses import dataclass
from typing import Any, ClassVar

from perfkit.driver.api import check, cu
from perfkit.driver.views import View


@dataclass(frozen=True)
class TensorMap:
    """A matrix that TMA moves in boxes of `rows` rows by `WIDTH` bytes, with the 128-byte swizzle.

    In shared memory, the i-th 16 bytes of a box's row r lie at position i xor (r mod 8). TMA reads
    elements outside the matrix as zeros, and does not write them.
    """

    matrix: View
    rows: int
    WIDTH: ClassVar[int] = 128

    @property
    def address(self) -> int:
        return self.matrix.address

    @property
    def pitch(self) -> int:
        """The bytes from the start of one row to the start of the next."""
        rows, cols = self.matrix.shape
        return self.matrix.strides[0] if rows > 1 else cols * self.matrix.dtype.itemsize

    @property
    def possible(self) -> bool:
        """Whether TMA can address the matrix: it needs 16-byte alignment and 32-bit coordinates."""
        row_bytes = self.matrix.shape[1] * self.matrix.dtype.itemsize
        aligned = (self.address | self.pitch | row_bytes) % 16 == 0
        return aligned and 0 < row_bytes <= self.pitch and max(self.matrix.shape) < 2**31 - 512

    def encode(self, address: int) -> Any:
        """Returns the driver's CUtensorMap for a matrix of this layout at `address`."""
        rows, cols = self.matrix.shape
        itemsize = self.matrix.dtype.itemsize
        encoded = cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
            2,
            address,
            [cu.cuuint64_t(cols), cu.cuuint64_t(rows)],
            [cu.cuuint64_t(self.pitch)],
            [cu.cuuint32_t(self.WIDTH // itemsize), cu.cuuint32_t(self.rows)],
            [cu.cuuint32_t(1)] * 2,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return check(encoded)
