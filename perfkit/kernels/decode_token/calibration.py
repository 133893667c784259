"""Finds how far rounding the activations to int8 may move a model's outputs.

That varies tenfold from model to model, so it is measured: the reference runs a short prompt
exactly, and with rounding. A trained model is far more sensitive at a few tokens. So where outputs
lie beyond the prompt's tolerance, the same is measured at their own inputs.

The prompt's keys and values also fill the caches that are drawn. On a cache of plain random values
a trained model is chaotic, and rounding alone can change every logit.
"""

import functools
from collections.abc import Mapping

import numpy as np

from perfkit.kernels.decode_attention.split import CHUNK
from perfkit.kernels.decode_token.attention import CACHE_TYPE
from perfkit.kernels.decode_token.reference import ForwardPass, Result
from perfkit.kernels.decode_token.transformer import Transformer
from perfkit.kernels.quantize_q8 import BLOCK

PROMPT_TOKENS = 16
# At a draw's own inputs there is only one token, so it is rounded in this many ways.
ROUNDINGS = 8
# An element may be off by this many times the largest error that rounding made in its output.
MARGIN = 3

ByName = Mapping[str, np.ndarray]


class RoundedPass(ForwardPass):
    """The first sequence is exact. The others are rounded, to codes of up to 127, 126 and so on."""

    def product(self, name: str, x: np.ndarray) -> np.ndarray:
        blocks = x[1:].reshape(len(x) - 1, -1, BLOCK)
        largest_codes = 127 - np.arange(len(blocks))[:, None, None]
        scales = np.abs(blocks).max(axis=-1, keepdims=True) / largest_codes
        rounded = np.rint(blocks / np.where(scales > 0, scales, 1)) * scales
        return super().product(name, np.concat([x[:1], rounded.reshape(x[1:].shape)]))

    def attention(self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        """With large biases, the 16-bit rounding of these counts too."""
        rounded = (np.concat([x[:1], x[1:].astype(CACHE_TYPE)]) for x in (queries, keys, values))
        return super().attention(*rounded)


def _tolerances(runs: Result) -> dict[str, np.ndarray]:
    """The error that is allowed in each layer's new keys and values, and in the logits."""
    outputs = {"new_keys": runs.keys, "new_values": runs.values, "logits": runs.logits[None]}
    found = {}
    for name, values in outputs.items():
        exact, rounded = values[:, :1], values[:, 1:]
        errors = np.abs(rounded - exact) + np.finfo(CACHE_TYPE).eps * np.abs(exact)
        found[name] = MARGIN * errors.reshape(len(values), -1).max(axis=1)
    return found


def _ratios(tolerances: ByName, expected: ByName, outputs: ByName) -> dict[str, float]:
    ratios = {}
    for name, allowed in tolerances.items():
        errors = np.abs(outputs[name] - expected[name]).reshape(len(allowed), -1).max(axis=1)
        ratios[name] = np.where(np.isnan(errors), np.inf, errors / allowed).tolist()
    by_layer = {
        f"{name}[{layer}]": ratios[name][layer]
        for layer in range(len(ratios["new_keys"]))
        for name in ("new_keys", "new_values")
    }
    return by_layer | {"logits": ratios["logits"][0]}


class Calibration:
    """`arrays` are a launch's inputs and outputs. Each pass runs once, when it is first needed."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        # A draw is known by its true logits.
        self._widened: dict[bytes, ByName] = {}

    def __fingerprint__(self) -> object:
        return self.model, Calibration

    @functools.cached_property
    def _prompt_runs(self) -> Result:
        prompt = np.random.default_rng(0).integers(self.model.vocabulary, size=PROMPT_TOKENS)
        return RoundedPass(self.model)(np.stack([prompt, prompt]))

    @functools.cached_property
    def _usual(self) -> ByName:
        return _tolerances(self._prompt_runs)

    def cache(self, rng: np.random.Generator, entries: int) -> list[np.ndarray]:
        """Draws keys and values, so that no large part of the cache is like the whole.

        The even places change their entry a few times in all, and the odd ones with every chunk
        of the tuned kernel. The first entry, which models attend to most, stays the first.
        """
        places = np.arange(entries)
        half = PROMPT_TOKENS // 2
        runs = np.where(places % 2, half + places // CHUNK % half, places * half // entries)
        chosen = rng.permutation(PROMPT_TOKENS)[runs]
        chosen[0] = 0
        both = self._prompt_runs.keys, self._prompt_runs.values
        return [each[:, 0].astype(CACHE_TYPE).take(chosen, axis=2) for each in both]

    def tolerances(self, expected: ByName, arrays: ByName) -> ByName:
        if max(_ratios(self._usual, expected, arrays).values()) <= 1:
            return self._usual
        draw = expected["logits"].tobytes()
        if draw not in self._widened:
            cache = (arrays[name][:, :, : arrays["position"][0]] for name in ("keys", "values"))
            tokens = np.tile(arrays["token"], (1 + ROUNDINGS, 1))
            own = _tolerances(RoundedPass(self.model)(tokens, *cache))
            self._widened[draw] = {k: np.maximum(v, own[k]) for k, v in self._usual.items()}
        return self._widened[draw]

    def error_ratios(self, expected: ByName, arrays: ByName) -> dict[str, float]:
        """Each output's largest error over its tolerance, in the order of their computing."""
        return _ratios(self.tolerances(expected, arrays), expected, arrays)
