"""A q5_K GEMV of n by k, and then `pairs` of RMS norm and multiply on its first `width` outputs.

Each pair reads the one before, and has a row of `gains`. `out` is the GEMV's result, and `last` the
last pair's. The rungs fuse more and more of these launches; `chain` has the last two's kernels.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UsageError
from perfkit.kernels import norm_mul, rms_norm
from perfkit.kernels.decode_step import chain
from perfkit.kernels.parts import operands
from perfkit.kernels.parts.variants import planned_variant
from perfkit.kernels.quant_gemv import problems, tensor, tiles
from perfkit.kernels.quant_gemv.formats import FORMATS
from perfkit.lang import Launch, launcher
from perfkit.spec.problem import Problem
from perfkit.spec.variant import Scratch, Variant

__all__ = ["problem", "variants"]

FORM = FORMATS["q5_k"]
GEMV = problems.problem(FORM)
TUNED, TUNED_PDL = tensor.variants(FORM)


def check_shape(n: int, width: int, pairs: int) -> None:
    operands.counts(n=n, width=width, pairs=pairs)
    if width > n or width % 4:
        raise UsageError(f"width must be a multiple of 4, and at most n = {n}, not {width}.")


def inputs(rng: Any, n: int, k: int, width: int = 2560, pairs: int = 6) -> dict[str, Any]:
    """Gains near 1 in size keep every output large enough for the tolerance to see it."""
    check_shape(n, width, pairs)
    gains = rng.uniform(0.5, 1.5, (pairs, width)) * rng.choice([-1, 1], (pairs, width))
    return {**GEMV.inputs(rng, n, k), "gains": gains.astype(np.float32), "eps": rms_norm.EPS}


def reference(weights: Any, codes: Any, scales: Any, gains: Any, eps: float) -> dict[str, Any]:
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
)


def prepare(weights: np.ndarray) -> dict[str, Any]:
    assert TUNED.prepare is not None
    return {**TUNED.prepare(weights), "counter": Scratch(1, np.int32)}


def example_arguments(n: int, k: int, width: int = 2560, pairs: int = 6) -> dict[str, Any]:
    arrays = problems.example_arguments(n, k, 1, tiles=tiles.packed_shape(FORM, n, k))
    own = {
        "gains": placeholder(pairs, width),
        "last": placeholder(1, width),
        "counter": placeholder(1, dtype="i4"),
    }
    return {**arrays, **own, "eps": rms_norm.EPS}


# Each of these gets the GEMV's launch, and gives all the step's launches.


def in_pairs(fuses: bool) -> Callable[..., list[Launch]]:
    def plan(gemv: Launch, x: View, gains: View, last: View, _: View, eps: float) -> list[Launch]:
        launches, (pairs, width) = [gemv], gains.shape
        for pair in range(pairs):
            gain = gains.flat(pair * width, width)
            launches += norm_mul.pair(last if pair else x, gain, last, eps, fuses, gemv.kernel.pdl)
        return launches

    return plan


def in_two(gemv: Launch, x: View, gains: View, last: View, _: View, eps: float) -> list[Launch]:
    pairs, width = gains.shape
    kernel = chain.chain(chain.chunks_each(width, chain.THREADS), gemv.kernel.pdl)
    return [gemv, kernel.over(1, x, gains, last, width, pairs, eps)]


def in_one(
    gemv: Launch, _: View, gains: View, last: View, counter: View, eps: float
) -> list[Launch]:
    (*arrays, n, k, _), (pairs, width) = gemv.arguments, gains.shape
    split = chain.choose(FORM, n, k, width, gemv.kernel.pdl)
    per = chain.chunks_each(width, 32 * split.team.warps)
    kernel = chain.gemv_and_chain(FORM, split, per, gemv.kernel.pdl)
    return [kernel.over(split.team.grid(n), *arrays, n, k, gains, last, counter, width, pairs, eps)]


def variant(plan: Callable[..., list[Launch]], pdl: bool, **settings: Any) -> Variant:
    @launcher
    def launch(
        tiles: View,
        codes: View,
        scales: View,
        sums: View,
        gains: View,
        counter: View,
        out: View,
        last: View,
        eps: float = rms_norm.EPS,
    ) -> list[Launch]:
        arrays = {"tiles": tiles, "codes": codes, "scales": scales, "sums": sums, "out": out}
        (gemv,) = (TUNED_PDL if pdl else TUNED).fn.launches(**arrays)  # type: ignore[attr-defined]
        pairs, width = operands.matrices(gains=gains)
        check_shape(out.shape[1], width, pairs)
        operands.dense((pairs, width), gains=gains)
        operands.dense((1, out.shape[1]), out=out)
        operands.dense((1, width), last=last)
        operands.dense((1,), np.int32, counter=counter)
        if (gains.address | out.address | last.address) % 16:
            raise UsageError("gains, out and last must start at a multiple of 16 bytes.")
        return plan(gemv, replace(out, shape=(1, width)), gains, last, counter, eps)

    return planned_variant(launch, example_arguments, prepare=prepare, pdl=pdl, **settings)


def gemv_bytes(weights: Any, codes: Any, scales: Any, sums: Any, n: int) -> int:
    return weights.nbytes + codes.nbytes + scales.nbytes + sums.nbytes + 4 * n


RUNGS = {
    "separate": (
        in_pairs(False),
        "The tuned GEMV, and a launch for every norm and every multiply.",
    ),
    "fused_pairs": (in_pairs(True), "A launch for each pair."),
    "fused_chain": (in_two, "One launch for all the pairs, which keeps the values in registers."),
    "one_launch": (in_one, "The GEMV's block that finishes the pairs' inputs goes on to do them."),
}
OVERLAPPED = "The same, with each launch started while the one before it ends."
variants = [
    *(
        variant(plan, pdl, name=name + "_pdl" * pdl, about=OVERLAPPED if pdl else about)
        for name, (plan, about) in RUNGS.items()
        for pdl in (False, True)
    ),
    variant(
        lambda gemv, *_: [gemv],
        False,
        name="gemv_only",
        about="The tuned GEMV alone.",
        role="probe",
        bytes=gemv_bytes,
    ),
]
