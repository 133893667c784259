"""The kernels of a join between two ranks, and the mailbox that each rank keeps for them.

A mailbox starts as zeros. It has an epoch and a flag for every block, and then two slots of
staging. Epochs count on the card, so a graph can be replayed, and they may wrap. Joins use the
slots in turn: a rank cannot be two joins ahead of its peer, so it never overwrites unread data.

Block b of one rank talks only to block b of the other. Thread t of the grid owns the values
t, t + step and so on.
"""

from typing import Any

from perfkit.lang import (
    Floats,
    Kernel,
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
MOST_BLOCKS = 128
FLAGS, STAGING = MOST_BLOCKS, 2 * MOST_BLOCKS
# A spin looks at the clock and at the error word once in this many turns.
TURNS = 256


def mailbox_words(n: int) -> int:
    return STAGING + 4 * n


def grid(n: int, processors: int) -> int:
    """At most a block for each multiprocessor, which always has room for both ranks' blocks."""
    return min(ceil_div(n, THREADS), MOST_BLOCKS, processors)


@device_function
def keeps_waiting(turn: int, start: Any, errors: Any, patience_ns: int) -> bool:
    """Once a rank has given up, its later joins do so at their first look, and not after a wait."""
    if turn % TURNS != 0:
        return True
    if turn == TURNS:
        start[0] = ptx.globaltimer()
    elif ptx.globaltimer() - start[0] > patience_ns:
        ptx.st_release_sys(errors, 0, 1)
    return ptx.ld_acquire_sys(errors, 0) == 0


@device_function
def end_epoch(mail: Any, epoch: int) -> None:
    cuda.syncthreads()  # Every thread has read the old one.
    if ptx.thread() == 0:
        mail[ptx.block()] = epoch


@specialized
def add() -> Kernel:
    def kernel(x: Floats, other: Floats, n: int) -> None:
        at = ptx.block() * THREADS + ptx.thread()
        if at < n:
            x[at] += other[at]

    return Kernel(kernel, THREADS)


@specialized
def staged(folds: bool) -> Kernel:
    """Stores x in a slot of the peer's, or adds its own slot to x. Events order the two."""

    def kernel(x: Floats, mail: Words, staging: Floats, n: int, step: int) -> None:
        epoch, at = i32(mail[ptx.block()] + 1), ptx.block() * THREADS + ptx.thread()
        slot = STAGING + i64(epoch & 1) * n
        while at < n:
            if folds:
                x[at] += staging[slot + at]
            else:
                staging[slot + at] = x[at]
            at += step
        if folds:
            end_epoch(mail, epoch)

    return Kernel(kernel, THREADS)


@device_function
def meet(link: Any, epoch: int, met: Any) -> bool:
    """A barrier of two blocks. The peer may be a barrier ahead, so any later flag counts too."""
    mail, peer_mail, errors, patience_ns = link
    start, turn = cuda.local.array(1, i64), 1
    cuda.syncthreads()  # The whole block has done what the flag tells of.
    if ptx.thread() == 0:
        ptx.st_release_sys(peer_mail, FLAGS + ptx.block(), epoch)
        met[0] = 1
        while i32(ptx.ld_acquire_sys(mail, FLAGS + ptx.block()) - epoch) < 0:
            if not keeps_waiting(turn, start, errors, patience_ns):
                met[0] = 0
                break
            turn += 1
    cuda.syncthreads()
    return met[0] == 1


@specialized
def one_shot() -> Kernel:
    """The first barrier says that x is ready, and the second that the peer has done reading it."""

    def kernel(
        x: Floats,
        peer_x: Floats,
        mail: Words,
        peer_mail: Words,
        errors: Words,
        n: int,
        step: int,
        patience_ns: int,
    ) -> None:
        link, met = (mail, peer_mail, errors, patience_ns), cuda.shared.array(1, i32)
        epoch, first = i32(mail[ptx.block()] + 1), ptx.block() * THREADS
        going = meet(link, epoch, met)
        while going and first < n:
            at = first + ptx.thread()
            total = ptx.ld_relaxed_sys_f32(peer_x, at) + x[at] if at < n else f32(0)
            epoch = i32(epoch + 1)
            going = meet(link, epoch, met)
            if going and at < n:
                x[at] = total
            first += step
        end_epoch(mail, epoch)

    return Kernel(kernel, THREADS, min_blocks_per_sm=2)


@specialized
def low_latency() -> Kernel:
    """Each value travels with the epoch as its flag. What lay there before has the epoch less 2."""

    def kernel(
        x: Floats,
        mail: Words,
        peer_mail: Words,
        errors: Words,
        n: int,
        step: int,
        patience_ns: int,
    ) -> None:
        at, start = ptx.block() * THREADS + ptx.thread(), cuda.local.array(1, i64)
        ours = ptx.ld_f32(x, at, at < n, 0)
        epoch = i32(mail[ptx.block()] + 1)
        slot = STAGING + i64(epoch & 1) * 2 * n
        while at < n:
            ptx.st_relaxed_sys_pair(peer_mail, slot + 2 * at, ours, epoch)
            theirs, flag = ptx.ld_relaxed_sys_pair(mail, slot + 2 * at)
            turn = 1
            while flag != epoch and keeps_waiting(turn, start, errors, patience_ns):
                theirs, flag = ptx.ld_relaxed_sys_pair(mail, slot + 2 * at)
                turn += 1
            if flag != epoch:
                break
            x[at] = ours + theirs
            at += step
            ours = ptx.ld_f32(x, at, at < n, 0)
        end_epoch(mail, epoch)

    return Kernel(kernel, THREADS, min_blocks_per_sm=2)
