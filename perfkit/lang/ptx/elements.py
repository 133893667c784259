"""Loads, stores and conversions of float32, bfloat16 and float16 elements.

Each function here makes the primitive for one element type or size. Registers hold the elements as
32-bit words. The arrays are of bytes, so that one kernel's signature serves every type.
"""

import functools
from typing import Any, Literal

import numpy as np

from perfkit.driver import view_of
from perfkit.lang import simulator
from perfkit.lang.primitives import instruction
from perfkit.lang.simulator import CheckedPointer, words_as
from perfkit.lang.types import DeviceFunction, Pointer, SharedArray, f32, i32

# A no-allocate load keeps its data out of L1. Shared memory must be the dynamic one.
Space = Literal["global", "global.L1::no_allocate", "shared"]


def _bytes(array: Any, index: int, count: int) -> np.ndarray:
    if not isinstance(array, CheckedPointer):
        array = CheckedPointer(view_of(array), np.dtype(np.int8))
    return array.run(index, count)


def _operands(first: int, count: int) -> str:
    return ", ".join(f"${at}" for at in range(first, first + count))


def _access(space: Space, nbytes: int) -> str:
    return f"{space}.{ {2: 'u16', 4: 'b32', 16: 'v4.b32'}[nbytes] }"


@functools.cache
def ld_words(nbytes: int, space: Space, fill: int) -> DeviceFunction:
    """Makes a load of 2, 4 or 16 aligned bytes. Unless `inside`, every word is `fill`."""
    count = max(nbytes // 4, 1)
    fills = " ".join(f"mov.b32 ${at}, {fill};" for at in range(count))

    @instruction(
        f"{{.reg .pred p; setp.ne.b32 p, ${count + 1}, 0; {fills}"
        f" @p ld.{_access(space, nbytes)} {{{_operands(0, count)}}}, [${count}];}}",
        "r" * count,
        "sr" if space == "shared" else "pr",
    )
    def load(array: Pointer, index: int, inside: bool) -> Any:
        words = words_as(i32, *[fill] * count)
        if inside:
            words.view(np.int8)[:nbytes] = _bytes(array, index, nbytes)
        return tuple(words) if count > 1 else words[0]

    return load


@functools.cache
def ld_nc_element(size: int) -> DeviceFunction:
    """Makes a read-only load of an element. The compiler may move it, as it does Python's loads."""

    @instruction(
        f"ld.{_access('global', size).replace('.', '.nc.')} $0, [$1];", "r", "p", pure=True
    )
    def load(array: Pointer, index: int) -> int:
        word = words_as(i32, 0)
        word.view(np.int8)[:size] = _bytes(array, index, size)
        return word[0]

    return load


_UNALIGNED = {
    4: " ".join(f"mov.b32 ${at}, 0; @p ld.global.b32 ${at}, [$4+{4 * at}];" for at in range(4)),
    # Three aligned words always lie inside the vector. Around them are either a fourth word, or
    # two single elements, and then every word is shifted by one element.
    2: ".reg .pred odd, even; .reg .b64 a; .reg .b32 h, s, w<4>;"
    " cvt.u32.u64 s, $4; and.b32 s, s, 2; setp.ne.and.b32 odd|even, s, 0, p;"
    " add.s64 a, $4, 2; and.b64 a, a, -4;"
    " mov.b32 h, 0; mov.b32 w0, 0; mov.b32 w1, 0; mov.b32 w2, 0; mov.b32 w3, 0;"
    " @p ld.global.b32 w0, [a]; @p ld.global.b32 w1, [a+4]; @p ld.global.b32 w2, [a+8];"
    " @even ld.global.b32 w3, [a+12]; @odd ld.global.u16 w3, [a+12]; @odd ld.global.u16 h, [a+-2];"
    " selp.b32 s, 0x5410, 0x7654, odd; prmt.b32 $0, h, w0, s; selp.b32 s, 0x5432, 0x7654, odd;"
    " prmt.b32 $1, w0, w1, s; prmt.b32 $2, w1, w2, s; prmt.b32 $3, w2, w3, s;",
}


@functools.cache
def ld_unaligned_vector(size: int) -> DeviceFunction:
    """Makes a load of 16 bytes that are aligned only to `size`. Unless `inside`, they are zeros."""
    offsets = range(0, 16, size)

    @instruction(f"{{.reg .pred p; setp.ne.b32 p, $5, 0; {_UNALIGNED[size]}}}", "rrrr", "pr")
    def load(array: Pointer, index: int, inside: bool) -> tuple[int, ...]:
        if not inside:
            return (i32(0),) * 4
        return tuple(np.concatenate([_bytes(array, index + at, size) for at in offsets]).view(i32))

    return load


@functools.cache
def st_vector(space: Space) -> DeviceFunction:
    @instruction(
        f"st.{_access(space, 16)} [$0], {{$1, $2, $3, $4}};",
        "",
        "srrrr" if space == "shared" else "prrrr",
    )
    def store(array: Pointer, index: int, a: int, b: int, c: int, d: int) -> None:
        _bytes(array, index, 16)[:] = words_as(np.int8, a, b, c, d)

    return store


@functools.cache
def st_element(size: int, space: Space) -> DeviceFunction:
    """Makes a predicated store of a word's low `size` bytes."""

    @instruction(
        f"{{.reg .pred p; setp.ne.b32 p, $2, 0; @p st.{_access(space, size)} [$0], $1;}}",
        "",
        "srr" if space == "shared" else "prr",
    )
    def store(array: Pointer, index: int, word: int, inside: bool) -> None:
        if inside:
            _bytes(array, index, size)[:] = words_as(np.int8, word)[:size]

    return store


@instruction("cp.async.cg.shared.global [$0], [$1], 16, $2;", "", "spr")
def cp_async_up_to_16(
    target: SharedArray, at: int, source: Pointer, index: int, count: int
) -> None:
    """Starts copying `count` bytes from an aligned vector, and zeros for the rest of it (sm_80)."""
    with simulator.ATOMIC:
        vector = _bytes(target, at, 16)
        vector[:] = 0
        vector[:count] = [source[index + each] for each in range(count)]


@instruction(
    "{.reg .b32 low; cvt.u32.u64 low, $1; neg.s32 low, low; and.b32 $0, low, 15;}",
    "r",
    "p",
    pure=True,
)
def bytes_to_alignment(array: Pointer, index: int) -> int:
    """The distance from this byte to the next address that is a multiple of 16."""
    return i32(-(array.address + int(index)) % 16)


_UNPACKING = {
    "bfloat16": "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;",
    "float16": "{.reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b;}",
}
# The second of these needs sm_80.
_PACKING = {
    "float16": "{.reg .b16 a, b; cvt.rn.f16.f32 a, $1; cvt.rn.f16.f32 b, $2; mov.b32 $0, {a, b};}",
    "bfloat16": "cvt.rn.bf16x2.f32 $0, $2, $1;",
}


@functools.cache
def unpack_pair(dtype: str) -> DeviceFunction:
    """Makes the conversion of a word's two 16-bit elements to float32."""

    @instruction(_UNPACKING[dtype], "ff", "r", pure=True)
    def unpack(word: int) -> tuple[float, ...]:
        return tuple(words_as(dtype, word).astype(f32))

    return unpack


@functools.cache
def pack_pair(dtype: str) -> DeviceFunction:
    """Makes the conversion of two float32 to a word of 16-bit elements, rounded to nearest."""

    @instruction(_PACKING[dtype], "r", "ff", pure=True)
    def pack(low: float, high: float) -> int:
        return np.array([low, high], f32).astype(dtype).view(i32)[0]

    return pack
