"""Picks the token with the largest logit, and of several the first."""

import math

from perfkit.driver.views import View
from perfkit.errors import UnsupportedError
from perfkit.lang import (
    Floats,
    Kernel,
    Launch,
    Pointer,
    SharedArray,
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

THREADS = 256
VALUES_PER_THREAD = 8
VALUES_PER_BLOCK = THREADS * VALUES_PER_THREAD
# One block must hold all the blocks' candidates. A float32 holds every token of that many exactly.
MAX_VOCABULARY = VALUES_PER_BLOCK**2


def candidate_floats(vocabulary: int) -> int:
    """The workspace has each block's largest logit, and then each block's token."""
    return 2 * ceil_div(vocabulary, VALUES_PER_BLOCK)


@specialized
def argmax(pdl: bool) -> Kernel:
    """Each block finds a candidate, and the last to finish picks among those.

    `counter` must start as 0, and wraps back to 0.
    """
    block_max = reductions.block_reduce("max", THREADS)

    @device_function
    def largest(
        x: Pointer, first: int, count: int, slots: SharedArray, more_slots: SharedArray
    ) -> tuple[float, int]:
        """Returns a block's largest value from x[first] on, and its index."""
        values = cuda.local.array(VALUES_PER_THREAD, f32)
        for j in range(VALUES_PER_THREAD):
            at = first + j * THREADS + ptx.thread()
            values[j] = ptx.ld_f32(x, at, at < count, -math.inf)
        maximum = values[0]
        for j in range(VALUES_PER_THREAD):
            maximum = ptx.maximum(maximum, values[j])
        maximum = block_max(maximum, slots)
        negated_index = f32(-math.inf)
        for j in range(VALUES_PER_THREAD):
            if not values[j] < maximum:  # If there is a NaN, this is true of every value.
                negated_index = max(negated_index, -f32(first + j * THREADS + ptx.thread()))
        return maximum, ptx.cvt_rni_s32(-block_max(negated_index, more_slots))

    def kernel(
        logits: Floats,
        candidates: Floats,
        counter: Words,
        next_token: Words,
        count: int,
        blocks: int,
    ) -> None:
        slots = cuda.shared.array(32, f32, alignment=16)
        more_slots = cuda.shared.array(32, f32, alignment=16)
        arrival = cuda.shared.array(1, i32)
        if pdl:
            ptx.griddepcontrol_wait()
        logit, token = largest(logits, ptx.block() * VALUES_PER_BLOCK, count, slots, more_slots)
        if ptx.thread() == 0:
            candidates[ptx.block()], candidates[blocks + ptx.block()] = logit, token
            arrival[0] = ptx.atom_inc(counter, 0, blocks - 1)
        cuda.syncthreads()  # After this, the slots may also be used again.
        if arrival[0] == blocks - 1:
            _, winner = largest(candidates, 0, blocks, slots, more_slots)
            if ptx.thread() == 0:
                next_token[0] = ptx.cvt_rni_s32(candidates[blocks + winner])

    return Kernel(kernel, THREADS, pdl=pdl)


def launch(logits: View, candidates: View, counter: View, next_token: View, pdl: bool) -> Launch:
    if logits.size > MAX_VOCABULARY:
        raise UnsupportedError(f"takes a vocabulary of at most {MAX_VOCABULARY:,}")
    blocks = ceil_div(logits.size, VALUES_PER_BLOCK)
    return argmax(pdl).over(blocks, logits, candidates, counter, next_token, logits.size, blocks)
