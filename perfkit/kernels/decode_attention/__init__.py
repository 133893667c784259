"""Attention for one query token, over a 16-bit KV cache, with grouped query heads.

out[h] = softmax(keys[h // group] @ query[h] / sqrt(head_size)) @ values[h // group]

Only the cache's first length[0] entries count. The kernels read that on the device, so that one
graph serves every position.

    plain  A block takes each query head, and a warp one key at a time.
    tuned  A block takes a group of heads and a part of the context, on the tensor cores.

`split` is the tuned kernel's body, and `tile` its products. `combine` merges the results of a
block's warps, and `exchange` those of the blocks.
"""

import functools
import math

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UsageError, require
from perfkit.kernels.decode_attention import split, tile
from perfkit.kernels.decode_attention.plain import block_per_head
from perfkit.kernels.decode_attention.split import ELEMENT_BYTES, HEAD_SIZES, Heads
from perfkit.kernels.parts import operands
from perfkit.kernels.parts.variants import planned_variant
from perfkit.lang import (
    Array,
    Bytes,
    DeviceFunction,
    Kernel,
    Launch,
    LocalArray,
    Pointer,
    Stream,
    Words,
    cuda,
    device_function,
    i32,
    launcher,
    ptx,
    specialized,
)
from perfkit.spec.problem import Problem
from perfkit.spec.tolerance import Tolerance
from perfkit.spec.variant import Scratch

__all__ = ["plain", "problem", "tuned", "variants", "workspace"]

TYPES = ("bfloat16", "float16")
# A drawn cache has this many entries past the context. They are NaN, so that reading one shows.
SPARE_ENTRIES = 16
MAX_CAPACITY = 1 << 30


def checked_heads(count: int, kv_count: int, size: int) -> Heads:
    operands.counts(heads=count, kv_heads=kv_count)
    require(count % kv_count == 0, f"{count} heads cannot share {kv_count} key-value heads.")
    require(size in HEAD_SIZES, f"A head must have 64 or 128 dimensions, not {size!r}.")
    return Heads(count, kv_count, size)


def inputs(
    rng: np.random.Generator,
    context: int,
    heads: int = 32,
    kv_heads: int = 8,
    head_size: int = 128,
    dtype: str = "bfloat16",
) -> dict[str, np.ndarray]:
    operands.counts(context=context)
    operands.choice("dtype", dtype, TYPES)
    checked_heads(heads, kv_heads, head_size)
    cache = operands.normal(rng, (2, kv_heads, context + SPARE_ENTRIES, head_size), dtype)
    cache[:, :, context:] = np.nan
    query = operands.normal(rng, (heads, head_size), dtype)
    return {
        "query": query,
        "keys": cache[0],
        "values": cache[1],
        "length": np.array([context], np.int32),
    }


def reference(
    query: np.ndarray, keys: np.ndarray, values: np.ndarray, length: np.ndarray
) -> np.ndarray:
    kv_heads, _, head_size = keys.shape
    groups = query.reshape(kv_heads, -1, head_size)
    scores = groups @ keys[:, : length[0]].mT / math.sqrt(head_size)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return (weights @ values[:, : length[0]]).reshape(query.shape)


def traffic(query: np.ndarray, context: int, kv_heads: int, head_size: int) -> int:
    return 2 * query.nbytes + 2 * kv_heads * context * head_size * ELEMENT_BYTES


problem = Problem(
    "decode_attention",
    inputs,
    reference,
    flops=lambda context, heads, head_size: 4 * heads * context * head_size,
    bytes=traffic,
    # The softmax's weights are rounded to 16 bits for the tensor cores, and so is the result.
    tolerance=Tolerance(rtol=2**-7, rms=2**-6),
    edge_cases={
        "large scores": lambda query: {"query": 64 * query},
        "shorter": lambda length: {"length": length // 3 + 1},
    },
)


@functools.cache
def query_loader(heads: Heads) -> DeviceFunction:
    vectors = heads.size // 32
    per_block, row_bytes = heads.per_block, ELEMENT_BYTES * heads.size
    key_place = tile.tile_functions(heads.size, TYPES[0]).key_place
    first_head = split.first_head_of_block(heads)
    load_vector = ptx.ld_words(16, "global", 0)

    @device_function
    def load(query: LocalArray, arrays: tuple[Pointer, Pointer]) -> None:
        for j in range(vectors):
            head, byte = key_place(j, ptx.thread() & 31)
            at = (first_head() + head) * row_bytes + byte
            vector = load_vector(arrays[0], at, head < per_block)
            query[4 * j], query[4 * j + 1], query[4 * j + 2], query[4 * j + 3] = vector

    return load


@specialized
def split_context(heads: Heads, dtype: str) -> Kernel:
    pack = ptx.pack_pair(dtype)

    @device_function
    def store(
        values: LocalArray, first: int, inside: bool, arrays: tuple[Pointer, Pointer]
    ) -> None:
        if inside:
            for i in range(2):
                arrays[1][(first >> 1) + i] = pack(values[2 * i], values[2 * i + 1])

    attend = split.attention(heads, dtype, query_loader(heads), store)
    first_head = split.first_head_of_block(heads)
    group, row_bytes = heads.group, ELEMENT_BYTES * heads.size
    blocks_per_split, query_bytes = heads.blocks_per_split, heads.per_block * row_bytes

    def kernel(
        query: Bytes,
        keys: Bytes,
        values: Bytes,
        length: Words,
        exchange: Words,
        out: Words,
        capacity: int,
        splits: int,
    ) -> None:
        # The block's first chunk and its queries come from DRAM while the length does.
        if ptx.thread() == 0:
            first_key = ptx.block() // blocks_per_split * split.CHUNK
            first = (first_head() // group * capacity + first_key) * row_bytes
            nbytes = min(capacity - first_key, split.CHUNK) * row_bytes
            ptx.cp_async_bulk_prefetch(keys, first, nbytes)
            ptx.cp_async_bulk_prefetch(values, first, nbytes)
            ptx.cp_async_bulk_prefetch(query, first_head() * row_bytes, query_bytes)
        cuda.syncthreads()  # Without this, ptxas waits for the length before it prefetches.
        count = i32(max(min(ptx.ld_b32(length, 0, True), i32(capacity)), i32(1)))
        attend((keys, values), exchange, capacity, splits, count, (query, out))

    return Kernel(kernel, split.THREADS, min_arch=80, shared_bytes=heads.shared_bytes)


def checked(query: View, keys: View, values: View, length: View, out: View) -> tuple[Heads, int]:
    """Returns the heads, and the capacity of the cache."""
    if len(query.shape) != 2 or len(keys.shape) != 3:
        shapes = "(heads, head_size), and keys and values (kv_heads, capacity, head_size)"
        raise UsageError(f"query must have the shape {shapes}.")
    operands.choice("type of query,", query.dtype.name, TYPES)
    heads = checked_heads(query.shape[0], keys.shape[0], query.shape[1])
    capacity = keys.shape[1]
    require(0 < capacity <= MAX_CAPACITY, f"The cache must hold 1 to 2^30 keys, not {capacity}.")
    operands.dense(query.shape, query.dtype, query=query, out=out)
    operands.dense((heads.kv_count, capacity, heads.size), query.dtype, keys=keys, values=values)
    operands.dense((1,), np.int32, length=length)
    operands.aligned(query=query, keys=keys, values=values, out=out)
    return heads, capacity


@launcher
def plain(
    query: Array, keys: Array, values: Array, length: Array, out: Array, stream: Stream = None
) -> Launch:
    """A block takes each query head, so a group's heads all read the cache, on few of the SMs."""
    heads, capacity = checked(query, keys, values, length, out)
    kernel = block_per_head(heads, query.dtype.name)
    return kernel.over(heads.query_count, query, keys, values, length, out, capacity)


@launcher
def tuned(
    query: Array,
    keys: Array,
    values: Array,
    length: Array,
    exchange: Array,
    out: Array,
    stream: Stream = None,
) -> Launch:
    """Reads the cache once for each group of heads, and splits the context across all the SMs."""
    heads, capacity = checked(query, keys, values, length, out)
    operands.dense((heads.exchange_words,), np.int32, exchange=exchange)
    operands.aligned(exchange=exchange)
    splits = heads.splits(capacity)
    arguments = query, keys, values, length, exchange, out, capacity, splits
    return split_context(heads, query.dtype.name).over(splits * heads.blocks_per_split, *arguments)


def workspace(heads: int, kv_heads: int, head_size: int) -> dict[str, Scratch]:
    """`exchange` must start as zeros, and each launch leaves it fit for the next."""
    return {"exchange": Scratch(checked_heads(heads, kv_heads, head_size).exchange_words, np.int32)}


def example_arguments(
    context: int, heads: int = 32, kv_heads: int = 8, head_size: int = 128, dtype: str = "bfloat16"
) -> dict[str, View]:
    words = checked_heads(heads, kv_heads, head_size).exchange_words
    cache = placeholder(kv_heads, context + SPARE_ENTRIES, head_size, dtype=dtype)
    return {
        **dict.fromkeys(["query", "out"], placeholder(heads, head_size, dtype=dtype)),
        **dict.fromkeys(["keys", "values"], cache),
        "length": placeholder(1, dtype=np.int32),
        "exchange": placeholder(words, dtype=np.int32),
    }


variants = [
    planned_variant(plain, example_arguments),
    planned_variant(tuned, example_arguments, prepare=workspace),
]
