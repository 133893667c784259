"""A model's problem: its inputs, its cost, and how a token is judged."""

import math
from collections.abc import Mapping

import numpy as np

from perfkit import driver
from perfkit.errors import require
from perfkit.kernels.decode_attention.split import ELEMENT_BYTES
from perfkit.kernels.decode_token.attention import CACHE_TYPE
from perfkit.kernels.decode_token.calibration import Calibration
from perfkit.kernels.decode_token.launchers import cache_shape
from perfkit.kernels.decode_token.layout import Layout
from perfkit.kernels.decode_token.reference import ForwardPass, Result
from perfkit.kernels.decode_token.transformer import Transformer
from perfkit.kernels.parts import operands
from perfkit.spec.problem import Problem

# Beyond this, the float32 rotary frequencies lose too much of the angles.
MAX_CONTEXT = 1 << 18
# The harness holds this many copies of the weights and the cache: two draws, the gate's buffers,
# and two blocks' buffers.
COPIES_ON_CARD = 5

Outputs = Mapping[str, np.ndarray]


def cache_bytes(model: Transformer, entries: int) -> int:
    return 2 * ELEMENT_BYTES * math.prod(cache_shape(model, entries))


def why_too_large(model: Transformer, context: int) -> str | None:
    """It is None also where there is no GPU."""
    if driver.why_no_gpu():
        return None
    needed = COPIES_ON_CARD * (Layout(model).nbytes + cache_bytes(model, context))
    if needed <= (free := driver.free_bytes()):
        return None
    copies = f"the {COPIES_ON_CARD} copies that the harness holds take {needed / 1e9:,.1f} GB"
    return f"at a context of {context:,}, {copies}, and the card has {free / 1e9:,.1f} GB free"


def as_outputs(result: Result) -> dict[str, np.ndarray]:
    logits = result.logits[0]
    entries = {"new_keys": result.keys, "new_values": result.values}
    return {"logits": logits, "next_token": np.array([logits.argmax()], np.int32), **entries}


def problem(model: Transformer) -> Problem:
    forward = ForwardPass(model)
    calibration = Calibration(model)
    weights = sum(math.prod(model.shapes[name]) for name in model.matrices)

    def inputs(rng: np.random.Generator, context: int) -> dict[str, np.ndarray]:
        """The context includes the new token. Its place in the cache is NaN, as it is not read."""
        operands.counts(context=context)
        require(context <= MAX_CONTEXT, f"context must be at most {MAX_CONTEXT:,}.")
        reason = why_too_large(model, context)
        require(not reason, f"The model is too large: {reason}.")
        token = rng.integers(model.vocabulary, size=1, dtype=np.int32)
        keys, values = calibration.cache(rng, context)
        keys[:, :, -1] = values[:, :, -1] = np.nan
        return {
            "token": token,
            "position": np.array([context - 1], np.int32),
            "keys": keys,
            "values": values,
        }

    def reference(
        token: np.ndarray, position: np.ndarray, keys: np.ndarray, values: np.ndarray
    ) -> dict[str, np.ndarray]:
        return as_outputs(forward(token, keys[:, :, : position[0]], values[:, :, : position[0]]))

    def check(expected: Outputs, **arrays: np.ndarray) -> str | None:
        """Near a tie, the greedy token may differ from the reference's. It must fit its logits."""
        for name, ratio in calibration.error_ratios(expected, arrays).items():
            if ratio > 1:
                return f"{name} is off by {ratio:.3g} times what rounding to int8 allows"
        token, greedy = arrays["next_token"][0], arrays["logits"].argmax()
        return f"next_token is {token}, but logit {greedy} is larger" if token != greedy else None

    def observe(expected: Outputs, **arrays: np.ndarray) -> dict[str, object]:
        rms = np.sqrt(np.mean(expected["logits"] ** 2))
        return {
            "error_ratio": max(calibration.error_ratios(expected, arrays).values()),
            "logits_error": np.abs(arrays["logits"] - expected["logits"]).max() / rms,
            "logits_tolerance": calibration.tolerances(expected, arrays)["logits"][0] / rms,
            "same_token": bool(arrays["next_token"][0] == expected["next_token"][0]),
        }

    def flops(context: int) -> int:
        return 2 * weights + 4 * model.layers * model.heads.query_count * model.heads.size * context

    return Problem(
        "decode_token",
        inputs,
        reference,
        flops=flops,
        bytes=lambda context: model.weight_bytes + cache_bytes(model, context),
        outputs={"logits": np.float32, "new_keys": CACHE_TYPE, "new_values": CACHE_TYPE},
        check=check,
        observe=observe,
        unit="none",  # The products are integer ones, so no floating-point roof applies.
        # With few keys, each of them matters, and so does the new one.
        edge_cases={"early": lambda position: {"position": np.minimum(position // 2, 2)}},
    )
