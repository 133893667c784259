"""Models of random weights, with the tensors and the metadata that a GGUF file would have."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from perfkit.kernels.quant_gemv.formats import (
    FORMATS,
    SUPER_BLOCK,
    Format,
    dequantized,
    random_weights,
)

VECTOR_TYPE = "f32"
# The RMS of a format's random weights is estimated from this many super-blocks.
SAMPLED_SUPER_BLOCKS = 1024
# Layers add this share of their results to x. With all of it, they would amplify every rounding.
RESIDUAL_GAIN = 0.4
# Llama 3 divides the rotary embedding's lowest frequencies by this.
LARGEST_FREQUENCY_FACTOR = 8


class Design(NamedTuple):
    """A transformer's shapes.

    tied: the embedding table also serves as the output matrix.
    types: the usual format, and the finer one. They are mixed as in llama.cpp's Q4_K_M.
    """

    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool
    rope_base: float = 1e6
    eps: float = 1e-6
    has_frequency_factors: bool = False
    types: tuple[str, str] = ("q4_k", "q6_k")

    def metadata(self) -> dict[str, Any]:
        own = {
            "block_count": self.layers,
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.eps,
            "rope.freq_base": self.rope_base,
        }
        named = {f"{self.architecture}.{key}": value for key, value in own.items()}
        return {"general.architecture": self.architecture, **named}

    def tensors(self) -> Iterator[tuple[str, str, int, int]]:
        """Yields each tensor's name, type, rows and columns."""
        usual, finer = self.types
        yield "token_embd.weight", finer if self.tied else usual, self.vocabulary, self.width
        if self.has_frequency_factors:
            yield "rope_freqs.weight", VECTOR_TYPE, 1, self.head_size // 2
        for layer in range(self.layers):
            for name, *rest in self._layer(finer if self._has_more_bits(layer) else usual):
                yield f"blk.{layer}.{name}", *rest  # type: ignore[misc]
        yield "output_norm.weight", VECTOR_TYPE, 1, self.width
        if not self.tied:
            yield "output.weight", finer, self.vocabulary, self.width

    def _has_more_bits(self, layer: int) -> bool:
        """These are the first and the last eighth of the layers, and every third one between."""
        eighth = self.layers // 8
        return layer < eighth or layer >= 7 * self.layers // 8 or (layer - eighth) % 3 == 2

    def _layer(self, sensitive: str) -> Iterator[tuple[str, str, int, int]]:
        usual = self.types[0]
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        yield "attn_norm.weight", VECTOR_TYPE, 1, self.width
        for part, kind, rows in (("q", usual, queries), ("k", usual, keys), ("v", sensitive, keys)):
            yield f"attn_{part}.weight", kind, rows, self.width
            if self.architecture == "qwen2":
                yield f"attn_{part}.bias", VECTOR_TYPE, 1, rows
            if self.architecture == "qwen3" and part != "v":
                yield f"attn_{part}_norm.weight", VECTOR_TYPE, 1, self.head_size
        yield "attn_output.weight", usual, self.width, queries
        yield "ffn_norm.weight", VECTOR_TYPE, 1, self.width
        yield "ffn_gate.weight", usual, self.feed_forward, self.width
        yield "ffn_up.weight", usual, self.feed_forward, self.width
        yield "ffn_down.weight", sensitive, self.width, self.feed_forward


DESIGNS = {
    "Qwen3-4B": Design(
        "qwen3",
        layers=36,
        width=2560,
        feed_forward=9728,
        heads=32,
        kv_heads=8,
        head_size=128,
        vocabulary=151_936,
        tied=True,
    ),
    "Llama-3.1-8B": Design(
        "llama",
        layers=32,
        width=4096,
        feed_forward=14_336,
        heads=32,
        kv_heads=8,
        head_size=128,
        vocabulary=128_256,
        tied=False,
        rope_base=5e5,
        eps=1e-5,
        has_frequency_factors=True,
    ),
}


class RandomTensors(Mapping[str, np.ndarray]):
    """Draws each tensor when it is first asked for. A seed of its own follows from its name."""

    def __init__(self, design: Design) -> None:
        self._shapes = {name: (kind, n, k) for name, kind, n, k in design.tensors()}
        self._drawn: dict[str, np.ndarray] = {}
        self._design = design

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._drawn:
            self._drawn[name] = draw(name, *self._shapes[name])
        return self._drawn[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    def __fingerprint__(self) -> object:
        return draw

    def __reduce__(self) -> tuple[object, ...]:
        """Another process draws the tensors again, which is faster than receiving them."""
        return RandomTensors, (self._design,)


def draw(name: str, kind: str, n: int, k: int) -> np.ndarray:
    rng = np.random.default_rng(list(name.encode()))
    if name == "rope_freqs.weight":
        return np.geomspace(1, LARGEST_FREQUENCY_FACTOR, k, dtype=np.float32)
    if name.endswith(".bias"):
        return rng.uniform(-1, 1, k).astype(np.float32)
    if kind == VECTOR_TYPE:
        gains = rng.uniform(0.5, 1.5, k)
        if name == "output_norm.weight":  # Without the signs, a tied model would repeat its input.
            gains *= rng.choice([-1, 1], k) / math.sqrt(k)
        return gains.astype(np.float32)
    form = FORMATS[kind]
    weights = random_weights(form, rng, n, k)
    halves = weights.view(np.float16).reshape(-1, form.block_bytes // 2)
    factor = np.float32(_wanted_rms(name, k) / _unscaled_rms(form))
    for offset in form.f16_offsets:
        halves[:, offset // 2] = halves[:, offset // 2] * factor
    return weights


def _wanted_rms(name: str, k: int) -> float:
    """With these, activations stay near 1 through every layer."""
    if not name.startswith("blk."):
        return 1
    adds_to_x = name.endswith(("attn_output.weight", "ffn_down.weight"))
    return (RESIDUAL_GAIN if adds_to_x else 1) / math.sqrt(k)


@functools.cache
def _unscaled_rms(form: Format) -> float:
    sample = random_weights(form, np.random.default_rng(0), SAMPLED_SUPER_BLOCKS, SUPER_BLOCK)
    return float(np.sqrt(np.mean(dequantized(form, sample) ** 2)))
