"""Makes variants of an operation's rungs."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from perfkit.device.base import Card
from perfkit.device.kernel import Kernel
from perfkit.errors import UnsupportedError
from perfkit.harness.variant import Variant

Blanks = Callable[..., Mapping[str, Any]]


def rung(fn: Any, blanks: Blanks, **settings: Any) -> Variant:
    """`fn` is a launcher, and `blanks(**shape)` its arguments with no memory behind them.

    Planning its launches on those tells which kernels it needs, and whether it can run at all.
    """
    names = tuple(inspect.signature(fn).parameters)

    def kernels(**shape: Any) -> list[Kernel]:
        taken = {name: value for name, value in blanks(**shape).items() if name in names}
        return [launch.kernel for launch in fn.launches(**taken)]

    def supports(card: Card, **shape: Any) -> str | None:
        if card.kind != "gpu":
            return "it needs a GPU"
        try:
            reasons = [kernel.why_not(card.arch) for kernel in kernels(**shape)]
        except UnsupportedError as error:
            return f"it {error}"
        return next((f"it {reason}" for reason in reasons if reason), None)

    return Variant(fn, kernels=kernels, supports=supports, **settings)


def ladder(blanks: Blanks, *rungs: Any) -> list[Variant]:
    """A rung whose name ends in `_pdl` is one that uses programmatic dependent launch."""
    return [rung(fn, blanks, pdl=fn.__name__.endswith("_pdl")) for fn in rungs]
