"""All the pairs of RMS norm and multiply in one block, alone or at the end of the GEMV's launch."""

import functools

from perfkit.errors import UnsupportedError
from perfkit.kernels.parts import split_k
from perfkit.kernels.parts.split_k import TILE_ROWS, SplitKGroup
from perfkit.kernels.parts.typed import L2_LINE_FLOATS
from perfkit.kernels.quant_gemv import tensor
from perfkit.kernels.quant_gemv.formats import Format, super_blocks_in
from perfkit.kernels.quant_gemv.tensor import Schedule
from perfkit.lang import (
    DeviceFunction,
    Floats,
    Kernel,
    Pointer,
    Words,
    ceil_div,
    cuda,
    device_function,
    f32,
    i32,
    ptx,
    reductions,
    specialized,
)
from perfkit.lang.vectors import vector_access

THREADS = 256
# A vector is four floats. A thread keeps at most this many in registers.
MAX_VECTORS_PER_THREAD = 8
# Up to this many vectors per thread fit within the registers that the GEMV has anyway.
VECTORS_IN_GEMV_REGISTERS = 2
# Beyond that, the fused kernel aims at this many vectors per thread, and an SM holds this many
# warps, so that each has more registers.
WIDE_VECTORS_PER_THREAD = 4
WIDE_WARPS_PER_SM = 16


def vectors_per_thread(width: int, threads: int) -> int:
    max_width = 4 * MAX_VECTORS_PER_THREAD * threads
    if width > max_width:
        raise UnsupportedError(f"holds at most {max_width:,} values in one block")
    return ceil_div(width, 4 * threads)


@functools.cache
def pairs_in_block(threads: int, vectors: int) -> DeviceFunction:
    """The function applies every pair to x, and stores the result in `last`.

    A thread keeps its `vectors` in registers throughout, and loads its gains one pair ahead.
    """
    load, store = vector_access(4)
    warp_sum = reductions.warp_reduce("sum", 32)
    count = 4 * vectors
    stride = 4 * threads
    warps = threads // 32
    slot_count = 2 * warps

    @device_function
    def apply_pairs(
        x: Pointer, gains: Pointer, last: Pointer, width: int, pairs: int, eps: float
    ) -> None:
        values = cuda.local.array(count, f32)
        gain = cuda.local.array(count, f32)
        slots = cuda.shared.array(slot_count, f32)
        col = 4 * ptx.thread()
        inverse_width = ptx.reciprocal(f32(width))
        for j in range(vectors):
            load(values, 4 * j, x, col + j * stride, col + j * stride < width, 0)
            load(gain, 4 * j, gains, col + j * stride, col + j * stride < width, 0)
        for pair in range(pairs):
            squares = f32(0)
            for i in range(count):
                squares = ptx.fma(values[i], values[i], squares)
                values[i] *= gain[i]
            for j in range(vectors):
                inside = pair + 1 < pairs and col + j * stride < width
                load(gain, 4 * j, gains, (pair + 1) * width + col + j * stride, inside, 0)
            squares = warp_sum(squares)
            # The block reduction's slots are double-buffered, so one barrier a pair is enough.
            first = (pair & 1) * warps
            reductions.store_warp_result(slots, first, squares)
            cuda.syncthreads()
            squares = slots[first]
            for warp in range(1, warps):
                squares += slots[first + warp]
            scale = ptx.rsqrt(squares * inverse_width + eps)
            for i in range(count):
                values[i] *= scale
        for j in range(vectors):
            if col + j * stride < width:
                store(last, col + j * stride, values, 4 * j)

    return apply_pairs


@device_function
def prefetch_gains(gains: Pointer, count: int, threads: int) -> None:
    at = L2_LINE_FLOATS * ptx.thread()
    while at < count:
        ptx.prefetch_l2(gains, at)
        at += L2_LINE_FLOATS * threads


@specialized
def norm_mul_chain(vectors: int, pdl: bool) -> Kernel:
    apply_pairs = pairs_in_block(THREADS, vectors)

    def kernel(x: Floats, gains: Floats, last: Floats, width: int, pairs: int, eps: float) -> None:
        if pdl:
            ptx.griddepcontrol_launch_dependents()
        prefetch_gains(gains, pairs * width, THREADS)
        if pdl:
            ptx.griddepcontrol_wait()
        apply_pairs(x, gains, last, width, pairs, eps)

    return Kernel(kernel, THREADS, pdl=pdl)


def choose(form: Format, n: int, k: int, width: int, pdl: bool) -> Schedule:
    """Keeps the GEMV's schedule without clusters, unless the pairs need more warps or registers."""
    schedule = tensor.choose(form, n, k, m=1, pdl=pdl, clusters=False)
    warp_vectors = ceil_div(width, 4 * 32)  # This is how many a lane of a single warp would have.
    if warp_vectors <= VECTORS_IN_GEMV_REGISTERS * schedule.group.warps:
        return schedule
    wanted_warps = max(schedule.group.warps, ceil_div(warp_vectors, WIDE_VECTORS_PER_THREAD))
    warps = min(wanted_warps, WIDE_WARPS_PER_SM)
    group = SplitKGroup(warps, min_blocks_per_sm=WIDE_WARPS_PER_SM // warps)
    return schedule._replace(group=group, single_tile=warps == super_blocks_in(k))


@specialized
def quant_gemv_and_chain(form: Format, schedule: Schedule, vectors: int, pdl: bool) -> Kernel:
    """Each block whose rows the pairs read increments `counter`, and the last one does the pairs.

    No block waits for another, so they need not be resident together. `counter` must start as 0,
    and wraps back to 0. A block must own a whole output tile, so the schedule may have no cluster.
    """
    threads = 32 * schedule.group.warps
    product = tensor.output_tile_product(form, m=1, schedule=schedule, pdl=pdl)
    apply_pairs = pairs_in_block(threads, vectors)

    def kernel(
        packed: Words,
        codes: Words,
        scales: Floats,
        sums: Floats,
        out: Floats,
        n: int,
        k: int,
        gains: Floats,
        last: Floats,
        counter: Words,
        width: int,
        pairs: int,
        eps: float,
    ) -> None:
        arrival = cuda.shared.array(1, i32)
        producers = (width + TILE_ROWS - 1) // TILE_ROWS
        if ptx.block() == 0:
            prefetch_gains(gains, pairs * width, threads)
        product(packed, (codes, scales, sums), out, n, k, 0)
        if ptx.block() < producers:
            cuda.syncthreads()  # The block's rows are written before it is counted.
            if ptx.thread() == 0:
                arrival[0] = ptx.atom_inc(counter, 0, producers - 1)
            cuda.syncthreads()
            if arrival[0] == producers - 1:
                apply_pairs(out, gains, last, width, pairs, eps)

    return split_k.kernel(kernel, schedule.group, columns=1, pdl=pdl)
