"""Where a model's weights and a token's activations lie in the four arrays that the kernels take.

tiles      The matrices, in the tuned GEMV's layout, one after another.
table      The embedding table once more, in rows, so that one can be looked up.
vectors    The rotary frequencies, in turns per position, and then all gains and biases.
workspace  The activations. It must start as zeros, and each token leaves it fit for the next.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from perfkit.driver.views import View, dense_strides, placeholder
from perfkit.kernels.decode_token import greedy
from perfkit.kernels.decode_token.transformer import EMBEDDING, Transformer
from perfkit.kernels.quant_gemv import tiles
from perfkit.kernels.quant_gemv.formats import (
    SUPER_BLOCK,
    aligned_super_blocks,
    in_slices,
    super_blocks_in,
)
from perfkit.kernels.quantize_q8 import BLOCK
from perfkit.spec.variant import Scratch
from perfkit.threads import thread_map

FREQUENCIES = "frequencies"
# Each part of the workspace starts a line of L2.
LINE_BYTES = 128


class Part(NamedTuple):
    """One array inside an arena."""

    shape: tuple[int, ...]
    dtype: DTypeLike = np.float32

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Arena:
    """Named parts of one array of bytes. Each starts at a multiple of `alignment`."""

    def __init__(self, parts: Mapping[str, Part], alignment: int) -> None:
        self.parts = parts
        sizes = [-(-part.nbytes // alignment) * alignment for part in parts.values()]
        *starts, self.nbytes = itertools.accumulate(sizes, initial=0)
        self.starts = dict(zip(parts, starts, strict=True))

    def view(self, whole: View, name: str) -> View:
        shape, dtype = self.parts[name].shape, np.dtype(self.parts[name].dtype)
        strides = dense_strides(shape, dtype.itemsize)
        address = whole.address + self.starts[name]
        return View(address, shape, strides, dtype, whole.on_host, whole.owner)

    def joined(self, whole: View, names: Sequence[str]) -> View:
        """Neighbouring parts, as one flat array."""
        count = sum(math.prod(self.parts[name].shape) for name in names)
        return self.view(whole, names[0]).flat(0, count)

    def bytes_of(self, whole: np.ndarray, name: str) -> np.ndarray:
        return whole[self.starts[name] :][: self.parts[name].nbytes]


class QuantizedViews(NamedTuple):
    """A vector as `quantize_q8` gives it, padded with zeros to whole super-blocks."""

    codes: View
    scales: View
    sums: View

    def unpadded(self, k: int) -> dict[str, View]:
        counts = {"codes": k, "scales": k // BLOCK, "sums": k // BLOCK}
        return {name: replace(getattr(self, name), shape=(1, n)) for name, n in counts.items()}


class Layout:
    """The arenas of one model."""

    def __init__(self, transformer: Transformer) -> None:
        self.transformer = model = transformer
        self.tiles = Arena(
            {
                name: Part(tiles.packed_shape(model.form(name), *model.shapes[name]), np.uint8)
                for name in model.matrices
            },
            alignment=16,
        )
        vectors = {name: Part((k,)) for name, (n, k) in model.shapes.items() if n == 1}
        self.vectors = Arena({FREQUENCIES: Part((model.heads.size // 2,)), **vectors}, alignment=16)
        row = super_blocks_in(model.width), model.form(EMBEDDING).aligned_bytes
        self.table_shape = model.vocabulary, *row

    def __fingerprint__(self) -> object:
        return self.transformer, Layout

    def __reduce__(self) -> tuple[object, ...]:
        return Layout, (self.transformer,)

    @functools.cached_property
    def workspace(self) -> Arena:
        model = self.transformer
        heads = model.heads
        lengths = {
            "x": model.width,
            "attended": heads.query_count * heads.size,
            "gate": model.feed_forward,
        }
        parts = {name: Part((1, length)) for name, length in lengths.items()}
        for name, length in lengths.items():
            padded = super_blocks_in(length) * SUPER_BLOCK
            parts[f"{name} codes"] = Part((1, padded), np.int8)
            parts[f"{name} scales"] = parts[f"{name} sums"] = Part((1, padded // BLOCK))
        parts["normed"] = parts["update"] = parts["x"]
        parts["up"] = parts["gate"]
        parts["projections"] = Part((1, (heads.query_count + 2 * heads.kv_count) * heads.size))
        parts["squares"] = Part((model.width // BLOCK,))
        parts["exchange"] = Part((heads.exchange_words,), np.int32)
        parts["candidates"] = Part((greedy.candidate_floats(model.vocabulary),))
        parts["counter"] = Part((1,), np.int32)
        return Arena(parts, LINE_BYTES)

    def placeholders(self) -> dict[str, View]:
        arenas = {"tiles": self.tiles, "vectors": self.vectors, "workspace": self.workspace}
        flat = {name: placeholder(arena.nbytes, dtype=np.uint8) for name, arena in arenas.items()}
        return {**flat, "table": placeholder(*self.table_shape, dtype=np.uint8)}

    @property
    def nbytes(self) -> int:
        return sum(view.size for view in self.placeholders().values())

    def prepare(self) -> dict[str, np.ndarray | Scratch]:
        return {**self._weights, "workspace": Scratch(self.workspace.nbytes, np.uint8)}

    @functools.cached_property
    def _weights(self) -> dict[str, np.ndarray]:
        model = self.transformer
        embedding, *matrices = thread_map(model.model.data, [EMBEDDING, *model.matrices])
        packed = np.empty(self.tiles.nbytes, np.uint8)
        for name, matrix in zip(model.matrices, matrices, strict=True):
            pack = functools.partial(tiles.pack, model.form(name))
            self.tiles.bytes_of(packed, name)[:] = in_slices(pack, matrix).reshape(-1)
        vectors = np.zeros(self.vectors.nbytes, np.uint8)
        for name in self.vectors.parts:
            values = model.frequencies / math.tau if name == FREQUENCIES else model.vector(name)
            self.vectors.bytes_of(vectors, name).view(np.float32)[:] = values
        align = functools.partial(aligned_super_blocks, model.form(EMBEDDING))
        return {"tiles": packed, "table": in_slices(align, embedding), "vectors": vectors}
