"""Reductions over the blocks that share a row. Each block sends its partial result to all of them.

In a cluster, they go through distributed shared memory. A cluster is only a part of the card, so a
very long row is shared by more blocks, in two launches. The first only sends, to a mailbox for each
block, and the second reads the row again from L2. A mailbox is the start of the block's own part of
the output, which nothing else overwrites. So no workspace is needed.
"""

import functools
from typing import NamedTuple

from perfkit.kernels.parts import typed
from perfkit.kernels.parts.rowwise import Cursor, Row
from perfkit.kernels.parts.tiling import Tiling
from perfkit.lang import (
    DeviceFunction,
    SharedArray,
    cuda,
    device_function,
    f32,
    ptx,
    reductions,
    u8,
)
from perfkit.lang.reductions import WARP, Operation

MBARRIER_BYTES = 8
# A block sends two floats, which fill one slot of a mailbox.
SLOT_BYTES = 8


def shared_bytes(config: Tiling) -> int:
    """After any shared tiles come an mbarrier, every block's first value, and every second."""
    blocks = config.blocks_per_row
    return config.shared_tile_bytes + (MBARRIER_BYTES + SLOT_BYTES * blocks if blocks > 1 else 0)


@device_function
def shared_address() -> int:
    """The start of the dynamic shared memory."""
    return ptx.cvta_shared(cuda.shared.array(0, u8, alignment=16), 0)


@device_function
def _nothing_to_set_up() -> None:
    pass


class AllGather(NamedTuple):
    """All of a row's threads must call `init` and `exchange`.

    init(): sets up a cluster's mbarrier. It should come early, since `exchange` waits for them all.
    exchange(first, second, target, cursor): sends this block's two values, and waits for all the
        blocks'. In the first of two launches, it does not return.
    parts: a warp's lanes take this many blocks each.
    received(i, part): returns value i of one of this lane's blocks.
    """

    init: DeviceFunction
    exchange: DeviceFunction
    parts: int
    received: DeviceFunction


@functools.cache
def all_gather(config: Tiling) -> AllGather:
    blocks = config.blocks_per_row
    mailbox_step = typed.VECTOR_BYTES * config.threads
    size = typed.size_of(config.dtype)
    load_word, store_word = ptx.ld_words(4, "global", 0), ptx.st_element(4, "global")
    offset = config.shared_tile_bytes

    @device_function
    def mbarrier() -> int:
        return shared_address() + offset

    @device_function
    def slot(i: int, rank: int) -> int:
        return mbarrier() + MBARRIER_BYTES + 4 * (i * blocks + rank)

    @device_function
    def init_cluster() -> None:
        if ptx.thread() == 0:
            ptx.mbarrier_init(mbarrier(), 1)
            ptx.mbarrier_arrive_expect_tx(mbarrier(), SLOT_BYTES * blocks)
        ptx.barrier_cluster_arrive()

    @device_function
    def within_cluster(first: float, second: float, target: Row, cursor: Cursor) -> None:
        rank = ptx.block() & (blocks - 1)
        ptx.barrier_cluster_wait()  # Every mbarrier is initialised before any block sends to it.
        if ptx.thread() < blocks:
            ptx.st_async_f32(ptx.thread(), slot(0, rank), first, mbarrier())
            ptx.st_async_f32(ptx.thread(), slot(1, rank), second, mbarrier())
        ptx.mbarrier_wait_cluster(mbarrier(), 0)

    @device_function
    def mailbox_slot(target: Row, cursor: Cursor, receiver: int, sender: int) -> int:
        return size * (target[1] + cursor[1]) + receiver * mailbox_step + SLOT_BYTES * sender

    @device_function
    def send(first: float, second: float, target: Row, cursor: Cursor) -> None:
        at = mailbox_slot(target, cursor, ptx.thread(), ptx.block() & (blocks - 1))
        store_word(target[0], at, ptx.as_word(first), ptx.thread() < blocks)
        store_word(target[0], at + 4, ptx.as_word(second), ptx.thread() < blocks)
        ptx.exit_thread()

    @device_function
    def receive(first: float, second: float, target: Row, cursor: Cursor) -> None:
        if ptx.thread() < blocks:
            at = mailbox_slot(target, cursor, ptx.block() & (blocks - 1), ptx.thread())
            words = load_word(target[0], at, True), load_word(target[0], at + 4, True)
            for i in range(2):
                ptx.st_shared_f32(slot(i, ptx.thread()), ptx.as_float(words[i]))
        cuda.syncthreads()  # The whole mailbox is read before any thread overwrites it.

    @device_function
    def received(i: int, part: int) -> float:
        return ptx.ld_shared_f32(slot(i, WARP * part + (ptx.thread() & (WARP - 1) & (blocks - 1))))

    init = init_cluster if config.cluster > 1 else _nothing_to_set_up
    exchange = {"only": within_cluster, "first": send, "second": receive}[config.launch]
    return AllGather(init, exchange, max(blocks // WARP, 1), received)


@functools.cache
def row_reduce(operation: Operation, config: Tiling) -> DeviceFunction:
    """Like `block_reduce`, for threads that may span several blocks. It also takes the output."""
    blocks = config.blocks_per_row
    # Rows are spread only where SMs would idle, so latency counts and instructions do not.
    few_warps = reductions.FEW_WARPS * (2 if config.spread > 1 else 1)
    within_block = reductions.block_reduce(operation, config.threads_per_row // blocks, few_warps)
    _, exchange, parts, received = all_gather(config)
    combine = reductions.combiner(operation)
    across_lanes = reductions.warp_reduce(operation, blocks)

    @device_function
    def one_block(value: float, slots: SharedArray, target: Row, cursor: Cursor) -> float:
        return within_block(value, slots)

    @device_function
    def several_blocks(value: float, slots: SharedArray, target: Row, cursor: Cursor) -> float:
        exchange(within_block(value, slots), f32(0), target, cursor)
        total = received(0, 0)
        for part in range(1, parts):
            total = combine(total, received(0, part))
        return across_lanes(total)

    return one_block if blocks == 1 else several_blocks
