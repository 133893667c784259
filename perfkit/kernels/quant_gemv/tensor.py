"""The tuned kernel: a warp multiplies a tile of 16 rows by 256 weights on the int8 tensor cores.

`fragments` loads and unpacks a tile, and `one_column` or `several_columns` multiplies it.
"""

import functools
from typing import NamedTuple

from perfkit.driver.views import View
from perfkit.kernels.parts import operands, split_k
from perfkit.kernels.parts.split_k import SplitKGroup
from perfkit.kernels.parts.variants import planned_variant
from perfkit.kernels.quant_gemv import one_column, problems, several_columns, tiles
from perfkit.kernels.quant_gemv.formats import SUPER_BLOCK, Format, repacker, super_blocks_in
from perfkit.kernels.quant_gemv.fragments import Activations, tile_loader
from perfkit.lang import (
    Array,
    DeviceFunction,
    Floats,
    Kernel,
    Launch,
    Pointer,
    Stream,
    Words,
    cuda,
    device_function,
    f32,
    i32,
    launcher,
    ptx,
    specialized,
)
from perfkit.spec.variant import Variant

# An SM's registers hold this many warps of the kernel with hardly a spill.
WARPS_PER_SM = 32
WARPS_PER_SM_RAGGED = 24
WARPS_PER_SM_HEAVY = 20


class Schedule(NamedTuple):
    """How the warps of a split-K group cover k.

    single_tile: each warp has exactly one weight tile, so the kernel needs no loop.
    ragged: k ends inside the last weight tile.
    """

    group: SplitKGroup
    single_tile: bool
    ragged: bool

    def __str__(self) -> str:
        parts = [str(self.group)]
        if self.single_tile:
            parts.append("single tile")
        if self.ragged:
            parts.append("ragged")
        return ", ".join(parts)


@functools.cache
def output_tile_product(form: Format, m: int, schedule: Schedule, pdl: bool) -> DeviceFunction:
    """The function is the whole GEMV for one output tile: the main loop and the epilogue.

    A warp holds one weight tile at a time. More warps hide the latency better than double
    buffering does, and better than prefetching into L2 or a pipeline through shared memory.
    """
    group, single_tile, ragged = schedule
    locate, init_cluster, epilogue = split_k.group_functions(group, m)
    load_tile = tile_loader(form)
    if m == 1:
        load_x, multiply = one_column.activation_loader(form, ragged), one_column.tile_product(form)
    else:
        load_x = several_columns.activation_loader(form, m, ragged)
        multiply = several_columns.tile_product(form)
    warps = group.total_warps
    weight_words = 4 * form.bits + 4
    x_words, x_scale_count = (2, 4) if m == 1 else (8, 10)

    @device_function
    def product(
        packed: Pointer, activations: Activations, out: Pointer, n: int, k: int, pitch: int
    ) -> None:
        weights = cuda.local.array(weight_words, i32)
        x = cuda.local.array(x_words, i32)
        x_scales = cuda.local.array(x_scale_count, f32)
        accumulators = cuda.local.array(2, f32)
        output_tile, k_tile = locate()
        lane = ptx.thread() & 31
        sub_blocks = 8 * warps if single_tile else k >> 5
        k_tiles = (sub_blocks + 7) >> 3
        accumulators[0], accumulators[1] = 0, 0
        if pdl:
            ptx.griddepcontrol_launch_dependents()
        # A warp that has no tile loads the last one, and never uses it.
        first_tile = output_tile * k_tiles + (k_tile if single_tile else min(k_tile, k_tiles - 1))
        load_tile(weights, packed, first_tile, lane)
        init_cluster()
        if pdl:  # The weights are in flight. Earlier launches may still write any other array.
            ptx.griddepcontrol_wait()
        while single_tile or k_tile < k_tiles:
            load_x(x, x_scales, activations, k_tile, sub_blocks, lane)
            # Without this, ptxas saves registers by starting some loads only after others arrive.
            ptx.bar_warp_sync()
            multiply(accumulators, weights, x, x_scales, i32(lane >> 2))
            k_tile += warps
            if single_tile or k_tile >= k_tiles:
                break
            load_tile(weights, packed, output_tile * k_tiles + k_tile, lane)
        epilogue(accumulators, out, n, pitch)

    return product


@specialized
def quant_gemv_tensor_cores(form: Format, m: int, schedule: Schedule, pdl: bool) -> Kernel:
    product = output_tile_product(form, m, schedule, pdl)

    def kernel(
        packed: Words,
        codes: Words,
        scales: Floats,
        sums: Floats,
        out: Floats,
        n: int,
        k: int,
        pitch: int,
    ) -> None:
        product(packed, (codes, scales, sums), out, n, k, pitch)

    return split_k.kernel(kernel, schedule.group, m, pdl)


def choose(form: Format, n: int, k: int, m: int, pdl: bool, clusters: bool = True) -> Schedule:
    k_tiles = super_blocks_in(k)
    ragged = k % SUPER_BLOCK != 0
    # With several columns, only the two narrowest formats still fit into 64 registers.
    is_heavy = m > 1 and form.bits > 5
    if is_heavy:
        looping = WARPS_PER_SM_HEAVY
    elif ragged:
        looping = WARPS_PER_SM_RAGGED
    else:
        looping = WARPS_PER_SM
    # With no loop, q8_0 fits too, since it has nothing to unpack.
    loop_free = WARPS_PER_SM if form.bits == 8 and not ragged else looping
    cluster = split_k.choose_cluster(n, k_tiles, m if is_heavy else 1, pdl) if clusters else 1
    group = split_k.choose_group(
        n, k_tiles, cluster, warps_per_sm=looping, single_tile_warps_per_sm=loop_free
    )
    return Schedule(group, single_tile=group.total_warps == k_tiles and not ragged, ragged=ragged)


PDL_RULE = (
    "It loads its weights while earlier launches still run. So a launch without PDL, or a "
    "synchronisation, must lie between it and whatever writes the weights."
)


def variant(form: Format, name: str, about: str, pdl: bool) -> Variant:
    packed_shape = functools.partial(tiles.packed_shape, form)

    @launcher
    def launch(
        tiles: Array, codes: Array, scales: Array, sums: Array, out: Array, stream: Stream = None
    ) -> Launch:
        n, k, m = problems.checked_sizes(form, codes, scales, sums, out)
        problems.check_packed("tiles", tiles, packed_shape(n, k))
        schedule = choose(form, n, k, m, pdl)
        kernel = quant_gemv_tensor_cores(form, m, schedule, pdl)
        arguments = tiles, codes, scales, sums, out, n, k, operands.pitch(out)
        return kernel.over(schedule.group.grid(n), *arguments)

    def example_arguments(n: int, k: int, m: int = 1) -> dict[str, View]:
        return problems.example_arguments(n, k, m, tiles=packed_shape(n, k))

    launch.__doc__ = about
    return planned_variant(
        launch,
        example_arguments,
        name=name,
        about=about,
        pdl=pdl,
        prepare=repacker("tiles", tiles.pack, form),
    )


def variants(form: Format) -> list[Variant]:
    about = "Tiles of 16 rows go straight from coalesced loads into the int8 tensor cores."
    return [
        variant(form, "tuned", about, pdl=False),
        variant(form, "tuned_pdl", f"The same kernel, with PDL. {PDL_RULE}", pdl=True),
    ]
