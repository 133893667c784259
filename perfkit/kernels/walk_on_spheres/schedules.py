"""One step of a walk, and the kernels that schedule the steps on a warp's lanes.

A step's random number depends only on the seeds, the walk and the step, and its arithmetic is all
inline PTX, which the compiler may not reassociate. So every schedule gives the same bits.
"""

import functools
import math

from perfkit.lang import (
    DeviceFunction,
    Floats,
    Kernel,
    Pointer,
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
# A persistent lane does this many walks on average. Lanes idle while their warp's last walks end.
WALKS_PER_LANE = 16

Seeds = tuple[int, int]
# A schedule gets starts, estimates, steps, the number of walks, epsilon, the cap and the seeds.
Arguments = tuple[Pointer, Pointer, Pointer, int, float, int, Seeds]


@device_function
def distance(x: float, y: float) -> float:
    """The distance from the edge, 1 - sqrt(x² + y²)."""
    return ptx.fma(ptx.sqrt(ptx.fma(x, x, ptx.fma(y, y, f32(0)))), f32(-1), f32(1))


@functools.cache
def jump_function(spread: float = 1.0) -> DeviceFunction:
    """A `spread` under 1 leaves out some directions, as an example of a biased generator."""
    radians_per_unit = spread * math.pi / 2**31

    @device_function
    def jump(
        x: float, y: float, radius: float, walk: int, step: int, seeds: Seeds
    ) -> tuple[float, float, float]:
        """Returns the next point and its distance from the edge. A radius of 0 stays in place."""
        word = ptx.philox((walk, walk >> 32, step, 0), seeds)
        cosine, sine = ptx.cos_sin(f32(word) * f32(radians_per_unit))
        to_x, to_y = ptx.fma(radius, cosine, x), ptx.fma(radius, sine, y)
        return to_x, to_y, distance(to_x, to_y)

    return jump


@device_function
def edge_value(x: float, y: float) -> float:
    """Returns x³ - 3xy² at the nearest point of the edge. On the edge, that equals 4x³ - 3x."""
    cosine = x * ptx.rsqrt(ptx.fma(x, x, ptx.fma(y, y, f32(1e-30))))
    return cosine * ptx.fma(f32(4) * cosine, cosine, f32(-3))


def _kernel(schedule: DeviceFunction) -> Kernel:
    """Wraps a schedule in the parameters that all of these kernels share."""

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
        schedule((starts, estimates, steps, walks, epsilon, i32(cap), (seed_a, seed_b)))

    return Kernel(kernel, THREADS)


@specialized
def lane_per_walk(stops: bool, spread: float = 1.0) -> Kernel:
    """Each lane does one walk. Unless it `stops`, it goes on to the cap with jumps of radius 0."""
    jump = jump_function(spread)

    @device_function
    def schedule(arguments: Arguments) -> None:
        starts, estimates, steps, walks, epsilon, cap, seeds = arguments
        walk = ptx.block() * THREADS + ptx.thread()
        step = i32(0)
        taken = i32(0)
        if walk < walks:
            x, y = ptx.ld_v2_f32(starts, 2 * walk)
            gap = distance(x, y)
            while step < cap and (not stops or gap > epsilon):
                live = stops or gap > epsilon
                x, y, gap = jump(x, y, gap if live else f32(0), walk, step, seeds)
                step = i32(step + 1)
                taken = i32(taken + live)
            estimates[walk], steps[walk] = edge_value(x, y), step if stops else taken

    return _kernel(schedule)


@specialized
def refill_from_global() -> Kernel:
    """Thread t does walks t, t + THREADS, ... of its block's share, and refills at any step."""
    jump = jump_function()
    block_walks = THREADS * WALKS_PER_LANE

    @device_function
    def schedule(arguments: Arguments) -> None:
        starts, estimates, steps, walks, epsilon, cap, seeds = arguments
        walk = ptx.block() * block_walks + ptx.thread()
        end = min((ptx.block() + 1) * block_walks, walks)
        x, y, gap, step, fresh = f32(0), f32(0), f32(0), i32(0), True
        while ptx.ballot_rank(walk < end)[1]:  # The vote keeps the warp converged.
            if fresh and walk < end:
                x, y = ptx.ld_v2_f32(starts, 2 * walk)
                gap = distance(x, y)
                step = i32(0)
            live = gap > epsilon and step < cap
            x, y, gap = jump(x, y, gap if live else f32(0), walk, step, seeds)
            step = i32(step + live)
            fresh = not (gap > epsilon and step < cap)
            if fresh and walk < end:
                estimates[walk], steps[walk] = edge_value(x, y), step
                walk += THREADS

    return _kernel(schedule)


@specialized
def refill_from_shared(refill_every: int) -> Kernel:
    """Each warp keeps a pool of walks in shared memory, from which idle lanes take the next ones.

    Lanes refill once in `refill_every` steps, and a finished walk goes back to its slot. So global
    loads, the edge's value and global stores all happen outside the loop, with every lane active.
    """
    jump = jump_function()
    warp_walks = 32 * WALKS_PER_LANE
    block_walks = THREADS * WALKS_PER_LANE
    size = 3 * block_walks

    @device_function
    def schedule(arguments: Arguments) -> None:
        starts, estimates, steps, walks, epsilon, cap, seeds = arguments
        state = cuda.shared.array(size, f32)  # It has all x, then all y, then all step counts.
        lane = ptx.thread() & 31
        warp_start = (ptx.thread() >> 5) * warp_walks
        first = ptx.block() * block_walks
        end = i32(max(min(warp_start + warp_walks, walks - first), warp_start))
        for j in range(WALKS_PER_LANE):
            at = warp_start + 32 * j + lane
            if at < end:
                state[at], state[block_walks + at] = ptx.ld_v2_f32(starts, 2 * (first + at))
        ptx.bar_warp_sync()  # The pool is loaded.
        x, y, gap, step = f32(0), f32(0), f32(0), i32(0)
        slot = end  # A slot at or past the end means that the lane has no walk.
        next_slot = i32(warp_start)
        while True:
            idle = not (gap > epsilon and step < cap)
            idle_below, idle_lanes = ptx.ballot_rank(idle)
            if idle:
                if slot < end:
                    # The unsigned cast removes Numba's wraparound test for negative indices.
                    at = i64(u32(slot))
                    state[at], state[block_walks + at] = x, y
                    state[2 * block_walks + at] = ptx.as_float(step)
                slot = i32(next_slot + idle_below)
                step = i32(0)
                gap = f32(0)
                if slot < end:
                    x, y = state[i64(u32(slot))], state[block_walks + i64(u32(slot))]
                    gap = distance(x, y)
            if idle_lanes == 32 and next_slot >= end:
                break
            next_slot = i32(next_slot + idle_lanes)
            for _ in range(refill_every):
                live = gap > epsilon and step < cap
                x, y, moved = jump(x, y, gap if live else f32(0), first + slot, step, seeds)
                gap = moved if live else gap
                step = i32(step + live)
        ptx.bar_warp_sync()  # Every finished walk is back in its slot.
        for j in range(WALKS_PER_LANE):
            at = warp_start + 32 * j + lane
            if at < end:
                estimates[first + at] = edge_value(state[at], state[block_walks + at])
                steps[first + at] = ptx.as_word(state[2 * block_walks + at])

    return _kernel(schedule)


@specialized
def random_only() -> Kernel:
    """This probe draws the random numbers for `cap` steps of every walk, and does nothing else."""

    @device_function
    def schedule(arguments: Arguments) -> None:
        _, _, steps, walks, _, cap, seeds = arguments
        walk = ptx.block() * THREADS + ptx.thread()
        step = i32(0)
        mixed = i32(0)
        if walk < walks:
            while step < cap:
                mixed = i32(mixed ^ ptx.philox((walk, walk >> 32, step, 0), seeds))
                step = i32(step + 1)
            steps[walk] = mixed

    return _kernel(schedule)


@specialized
def no_walk(exact: bool) -> Kernel:
    """This fault takes no step. It writes zeros, or the `exact` solution at the walk's start."""

    @device_function
    def schedule(arguments: Arguments) -> None:
        starts, estimates, steps, walks, _, _, _ = arguments
        walk = ptx.block() * THREADS + ptx.thread()
        if walk < walks:
            x, y = ptx.ld_v2_f32(starts, 2 * walk)
            estimates[walk], steps[walk] = x * (x * x - f32(3) * y * y) if exact else f32(0), 0

    return _kernel(schedule)
