"""An RMS norm and then a multiply by a weight. It is `rms_norm`, to show what fusion saves.

separate      `norm` and `binary` run as two launches.
separate_pdl  Each of the two starts while the previous launch ends.
fused         The tuned kernel of `rms_norm` does both in one launch.
fused_pdl     That kernel starts while the previous launch ends.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from perfkit.driver.views import View
from perfkit.kernels import binary, norm, rms_norm
from perfkit.kernels.parts.variants import planned_variants
from perfkit.kernels.rms_norm import EPS
from perfkit.lang import Array, Launch, Stream, launcher


def inputs(rng: np.random.Generator, n: int, rows: int = 1) -> dict[str, Any]:
    return rms_norm.inputs(rng, rows, n)


problem = replace(
    rms_norm.problem, name="norm_mul", inputs=inputs, flops=lambda n, rows: 4 * n * rows
)


def pair(x: View, weight: View, out: View, eps: float, fuses: bool, pdl: bool) -> list[Launch]:
    """Plans the norm and the multiply: as one launch if it `fuses` them, and otherwise as two."""
    if fuses:
        return rms_norm.fitted(x, weight, out, eps, pdl)
    return [norm.plan(x, out, "rms", eps, pdl), binary.plan(out, weight, out, "mul", pdl)]


@launcher
def separate(
    x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None
) -> list[Launch]:
    """The tuned norm, and then the tuned multiply in place: two launches."""
    return pair(x, weight, out, eps, fuses=False, pdl=False)


@launcher
def separate_pdl(
    x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None
) -> list[Launch]:
    """The same two launches, each started while the one before it ends."""
    return pair(x, weight, out, eps, fuses=False, pdl=True)


@launcher
def fused(
    x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None
) -> list[Launch]:
    """One launch, which saves the second's start and its wait for memory."""
    return pair(x, weight, out, eps, fuses=True, pdl=False)


@launcher
def fused_pdl(
    x: Array, weight: Array, out: Array, eps: float = EPS, stream: Stream = None
) -> list[Launch]:
    """The fused kernel, started while the launch before it ends."""
    return pair(x, weight, out, eps, fuses=True, pdl=True)


def example_arguments(n: int, rows: int = 1) -> dict[str, View]:
    return rms_norm.example_arguments(rows, n)


variants = planned_variants(example_arguments, separate, separate_pdl, fused, fused_pdl)
