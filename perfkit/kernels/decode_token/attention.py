"""A layer's attention in one launch: `decode_attention`'s tuned kernel, with a prologue.

The prologue adds the biases to q, k and v, applies the heads' norms and the rotary embedding, and
stores the cache's new entry. The kernel takes that entry from shared memory, so it can ask for the
older ones before the previous launch has ended.
"""

import math
from typing import Any, NamedTuple

from perfkit.kernels import quantize_q8
from perfkit.kernels.decode_attention import split, tile
from perfkit.kernels.decode_attention.combine import LOG_SUM
from perfkit.kernels.decode_attention.split import ELEMENT_BYTES, WARPS, Heads
from perfkit.kernels.parts.across_blocks import shared_address
from perfkit.kernels.parts.fast_math import LOG2_E
from perfkit.kernels.parts.typed import L2_LINE_FLOATS
from perfkit.lang import (
    Bytes,
    DeviceFunction,
    Floats,
    Kernel,
    LocalArray,
    Pointer,
    Words,
    cuda,
    device_function,
    f32,
    i32,
    ptx,
    reductions,
    specialized,
    u8,
)
from perfkit.lang.vectors import vector_access

CACHE_TYPE = "float16"


class Attention(NamedTuple):
    """`quantizes` says that the result is stored as codes, and not as floats."""

    heads: Heads
    rotates_neighbours: bool
    has_biases: bool
    has_head_norms: bool
    quantizes: bool
    pdl: bool

    def __str__(self) -> str:
        flags = [name.replace("_", " ") for name in self._fields[1:] if getattr(self, name)]
        return ", ".join([str(self.heads), *flags])


def _prologue(config: Attention) -> DeviceFunction:
    """The function puts a block's queries, and then its key and its value, into shared memory.

    A warp takes one of those vectors at a time, and a lane one or two pairs of its dimensions.
    """
    heads, rotates_neighbours, has_biases, has_head_norms, _, pdl = config
    count, kv_count, size = heads
    per_block, group, blocks_per_split = heads.per_block, heads.group, heads.blocks_per_split
    pairs, floats = size // 64, size // 32
    row_bytes, offset = ELEMENT_BYTES * size, heads.shared_bytes
    key_vector, value_vector = per_block, per_block + 1
    first_head = split.first_head_of_block(heads)
    warp_sum = reductions.warp_reduce("sum", 32, radix_4=True)
    pack = ptx.pack_pair(CACHE_TYPE)
    store_shared = ptx.st_element(ELEMENT_BYTES, "shared")
    store_global = ptx.st_element(ELEMENT_BYTES, "global")

    @device_function
    def dimension(i: int) -> int:
        pair = 32 * (i >> 1) + (ptx.thread() & 31)
        return 2 * pair + (i & 1) if rotates_neighbours else pair + (i & 1) * (size // 2)

    @device_function
    def source_of(vector: int) -> int:
        """Where the vector starts among q, k and v."""
        if vector < key_vector:
            return (first_head() + vector) * size
        return (count + (vector - key_vector) * kv_count + first_head() // group) * size

    @device_function
    def prepare(sources: Any, new_entry: Any, position: int, eps: float) -> None:
        projections, biases, gains, frequencies = sources
        new_keys, new_values, head_pitch, new_row = new_entry
        shared = cuda.shared.array(0, u8, alignment=16)
        cos_sin = cuda.local.array(floats, f32)
        values = cuda.local.array(floats, f32)
        own_gains = cuda.local.array(floats, f32)
        warp = ptx.thread() >> 5
        if has_head_norms and ptx.thread() < 2 * size // L2_LINE_FLOATS:
            ptx.prefetch_l2(gains, L2_LINE_FLOATS * ptx.thread())
        for j in range(pairs):
            frequency = frequencies[32 * j + (ptx.thread() & 31)]
            whole_turns = f32(ptx.cvt_rni_s32(f32(position) * frequency))
            angle = f32(math.tau) * ptx.fma(f32(position), frequency, -whole_turns)
            cos_sin[2 * j], cos_sin[2 * j + 1] = ptx.cos_sin(angle)
        if pdl:
            ptx.griddepcontrol_wait()
        stores_entry = ptx.block() < blocks_per_split and first_head() % group == 0
        for vector in range(warp, value_vector + 1, WARPS):
            squares = f32(0)
            for i in range(floats):
                at = source_of(vector) + dimension(i)
                values[i] = ptx.ld_f32(projections, at, True, 0)
                if has_biases:
                    values[i] += biases[at]
                if has_head_norms:
                    own_gains[i] = gains[dimension(i) + (size if vector >= key_vector else 0)]
            if vector < value_vector:
                if has_head_norms:
                    for i in range(floats):
                        squares += values[i] * values[i]
                    factor = ptx.rsqrt(warp_sum(squares) * f32(1 / size) + eps)
                    for i in range(floats):
                        values[i] *= factor * own_gains[i]
                for j in range(pairs):
                    a, b = values[2 * j], values[2 * j + 1]
                    cos, sin = cos_sin[2 * j], cos_sin[2 * j + 1]
                    values[2 * j], values[2 * j + 1] = a * cos - b * sin, a * sin + b * cos
            for i in range(floats):
                element, byte = pack(values[i], f32(0)), ELEMENT_BYTES * dimension(i)
                store_shared(shared, offset + vector * row_bytes + byte, element, True)
                at = first_head() // group * head_pitch + new_row * row_bytes + byte
                store_global(new_keys, at, element, stores_entry and vector == key_vector)
                store_global(new_values, at, element, stores_entry and vector == value_vector)
        cuda.syncthreads()  # Every vector is stored before any is read.

    return prepare


@specialized
def layer_attention(config: Attention) -> Kernel:
    """The new entry goes to row `position` of `new_keys` and `new_values` if the kernel `appends`.

    Otherwise it goes to their first row. `head_pitch` is the bytes from one head there to the next.
    """
    heads, quantizes, pdl = config.heads, config.quantizes, config.pdl
    prepare = _prologue(config)
    key_place = tile.tile_functions(heads.size, CACHE_TYPE).key_place
    size, per_block, offset = heads.size, heads.per_block, heads.shared_bytes
    row_bytes, query_vectors = ELEMENT_BYTES * size, size // 32
    scale = LOG2_E / math.sqrt(size)
    unpack = ptx.unpack_pair(CACHE_TYPE)
    head_sum = reductions.warp_reduce("sum", size // 4, radix_4=True)
    store_codes, store_floats = quantize_q8.quantizer(4, fast=True), vector_access(4)[1]

    @device_function
    def load_query(query: LocalArray, extra: Any) -> None:
        sources, new_entry, position, eps, _, _ = extra
        prepare(sources, new_entry, position, eps)
        for j in range(query_vectors):
            head, byte = key_place(j, ptx.thread() & 31)
            at = shared_address() + offset + min(head, per_block - 1) * row_bytes + byte
            vector = ptx.ld_shared_v4_b32(at)
            query[4 * j], query[4 * j + 1], query[4 * j + 2], query[4 * j + 3] = vector

    @device_function
    def four_dimensions(vector: int) -> tuple[float, ...]:
        byte = ELEMENT_BYTES * 4 * ptx.thread() % row_bytes
        low, high = ptx.ld_shared_v2_b32(shared_address() + offset + vector * row_bytes + byte)
        return unpack(low) + unpack(high)

    @device_function
    def new_key(partial: LocalArray, is_last_split: bool, extra: Any) -> None:
        query = four_dimensions(min(4 * ptx.thread() // size, per_block - 1))
        key, value = four_dimensions(per_block), four_dimensions(per_block + 1)
        score = f32(0)
        for i in range(4):
            score += query[i] * key[i]
            partial[i] = value[i]
        score = head_sum(score) * f32(scale)
        partial[LOG_SUM] = score if is_last_split else f32(-math.inf)

    @device_function
    def store(values: LocalArray, first: int, inside: bool, extra: Any) -> None:
        out: Pointer = extra[4]
        if quantizes:
            store_codes(values, extra[5], first, inside)
        elif inside:
            store_floats(out, first, values, 0)

    attend = split.attention(heads, CACHE_TYPE, load_query, store, new_key)

    def kernel(
        projections: Floats,
        biases: Floats,
        gains: Floats,
        frequencies: Floats,
        position: Words,
        keys: Bytes,
        values: Bytes,
        new_keys: Bytes,
        new_values: Bytes,
        exchange: Words,
        out: Floats,
        codes: Bytes,
        scales: Floats,
        sums: Floats,
        capacity: int,
        splits: int,
        head_pitch: int,
        appends: int,
        eps: float,
    ) -> None:
        if pdl:
            ptx.griddepcontrol_launch_dependents()
        cached = i32(max(min(position[0], capacity - 1), 0))
        sources = projections, biases, gains, frequencies
        new_entry = new_keys, new_values, head_pitch, appends * cached
        extra = sources, new_entry, cached, eps, out, (codes, scales, sums)
        attend((keys, values), exchange, capacity, splits, cached, extra)

    shared_bytes = offset + (per_block + 2) * row_bytes
    # Under PDL, a block must fit beside the products' blocks, or it holds up all later launches.
    settings: dict[str, Any] = {"pdl": True, "min_blocks_per_sm": 2} if pdl else {}
    return Kernel(kernel, split.THREADS, min_arch=80, shared_bytes=shared_bytes, **settings)
