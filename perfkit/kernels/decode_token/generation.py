"""Runs many tokens from an empty context, with the host waiting for each."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from perfkit import driver
from perfkit.driver import Graph, View
from perfkit.errors import UsageError
from perfkit.kernels.decode_token.attention import CACHE_TYPE
from perfkit.kernels.decode_token.launchers import cache_shape
from perfkit.kernels.decode_token.reference import ForwardPass, Result
from perfkit.kernels.decode_token.transformer import Transformer
from perfkit.kernels.parts import operands
from perfkit.lang.cache import compile_kernels
from perfkit.spec.variant import Scratch, Variant

# As in llama-bench, the rate is the mean of five runs that follow an untimed one.
RUNS = 5
# The host's three integers lie in this order, in pinned memory and on the card.
CONTROLS = "token", "position", "next_token"


class Decoder:
    """Holds a variant's weights and a KV cache on the card, and one graph for every position."""

    def __init__(self, model: Transformer, variant: Variant, capacity: int) -> None:
        assert variant.prepare and variant.kernels
        operands.counts(tokens=capacity)
        compile_kernels(list(variant.kernels(context=capacity)), driver.arch())
        self._vocabulary, self._capacity = model.vocabulary, capacity
        self._stream = driver.new_stream()
        self._pinned = driver.allocate_pinned(4 * len(CONTROLS))
        self._controls = driver.host_bytes(self._pinned.address, self._pinned.nbytes).view(np.int32)
        self._controls[:] = 0
        self.arrays = {name: self._uploaded(value) for name, value in variant.prepare().items()}
        self.arrays["logits"] = self._uploaded(Scratch(model.vocabulary))
        for name in ("keys", "values"):
            cache = self._uploaded(Scratch(cache_shape(model, capacity), CACHE_TYPE))
            self.arrays[name] = self.arrays[f"new_{name}"] = cache
        controls = self._uploaded(self._controls)
        self.arrays |= {name: controls.flat(at, 1) for at, name in enumerate(CONTROLS)}
        launches: Any = variant.fn
        token = launches.bind(**self.arrays, stream=self._stream)

        def work() -> None:
            driver.queue_copy(controls.address, self._pinned.address, 8, self._stream)
            token()
            driver.queue_copy(self._pinned.address + 8, controls.address + 8, 4, self._stream)

        self._graph = Graph(work, self._stream, contextlib.nullcontext(), relaxed=False)

    def _uploaded(self, value: np.ndarray | Scratch) -> View:
        array = np.zeros(value.shape, value.dtype) if isinstance(value, Scratch) else value
        memory = driver.allocate(array.nbytes)
        driver.write(memory.address, array, self._stream)
        return View(memory.address, array.shape, array.strides, array.dtype, owner=memory)

    def step(self, token: int, position: int) -> int:
        """Appends the token to the cache, and returns the greedy next one."""
        if not (0 <= token < self._vocabulary and 0 <= position < self._capacity):
            limits = f"{self._vocabulary:,} tokens and {self._capacity:,} positions"
            raise UsageError(f"There is no token {token} at position {position}, of {limits}.")
        self._controls[:2] = token, position
        self._graph()
        driver.wait_for(self._stream)
        return int(self._controls[2])

    def read(self, name: str) -> np.ndarray:
        """Copies `logits`, `keys` or `values` to the host."""
        view = self.arrays[name]
        return driver.read(*view.extent, self._stream).view(view.dtype).reshape(view.shape)

    def close(self) -> None:
        self._graph.close()
        self.arrays.clear()


def tokens_per_s(model: Transformer, variant: Variant, count: int = 128) -> float:
    """Generates `count` greedy tokens, by the host's clock."""
    rates = []
    with contextlib.closing(Decoder(model, variant, capacity=count)) as decoder:
        for _ in range(1 + RUNS):
            token = 0
            start = time.perf_counter()
            for position in range(count):
                token = decoder.step(token, position)
            rates.append(count / (time.perf_counter() - start))
    return float(np.mean(rates[1:]))


def agreement(model: Transformer, variant: Variant, tokens: Sequence[int]) -> dict[str, float]:
    """Feeds the same tokens to a variant and to the reference, each with a cache of its own.

    `same_tokens` counts the positions at which their greedy tokens agree. `logits`, `keys` and
    `values` are the RMS errors of the worst position, as shares of the true RMS there.
    """
    greedy, logits = [], []
    with contextlib.closing(Decoder(model, variant, capacity=len(tokens))) as decoder:
        for position, token in enumerate(tokens):
            greedy.append(decoder.step(token, position))
            logits.append(decoder.read("logits"))
        found = Result(np.stack(logits), decoder.read("keys"), decoder.read("values"))
    true = ForwardPass(model)(np.array(tokens))
    same = int(np.sum(true.logits.argmax(axis=1) == greedy))
    errors = map(_worst_error, found, true)
    return {"same_tokens": same, **dict(zip(Result._fields, errors, strict=True))}


def _worst_error(found: np.ndarray, true: np.ndarray) -> float:
    """The positions lie along the last axis but one."""
    others = tuple(axis for axis in range(true.ndim) if axis != true.ndim - 2)
    return float(np.sqrt(((found - true) ** 2).sum(others) / (true**2).sum(others)).max())
