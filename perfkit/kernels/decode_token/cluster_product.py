"""The GEMV inside the fused kernels: a cluster computes 32 rows, so one warp can quantise them.

A block takes one output tile of 16 rows, and one slice of k. It multiplies as the tuned GEMV does,
and sends its 16 sums to the cluster's first block. That block's first warp, the *epilogue warp*,
then has a row in each lane.

A block asks for all of its weights before it waits for the previous launch. They wait in registers,
or are *staged* in shared memory, which holds about three times as many. Staged blocks need few
threads, so under PDL several launches' weights arrive while earlier launches still compute.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from perfkit.errors import UnsupportedError
from perfkit.kernels.parts.across_blocks import shared_address
from perfkit.kernels.parts.split_k import TILE_ROWS
from perfkit.kernels.quant_gemv import one_column, tiles
from perfkit.kernels.quant_gemv.formats import Format
from perfkit.kernels.quant_gemv.fragments import Activations, tile_loader
from perfkit.lang import (
    DeviceFunction,
    Kernel,
    LocalArray,
    Pointer,
    ceil_div,
    cuda,
    device_function,
    f32,
    i32,
    ptx,
    reductions,
)

CLUSTER_ROWS = 32
MAX_CLUSTER = 8
MAX_WARPS = 32
# k is sliced until a block has at most this many weight tiles, if the cluster's size allows.
TILES_PER_BLOCK = 10
STAGED_TILES_PER_WARP = 3
# A lane's part of the widest format's tile takes this many registers.
WEIGHT_WORDS = 4 * 8 + 4
# Shared memory holds two mbarriers, what the cluster's blocks send, the warps' sums, and the tiles.
SUMS_BARRIER, WEIGHTS_BARRIER, RECEIVED = 0, 8, 16
SUMS_BYTES = 4 * TILE_ROWS
WARP_SUMS = RECEIVED + MAX_CLUSTER * SUMS_BYTES

# A kernel always takes three matrices, of which it may use only the first ones.
Matrices = tuple[Pointer, Pointer, Pointer]


class Product(NamedTuple):
    """The matrices of one launch, which all have `k_tiles` super-blocks in a row.

    paired: a cluster takes the same rows of two matrices. Otherwise the matrices are stacked.
    """

    forms: tuple[Format, ...]
    rows: tuple[int, ...]
    k_tiles: int
    paired: bool
    pdl: bool
    staged: bool

    def __str__(self) -> str:
        matrices = " + ".join(f"{n} {form}" for n, form in zip(self.rows, self.forms, strict=True))
        return f"{matrices} x {self.k_tiles} tiles{', PDL' * self.pdl}{', staged' * self.staged}"

    @property
    def output_tiles(self) -> int:
        """The output tiles that a cluster computes."""
        return CLUSTER_ROWS // TILE_ROWS * (2 if self.paired else 1)

    @property
    def slices(self) -> int:
        return min(ceil_div(self.k_tiles, TILES_PER_BLOCK), MAX_CLUSTER // self.output_tiles)

    @property
    def cluster(self) -> int:
        return self.output_tiles * self.slices

    @property
    def grid(self) -> int:
        return (
            ceil_div(self.rows[0] if self.paired else sum(self.rows), CLUSTER_ROWS) * self.cluster
        )

    @property
    def tiles_per_block(self) -> int:
        return ceil_div(self.k_tiles, self.slices)

    @property
    def tiles_per_warp(self) -> int:
        return STAGED_TILES_PER_WARP if self.staged else 1

    @property
    def warps(self) -> int:
        return ceil_div(self.tiles_per_block, self.tiles_per_warp)

    @property
    def staging_offset(self) -> int:
        return ceil_div(WARP_SUMS + self.warps * SUMS_BYTES, 128) * 128

    def kernel(self, fn: Callable[..., None]) -> Kernel:
        if self.warps > MAX_WARPS:
            raise UnsupportedError(f"cannot multiply rows of {self.k_tiles} super-blocks")
        tile_bytes = 4 * max(map(tiles.tile_words, self.forms)) if self.staged else 0
        shared_bytes = self.staging_offset + self.tiles_per_block * tile_bytes
        threads = 32 * self.warps
        return Kernel(fn, threads, shared_bytes=shared_bytes, pdl=self.pdl, cluster=self.cluster)


class ProductFunctions(NamedTuple):
    """All threads must call `start` and then `finish`.

    start(weights, matrices): asks for the weights, and waits for the previous launch. `weights` is
        an array of `WEIGHT_WORDS` registers.
    finish(weights, activations): returns this lane's row of the product, and if the matrices are
        paired, that of the second. Only the epilogue warp returns.
    place(): this lane's row, and whether it is in the epilogue warp.
    """

    start: DeviceFunction
    finish: DeviceFunction
    place: DeviceFunction


def _by_format(
    forms: dict[int, Format], make: Callable[[Format], DeviceFunction]
) -> DeviceFunction:
    """The function takes a matrix's number, and calls what `make` gives for its format."""
    form = next(iter(forms.values()))
    rest = {number: other for number, other in forms.items() if other != form}
    mask = sum(1 << number for number in forms.keys() - rest.keys())
    own = make(form)

    @device_function
    def only(number: int, arguments: Any) -> None:
        own(arguments)

    if not rest:
        return only
    others = _by_format(rest, make)

    @device_function
    def either(number: int, arguments: Any) -> None:
        if mask >> number & 1:
            own(arguments)
        else:
            others(number, arguments)

    return either


def _locator(product: Product) -> DeviceFunction:
    """The function returns a block's matrix, output tile, first weight tile and count of those."""
    paired, k_tiles, slices = product.paired, product.k_tiles, product.slices
    cluster, output_tiles = product.cluster, product.output_tiles
    counts = [ceil_div(rows, TILE_ROWS) for rows in product.rows]
    second_start, third_start, end = itertools.accumulate([*counts, 0, 0][:3])

    @device_function
    def locate() -> tuple[int, int, int, int]:
        rank = i32(ptx.block()) % i32(cluster)
        output_tile = i32(ptx.block()) // i32(cluster) * 2 + (rank & 1)
        if paired:
            matrix = rank >> 1 & 1
        else:
            output_tile = min(output_tile, end - 1)  # The last cluster may have a block too many.
            matrix = i32(output_tile >= second_start) + i32(output_tile >= third_start)
            output_tile -= (0, second_start, third_start)[matrix]
        own_slice = rank // output_tiles
        first = own_slice * k_tiles // slices
        return matrix, output_tile, first, (own_slice + 1) * k_tiles // slices - first

    return locate


def _weight_fetcher(product: Product, form: Format) -> DeviceFunction:
    load_tile = tile_loader(form)
    tile_words = tiles.tile_words(form)
    staging_offset = product.staging_offset

    @device_function
    def into_registers(arguments: tuple[LocalArray, Pointer, int, int]) -> None:
        weights, packed, first_tile, count = arguments
        # A warp that has no tile loads the last one, and never uses it.
        load_tile(
            weights, packed, first_tile + min(ptx.thread() >> 5, count - 1), ptx.thread() & 31
        )

    @device_function
    def into_shared_memory(arguments: tuple[LocalArray, Pointer, int, int]) -> None:
        _, packed, first_tile, count = arguments
        if ptx.thread() == 0:
            barrier, target = shared_address() + WEIGHTS_BARRIER, shared_address() + staging_offset
            nbytes = 4 * tile_words * count
            ptx.mbarrier_init(barrier, 1)
            ptx.fence_proxy_async()
            ptx.mbarrier_arrive_expect_tx(barrier, nbytes)
            ptx.cp_async_bulk(target, packed, first_tile * tile_words, nbytes, barrier)

    return into_shared_memory if product.staged else into_registers


def _multiplier(product: Product, form: Format) -> DeviceFunction:
    """The function adds up a warp's tiles. The activations of all of them are loaded at once."""
    load_x = one_column.activation_loader(form, ragged=False)
    load_staged, multiply = tile_loader(form, staged=True), one_column.tile_product(form)
    warps, steps, staged = product.warps, product.tiles_per_warp, product.staged
    staging_offset = product.staging_offset
    all_x_words, all_x_scales = 2 * steps, 4 * steps
    scale_count = 4 if form.has_minima else 2

    @device_function
    def run(arguments: tuple[LocalArray, LocalArray, Activations, int, int]) -> None:
        accumulators, weights, activations, first, count = arguments
        x, every_x = cuda.local.array(2, i32), cuda.local.array(all_x_words, i32)
        x_scales, every_scale = cuda.local.array(4, f32), cuda.local.array(all_x_scales, f32)
        warp, lane = ptx.thread() >> 5, ptx.thread() & 31
        for step in range(steps):
            load_x(x, x_scales, activations, first + min(warp + step * warps, count - 1), 0, lane)
            every_x[2 * step], every_x[2 * step + 1] = x[0], x[1]
            for i in range(scale_count):
                every_scale[4 * step + i] = x_scales[i]
        if staged:
            ptx.mbarrier_wait(shared_address() + WEIGHTS_BARRIER, 0)
        for step in range(steps):
            if warp + step * warps < count:
                x[0], x[1] = every_x[2 * step], every_x[2 * step + 1]
                for i in range(scale_count):
                    x_scales[i] = every_scale[4 * step + i]
                if staged:
                    load_staged(
                        weights, shared_address() + staging_offset, warp + step * warps, lane
                    )
                multiply(accumulators, weights, x, x_scales, i32(lane >> 2))

    return run


def _reducer(product: Product) -> DeviceFunction:
    """The function reduces over the cluster. Threads outside the epilogue warp exit in it."""
    warps, cluster, paired = product.warps, product.cluster, product.paired
    slices, slice_bytes = product.slices, product.output_tiles * SUMS_BYTES
    quad_sum = reductions.warp_reduce("sum", 4)

    @device_function
    def reduce(accumulators: LocalArray) -> tuple[float, float]:
        shared, lane = shared_address(), ptx.thread() & 31
        rank = i32(ptx.block()) % i32(cluster)
        upper, lower = quad_sum(accumulators[0]), quad_sum(accumulators[1])
        if lane & 3 < 2:
            at = WARP_SUMS + (ptx.thread() >> 5) * SUMS_BYTES + 4 * (8 * (lane & 1) + (lane >> 2))
            ptx.st_shared_f32(shared + at, lower if lane & 1 else upper)
        cuda.syncthreads()  # Every warp's sums are stored before any is read.
        if ptx.thread() < TILE_ROWS:
            total = f32(0)
            for warp in range(warps):
                total += ptx.ld_shared_f32(shared + WARP_SUMS + warp * SUMS_BYTES + 4 * lane)
            target = shared + RECEIVED + rank * SUMS_BYTES + 4 * lane
            ptx.st_async_f32(0, target, total, shared + SUMS_BARRIER)
        if rank > 0 or ptx.thread() >= 32:
            ptx.exit_thread()
        ptx.mbarrier_wait_cluster(shared + SUMS_BARRIER, 0)
        first, second = f32(0), f32(0)
        for own_slice in range(slices):
            source = shared + RECEIVED + own_slice * slice_bytes + 4 * lane
            first += ptx.ld_shared_f32(source)
            if paired:
                second += ptx.ld_shared_f32(source + 4 * CLUSTER_ROWS)
        return first, second

    return reduce


@functools.cache
def product_functions(product: Product) -> ProductFunctions:
    forms = dict(enumerate(product.forms))
    fetch = _by_format(forms, functools.partial(_weight_fetcher, product))
    multiply = _by_format(forms, functools.partial(_multiplier, product))
    locate, reduce = _locator(product), _reducer(product)
    cluster, k_tiles, pdl = product.cluster, product.k_tiles, product.pdl

    @device_function
    def place() -> tuple[int, bool]:
        row = i32(ptx.block()) // i32(cluster) * CLUSTER_ROWS + (ptx.thread() & 31)
        return row, i32(ptx.block()) % i32(cluster) == 0 and ptx.thread() < 32

    @device_function
    def start(weights: LocalArray, matrices: Matrices) -> None:
        if pdl:
            ptx.griddepcontrol_launch_dependents()
        matrix, output_tile, first, count = locate()
        packed = matrices[0] if matrix == 0 else matrices[1] if matrix == 1 else matrices[2]
        fetch(matrix, (weights, packed, output_tile * k_tiles + first, count))
        if place()[1] and ptx.thread() == 0:
            ptx.mbarrier_init(shared_address() + SUMS_BARRIER, 1)
            ptx.mbarrier_arrive_expect_tx(shared_address() + SUMS_BARRIER, cluster * SUMS_BYTES)
        ptx.barrier_cluster_arrive()
        ptx.barrier_cluster_wait()  # Every mbarrier is initialised before it is used.
        if pdl:
            ptx.griddepcontrol_wait()

    @device_function
    def finish(weights: LocalArray, activations: Activations) -> tuple[float, float]:
        accumulators = cuda.local.array(2, f32)
        accumulators[0], accumulators[1] = 0, 0
        matrix, _, first, count = locate()
        multiply(matrix, (accumulators, weights, activations, first, count))
        return reduce(accumulators)

    return ProductFunctions(start, finish, place)
