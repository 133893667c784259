"""The kernels of an all-reduce between two ranks, and the mailbox that each rank keeps for them.

A mailbox is an array of words that starts as zeros. It holds, in this order:

epochs   Each block counts its all-reduces or barriers here. The count is kept on the card, so that
         a graph can be replayed, and it may wrap around.
flags    The peer's block stores its epoch here when it reaches a barrier.
staging  The peer stores its values here, in two slots by turns. A rank cannot get two all-reduces
         ahead of its peer, so it never overwrites unread data.

Block b of one rank communicates only with block b of the other. Thread t of the grid takes the
values t, t + stride, and so on.
"""

from perfkit.lang import (
    Floats,
    Kernel,
    LocalArray,
    Pointer,
    SharedArray,
    Words,
    ceil_div,
    cuda,
    device_function,
    f32,
    i32,
    i64,
    ptx,
    specialized,
)

THREADS = 512
MAX_BLOCKS = 128
# The flags and the staging start at these words of a mailbox.
FLAGS = MAX_BLOCKS
STAGING = 2 * MAX_BLOCKS
# A spin loop checks the clock and the error word once in this many polls.
POLLS_PER_CHECK = 256


def mailbox_words(n: int) -> int:
    """Each of the two slots has room for a value and a flag for every element."""
    return STAGING + 4 * n


def grid(n: int, processors: int) -> int:
    """Uses at most one block per SM, so that both ranks are resident even if they share a card."""
    return min(ceil_div(n, THREADS), MAX_BLOCKS, processors)


@device_function
def keeps_waiting(polls: int, start: LocalArray, errors: Pointer, patience_ns: int) -> bool:
    """Whether a spin loop should go on. After `patience_ns`, this sets the rank's error word.

    While that word is set, later all-reduces give up at their first check, without waiting again.
    """
    if polls % POLLS_PER_CHECK != 0:
        return True
    if polls == POLLS_PER_CHECK:
        start[0] = ptx.globaltimer()
    elif ptx.globaltimer() - start[0] > patience_ns:
        ptx.st_release_sys(errors, 0, 1)
    return ptx.ld_acquire_sys(errors, 0) == 0


@device_function
def end_epoch(mail: Pointer, epoch: int) -> None:
    cuda.syncthreads()  # Every thread has read the old epoch.
    if ptx.thread() == 0:
        mail[ptx.block()] = epoch


@specialized
def all_reduce_add() -> Kernel:
    """Adds the peer's values, once the host has uploaded them."""

    def kernel(x: Floats, other: Floats, n: int) -> None:
        at = ptx.block() * THREADS + ptx.thread()
        if at < n:
            x[at] += other[at]

    return Kernel(kernel, THREADS)


@specialized
def all_reduce_push_fold(folds: bool) -> Kernel:
    """The push stores x in the peer's staging slot. The fold adds this rank's own slot to x."""

    def kernel(x: Floats, mail: Words, staging: Floats, n: int, stride: int) -> None:
        epoch = i32(mail[ptx.block()] + 1)
        at = ptx.block() * THREADS + ptx.thread()
        slot = STAGING + i64(epoch & 1) * n
        while at < n:
            if folds:
                x[at] += staging[slot + at]
            else:
                staging[slot + at] = x[at]
            at += stride
        if folds:
            end_epoch(mail, epoch)

    return Kernel(kernel, THREADS)


@device_function
def peer_barrier(
    link: tuple[Pointer, Pointer, Pointer, int], epoch: int, arrived: SharedArray
) -> bool:
    """Waits until the peer's block has reached this epoch. It returns False after a timeout.

    The peer may already be one barrier ahead, so a later epoch counts too. Comparing the 32-bit
    difference with zero stays correct when the epochs wrap.
    """
    mail, peer_mail, errors, patience_ns = link
    start = cuda.local.array(1, i64)
    polls = 1
    cuda.syncthreads()  # The whole block has arrived before thread 0 tells the peer so.
    if ptx.thread() == 0:
        ptx.st_release_sys(peer_mail, FLAGS + ptx.block(), epoch)
        arrived[0] = 1
        while i32(ptx.ld_acquire_sys(mail, FLAGS + ptx.block()) - epoch) < 0:
            if not keeps_waiting(polls, start, errors, patience_ns):
                arrived[0] = 0
                break
            polls += 1
    cuda.syncthreads()
    return arrived[0] == 1


@specialized
def all_reduce_one_shot() -> Kernel:
    """The first barrier says that x is ready. Later ones say that the peer has read a part of x."""

    def kernel(
        x: Floats,
        peer_x: Floats,
        mail: Words,
        peer_mail: Words,
        errors: Words,
        n: int,
        stride: int,
        patience_ns: int,
    ) -> None:
        link = mail, peer_mail, errors, patience_ns
        arrived = cuda.shared.array(1, i32)
        epoch = i32(mail[ptx.block()] + 1)
        first = ptx.block() * THREADS
        in_time = peer_barrier(link, epoch, arrived)
        while in_time and first < n:
            at = first + ptx.thread()
            total = ptx.ld_relaxed_sys_f32(peer_x, at) + x[at] if at < n else f32(0)
            epoch = i32(epoch + 1)
            in_time = peer_barrier(link, epoch, arrived)
            if in_time and at < n:
                x[at] = total
            first += stride
        end_epoch(mail, epoch)

    return Kernel(kernel, THREADS, min_blocks_per_sm=2)


@specialized
def all_reduce_low_latency() -> Kernel:
    """Each value travels in one 8-byte store with the epoch as its flag.

    A slot's stale contents have the flag epoch - 2, so a slot never needs clearing.
    """

    def kernel(
        x: Floats,
        mail: Words,
        peer_mail: Words,
        errors: Words,
        n: int,
        stride: int,
        patience_ns: int,
    ) -> None:
        at = ptx.block() * THREADS + ptx.thread()
        start = cuda.local.array(1, i64)
        ours = ptx.ld_f32(x, at, at < n, 0)
        epoch = i32(mail[ptx.block()] + 1)
        slot = STAGING + i64(epoch & 1) * 2 * n
        while at < n:
            ptx.st_relaxed_sys_pair(peer_mail, slot + 2 * at, ours, epoch)
            theirs, flag = ptx.ld_relaxed_sys_pair(mail, slot + 2 * at)
            polls = 1
            while flag != epoch and keeps_waiting(polls, start, errors, patience_ns):
                theirs, flag = ptx.ld_relaxed_sys_pair(mail, slot + 2 * at)
                polls += 1
            if flag != epoch:
                break
            x[at] = ours + theirs
            at += stride
            ours = ptx.ld_f32(x, at, at < n, 0)
        end_epoch(mail, epoch)

    return Kernel(kernel, THREADS, min_blocks_per_sm=2)
