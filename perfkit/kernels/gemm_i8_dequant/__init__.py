"""An int8 GEMM with a float32 result: out[m, n] = scale * (a[m, k] @ b[k, n]).

The accumulators are int32, so the sums are exact. `column_scales`, if given, scale each column too.

plain        Each thread computes one output, straight from global memory.
shared_dp4a  Blocks stage tiles in shared memory, and multiply with dp4a.
mma_async    Tensor cores multiply (mma.sync), fed by a cp.async pipeline.
tuned        A persistent, warp-specialized kernel for sm_90 uses TMA and wgmma. For a small m,
             another kernel streams B straight into the tensor cores.
tuned_pdl    This is `tuned` with programmatic dependent launch.
no_results   This probe is `tuned` without its stores to global memory.

`product` has the problem, `tiled` the first three kernels, and `hopper` and `small_m` the rest.
"""

import functools
from dataclasses import replace

from perfkit.driver.tensor_maps import TensorMap
from perfkit.driver.views import View
from perfkit.errors import UnsupportedError
from perfkit.kernels.gemm_i8_dequant import hopper, small_m, tiled
from perfkit.kernels.gemm_i8_dequant.product import (
    checked_sizes,
    example_arguments,
    over_tiles,
    problem,
    transposed,
)
from perfkit.kernels.parts.variants import planned_variant
from perfkit.lang import Array, Launch, Stream, ceil_div, launcher

__all__ = ["mma_async", "plain", "problem", "shared_dp4a", "transposed", "tuned", "tuned_pdl"]


def _aligned(a: View, b_t: View) -> bool:
    """Whether every row of both operands starts at a multiple of 16 bytes."""
    return (a.address | b_t.address | a.shape[1]) % 16 == 0


@launcher
def plain(
    a: Array,
    b: Array,
    scale: float,
    out: Array,
    column_scales: Array | None = None,
    stream: Stream = None,
) -> Launch:
    """Each thread computes one output, and loads two bytes for every multiply-add."""
    *_, k = checked_sizes(a, out, column_scales, b=b)
    kernel = tiled.gemm_thread_per_output(by_column=column_scales is not None)
    return over_tiles(kernel, tiled.PLAIN_TILE, (a, b, k), scale, out, column_scales)


@launcher
def shared_dp4a(
    a: Array,
    b_t: Array,
    scale: float,
    out: Array,
    column_scales: Array | None = None,
    stream: Stream = None,
) -> Launch:
    """Tiles in shared memory use each loaded byte 64 times, and dp4a does four products at once."""
    *_, k = checked_sizes(a, out, column_scales, b_t=b_t)
    kernel = tiled.gemm_dp4a(_aligned(a, b_t), by_column=column_scales is not None)
    return over_tiles(kernel, tiled.DP4A_TILE, (a, b_t, k), scale, out, column_scales)


@launcher
def mma_async(
    a: Array,
    b_t: Array,
    scale: float,
    out: Array,
    column_scales: Array | None = None,
    stream: Stream = None,
) -> Launch:
    """The tensor cores do 4096 products an instruction, while cp.async loads later tiles."""
    *_, k = checked_sizes(a, out, column_scales, b_t=b_t)
    kernel = tiled.gemm_mma_async(_aligned(a, b_t), by_column=column_scales is not None)
    return over_tiles(kernel, tiled.MMA_TILE, (a, b_t, k), scale, out, column_scales)


def on_hopper(
    a: View,
    b_t: View,
    scale: float,
    out: View,
    column_scales: View | None,
    pdl: bool,
    tile: hopper.TileConfig | None = None,
) -> Launch:
    """Plans the wgmma kernel, or `mma_async` if TMA cannot address the operands."""
    m, n, k = checked_sizes(a, out, column_scales, b_t=b_t)
    tile = tile or hopper.choose(m, n)
    a_map = TensorMap(a, tile.rows)
    b_map = TensorMap(b_t, tile.cols)
    out_map = TensorMap(out, hopper.OUT_ROWS)
    if not (a_map.possible and b_map.possible):
        arrays = {"a": a, "b_t": b_t, "out": out, "column_scales": column_scales}
        return mma_async.launches(scale=scale, **arrays)[0]
    tma_store = out_map.possible
    if not tma_store:
        out_map = a_map  # The kernel stores nothing through this map, but it must be a valid one.
    kernel = hopper.wgmma_gemm(tile, tma_store, by_column=column_scales is not None, pdl=pdl)
    tiles = ceil_div(m, tile.rows) * ceil_div(n, tile.cols)
    sources = a_map, b_map, out_map, k, tiles
    launch = over_tiles(kernel, (tile.rows, tile.cols), sources, scale, out, column_scales)
    return replace(launch, grid=(hopper.grid(tiles), 1))


def streaming_b(
    a: View,
    b_t: View,
    scale: float,
    out: View,
    column_scales: View | None,
    pdl: bool,
    config: small_m.Config | None = None,
) -> Launch:
    """Plans the kernel for small m."""
    m, n, k = checked_sizes(a, out, column_scales, b_t=b_t)
    config = config or small_m.choose(m, n, k)
    kernel = small_m.gemm_small_m(config, by_column=column_scales is not None, pdl=pdl)
    return over_tiles(kernel, (config.rows, config.cols), (a, b_t, k), scale, out, column_scales)


def fitted(
    a: View, b_t: View, scale: float, out: View, column_scales: View | None, pdl: bool
) -> Launch:
    sizes = checked_sizes(a, out, column_scales, b_t=b_t)
    plan = streaming_b if small_m.pays_off(*sizes) and _aligned(a, b_t) else on_hopper
    return plan(a, b_t, scale, out, column_scales, pdl)


@launcher
def tuned(
    a: Array,
    b_t: Array,
    scale: float,
    out: Array,
    column_scales: Array | None = None,
    stream: Stream = None,
) -> Launch:
    """TMA loads and stores the tiles, and wgmma reads its operands straight from shared memory.

    Two consumers take output tiles in turn, so that one's epilogue overlaps the other's main loop.
    Smaller shapes get smaller tiles, to keep the SMs busy. For a small m, B goes from memory
    straight into the tensor cores. Where k is no multiple of 16, this falls back to mma_async.
    """
    return fitted(a, b_t, scale, out, column_scales, pdl=False)


@launcher
def tuned_pdl(
    a: Array,
    b_t: Array,
    scale: float,
    out: Array,
    column_scales: Array | None = None,
    stream: Stream = None,
) -> Launch:
    """This is tuned, but it sets up its barriers while the previous launch ends."""
    return fitted(a, b_t, scale, out, column_scales, pdl=True)


@launcher
def no_results(
    a: Array,
    b_t: Array,
    scale: float,
    out: Array,
    column_scales: Array | None = None,
    stream: Stream = None,
) -> Launch:
    """This is tuned, but the output's tensor map has one row, so TMA drops all the others."""
    launch = fitted(a, b_t, scale, out, column_scales, pdl=False)
    a_map, b_map, out_map, *rest = launch.arguments
    if not isinstance(out_map, TensorMap) or out_map.matrix is not out:
        raise UnsupportedError("needs a larger m, and arrays that TMA can address")
    one_row = TensorMap(replace(out, shape=(1, out.shape[1])), out_map.rows)
    return replace(launch, arguments=(a_map, b_map, one_row, *rest))


variants = [
    planned_variant(plain, functools.partial(example_arguments, b="b")),
    planned_variant(shared_dp4a, example_arguments, prepare=transposed),
    planned_variant(mma_async, example_arguments, prepare=transposed),
    planned_variant(tuned, example_arguments, prepare=transposed),
    planned_variant(tuned_pdl, example_arguments, prepare=transposed, pdl=True),
    planned_variant(
        no_results,
        example_arguments,
        prepare=transposed,
        role="probe",
        bytes=lambda m, n, k: (m + n) * k,
    ),
]
