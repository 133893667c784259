"""All the pairs of norm and multiply in one block, alone or at the end of the GEMV's launch."""

import functools
from typing import Any

from perfkit.errors import UnsupportedError
from perfkit.kernels.parts import split_k
from perfkit.kernels.quant_gemv import tensor
from perfkit.kernels.quant_gemv.formats import Format, units_in
from perfkit.lang import (
    Floats,
    Kernel,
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
MOST_CHUNKS = 8
# The floats in a line of L2.
LINE = 32


def chunks_each(width: int, threads: int) -> int:
    if width > 4 * MOST_CHUNKS * threads:
        raise UnsupportedError(f"holds at most {4 * MOST_CHUNKS * threads:,} values in one block")
    return ceil_div(width, 4 * threads)


@functools.cache
def pairs_in_block(threads: int, per: int) -> Any:
    """A thread keeps `per` chunks in registers throughout, and loads its weights a pair ahead."""
    (load, store), warp_sum = vector_access(4), reductions.warp_reduce("sum", 32)
    count, step, warps = 4 * per, 4 * threads, threads // 32
    slot_count = 2 * warps

    @device_function
    def run(x: Any, gains: Any, last: Any, width: int, pairs: int, eps: float) -> None:
        values, weights = cuda.local.array(count, f32), cuda.local.array(count, f32)
        slots, col = cuda.shared.array(slot_count, f32), 4 * ptx.thread()
        per_col = ptx.reciprocal(f32(width))
        for j in range(per):
            load(values, 4 * j, x, col + j * step, col + j * step < width, 0)
            load(weights, 4 * j, gains, col + j * step, col + j * step < width, 0)
        for pair in range(pairs):
            squares = f32(0)
            for i in range(count):
                squares = ptx.fma(values[i], values[i], squares)
                values[i] *= weights[i]
            for j in range(per):
                inside = pair + 1 < pairs and col + j * step < width
                load(weights, 4 * j, gains, (pair + 1) * width + col + j * step, inside, 0)
            # Pairs use two sets of slots in turn, so that one barrier a pair is enough.
            squares, first = warp_sum(squares), (pair & 1) * warps
            reductions.store_warp_result(slots, first, squares)
            cuda.syncthreads()
            squares = slots[first]
            for warp in range(1, warps):
                squares += slots[first + warp]
            scale = ptx.rsqrt(squares * per_col + eps)
            for i in range(count):
                values[i] *= scale
        for j in range(per):
            if col + j * step < width:
                store(last, col + j * step, values, 4 * j)

    return run


@device_function
def prefetch_all(gains: Any, count: int, threads: int) -> None:
    at = LINE * ptx.thread()
    while at < count:
        ptx.prefetch_l2(gains, at)
        at += LINE * threads


@specialized
def chain(per: int, pdl: bool) -> Kernel:
    run = pairs_in_block(THREADS, per)

    def kernel(x: Floats, gains: Floats, last: Floats, width: int, pairs: int, eps: float) -> None:
        if pdl:
            ptx.griddepcontrol_launch_dependents()
        prefetch_all(gains, pairs * width, THREADS)
        if pdl:
            ptx.griddepcontrol_wait()
        run(x, gains, last, width, pairs, eps)

    return Kernel(kernel, THREADS, pdl=pdl)


def choose(form: Format, n: int, k: int, width: int, pdl: bool) -> tensor.Split:
    """The GEMV's own split without clusters, unless the pairs need more warps or more registers."""
    split = tensor.choose(form, n, k, 1, pdl, clusters=False)
    if ceil_div(width, 128 * split.team.warps) <= 2:
        return split
    warps = min(max(split.team.warps, ceil_div(width, 512)), 16)
    return split._replace(team=split_k.Team(warps, 16 // warps), once=warps == units_in(k))


@specialized
def gemv_and_chain(form: Format, split: tensor.Split, per: int, pdl: bool) -> Kernel:
    """The blocks whose rows the pairs read count themselves off, and the last of them goes on.

    Nobody waits, so blocks need not be resident together. `counter` starts as 0, and ends so.
    A block must own a whole strip, so the team may not be a cluster.
    """
    threads, rows = 32 * split.team.warps, split_k.ROWS
    product, run = tensor.strip_product(form, 1, split, pdl), pairs_in_block(threads, per)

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
        turn, needed = cuda.shared.array(1, i32), (width + rows - 1) // rows
        if ptx.block() == 0:
            prefetch_all(gains, pairs * width, threads)
        product(packed, (codes, scales, sums), out, n, k, 0)
        if ptx.block() < needed:
            cuda.syncthreads()  # The block's rows are written before it is counted.
            if ptx.thread() == 0:
                turn[0] = ptx.atom_inc(counter, 0, needed - 1)
            cuda.syncthreads()
            if turn[0] == needed - 1:
                run(out, gains, last, width, pairs, eps)

    return split_k.kernel(kernel, split.team, 1, pdl)
