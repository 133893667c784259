"""The launches of one token, in the order in which they run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from perfkit.driver.views import View
from perfkit.kernels import binary, glu, quantize_q8, rms_norm
from perfkit.kernels.decode_token import fused, greedy
from perfkit.kernels.decode_token.attention import Attention, layer_attention
from perfkit.kernels.decode_token.cluster_product import Product
from perfkit.kernels.decode_token.layout import FREQUENCIES, Layout, QuantizedViews
from perfkit.kernels.decode_token.transformer import (
    BIASES,
    EMBEDDING,
    GATE_AND_UP,
    HEAD_NORMS,
    OUTPUT_NORM,
    PROJECTIONS,
    in_layer,
)
from perfkit.kernels.quant_gemv import tensor
from perfkit.kernels.quant_gemv.formats import super_blocks_in
from perfkit.lang import Launch


@dataclass(frozen=True)
class Arrays:
    """A token's arrays. `layout` describes the first four, and the problem the others."""

    tiles: View
    table: View
    vectors: View
    workspace: View
    token: View
    position: View
    keys: View
    values: View
    new_keys: View
    new_values: View
    logits: View
    next_token: View


def _of_layer(array: View, layer: int) -> View:
    return array.flat(layer * array.size // array.shape[0], array.size // array.shape[0])


class Plan:
    """What the two kinds of plan share: the embedding, attention and the greedy token."""

    fuses = False

    def __init__(self, layout: Layout, arrays: Arrays, pdl: bool = False) -> None:
        self.layout = layout
        self.model = layout.transformer
        self.arrays = arrays
        self.pdl = pdl
        work = layout.workspace
        self.work = {name: work.view(arrays.workspace, name) for name in work.parts}

    def matrix(self, name: str) -> View:
        return self.layout.tiles.view(self.arrays.tiles, name)

    def vector(self, *names: str) -> View:
        return self.layout.vectors.joined(self.arrays.vectors, names)

    def activations(self, name: str) -> QuantizedViews:
        return QuantizedViews(*(self.work[f"{name} {part}"] for part in QuantizedViews._fields))

    def norm_before(self, layer: int) -> View:
        """The gains of a layer's first norm. After the last layer comes the output's."""
        is_past_end = layer == self.model.layers
        return self.vector(OUTPUT_NORM if is_past_end else f"blk.{layer}.attn_norm.weight")

    def norm_outputs(self, gains: View) -> tuple[View, ...]:
        return self.work["x"], gains, self.work["squares"], *self.activations("x")

    def embedding(self) -> Launch:
        model, arrays = self.model, self.arrays
        kernel = fused.embedding(model.form(EMBEDDING), model.width, begins_norm=self.fuses)
        arguments = arrays.table, arrays.token, *self.norm_outputs(self.norm_before(0))
        return kernel.over(super_blocks_in(model.width), *arguments, model.vocabulary)

    def attention(self, layer: int) -> Launch:
        model, arrays, heads = self.model, self.arrays, self.model.heads
        flags = model.rotates_neighbours, model.has_biases, model.has_head_norms
        kernel = layer_attention(Attention(heads, *flags, quantizes=self.fuses, pdl=self.pdl))
        frequencies = self.vector(FREQUENCIES)
        # The kernel never reads the biases or the gains of a model that has none.
        biases = self.vector(*in_layer(layer, *BIASES)) if model.has_biases else frequencies
        gains = self.vector(*in_layer(layer, *HEAD_NORMS)) if model.has_head_norms else frequencies
        caches = arrays.keys, arrays.values, arrays.new_keys, arrays.new_values
        capacity = arrays.keys.shape[2]
        splits = heads.splits(capacity)
        return kernel.over(
            splits * heads.blocks_per_split,
            *(self.work["projections"], biases, gains, frequencies, arrays.position),
            *(_of_layer(cache, layer) for cache in caches),
            *(self.work["exchange"], self.work["attended"], *self.activations("attended")),
            *(
                capacity,
                splits,
                arrays.new_keys.strides[1],
                arrays.new_keys.shape[2] > 1,
                model.eps,
            ),
        )

    def greedy(self) -> Launch:
        workspace = self.work["candidates"], self.work["counter"]
        return greedy.launch(self.arrays.logits, *workspace, self.arrays.next_token, self.pdl)


class Separate(Plan):
    """Each step is a launch of the library's tuned kernel for it."""

    def launches(self) -> Iterator[Launch]:
        work = self.work
        yield self.embedding()
        for layer in range(self.model.layers):
            yield from self._normed(self.norm_before(layer))
            start = 0
            for name in in_layer(layer, *PROJECTIONS):
                rows = self.model.shapes[name][0]
                yield self._product(name, "x", work["projections"].flat(start, rows))
                start += rows
            yield self.attention(layer)
            yield from self._residual(f"blk.{layer}.attn_output.weight", "attended")
            yield from self._normed(self.vector(f"blk.{layer}.ffn_norm.weight"))
            for name, out in zip(in_layer(layer, *GATE_AND_UP), ("gate", "up"), strict=True):
                yield self._product(name, "x", work[out])
            yield glu.plan(work["gate"], work["up"], work["gate"], "silu", pdl=False)
            yield from self._residual(f"blk.{layer}.ffn_down.weight", "gate")
        yield from self._normed(self.norm_before(self.model.layers))
        yield self._product(self.model.output, "x", self.arrays.logits)
        yield self.greedy()

    def _quantized(self, source: View, name: str) -> Launch:
        return quantize_q8.plan(source, **self.activations(name).unpadded(source.size), width=4)

    def _normed(self, gains: View) -> Iterator[Launch]:
        x, normed = self.work["x"], self.work["normed"]
        yield from rms_norm.fitted(x, gains, normed, self.model.eps, pdl=False)
        yield self._quantized(normed, "x")

    def _product(self, name: str, source: str, out: View) -> Launch:
        n, k = self.model.shapes[name]
        form = self.model.form(name)
        schedule = tensor.choose(form, n, k, m=1, pdl=False)
        kernel = tensor.quant_gemv_tensor_cores(form, 1, schedule, pdl=False)
        arguments = self.matrix(name), *self.activations(source), out, n, k, 0
        return kernel.over(schedule.group.grid(n), *arguments)

    def _residual(self, name: str, source: str) -> Iterator[Launch]:
        x, update = self.work["x"], self.work["update"]
        yield self._quantized(self.work[source], source)
        yield self._product(name, source, update)
        yield binary.plan(x, update, x, "add", pdl=False)


class Fused(Plan):
    """A layer is four products and attention."""

    fuses = True

    def __init__(self, layout: Layout, arrays: Arrays, pdl: bool, staged: bool) -> None:
        super().__init__(layout, arrays, pdl)
        self.staged = staged

    def launches(self, attends: bool = True) -> Iterator[Launch]:
        yield self.embedding()
        for layer in range(self.model.layers):
            yield self._projection(in_layer(layer, *PROJECTIONS), self.work["projections"])
            if attends:
                yield self.attention(layer)
            gains = self.vector(f"blk.{layer}.ffn_norm.weight")
            yield self._residual(f"blk.{layer}.attn_output.weight", "attended", gains)
            yield self._gate_and_up(in_layer(layer, *GATE_AND_UP))
            yield self._residual(
                f"blk.{layer}.ffn_down.weight", "gate", self.norm_before(layer + 1)
            )
        yield self._projection([self.model.output], self.arrays.logits)
        yield self.greedy()

    def _product(self, names: Sequence[str], paired: bool = False) -> Product:
        forms = tuple(map(self.model.form, names))
        rows = tuple(self.model.shapes[name][0] for name in names)
        k_tiles = super_blocks_in(self.model.shapes[names[0]][1])
        return Product(forms, rows, k_tiles, paired, self.pdl, self.staged)

    def _projection(self, names: Sequence[str], out: View) -> Launch:
        product = self._product(names)
        matrices = ([*map(self.matrix, names)] * 3)[:3]
        arguments = *matrices, *self.activations("x"), self.work["squares"], out, self.model.eps
        return fused.projection(product, self.model.width).over(product.grid, *arguments)

    def _gate_and_up(self, names: Sequence[str]) -> Launch:
        product = self._product(names, paired=True)
        inputs = *map(self.matrix, names), *self.activations("x"), self.work["squares"]
        arguments = *inputs, *self.activations("gate"), self.model.eps
        return fused.gate_and_up(product, self.model.width).over(product.grid, *arguments)

    def _residual(self, name: str, source: str, gains: View) -> Launch:
        product = self._product([name])
        arguments = self.matrix(name), *self.activations(source), *self.norm_outputs(gains)
        return fused.residual(product).over(product.grid, *arguments)
