"""One step of a walk, and four schedules of steps on lanes.

A step's random number depends only on the seeds, the walk and the step, and its arithmetic is all
in primitives, which the compiler may not regroup. So every schedule gives the same bits.
"""

import functools
import math
from typing import Any

from perfkit.lang import (
    Floats,
    Kernel,
    Words,
    cuda,
    device_function,
    f32,
    i32,
    i64,
    ptx,
    specialized,
    u32,
)

THREADS = 128
# A persistent lane does this many walks on average. Its warp idles for a while after the last.
WALKS_EACH = 16


@device_function
def distance(x: float, y: float) -> float:
    return ptx.fma(ptx.sqrt(ptx.fma(x, x, ptx.fma(y, y, f32(0)))), f32(-1), f32(1))


@functools.cache
def jumper(spread: float = 1.0) -> Any:
    """A `spread` under 1 leaves out some directions, as an example of a biased generator."""
    per_word = spread * math.pi / 2**31

    @device_function
    def jump(x: float, y: float, radius: float, walk: int, step: int, seeds: Any) -> Any:
        """The next place and its distance from the edge. With a radius of 0, it stays."""
        word = ptx.philox((walk, walk >> 32, step, 0), seeds)
        across, up = ptx.cos_sin(f32(word) * f32(per_word))
        to_x, to_y = ptx.fma(radius, across, x), ptx.fma(radius, up, y)
        return to_x, to_y, distance(to_x, to_y)

    return jump


@device_function
def edge_value(x: float, y: float) -> float:
    """x³ - 3xy² at the nearest point of the edge, where it is 4x³ - 3x."""
    cosine = x * ptx.rsqrt(ptx.fma(x, x, ptx.fma(y, y, f32(1e-30))))
    return cosine * ptx.fma(f32(4) * cosine, cosine, f32(-3))


def _kernel(schedule: Any) -> Kernel:
    def kernel(
        starts: Floats,
        estimates: Floats,
        steps: Words,
        walks: int,
        epsilon: float,
        cap: int,
        seed_a: int,
        seed_b: int,
    ) -> None:
        schedule(starts, estimates, steps, walks, epsilon, i32(cap), (seed_a, seed_b))

    return Kernel(kernel, THREADS)


@specialized
def lane_per_walk(stops: bool, spread: float = 1.0) -> Kernel:
    jump = jumper(spread)

    @device_function
    def schedule(
        starts: Any, estimates: Any, steps: Any, walks: int, epsilon: float, cap: int, seeds: Any
    ) -> None:
        walk, taken, step = ptx.block() * THREADS + ptx.thread(), i32(0), i32(0)
        if walk < walks:
            x, y = ptx.ld_v2_f32(starts, 2 * walk)
            gap = distance(x, y)
            while step < cap and (not stops or gap > epsilon):
                live = stops or gap > epsilon
                x, y, gap = jump(x, y, gap if live else f32(0), walk, step, seeds)
                step, taken = i32(step + 1), i32(taken + live)
            estimates[walk], steps[walk] = edge_value(x, y), step if stops else taken

    return _kernel(schedule)


@specialized
def own_queue() -> Kernel:
    """Lane l does walks l, l + THREADS and so on of its block's. It asks at every step."""
    jump, pool = jumper(), THREADS * WALKS_EACH

    @device_function
    def schedule(
        starts: Any, estimates: Any, steps: Any, walks: int, epsilon: float, cap: int, seeds: Any
    ) -> None:
        walk, end = ptx.block() * pool + ptx.thread(), min((ptx.block() + 1) * pool, walks)
        x, y, gap, step, fresh = f32(0), f32(0), f32(0), i32(0), True
        while ptx.ballot_rank(walk < end)[1]:  # The vote keeps the warp's lanes in step.
            if fresh and walk < end:
                x, y = ptx.ld_v2_f32(starts, 2 * walk)
                gap, step = distance(x, y), i32(0)
            live = gap > epsilon and step < cap
            x, y, gap = jump(x, y, gap if live else f32(0), walk, step, seeds)
            step = i32(step + live)
            fresh = not (gap > epsilon and step < cap)
            if fresh and walk < end:
                estimates[walk], steps[walk] = edge_value(x, y), step
                walk += THREADS

    return _kernel(schedule)


@specialized
def shared_pool(every: int, each: int = WALKS_EACH) -> Kernel:
    """A warp's walks wait in shared memory, and end there. Idle lanes take the next ones in turn.

    They ask once in `every` steps. Loading, the edge's value and storing are done by whole warps.
    """
    jump, pool = jumper(), 32 * each
    places, size = THREADS * each, 3 * THREADS * each

    @device_function
    def schedule(
        starts: Any, estimates: Any, steps: Any, walks: int, epsilon: float, cap: int, seeds: Any
    ) -> None:
        held = cuda.shared.array(size, f32)  # Every x, every y, and every count of steps.
        lane, own, first = ptx.thread() & 31, (ptx.thread() >> 5) * pool, ptx.block() * places
        end = i32(max(min(own + pool, walks - first), own))
        for turn in range(each):
            at = own + 32 * turn + lane
            if at < end:
                held[at], held[places + at] = ptx.ld_v2_f32(starts, 2 * (first + at))
        ptx.bar_warp_sync()  # The pool is whole.
        x, y, gap, step, slot, waiting = f32(0), f32(0), f32(0), i32(0), end, i32(own)
        while True:
            idle = not (gap > epsilon and step < cap)
            ahead, asking = ptx.ballot_rank(idle)
            if idle:
                if slot < end:
                    at = i64(
                        u32(slot)
                    )  # A signed index would be checked for counting from the end.
                    held[at], held[places + at] = x, y
                    held[2 * places + at] = ptx.as_float(step)
                slot, step, gap = i32(waiting + ahead), i32(0), f32(0)
                if slot < end:
                    x, y = held[i64(u32(slot))], held[places + i64(u32(slot))]
                    gap = distance(x, y)
            if asking == 32 and waiting >= end:
                break
            waiting = i32(waiting + asking)
            for _ in range(every):
                live = gap > epsilon and step < cap
                x, y, moved = jump(x, y, gap if live else f32(0), first + slot, step, seeds)
                gap, step = moved if live else gap, i32(step + live)
        ptx.bar_warp_sync()  # Every walk has ended in its place.
        for turn in range(each):
            at = own + 32 * turn + lane
            if at < end:
                estimates[first + at] = edge_value(held[at], held[places + at])
                steps[first + at] = ptx.as_word(held[2 * places + at])

    return _kernel(schedule)


@specialized
def draw_only() -> Kernel:
    """A probe: the random numbers of `cap` steps of every walk, and nothing else."""

    @device_function
    def schedule(
        starts: Any, estimates: Any, steps: Any, walks: int, epsilon: float, cap: int, seeds: Any
    ) -> None:
        walk, mixed, step = ptx.block() * THREADS + ptx.thread(), i32(0), i32(0)
        if walk < walks:
            while step < cap:
                mixed = i32(mixed ^ ptx.philox((walk, walk >> 32, step, 0), seeds))
                step = i32(step + 1)
            steps[walk] = mixed

    return _kernel(schedule)


@specialized
def no_walk(exact: bool) -> Kernel:
    """Examples of faults: zeros, or the exact solution at the start."""

    @device_function
    def schedule(
        starts: Any, estimates: Any, steps: Any, walks: int, epsilon: float, cap: int, seeds: Any
    ) -> None:
        walk = ptx.block() * THREADS + ptx.thread()
        if walk < walks:
            x, y = ptx.ld_v2_f32(starts, 2 * walk)
            estimates[walk], steps[walk] = x * (x * x - f32(3) * y * y) if exact else f32(0), 0

    return _kernel(schedule)
