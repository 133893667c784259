"""Solves Laplace's equation in the unit disk by random walks, as a study of warp divergence.

A walk jumps to a random point of the largest circle that fits, until it is within `epsilon` of the
edge or has taken `cap` steps. Walks differ in length, and the variants schedule them differently:

fold           Each lane has one walk, and always runs `cap` steps, masked once the walk has ended.
while_loop     Each lane has one walk, and leaves the loop when that ends.
refill_global  A lane whose walk ends loads its next one from global memory.
persistent     Idle lanes take new walks from a pool in shared memory, at every second step.
               `persistent_1` and `persistent_4` do so at every step, and at every fourth.
random_only    This probe only draws the random numbers.

`faults` are wrong on purpose. `laplace` has the check and the cost model, `schedules` the kernels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from perfkit.driver.views import placeholder
from perfkit.errors import UsageError
from perfkit.kernels.parts import operands
from perfkit.kernels.parts.variants import planned_variant
from perfkit.kernels.walk_on_spheres import schedules
from perfkit.kernels.walk_on_spheres.laplace import check_settings, problem
from perfkit.kernels.walk_on_spheres.schedules import THREADS, WALKS_PER_LANE
from perfkit.lang import Array, Kernel, Launch, Stream, ceil_div, partial_launcher
from perfkit.spec.variant import Variant

__all__ = ["faults", "problem", "variants"]


def example_arguments(walks: int, **settings: object) -> dict[str, object]:
    outputs = {"estimates": placeholder(walks), "steps": placeholder(walks, dtype=np.int32)}
    return {"starts": placeholder(walks, 2), **outputs, **settings}


class Schedule(NamedTuple):
    """A function that builds a kernel, and how many walks each of that kernel's lanes does."""

    make_kernel: Callable[[], Kernel]
    walks_per_lane: int


def walk_on_spheres(
    schedule: Schedule,
    starts: Array,
    estimates: Array,
    steps: Array,
    epsilon: float,
    cap: int,
    seed_a: int = 1,
    seed_b: int = 2,
    stream: Stream = None,
) -> Launch:
    """Walks from each point of `starts`, and writes its estimate and its number of steps."""
    walks = estimates.size
    check_settings(epsilon, cap, seed_a, seed_b)
    operands.dense((walks, 2), starts=starts)
    operands.dense((walks,), estimates=estimates)
    operands.dense((walks,), np.int32, steps=steps)
    if starts.address % 8:
        raise UsageError("starts must start at a multiple of 8 bytes.")
    grid = ceil_div(walks, THREADS * schedule.walks_per_lane)
    arguments = starts, estimates, steps, walks, epsilon, cap, seed_a, seed_b
    return schedule.make_kernel().over(grid, *arguments)


def variant(
    name: str,
    make_kernel: Callable[[], Kernel],
    about: str,
    walks_per_lane: int = 1,
    **settings: Any,
) -> Variant:
    launch = partial_launcher(walk_on_spheres, Schedule(make_kernel, walks_per_lane))
    return planned_variant(launch, example_arguments, name=name, about=about, **settings)


variants = [
    variant(
        "fold",
        partial(schedules.lane_per_walk, stops=False),
        "A lane always steps up to the cap, and is masked once its walk has ended.",
    ),
    variant(
        "while_loop",
        partial(schedules.lane_per_walk, stops=True),
        "A lane stops when its walk ends, so a warp pays for its longest walk.",
    ),
    variant(
        "refill_global",
        schedules.refill_from_global,
        "A lane takes a new walk from global memory as soon as its own ends. At nearly every step "
        "some lane does, and the whole warp waits for that load and store.",
        walks_per_lane=WALKS_PER_LANE,
    ),
    variant(
        "persistent_1",
        partial(schedules.refill_from_shared, refill_every=1),
        "A warp's walks wait in shared memory, and idle lanes take the next ones at every step.",
        walks_per_lane=WALKS_PER_LANE,
    ),
    variant(
        "persistent",
        partial(schedules.refill_from_shared, refill_every=2),
        "Lanes refill at every second step, which halves that cost but idles half a step per walk.",
        walks_per_lane=WALKS_PER_LANE,
    ),
    variant(
        "persistent_4",
        partial(schedules.refill_from_shared, refill_every=4),
        "Lanes refill at every fourth step.",
        walks_per_lane=WALKS_PER_LANE,
    ),
    variant(
        "random_only",
        schedules.random_only,
        "It draws fold's random numbers, and takes no step.",
        role="probe",
        bytes=lambda walks: 4 * walks,
    ),
]
faults = [
    variant(
        "zeros",
        partial(schedules.no_walk, exact=False),
        "It writes zeros, whose mean error is 0 by symmetry.",
        faulty=True,
    ),
    variant(
        "exact",
        partial(schedules.no_walk, exact=True),
        "It writes the exact solution, and takes no step.",
        faulty=True,
    ),
    variant(
        "biased",
        partial(schedules.lane_per_walk, stops=True, spread=0.9),
        "It never takes a tenth of the directions.",
        faulty=True,
    ),
]
