"""The configurations of a variant: every combination of its parameters' values."""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perfkit.errors import require
from perfkit.spec import Shape, calls
from perfkit.spec.variant import checked_choices

# A larger space needs a budget.
MAX_WITHOUT_BUDGET = 100_000
MAX_CONFIGURATIONS = 10_000
# However late it is, this many are drawn in search of one that the constraint allows.
MAX_DRAWS = 100_000


@dataclass(frozen=True)
class Space:
    """`constraint` takes the parameters and shape keys that it names, and says which may run."""

    values: Mapping[str, Sequence[object]]
    constraint: Callable[..., bool] | None

    @classmethod
    def checked(cls, given: Any, constraint: Any) -> "Space":
        example = "such as {'threads': [128, 256]}"
        is_dict = isinstance(given, Mapping) and bool(given)
        require(is_dict, f"The space must be a dict of parameters' names to lists, {example}.")
        require(constraint is None or callable(constraint), "The constraint must be a function.")
        values = {}
        for name, choices in given.items():
            require(isinstance(name, str), f"A parameter's name must be text, not {name!r}.")
            # Values that print alike would give two configurations one name.
            distinct = {str(each): each for each in checked_choices(name, choices)}
            values[name] = list(distinct.values())
        return cls(values, constraint)

    @property
    def size(self) -> int:
        return math.prod(map(len, self.values.values()))

    def allows(self, chosen: Mapping[str, object], keys: Shape) -> bool:
        if self.constraint is None:
            return True
        return bool(calls.call(self.constraint, "The constraint", chosen, keys))

    def configurations(
        self, shapes: Sequence[Shape], seed: int, deadline: float
    ) -> Iterator[dict[str, object]]:
        """Those that some shape allows. With a deadline, all but the first come at random."""
        found = 0
        order = range(self.size) if deadline == math.inf else self._shuffled(seed)
        for tried, index in enumerate(order):
            if time.time() > deadline and (found or tried >= MAX_DRAWS):
                return
            chosen = self._at(index)
            if any(self.allows(chosen, keys) for keys in shapes):
                found += 1
                yield chosen

    def _shuffled(self, seed: int) -> Iterator[int]:
        generator = random.Random(seed)
        if self.size <= MAX_WITHOUT_BUDGET:
            yield from [0, *generator.sample(range(1, self.size), self.size - 1)]
            return
        seen: set[int] = set()
        index = 0
        while len(seen) < self.size:
            if index not in seen:
                seen.add(index)
                yield index
            index = generator.randrange(self.size)

    def _at(self, index: int) -> dict[str, object]:
        chosen = {}
        for name, choices in reversed(list(self.values.items())):
            index, place = divmod(index, len(choices))
            chosen[name] = choices[place]
        return dict(reversed(chosen.items()))
