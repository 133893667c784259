"""An int8 GEMM in Triton, autotuned for each shape, with the scaling fused."""

from collections.abc import Callable, Sequence

import triton
import triton.language as tl
from triton.testing import do_bench_cudagraph

from perfkit.peers import Tensor

# Each entry has BLOCK_M, BLOCK_N and BLOCK_K, then the warps, and then the pipeline stages.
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
    triton.Config(
        {"BLOCK_M": rows, "BLOCK_N": cols, "BLOCK_K": depth}, num_warps=warps, num_stages=stages
    )
    for rows, cols, depth, warps, stages in TILES
]


def in_a_graph(launch: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    """The autotuner's own timer cannot tell short kernels apart, and then picks a poor tile."""
    return do_bench_cudagraph(launch, rep=2, quantiles=quantiles)


@triton.autotune(CONFIGS, key=["m", "n", "k"], do_bench=in_a_graph)
@triton.heuristics({"EVEN_K": lambda arguments: arguments["k"] % arguments["BLOCK_K"] == 0})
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
):
    # Tiles are swizzled in groups of 8 rows, so that those in flight share much of A and B in L2.
    tiles_m = tl.cdiv(m, BLOCK_M)
    tiles_n = tl.cdiv(n, BLOCK_N)
    tile_m, tile_n = tl.swizzle2d(
        tl.program_id(0) // tiles_n, tl.program_id(0) % tiles_n, tiles_m, tiles_n, 8
    )
    rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    k_offsets = tl.arange(0, BLOCK_K)
    a_pointers = a + (rows % m)[:, None] * k + k_offsets[None, :]
    b_pointers = b_t + (cols % n)[None, :] * k + k_offsets[:, None]
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for first in range(0, k, BLOCK_K):
        if EVEN_K:
            a_tile = tl.load(a_pointers)
            b_tile = tl.load(b_pointers)
        else:
            inside = k_offsets < k - first
            a_tile = tl.load(a_pointers, inside[None, :], 0)
            b_tile = tl.load(b_pointers, inside[:, None], 0)
        accumulator = tl.dot(a_tile, b_tile, accumulator, out_dtype=tl.int32)
        a_pointers += BLOCK_K
        b_pointers += BLOCK_K
    if column_scales is None:
        scaled = accumulator.to(tl.float32) * scale
    else:
        scaled = accumulator.to(tl.float32) * (scale * tl.load(column_scales + cols % n))[None, :]
    tl.store(out + rows[:, None] * n + cols[None, :], scaled, (rows < m)[:, None] & (cols < n))


def launch(a: Tensor, b_t: Tensor, scale: float, out: Tensor, column_scales: Tensor | None) -> None:
    m, k = a.shape
    n = len(b_t)

    def grid(tile: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(m, tile["BLOCK_M"]) * triton.cdiv(n, tile["BLOCK_N"]),)

    kernel[grid](a, b_t, out, column_scales, float(scale), m, n, k)
