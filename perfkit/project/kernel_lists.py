"""The file in which a dry run hands a notebook's built-in kernels to `perfkit report`."""

import contextlib
import pickle
from pathlib import Path
from typing import TYPE_CHECKING

from perfkit import driver
from perfkit.driver import Card
from perfkit.harness import identity
from perfkit.harness.devices import why_unsupported
from perfkit.harness.sweep import Sweep
from perfkit.spec import with_defaults

if TYPE_CHECKING:
    from perfkit.lang import Kernel


def append(path: str, sweep: Sweep, card: Card) -> None:
    with open(path, "ab") as file, driver.planning_for(card.arch, card.processors):
        for shape in sweep.shapes:
            keys = with_defaults(sweep.problem, shape)
            for variant in sweep.variants:
                if variant.kernels and not why_unsupported(variant, keys, card, peer_access=True):
                    for kernel in filter(_is_built_in, identity.kernels_of(variant, keys)):
                        pickle.dump(kernel, file)


def read(path: Path) -> list["Kernel"]:
    kernels = []
    with path.open("rb") as file, contextlib.suppress(EOFError):
        while True:
            kernels.append(pickle.load(file))
    return list(dict.fromkeys(kernels))


def _is_built_in(kernel: "Kernel") -> bool:
    """Another process cannot build a kernel that a notebook defines."""
    recipe = getattr(kernel, "recipe", None)  # CUDA C++ has none.
    return recipe is not None and recipe[0].__module__.startswith("perfkit.")
