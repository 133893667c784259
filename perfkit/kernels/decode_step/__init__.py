"""A q5_K GEMV of n by k, and then `pairs` of RMS norm and multiply on its first `width` outputs.

Each pair reads the one before, and has a row of `gains`. `out` is the GEMV's result, and `last` the
last pair's. The variants fuse more and more of the launches:

    separate     The tuned GEMV is followed by a launch for every norm and every multiply.
    fused_pairs  Each pair is one launch.
    fused_chain  All the pairs are one launch of one block, which keeps the values in registers.
    one_launch   The GEMV's block that completes the pairs' input goes on to do the pairs.
    gemv_only    This probe is the GEMV alone.

The first four also come with `_pdl`, which starts each launch while the previous one ends. `chain`
has the kernels of `fused_chain` and `one_launch`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UsageError
from perfkit.kernels import norm_mul, quantize_q8, rms_norm
from perfkit.kernels.decode_step import chain
from perfkit.kernels.parts import operands
from perfkit.kernels.parts.variants import planned_variant
from perfkit.kernels.quant_gemv import problems, tensor, tiles
from perfkit.kernels.quant_gemv.formats import FORMATS
from perfkit.kernels.quant_gemv.tensor import PDL_RULE
from perfkit.lang import Array, Launch, Stream, launcher
from perfkit.spec.problem import Problem
from perfkit.spec.variant import Scratch, Variant

__all__ = ["problem", "variants"]

FORM = FORMATS["q5_k"]
GEMV = problems.problem(FORM)
TUNED, TUNED_PDL = tensor.variants(FORM)
ABOUT_PDL = f"The same launches, overlapped by PDL. {PDL_RULE}"


def check_shape(n: int, width: int, pairs: int) -> None:
    operands.counts(n=n, width=width, pairs=pairs)
    if width > n or width % 4:
        raise UsageError(f"width must be a multiple of 4, and at most n = {n}, not {width}.")


def inputs(
    rng: np.random.Generator, n: int, k: int, width: int = 2560, pairs: int = 6
) -> dict[str, np.ndarray | float]:
    """Gains near ±1 keep every output large enough for the tolerance to see it."""
    check_shape(n, width, pairs)
    gains = rng.uniform(0.5, 1.5, (pairs, width)) * rng.choice([-1, 1], (pairs, width))
    return {**GEMV.inputs(rng, n, k), "gains": gains.astype(np.float32), "eps": rms_norm.EPS}


def zero_activations(k: int) -> dict[str, np.ndarray]:
    """The norms then divide by the root of eps alone."""
    return quantize_q8.reference(np.zeros((1, k), np.float32))


def reference(
    weights: np.ndarray, codes: np.ndarray, scales: np.ndarray, gains: np.ndarray, eps: float
) -> dict[str, np.ndarray]:
    assert GEMV.reference is not None
    out = GEMV.reference(weights, codes, scales)
    last = out[:, : gains.shape[1]]
    for gain in gains:
        last = rms_norm.reference(last, gain, eps)
    return {"out": out, "last": last}


problem = Problem(
    "decode_step",
    inputs,
    reference,
    flops=lambda n, k, width, pairs: 2 * n * k + 4 * width * pairs,
    tolerance=GEMV.tolerance,
    unit="none",
    edge_cases={"large": GEMV.edge_cases["large"], "zero": zero_activations},
)


def prepare(weights: np.ndarray) -> dict[str, np.ndarray | Scratch]:
    assert TUNED.prepare is not None
    return {**TUNED.prepare(weights), "counter": Scratch(1, np.int32)}


def example_arguments(n: int, k: int, width: int = 2560, pairs: int = 6) -> dict[str, View | float]:
    arrays = problems.example_arguments(n, k, 1, tiles=tiles.packed_shape(FORM, n, k))
    chain_arrays = {
        "gains": placeholder(pairs, width),
        "last": placeholder(1, width),
        "counter": placeholder(1, dtype="i4"),
    }
    return {**arrays, **chain_arrays, "eps": rms_norm.EPS}


class Step(NamedTuple):
    """The GEMV's launch, and the pairs' arguments. `x` is the part of `out` that they read."""

    gemv: Launch
    x: View
    gains: View
    last: View
    counter: View
    eps: float

    @property
    def pdl(self) -> bool:
        return self.gemv.kernel.pdl


def pair_by_pair(step: Step, fused: bool) -> list[Launch]:
    pairs, width = step.gains.shape
    launches = [step.gemv]
    for pair in range(pairs):
        x = step.last if pair else step.x
        gain = step.gains.flat(pair * width, width)
        launches += norm_mul.pair(x, gain, step.last, step.eps, fused, step.pdl)
    return launches


def separate(step: Step) -> list[Launch]:
    """The tuned GEMV is followed by a launch for every norm and every multiply."""
    return pair_by_pair(step, fused=False)


def fused_pairs(step: Step) -> list[Launch]:
    """Each pair of norm and multiply is one launch."""
    return pair_by_pair(step, fused=True)


def fused_chain(step: Step) -> list[Launch]:
    """All the pairs are one launch, which keeps the values in registers."""
    pairs, width = step.gains.shape
    kernel = chain.norm_mul_chain(chain.vectors_per_thread(width, chain.THREADS), step.pdl)
    return [step.gemv, kernel.over(1, step.x, step.gains, step.last, width, pairs, step.eps)]


def one_launch(step: Step) -> list[Launch]:
    """The GEMV's block that completes the pairs' input goes on to do the pairs."""
    *gemv_arrays, n, k, _pitch = step.gemv.arguments
    pairs, width = step.gains.shape
    schedule = chain.choose(FORM, n, k, width, step.pdl)
    vectors = chain.vectors_per_thread(width, 32 * schedule.group.warps)
    kernel = chain.quant_gemv_and_chain(FORM, schedule, vectors, step.pdl)
    chain_arguments = step.gains, step.last, step.counter, width, pairs, step.eps
    return [kernel.over(schedule.group.grid(n), *gemv_arrays, n, k, *chain_arguments)]


def gemv_only(step: Step) -> list[Launch]:
    """The tuned GEMV runs alone."""
    return [step.gemv]


def variant(plan: Callable[[Step], list[Launch]], pdl: bool, **settings: Any) -> Variant:
    """Makes a variant with the name and the docstring of `plan`. `settings` go to `Variant`."""

    @launcher
    def launch(
        tiles: Array,
        codes: Array,
        scales: Array,
        sums: Array,
        gains: Array,
        counter: Array,
        out: Array,
        last: Array,
        eps: float = rms_norm.EPS,
        stream: Stream = None,
    ) -> list[Launch]:
        arrays = {"tiles": tiles, "codes": codes, "scales": scales, "sums": sums, "out": out}
        (gemv,) = (TUNED_PDL if pdl else TUNED).fn.launches(**arrays)  # type: ignore[attr-defined]
        pairs, width = operands.matrices(gains=gains)
        check_shape(out.shape[1], width, pairs)
        operands.dense((pairs, width), gains=gains)
        operands.dense((1, out.shape[1]), out=out)
        operands.dense((1, width), last=last)
        operands.dense((1,), np.int32, counter=counter)
        operands.aligned(gains=gains, out=out, last=last)
        return plan(Step(gemv, replace(out, shape=(1, width)), gains, last, counter, eps))

    name = f"{plan.__name__}_pdl" if pdl else plan.__name__
    about = ABOUT_PDL if pdl else plan.__doc__
    return planned_variant(
        launch, example_arguments, name=name, about=about, prepare=prepare, pdl=pdl, **settings
    )


def gemv_bytes(
    weights: np.ndarray, codes: np.ndarray, scales: np.ndarray, sums: np.ndarray, n: int
) -> int:
    return weights.nbytes + codes.nbytes + scales.nbytes + sums.nbytes + 4 * n


variants = [
    variant(plan, pdl)
    for plan in (separate, fused_pairs, fused_chain, one_launch)
    for pdl in (False, True)
]
variants.append(variant(gemv_only, pdl=False, role="probe", bytes=gemv_bytes))
