"""The kernel for few rows of A, where the time goes to reading B once.

B goes straight from global memory into the fragments of `mma` (m16n8k32). The operands swap roles:
16 rows of `b_t` are the instruction's A, and 8 rows of `a` its B. A sum does not depend on the
order along k, so a lane's 16 adjacent bytes can serve as its fragments for two instructions.

A block computes a few columns of the output. Its warps split k, and add up in shared memory.
"""

from typing import NamedTuple

from perfkit import driver
from perfkit.kernels.gemm_i8_dequant.product import scaled_store
from perfkit.kernels.parts.tiling import power_of_two
from perfkit.lang import Floats, Kernel, Words, cuda, i32, ptx, specialized

MAX_M = 64
COLS = 16
FEW_COLS = 1024
# The four lanes that share a row load this many words of it with one vector each.
VECTOR_WORDS = 16


class Config(NamedTuple):
    """A block's output tile is `rows` by `cols`. A warp's step along k is `vectors` times 64."""

    rows: int
    cols: int
    warps: int
    vectors: int

    def __str__(self) -> str:
        return f"{self.rows} x {self.cols}, {self.warps} warps of {self.vectors} vectors"


@specialized
def gemm_small_m(config: Config, by_column: bool, pdl: bool) -> Kernel:
    rows, cols, warps, vectors = config
    threads = 32 * warps
    a_groups = rows // 8
    b_groups = cols // 8
    a_words = 4 * vectors * a_groups
    b_words = 4 * vectors * b_groups
    accumulator_count = 2 * a_groups * b_groups
    step = VECTOR_WORDS * vectors
    total_pitch = cols + 4  # The padding spreads a warp's atomics over all banks.
    total_count = rows * total_pitch
    store = scaled_store(by_column)

    def kernel(
        a: Words,
        b_t: Words,
        k: int,
        out: Floats,
        column_scales: Floats,
        scale: float,
        m: int,
        n: int,
        pitch: int,
        tiles_m: int,
    ) -> None:
        a_parts, b_parts = cuda.local.array(a_words, i32), cuda.local.array(b_words, i32)
        accumulators = cuda.local.array(accumulator_count, i32)
        totals = cuda.shared.array(total_count, i32)
        g, t = ptx.thread() >> 2 & 7, ptx.thread() & 3
        first_col = ptx.block() * cols
        row_words = k >> 2
        for i in range(accumulator_count):
            accumulators[i] = 0
        for at in range(ptx.thread(), total_count, threads):
            totals[at] = 0
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            ptx.griddepcontrol_wait()
        first = (ptx.thread() >> 5) * step
        while first < row_words:
            for j in range(b_groups * vectors):
                col = first_col + 8 * (j // vectors) + g
                word = first + VECTOR_WORDS * (j % vectors) + 4 * t
                inside = col < n and word < row_words
                vector = ptx.ld_no_allocate_v4_b32(b_t, col * row_words + word, inside)
                for i in range(4):
                    b_parts[4 * j + i] = vector[i]
            for j in range(a_groups * vectors):
                row = 8 * (j // vectors) + g
                word = first + VECTOR_WORDS * (j % vectors) + 4 * t
                vector = ptx.ld_v4_b32(a, row * row_words + word, row < m and word < row_words)
                for i in range(4):
                    a_parts[4 * j + i] = vector[i]
            for pair in range(0, 4 * vectors, 2):
                for tile in range(accumulator_count // 4):
                    upper = 8 * vectors * (tile // a_groups) + pair
                    lower = upper + 4 * vectors
                    own = 4 * vectors * (tile % a_groups) + pair
                    ptx.mma_s8_into(
                        accumulators,
                        4 * tile,
                        b_parts[upper],
                        b_parts[lower],
                        b_parts[upper + 1],
                        b_parts[lower + 1],
                        a_parts[own],
                        a_parts[own + 1],
                    )
            first += warps * step
        cuda.syncthreads()  # The totals are zero before any warp adds to them.
        for tile in range(accumulator_count // 4):
            for i in range(4):
                row = 8 * (tile % a_groups) + 2 * t + (i & 1)
                col = 16 * (tile // a_groups) + 8 * (i >> 1) + g
                ptx.red_shared_add_s32(totals, row * total_pitch + col, accumulators[4 * tile + i])
        cuda.syncthreads()  # Every warp has added its sums before any total is read.
        output = out, column_scales, scale, m, n, pitch
        for at in range(ptx.thread(), rows * cols, threads):
            row, col = at // cols, at % cols
            store(output, row, first_col + col, totals[row * total_pitch + col])

    return Kernel(kernel, threads, min_arch=80, pdl=pdl)


def pays_off(m: int, n: int, k: int) -> bool:
    """Every block reads all of A. Beyond 32 rows, that pays only where wgmma has too few tiles."""
    return m <= MAX_M // 2 or (m <= MAX_M and n <= FEW_COLS and k >= 4 * n)


def choose(m: int, n: int, k: int) -> Config:
    """Fewer blocks get more warps, so that as many loads are in flight. No warp goes without k."""
    rows = max(power_of_two(m), 8)
    blocks_per_sm = n / COLS / driver.processors()
    warps = 16 if blocks_per_sm <= 1 else 8 if blocks_per_sm <= 4 else 4
    vectors = MAX_M // max(rows, 16)
    while 4 * VECTOR_WORDS * vectors * warps > k and vectors * warps > 4:
        vectors, warps = (vectors // 2, warps) if vectors > 1 else (vectors, warps // 2)
    return Config(rows, COLS, warps, vectors)
