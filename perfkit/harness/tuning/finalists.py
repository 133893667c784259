"""Chooses the configurations that go on from the screening to the gate and the full timing."""

import math
from collections.abc import Collection, Mapping

# A shape's finalists are its fastest few, and up to MOST of those within this factor of the best.
CLOSE = 1.06
FEWEST = 3
MOST = 8
# The best ones over all shapes are finalists at each.
OVERALL = 2
Times = Mapping[str, float]


def finalists(
    times: Mapping[str, Times], shape: str, baseline: str, barred: Collection[str], limit_us: float
) -> list[str]:
    """`times` has each shape's. A configuration that failed a gate at any shape is `barred`.

    The finalists' times add up to `limit_us` at most, unless the two that are needed pass it: the
    fastest at this shape, and the best over all shapes.
    """
    own = {name: us for name, us in times[shape].items() if name not in barred}
    ranked = sorted(own, key=own.__getitem__)
    close = [name for name in ranked[:MOST] if own[name] <= CLOSE * own[ranked[0]]]
    timed_shapes = [each for each in times.values() if each]
    everywhere = [name for name in own if all(name in each for each in timed_shapes)]
    everywhere.sort(key=lambda name: sum(math.log(each[name]) for each in timed_shapes))
    others = [*({baseline} & own.keys()), *ranked[:FEWEST], *close, *everywhere[:OVERALL]]
    chosen = {name: own[name] for name in [*ranked[:1], *everywhere[:1]]}
    for name in others:
        if sum(chosen.values()) + own[name] <= limit_us:
            chosen[name] = own[name]
    return list(chosen)
