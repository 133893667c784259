"""Combines the partial results of the blocks that split a context, with no fence or atomic.

A thread sends its result as one message of 16 bytes, which arrives whole: its four dimensions in
the cache's type, its log-sum-exp, and the launch's *epoch*. The last split polls until the others'
messages have that epoch, and then stores it, so that the next launch takes a new one. It waits only
for blocks with lower numbers, which start before it.

The workspace has each split's messages, after a part of the same size for the last epochs.
"""

import functools
import math
from typing import NamedTuple

from perfkit.kernels.decode_attention.combine import LOG_SUM, begin_merge, end_merge
from perfkit.lang import (
    DeviceFunction,
    LocalArray,
    Pointer,
    ceil_div,
    cuda,
    device_function,
    f32,
    i32,
    ptx,
)

# The last split polls the other splits' messages in batches of one of these two sizes.
FEW, MANY = 7, 15
# These are the places of the log-sum-exp and the epoch among a message's words.
LOG_SUM_WORD, EPOCH_WORD = 2, 3
# This many polls take some seconds. A longer wait is a bug, and ends the launch with an error.
MAX_POLLS = 1 << 23


def words(splits: int, outputs: int) -> int:
    """The workspace's size, which allows for whole batches."""
    return (1 + MANY * ceil_div(splits - 1, MANY)) * outputs


class Exchange(NamedTuple):
    """`first` is the index of a thread's four outputs. Lanes of one warp may share theirs.

    `last` is the previous launch's epoch, which `begin` returns.

    begin(workspace, first, split, last_split): may be called only once earlier launches have ended.
    send(partial, workspace, first, split, last): sends the result of any split but the last.
    receive(partial, workspace, first, count, last): merges `count` others' results into `partial`.
        Whole warps must call it.
    """

    begin: DeviceFunction
    send: DeviceFunction
    receive: DeviceFunction


@device_function
def _epoch_after(last: int) -> int:
    """Epochs are odd, so that even after they wrap around, none is that of an unwritten message."""
    return i32(last + 2 | 1)


def _batch_receiver(size: int, outputs: int, dtype: str) -> DeviceFunction:
    unpack = ptx.unpack_pair(dtype)
    batch_words = 4 * size

    @device_function
    def poll(batch: LocalArray, workspace: Pointer, at: int, count: int, epoch: int) -> None:
        """It loads past `count` too, because ptxas would serialise predicated loads."""
        for _ in range(MAX_POLLS):
            for other in range(size):
                a, b, c, d = ptx.ld_relaxed_b128(workspace, at + other * outputs)
                batch[4 * other], batch[4 * other + 1] = a, b
                batch[4 * other + LOG_SUM_WORD], batch[4 * other + EPOCH_WORD] = c, d
            missing = i32(min(count, i32(size)))
            for other in range(size):
                missing = i32(missing - (batch[4 * other + EPOCH_WORD] == epoch))
            if not ptx.vote_any(missing > 0):
                return
        ptx.trap()

    @device_function
    def merge(partial: LocalArray, batch: LocalArray, epoch: int) -> None:
        log_sums = cuda.local.array(size, f32)
        maximum = partial[LOG_SUM]
        for other in range(size):
            log_sums[other] = ptx.as_float(batch[4 * other + LOG_SUM_WORD])
            if batch[4 * other + EPOCH_WORD] != epoch:
                log_sums[other], batch[4 * other], batch[4 * other + 1] = -math.inf, 0, 0
            maximum = ptx.maximum(maximum, log_sums[other])
        total = begin_merge(partial, maximum)
        for other in range(size):
            weight = ptx.exp2(log_sums[other] - maximum)
            values = unpack(batch[4 * other]) + unpack(batch[4 * other + 1])
            total += weight
            for i in range(4):
                partial[i] += weight * values[i]
        end_merge(partial, maximum, total)

    @device_function
    def receive(partial: LocalArray, workspace: Pointer, at: int, count: int, epoch: int) -> None:
        batch = cuda.local.array(batch_words, i32)
        poll(batch, workspace, at, count, epoch)
        merge(partial, batch, epoch)

    return receive


@functools.cache
def exchange(outputs: int, dtype: str) -> Exchange:
    pack = ptx.pack_pair(dtype)
    receive_few, receive_many = (_batch_receiver(size, outputs, dtype) for size in (FEW, MANY))

    @device_function
    def begin(workspace: Pointer, first: int, split: int, last_split: int) -> int:
        if split == last_split and split > 0:  # Otherwise its first poll could wait for DRAM.
            for other in range(MANY):
                ptx.prefetch_l2(workspace, first + (1 + other) * outputs)
        return ptx.ld_b32(workspace, first, last_split > 0)

    @device_function
    def send(partial: LocalArray, workspace: Pointer, first: int, split: int, last: int) -> None:
        low, high = pack(partial[0], partial[1]), pack(partial[2], partial[3])
        log_sum, epoch = ptx.as_word(partial[LOG_SUM]), _epoch_after(last)
        ptx.st_relaxed_b128(workspace, first + (1 + split) * outputs, low, high, log_sum, epoch)

    @device_function
    def receive(partial: LocalArray, workspace: Pointer, first: int, count: int, last: int) -> None:
        at, epoch = first + outputs, _epoch_after(last)
        while count > FEW:
            receive_many(partial, workspace, at, count, epoch)
            at += MANY * outputs
            count = i32(count - MANY)
        if count > 0:
            receive_few(partial, workspace, at, count, epoch)
        workspace[first] = epoch

    return Exchange(begin, send, receive)
