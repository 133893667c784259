"""Laplace's equation in the unit disk, by random walks whose lengths differ from lane to lane.

A walk jumps to a random point of the largest circle that fits, until it is within `epsilon` of the
edge or has taken `cap` steps. `laplace` has the gates and the cost model, `schedules` the kernels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UsageError
from perfkit.kernels.parts import operands
from perfkit.kernels.parts.variants import planned_variant
from perfkit.kernels.walk_on_spheres import schedules
from perfkit.kernels.walk_on_spheres.laplace import check_settings, problem
from perfkit.kernels.walk_on_spheres.schedules import THREADS, WALKS_EACH
from perfkit.lang import Kernel, Launch, ceil_div, launcher
from perfkit.spec.variant import Variant

__all__ = ["faults", "problem", "variants"]


def example_arguments(walks: int, **settings: Any) -> dict[str, Any]:
    outputs = {"estimates": placeholder(walks), "steps": placeholder(walks, dtype=np.int32)}
    return {"starts": placeholder(walks, 2), **outputs, **settings}


def variant(name: str, make: Callable[[], Kernel], each: int, about: str, **more: Any) -> Variant:
    """A lane of the kernel does `each` walks."""

    @launcher
    def launch(
        starts: View,
        estimates: View,
        steps: View,
        epsilon: float,
        cap: int,
        seed_a: int = 1,
        seed_b: int = 2,
    ) -> Launch:
        walks = estimates.size
        check_settings(epsilon, cap, seed_a, seed_b)
        operands.dense((walks, 2), starts=starts)
        operands.dense((walks,), estimates=estimates)
        operands.dense((walks,), np.int32, steps=steps)
        if starts.address % 8:
            raise UsageError("starts must start at a multiple of 8 bytes.")
        arguments = starts, estimates, steps, walks, epsilon, cap, seed_a, seed_b
        return make().over(ceil_div(walks, THREADS * each), *arguments)

    return planned_variant(launch, example_arguments, name=name, about=about, **more)


RUNGS: dict[str, tuple[Callable[[], Kernel], int, str]] = {
    "fold": (
        partial(schedules.lane_per_walk, False),
        1,
        "Always steps up to the cap, with ended walks masked.",
    ),
    "while_loop": (
        partial(schedules.lane_per_walk, True),
        1,
        "A lane stops when its walk ends, so a warp pays for its longest walk.",
    ),
    "refill_global": (
        schedules.own_queue,
        WALKS_EACH,
        "A lane takes a new walk from global memory as soon as its own ends. At nearly every step "
        "one does, and the whole warp waits for that load and store.",
    ),
    "persistent_1": (
        partial(schedules.shared_pool, 1),
        WALKS_EACH,
        "A warp's walks wait in shared memory, and idle lanes take the next ones at every step.",
    ),
    "persistent": (
        partial(schedules.shared_pool, 2),
        WALKS_EACH,
        "The same at every second step: half the asking, for half a step of idling a walk.",
    ),
    "persistent_4": (
        partial(schedules.shared_pool, 4),
        WALKS_EACH,
        "The same at every fourth step.",
    ),
}
FAULTS = {
    "zeros": (
        partial(schedules.no_walk, False),
        "Writes zeros, whose mean error is 0 by symmetry.",
    ),
    "exact": (partial(schedules.no_walk, True), "Writes the exact solution, and takes no step."),
    "biased": (
        partial(schedules.lane_per_walk, True, 0.9),
        "Never takes a tenth of the directions.",
    ),
}
variants = [variant(name, make, each, about) for name, (make, each, about) in RUNGS.items()]
variants.append(
    variant(
        "random_only",
        schedules.draw_only,
        1,
        "Draws fold's random numbers, and takes no step.",
        role="probe",
        bytes=lambda walks: 4 * walks,
    )
)
faults = [variant(name, make, 1, about, faulty=True) for name, (make, about) in FAULTS.items()]
