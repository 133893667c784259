"""A warp's matrix multiply-accumulate on the tensor cores (`mma.sync`), on sm_80 and later."""

import numpy as np
from numpy.typing import DTypeLike

from perfkit.dtypes import BFLOAT16, FLOAT8_E4M3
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


def _mma_floats(text: str, dtype: DTypeLike) -> DeviceFunction:
    """Operands of float64 have a register each. Narrower ones are packed into words."""
    is_double = dtype == np.float64
    accumulator = np.float64 if is_double else f32

    @instruction(text, "dddd" if is_double else "ffff", "d" * 10 if is_double else "rrrrrrffff")
    def mma(
        a0: int,
        a1: int,
        a2: int,
        a3: int,
        b0: int,
        b1: int,
        c0: float,
        c1: float,
        c2: float,
        c3: float,
    ) -> tuple[float, ...]:
        """C + A @ B for a warp, with 16 rows in A. The fragments lie as for `mma_s8`."""
        lane, words = simulator.exchange((a0, a1, a2, a3, b0, b1))
        g, t = divmod(lane, 4)

        def line(group: int, *which: int) -> np.ndarray:
            held = [words[4 * group + each][at] for at in which for each in range(4)]
            return np.array(held if is_double else words_as(dtype, *held), np.float64)

        rows = [line(g, row, row + 2) for row in (0, 1)]
        products = [row @ line(2 * t + col, 4, 5) for row in rows for col in (0, 1)]
        return tuple(accumulator(c + p) for c, p in zip((c0, c1, c2, c3), products, strict=True))

    return mma


_MMA = "mma.sync.aligned.%s {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
mma_bf16 = _mma_floats(_MMA % "m16n8k16.row.col.f32.bf16.bf16.f32", BFLOAT16)
mma_f16 = _mma_floats(_MMA % "m16n8k16.row.col.f32.f16.f16.f32", np.float16)
mma_tf32 = _mma_floats(_MMA % "m16n8k8.row.col.f32.tf32.tf32.f32", np.float32)
# This needs sm_89, and the next sm_90.
mma_e4m3 = _mma_floats(_MMA % "m16n8k32.row.col.f32.e4m3.e4m3.f32", FLOAT8_E4M3)
mma_f64 = _mma_floats(_MMA % "m16n8k8.row.col.f64.f64.f64.f64", np.float64)
# This makes the same product of the four smaller ones that sm_80 has.
mma_f64_in_parts = _mma_floats(
    "{.reg .f64 x, y, z, w;"
    " mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {x, y}, {$4}, {$8}, {$10, $11};"
    " mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {z, w}, {$5}, {$8}, {$12, $13};"
    " mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {x, y}, {$6}, {$9}, {x, y};"
    " mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {z, w}, {$7}, {$9}, {z, w};"
    " mov.f64 $0, x; mov.f64 $1, y; mov.f64 $2, z; mov.f64 $3, w;}",
    np.float64,
)


def accumulating(mma: DeviceFunction) -> DeviceFunction:
    """Makes a function that applies `mma` to the four accumulators from `at` on."""

    @device_function
    def into(
        accumulators: LocalArray, at: int, a0: int, a1: int, a2: int, a3: int, b0: int, b1: int
    ) -> None:
        accumulators[at], accumulators[at + 1], accumulators[at + 2], accumulators[at + 3] = mma(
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

    return into


mma_s8_into = accumulating(mma_s8)
mma_bf16_into = accumulating(mma_bf16)
mma_f16_into = accumulating(mma_f16)
