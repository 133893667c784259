"""What a run records of a variant's code, so that a later replay can tell whether it has changed.

The fingerprint covers all of the source. For a variant that names its perfkit kernels, each case
also has a build: digests of the launch plan, and of the machine code. If the source has changed and
the build has not, the recording is still current.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from perfkit.driver import Card, View
from perfkit.fingerprint import Trace, trace
from perfkit.spec import Adapter, Problem, Shape, Variant, calls

if TYPE_CHECKING:  # Importing it takes a second, which a comparison on the CPU need not spend.
    from perfkit.lang import Kernel

# Each example array gets a made-up address this far from the last, so that a plan shows which array
# goes to which parameter.
EXAMPLE_SPACING = 1 << 48


def fingerprint_of(problem: Problem, variant: Variant) -> Trace:
    return trace(problem, variant, _compiler_digest() if variant.kernels else None)


@functools.cache
def _compiler_digest() -> str:
    from perfkit.lang.compiler import compile_kernel

    return trace(compile_kernel, follow=["perfkit"]).digest


def kernels_of(variant: Variant, keys: Shape) -> list["Kernel"]:
    if variant.kernels is None:
        return []
    return list(calls.call(variant.kernels, variant.part("kernels"), keys))


def plan_digest(problem: Problem, variant: Variant, keys: Shape) -> str:
    """Covers the problem and the variant at one shape, except for the code inside its kernels."""
    from perfkit.lang.launchers import Planner

    planner = variant.kernels
    if isinstance(planner, Planner) and planner.launcher is variant.fn:
        # The launches are all that the host's code gives, so that code need not count.
        arguments = planner.arguments(**keys)
        for number, (name, value) in enumerate(sorted(arguments.items()), 1):
            if isinstance(value, View):
                arguments[name] = dataclasses.replace(value, address=number * EXAMPLE_SPACING)
        launches = planner.launcher.launches(**arguments)
        plan = [(launch.outline(), launch.cells()) for launch in launches]
        return trace(problem, variant, plan, skip=[variant.fn, planner, variant.supports]).digest
    if isinstance(variant.fn, Adapter):
        return trace(problem, variant).digest
    kernels = kernels_of(variant, keys)
    configs = [tuple(kernel.over(1).config) for kernel in kernels]
    code = [kernel.recipe[0] if kernel.recipe else kernel for kernel in kernels]
    return trace(problem, variant, configs, skip=code).digest


def machine_code_digest(kernels: Sequence["Kernel"], card: Card) -> str:
    """The kernels must have been compiled."""
    return trace([kernel.artifacts[card.arch].machine_code for kernel in kernels]).digest
