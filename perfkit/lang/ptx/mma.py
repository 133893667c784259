"""A warp's matrix multiply-accumulate on the tensor cores (`mma.sync`), on sm_80 and later."""

import numpy as np

from perfkit.dtypes import BFLOAT16
from perfkit.lang import simulator
from perfkit.lang.primitives import device_function, instruction
from perfkit.lang.simulator import words_as
from perfkit.lang.types import DeviceFunction, LocalArray, f32, i32


def _mma(kind: str) -> DeviceFunction:
    @instruction(
        f"mma.sync.aligned.m16n8k32.row.col.s32.{kind}.s8.s32"
        " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
        "rrrr",
        "r" * 10,
    )
    def mma(
        a0: int, a1: int, a2: int, a3: int, b0: int, b1: int, c0: int, c1: int, c2: int, c3: int
    ) -> tuple[int, ...]:
        """C + A @ B for a warp, with A 16 x 32 bytes and B 32 x 8 signed bytes.

        Lane 4g + t holds bytes 4t to 4t + 3: of A's rows g and g + 8 in a0 and a1, and of B's
        column g in b0. a2, a3 and b1 are the same, 16 bytes on. It holds columns 2t and 2t + 1 of
        C: of row g in c0 and c1, and of row g + 8 in c2 and c3.
        """
        lane, words = simulator.exchange((a0, a1, a2, a3, b0, b1))
        g, t = divmod(lane, 4)

        def line(group: int, first: int, second: int, dtype: str) -> np.ndarray:
            held = (words[4 * group + each][at] for at in (first, second) for each in range(4))
            return words_as(dtype, *held).astype(int)

        rows = [line(g, at, at + 2, "u1" if kind == "u8" else "i1") for at in (0, 1)]
        products = [row @ line(2 * t + at, 4, 5, "i1") for row in rows for at in (0, 1)]
        return tuple(i32(c + more) for c, more in zip((c0, c1, c2, c3), products, strict=True))

    return mma


mma_s8 = _mma("s8")
mma_u8 = _mma("u8")


@device_function
def mma_s8_into(
    accumulators: LocalArray, at: int, a0: int, a1: int, a2: int, a3: int, b0: int, b1: int
) -> None:
    """Applies `mma_s8` to the four accumulators from `at` on."""
    accumulators[at], accumulators[at + 1], accumulators[at + 2], accumulators[at + 3] = mma_s8(
        a0,
        a1,
        a2,
        a3,
        b0,
        b1,
        accumulators[at],
        accumulators[at + 1],
        accumulators[at + 2],
        accumulators[at + 3],
    )


@instruction(
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
    " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
    "ffff",
    "rrrrrrffff",
)
def mma_bf16(
    a0: int, a1: int, a2: int, a3: int, b0: int, b1: int, c0: float, c1: float, c2: float, c3: float
) -> tuple[float, ...]:
    """C + A @ B for a warp, with A 16 x 16. The fragments lie as for `mma_s8`."""
    lane, words = simulator.exchange((a0, a1, a2, a3, b0, b1))
    g, t = divmod(lane, 4)

    def line(group: int, *which: int) -> np.ndarray:
        held = (words[4 * group + each][at] for at in which for each in range(4))
        return words_as(BFLOAT16, *held).astype(np.float64)

    products = [line(g, row, row + 2) @ line(2 * t + col, 4, 5) for row in (0, 1) for col in (0, 1)]
    return tuple(f32(c + more) for c, more in zip((c0, c1, c2, c3), products, strict=True))


@device_function
def mma_bf16_into(
    accumulators: LocalArray, at: int, a0: int, a1: int, a2: int, a3: int, b0: int, b1: int
) -> None:
    """Applies `mma_bf16` to the four accumulators from `at` on."""
    accumulators[at], accumulators[at + 1], accumulators[at + 2], accumulators[at + 3] = mma_bf16(
        a0,
        a1,
        a2,
        a3,
        b0,
        b1,
        accumulators[at],
        accumulators[at + 1],
        accumulators[at + 2],
        accumulators[at + 3],
    )
