"""out[m, n] = scale * (a[m, k] @ b[k, n]), from int8 to float32, with exact int32 sums.

`column_scales`, if given, multiply the columns too. `product` has the problem, `tiled` the kernels
of the first three rungs, and `hopper` the tuned one.
"""

import functools
from dataclasses import replace

from perfkit.driver.tensor_maps import TensorMap
from perfkit.driver.views import View
from perfkit.errors import UnsupportedError
from perfkit.kernels.gemm_i8_dequant import hopper, tiled
from perfkit.kernels.gemm_i8_dequant.product import (
    checked_sizes,
    example_arguments,
    over_tiles,
    problem,
    transposed,
)
from perfkit.kernels.parts.variants import planned_variant
from perfkit.lang import Launch, ceil_div, launcher

__all__ = ["mma_async", "plain", "problem", "shared_dp4a", "transposed", "tuned", "tuned_pdl"]


def _aligned(a: View, b_t: View) -> bool:
    return (a.address | b_t.address | a.shape[1]) % 16 == 0


@launcher
def plain(a: View, b: View, scale: float, out: View, column_scales: View | None = None) -> Launch:
    """A thread for each output, which loads two bytes for every product."""
    *_, k = checked_sizes(a, out, column_scales, b=b)
    kernel = tiled.per_output(column_scales is not None)
    return over_tiles(kernel, tiled.PLAIN_TILE, (a, b, k), scale, out, column_scales)


@launcher
def shared_dp4a(
    a: View, b_t: View, scale: float, out: View, column_scales: View | None = None
) -> Launch:
    """Tiles in shared memory use each loaded byte 64 times, and dp4a does four products at once."""
    *_, k = checked_sizes(a, out, column_scales, b_t=b_t)
    kernel = tiled.shared_dp4a(_aligned(a, b_t), column_scales is not None)
    return over_tiles(kernel, tiled.DP4A_TILE, (a, b_t, k), scale, out, column_scales)


@launcher
def mma_async(
    a: View, b_t: View, scale: float, out: View, column_scales: View | None = None
) -> Launch:
    """The tensor cores do 4096 products an instruction, while asynchronous copies fetch ahead."""
    *_, k = checked_sizes(a, out, column_scales, b_t=b_t)
    kernel = tiled.mma_async(_aligned(a, b_t), column_scales is not None)
    return over_tiles(kernel, tiled.MMA_TILE, (a, b_t, k), scale, out, column_scales)


def on_hopper(
    a: View,
    b_t: View,
    scale: float,
    out: View,
    column_scales: View | None,
    pdl: bool,
    tile: hopper.Tile | None = None,
) -> Launch:
    m, n, k = checked_sizes(a, out, column_scales, b_t=b_t)
    tile = tile or hopper.choose(m, n)
    sources, target = (
        (TensorMap(a, tile.rows), TensorMap(b_t, tile.cols)),
        TensorMap(out, hopper.OUT_ROWS),
    )
    if not all(boxes.possible for boxes in sources):
        arrays = {"a": a, "b_t": b_t, "out": out, "column_scales": column_scales}
        return mma_async.launches(scale=scale, **arrays)[0]
    kernel = hopper.wgmma_gemm(tile, target.possible, column_scales is not None, pdl)
    maps = *sources, target if target.possible else sources[0]
    tiles = ceil_div(m, tile.rows) * ceil_div(n, tile.cols)
    launch = over_tiles(kernel, tile[:2], (*maps, k, tiles), scale, out, column_scales)
    return replace(launch, grid=(hopper.grid(tiles), 1))


@launcher
def tuned(a: View, b_t: View, scale: float, out: View, column_scales: View | None = None) -> Launch:
    """The copy engine (TMA) moves the tiles both ways, and wgmma multiplies them where they lie.

    Two teams of warps take tiles in turn, so that one writes while the other multiplies. The tile
    shrinks with the shape, so that the card stays full. Where k is no multiple of 16, the engine
    cannot address the rows, and this is mma_async.
    """
    return on_hopper(a, b_t, scale, out, column_scales, pdl=False)


@launcher
def tuned_pdl(
    a: View, b_t: View, scale: float, out: View, column_scales: View | None = None
) -> Launch:
    """The same, setting up its barriers while the launch before it ends."""
    return on_hopper(a, b_t, scale, out, column_scales, pdl=True)


@launcher
def no_results(
    a: View, b_t: View, scale: float, out: View, column_scales: View | None = None
) -> Launch:
    """tuned, but the copy engine is told that the output has one row, and drops all the others."""
    launch = on_hopper(a, b_t, scale, out, column_scales, pdl=False)
    first, second, target, *rest = launch.arguments
    if not isinstance(target, TensorMap) or target.matrix is not out:
        raise UnsupportedError("needs arrays that the copy engine can address")
    one_row = TensorMap(replace(out, shape=(1, out.shape[1])), target.rows)
    return replace(launch, arguments=(first, second, one_row, *rest))


variants = [
    planned_variant(plain, functools.partial(example_arguments, b="b")),
    *(
        planned_variant(fn, example_arguments, prepare=transposed)
        for fn in (shared_dp4a, mma_async, tuned)
    ),
    planned_variant(tuned_pdl, example_arguments, prepare=transposed, pdl=True),
    planned_variant(
        no_results,
        example_arguments,
        prepare=transposed,
        role="probe",
        bytes=lambda m, n, k: (m + n) * k,
    ),
]
