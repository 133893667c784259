"""A plain forward pass in NumPy, on weights that the gguf package dequantises."""

import math
from typing import NamedTuple

import numpy as np

from perfkit.kernels import rms_norm, unary
from perfkit.kernels.decode_token.transformer import EMBEDDING, OUTPUT_NORM, Transformer
from perfkit.kernels.quant_gemv.formats import dequantized


class Result(NamedTuple):
    """`logits` is [token, logit]. The cache's new entries are [layer, head, token, dimension]."""

    logits: np.ndarray
    keys: np.ndarray
    values: np.ndarray


def _appended(cache: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.concat([np.broadcast_to(cache, (*new.shape[:-3], *cache.shape)), new], axis=-2)


class ForwardPass:
    """Calling it runs tokens through the model, after the entries of a KV cache.

    `tokens` may hold several sequences, which share the cache. Their axis then precedes the tokens'
    axis in the logits, and the heads' axis in the entries. The products are in float32, and all
    else is in float64.
    """

    def __init__(self, transformer: Transformer) -> None:
        self.transformer = transformer

    def __call__(
        self, tokens: np.ndarray, keys: np.ndarray | None = None, values: np.ndarray | None = None
    ) -> Result:
        model = self.transformer
        if keys is None or values is None:
            keys = values = np.empty((model.layers, model.heads.kv_count, 0, model.heads.size))
        rows = dequantized(model.form(EMBEDDING), model.model.data(EMBEDDING)[tokens.ravel()])
        x = rows.reshape(*tokens.shape, -1).astype(float)
        entries = []
        for layer in range(model.layers):
            x, *entry = self.layer(f"blk.{layer}.", x, keys[layer], values[layer])
            entries.append(entry)
        logits = self.product(model.output, self.norm(OUTPUT_NORM, x))
        return Result(logits, *np.stack(entries, axis=1))

    def layer(
        self, prefix: str, x: np.ndarray, keys: np.ndarray, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the new x, keys and values."""
        normed = self.norm(f"{prefix}attn_norm.weight", x)
        q, k, v = (self.projection(f"{prefix}attn_{part}", normed) for part in "qkv")
        positions = keys.shape[-2] + np.arange(x.shape[-2])
        q, k = self.rotated(q, positions), self.rotated(k, positions)
        attended = self.attention(q, _appended(keys, k), _appended(values, v))
        x = self.residual(x, self.product(f"{prefix}attn_output.weight", attended))
        normed = self.norm(f"{prefix}ffn_norm.weight", x)
        gate = unary.REFERENCES["silu"](self.product(f"{prefix}ffn_gate.weight", normed))
        hidden = gate * self.product(f"{prefix}ffn_up.weight", normed)
        return self.residual(x, self.product(f"{prefix}ffn_down.weight", hidden)), k, v

    def product(self, name: str, x: np.ndarray) -> np.ndarray:
        narrow = x.reshape(-1, x.shape[-1]).astype(np.float32)
        return self.transformer.times(name, narrow).reshape(*x.shape[:-1], -1).astype(float)

    def norm(self, name: str, x: np.ndarray) -> np.ndarray:
        return rms_norm.reference(x, self.transformer.vector(name), self.transformer.eps)

    def residual(self, x: np.ndarray, update: np.ndarray) -> np.ndarray:
        return x + update

    def projection(self, stem: str, x: np.ndarray) -> np.ndarray:
        """Returns the queries, keys or values as [head, token, dimension]."""
        model = self.transformer
        projected = self.product(f"{stem}.weight", x)
        if f"{stem}.bias" in model.shapes:
            projected += model.vector(f"{stem}.bias")
        heads = projected.reshape(*x.shape[:-1], -1, model.heads.size).swapaxes(-3, -2)
        has_norm = f"{stem}_norm.weight" in model.shapes
        return self.norm(f"{stem}_norm.weight", heads) if has_norm else heads

    def rotated(self, heads: np.ndarray, positions: np.ndarray) -> np.ndarray:
        half = heads.shape[-1] // 2
        dimensions = np.arange(2 * half)
        if self.transformer.rotates_neighbours:
            first, second = dimensions[::2], dimensions[1::2]
        else:
            first, second = dimensions[:half], dimensions[half:]
        turns = np.exp(1j * np.outer(positions, self.transformer.frequencies))
        pairs = (heads[..., first] + 1j * heads[..., second]) * turns
        out = np.empty_like(heads)
        out[..., first], out[..., second] = pairs.real, pairs.imag
        return out

    def attention(self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The queries belong to the last of the keys. It returns a row for each token."""
        *sequences, kv_heads, length, size = keys.shape
        tokens = queries.shape[-2]
        groups = queries.reshape(*sequences, kv_heads, -1, size)
        scores = (groups @ keys.mT / math.sqrt(size)).reshape(*queries.shape[:-1], length)
        scores[..., ~np.tri(tokens, length, length - tokens, dtype=bool)] = -np.inf
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
        attended = (weights.reshape(*groups.shape[:-1], length) @ values).reshape(queries.shape)
        return attended.swapaxes(-3, -2).reshape(*sequences, tokens, -1)
