"""Makes variants of an operation's launchers."""

from collections.abc import Callable, Mapping
from typing import Any

from perfkit.driver import Card
from perfkit.errors import UnsupportedError
from perfkit.lang import Launcher
from perfkit.lang.launchers import Planner
from perfkit.spec.variant import Variant

ExampleArguments = Callable[..., Mapping[str, object]]


def planned_variant(fn: Launcher[...], examples: ExampleArguments, **settings: Any) -> Variant:
    """`examples(**shape)` returns the launcher's arguments, with placeholders for the arrays.

    Planning the launches on those tells which kernels the variant needs, and whether it can run.
    `settings` go to `Variant`.
    """
    planner = Planner(fn, examples)

    def supports(card: Card, **shape: object) -> str | None:
        if card.kind != "gpu":
            return "it needs a GPU"
        try:
            reasons = [kernel.why_not(card.arch) for kernel in planner(**shape)]
        except UnsupportedError as error:
            return f"it {error}"
        return next((f"it {reason}" for reason in reasons if reason), None)

    return Variant(fn, kernels=planner, supports=supports, **settings)


def planned_variants(examples: ExampleArguments, *launchers: Launcher[...]) -> list[Variant]:
    """A launcher whose name ends in `_pdl` is one that uses programmatic dependent launch."""
    return [planned_variant(fn, examples, pdl=fn.__name__.endswith("_pdl")) for fn in launchers]
