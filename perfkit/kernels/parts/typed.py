"""Moves float32, bfloat16 or float16 elements between memory and float32 registers."""

import functools
from typing import NamedTuple

import numpy as np

from perfkit.lang import DeviceFunction, LocalArray, Pointer, cuda, device_function, f32, i32, ptx

TYPES = ("float32", "bfloat16", "float16")
# The widest load or store moves this many bytes.
VECTOR_BYTES = 16
# A prefetch fetches one line of L2.
L2_LINE_BYTES = 128
L2_LINE_FLOATS = L2_LINE_BYTES // 4


def size_of(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def vector_width(dtype: str) -> int:
    """The elements in a vector."""
    return VECTOR_BYTES // size_of(dtype)


def min_arch(dtype: str) -> int:
    return 80 if dtype == "bfloat16" else 75


class Access(NamedTuple):
    """The device functions for single elements, or for vectors. Arrays in memory are `Bytes`.

    `index` counts elements. `slot` says which of a local array's elements or vectors is meant, and
    must be a compile-time constant. Loading and converting are apart, so that all of a thread's
    loads can be in flight at once, and so that 16-bit values can wait in half of the registers.

    words: the int32 registers that one load fills.
    load(raw, slot, x, index, inside): reads nothing and gives the fill where `inside` is false.
    unpack(values, raw, slot): converts what was loaded to float32.
    store(out, index, values, slot, inside): rounds and stores, if `inside`.
    """

    words: int
    load: DeviceFunction
    unpack: DeviceFunction
    store: DeviceFunction


@functools.cache
def access(
    dtype: str, width: int, fill: float = 0, space: ptx.Space = "global", aligned: bool = True
) -> Access:
    """`width` is 1 or the vector width. A vector that is not `aligned` can only be loaded."""
    size = size_of(dtype)
    fill_word = int(np.full(4 // size, fill, dtype).view(np.uint32)[0])
    store_space: ptx.Space = "shared" if space == "shared" else "global"
    unpack_word, pack_word = _conversions(dtype, per_word=min(width, 4 // size))
    if width == 1:
        load_element = ptx.ld_words(size, space, fill_word)
        store_element = ptx.st_element(size, store_space)

        @device_function
        def load_one(raw: LocalArray, slot: int, x: Pointer, index: int, inside: bool) -> None:
            raw[slot] = load_element(x, size * index, inside)

        @device_function
        def store_one(
            out: Pointer, index: int, values: LocalArray, slot: int, inside: bool
        ) -> None:
            store_element(out, size * index, pack_word(values, slot), inside)

        return Access(1, load_one, unpack_word, store_one)

    load_vector = ptx.ld_words(16, space, fill_word) if aligned else ptx.ld_unaligned_vector(size)
    store_vector = ptx.st_vector(store_space)

    @device_function
    def load(raw: LocalArray, slot: int, x: Pointer, index: int, inside: bool) -> None:
        at = 4 * slot
        raw[at], raw[at + 1], raw[at + 2], raw[at + 3] = load_vector(x, size * index, inside)

    @device_function
    def unpack(values: LocalArray, raw: LocalArray, slot: int) -> None:
        # For sm_100 and later, NVVM would not unroll the caller's loop around a loop here.
        unpack_word(values, raw, 4 * slot)
        unpack_word(values, raw, 4 * slot + 1)
        unpack_word(values, raw, 4 * slot + 2)
        unpack_word(values, raw, 4 * slot + 3)

    @device_function
    def store(out: Pointer, index: int, values: LocalArray, slot: int, inside: bool) -> None:
        raw = cuda.local.array(4, i32)
        if inside:
            for i in range(4):
                raw[i] = pack_word(values, 4 * slot + i)
            store_vector(out, size * index, raw[0], raw[1], raw[2], raw[3])

    return Access(4, load, unpack, store)


@device_function
def _load_register(raw: LocalArray, slot: int, x: LocalArray, index: int, inside: bool) -> None:
    raw[slot] = ptx.as_word(x[index])


@device_function
def _store_register(out: LocalArray, index: int, values: LocalArray, slot: int, _: bool) -> None:
    out[index] = values[slot]


def register_access() -> Access:
    """For elements that lie in a local array of floats already. All of them must be `inside`."""
    return Access(1, _load_register, access("float32", 1).unpack, _store_register)


def _conversions(dtype: str, per_word: int) -> tuple[DeviceFunction, DeviceFunction]:
    """Returns functions that unpack and pack word `at`, which holds `per_word` elements."""
    if dtype == "float32":

        @device_function
        def as_float(values: LocalArray, raw: LocalArray, at: int) -> None:
            values[at] = ptx.as_float(raw[at])

        @device_function
        def as_word(values: LocalArray, at: int) -> int:
            return ptx.as_word(values[at])

        return as_float, as_word

    unpack_pair = ptx.unpack_pair(dtype)
    pack_pair = ptx.pack_pair(dtype)

    @device_function
    def unpack(values: LocalArray, raw: LocalArray, at: int) -> None:
        low, high = unpack_pair(raw[at])
        values[per_word * at] = low
        if per_word == 2:
            values[2 * at + 1] = high

    @device_function
    def pack(values: LocalArray, at: int) -> int:
        return pack_pair(values[per_word * at], values[2 * at + 1] if per_word == 2 else f32(0))

    return unpack, pack


@functools.cache
def element_store(dtype: str, in_registers: bool = False) -> DeviceFunction:
    """The function rounds and stores a single value."""
    store = (register_access() if in_registers else access(dtype, 1)).store

    @device_function
    def store_value(out: Pointer, index: int, value: float) -> None:
        values = cuda.local.array(1, f32)
        values[0] = value
        store(out, index, values, 0, True)

    return store_value


@functools.cache
def element_load(dtype: str, read_only: bool = False) -> DeviceFunction:
    """The function returns a single element as a float32.

    No running launch may write a `read_only` array. The compiler can then unroll loops over it.
    """
    size = size_of(dtype)
    _, load, unpack, _ = access(dtype, 1)
    load_read_only = ptx.ld_nc_element(size)

    @device_function
    def load_value(x: Pointer, index: int) -> float:
        raw, values = cuda.local.array(1, i32), cuda.local.array(1, f32)
        if read_only:
            raw[0] = load_read_only(x, size * index)
        else:
            load(raw, 0, x, index, True)
        unpack(values, raw, 0)
        return values[0]

    return load_value
