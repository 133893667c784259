"""A model's variants, each of which checks a token's arrays and plans its launches."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import require
from perfkit.kernels.decode_token.attention import CACHE_TYPE
from perfkit.kernels.decode_token.layout import Layout
from perfkit.kernels.decode_token.plans import Arrays, Fused, Separate
from perfkit.kernels.decode_token.transformer import Transformer
from perfkit.kernels.parts import operands, traffic
from perfkit.kernels.parts.variants import planned_variant
from perfkit.lang import Array, Launch, Stream, launcher
from perfkit.spec.variant import Variant


def cache_shape(model: Transformer, entries: int) -> tuple[int, int, int, int]:
    return model.layers, model.heads.kv_count, entries, model.heads.size


def separate(layout: Layout, arrays: Arrays) -> Iterable[Launch]:
    """Every norm, quantising step, product, gate and residual is a launch of a tuned kernel."""
    return Separate(layout, arrays).launches()


def fused(layout: Layout, arrays: Arrays) -> Iterable[Launch]:
    """The products' epilogues do the small steps, and products of one input share a launch. That
    leaves five launches a layer."""
    return Fused(layout, arrays, pdl=False, staged=False).launches()


def fused_pdl(layout: Layout, arrays: Arrays) -> Iterable[Launch]:
    """With PDL, a launch loads its first weights into registers while the previous one ends."""
    return Fused(layout, arrays, pdl=True, staged=False).launches()


def staged_pdl(layout: Layout, arrays: Arrays) -> Iterable[Launch]:
    """TMA stages the weights in shared memory, so DRAM works several launches ahead, and goes on
    during attention."""
    return Fused(layout, arrays, pdl=True, staged=True).launches()


def products_only(layout: Layout, arrays: Arrays) -> Iterable[Launch]:
    """The staged products, without attention."""
    return Fused(layout, arrays, pdl=True, staged=True).launches(attends=False)


def read_weights(layout: Layout, arrays: Arrays) -> Iterable[Launch]:
    """One launch reads as many bytes as the file's matrices have, and does nothing with them."""
    return [traffic.flat_read(arrays.tiles.flat(0, layout.transformer.weight_bytes), arrays.logits)]


def example_arguments(layout: Layout, context: int) -> dict[str, View]:
    model = layout.transformer
    cache = placeholder(*cache_shape(model, context), dtype=CACHE_TYPE)
    entry = placeholder(*cache_shape(model, 1), dtype=CACHE_TYPE)
    return {
        **layout.placeholders(),
        **dict.fromkeys(["token", "position", "next_token"], placeholder(1, dtype=np.int32)),
        **dict.fromkeys(["keys", "values"], cache),
        **dict.fromkeys(["new_keys", "new_values"], entry),
        "logits": placeholder(model.vocabulary),
    }


def _check(layout: Layout, arrays: Arrays) -> None:
    shape = arrays.keys.shape
    is_cache = len(shape) == 4 and shape[2] > 0
    require(is_cache, "keys must have the shape (layers, kv_heads, capacity, head_size).")
    expected = example_arguments(layout, context=shape[2])
    if arrays.new_keys.shape == shape:
        expected["new_keys"] = expected["new_values"] = expected["keys"]
    for name, example in expected.items():
        view = getattr(arrays, name)
        operands.dense(example.shape, example.dtype, **{name: view})
        if view.size > 1:
            operands.aligned(**{name: view})


def variant(layout: Layout, plan: Callable[..., Iterable[Launch]], **settings: Any) -> Variant:
    """Makes a variant with the name and the docstring of `plan`. `settings` go to `Variant`."""

    @launcher
    def launch(
        tiles: Array,
        table: Array,
        vectors: Array,
        workspace: Array,
        token: Array,
        position: Array,
        keys: Array,
        values: Array,
        new_keys: Array,
        new_values: Array,
        logits: Array,
        next_token: Array,
        stream: Stream = None,
    ) -> list[Launch]:
        inputs = tiles, table, vectors, workspace, token, position, keys, values
        arrays = Arrays(*inputs, new_keys, new_values, logits, next_token)
        _check(layout, arrays)
        return list(plan(layout, arrays))

    def examples(context: int) -> dict[str, View]:
        return example_arguments(layout, context)

    named = {"name": plan.__name__, "about": plan.__doc__}
    return planned_variant(launch, examples, prepare=layout.prepare, **named, **settings)


def variants(model: Transformer) -> list[Variant]:
    layout = Layout(model)
    probe = {"role": "probe", "bytes": lambda: model.weight_bytes}
    return [
        variant(layout, separate),
        variant(layout, fused),
        variant(layout, fused_pdl, pdl=True),
        variant(layout, staged_pdl, pdl=True),
        variant(layout, products_only, pdl=True, **probe),
        variant(layout, read_weights, **probe),
    ]
