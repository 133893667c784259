"""An int8 GEMM in Triton, autotuned for each shape, with the scaling fused."""

from typing import Any

import triton
import triton.language as tl
from triton.testing import do_bench_cudagraph

# Rows, columns and depth of a tile, then warps and stages.
TILES = [
    (128, 256, 128, 8, 3),
    (128, 256, 128, 8, 4),
    (256, 128, 128, 8, 4),
    (128, 128, 128, 4, 3),
    (128, 128, 128, 8, 4),
    (64, 64, 128, 4, 4),
    (64, 32, 256, 4, 3),
]
CONFIGS = [
    triton.Config({"ROWS": rows, "COLS": cols, "DEPTH": depth}, num_warps=warps, num_stages=stages)
    for rows, cols, depth, warps, stages in TILES
]


def in_a_graph(launch: Any, quantiles: Any) -> Any:
    """The autotuner's own timer cannot tell short kernels apart, and then picks a poor tile."""
    return do_bench_cudagraph(launch, rep=2, quantiles=quantiles)


@triton.autotune(CONFIGS, key=["m", "n", "k"], do_bench=in_a_graph)
@triton.heuristics({"WHOLE": lambda given: given["k"] % given["DEPTH"] == 0})
@triton.jit
def kernel(  # type: ignore[no-untyped-def]
    a,
    b_t,
    out,
    column_scales,
    scale,
    m,
    n,
    k,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
):
    # Tiles go in bands of eight rows, so that those in flight share much of A and B in L2.
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLS)
    y, x = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, 8)
    rows, cols = y * ROWS + tl.arange(0, ROWS), x * COLS + tl.arange(0, COLS)
    along = tl.arange(0, DEPTH)
    left = a + (rows % m)[:, None] * k + along[None, :]
    right = b_t + (cols % n)[None, :] * k + along[:, None]
    sums = tl.zeros((ROWS, COLS), tl.int32)
    for first in range(0, k, DEPTH):
        if WHOLE:
            ours, theirs = tl.load(left), tl.load(right)
        else:
            inside = along < k - first
            ours, theirs = tl.load(left, inside[None, :], 0), tl.load(right, inside[:, None], 0)
        sums = tl.dot(ours, theirs, sums, out_dtype=tl.int32)
        left += DEPTH
        right += DEPTH
    if column_scales is None:
        scaled = sums.to(tl.float32) * scale
    else:
        scaled = sums.to(tl.float32) * (scale * tl.load(column_scales + cols % n))[None, :]
    tl.store(out + rows[:, None] * n + cols[None, :], scaled, (rows < m)[:, None] & (cols < n))


def launch(a: Any, b_t: Any, scale: float, out: Any, column_scales: Any) -> None:
    (m, k), n = a.shape, len(b_t)

    def grid(tile: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(m, tile["ROWS"]) * triton.cdiv(n, tile["COLS"]),)

    kernel[grid](a, b_t, out, column_scales, float(scale), m, n, k)
