"""Loads, stores, atomics and prefetches in global memory.

A vector access, marked `v2` or `v4`, needs an address that is a multiple of its size. A load with
the parameter `inside` is predicated: it needs no branch, so many can be in flight at once.
"""

from typing import Any

import numpy as np

from perfkit.driver import host_bytes
from perfkit.lang import simulator
from perfkit.lang.primitives import instruction
from perfkit.lang.ptx.elements import ld_words
from perfkit.lang.types import DeviceFunction, Pointer, f32, i32


def _float_loads(hint: str) -> tuple[DeviceFunction, DeviceFunction]:
    """Makes the loads of one float and of four, with this cache hint."""

    @instruction(
        f"{{.reg .pred p; setp.ne.b32 p, $2, 0; mov.f32 $0, $3; @p ld.global{hint}.f32 $0, [$1];}}",
        "f",
        "prf",
    )
    def load1(x: Pointer, index: int, inside: bool, fill: float) -> float:
        """Returns x[index] if `inside`, and otherwise `fill`."""
        return x[index] if inside else f32(fill)

    @instruction(
        "{.reg .pred p; setp.ne.b32 p, $5, 0;"
        " mov.f32 $0, $6; mov.f32 $1, $6; mov.f32 $2, $6; mov.f32 $3, $6;"
        f" @p ld.global{hint}.v4.f32 {{$0, $1, $2, $3}}, [$4];}}",
        "ffff",
        "prf",
    )
    def load4(x: Pointer, index: int, inside: bool, fill: float) -> tuple[float, ...]:
        return tuple(x.run(index, 4)) if inside else (f32(fill),) * 4

    return load1, load4


def _word_load(count: int, hint: str) -> DeviceFunction:
    vector = f".v{count}" if count > 1 else ""
    targets = ", ".join(f"${at}" for at in range(count))
    zeros = " ".join(f"mov.b32 ${at}, 0;" for at in range(count))

    @instruction(
        f"{{.reg .pred p; setp.ne.b32 p, ${count + 1}, 0; {zeros}"
        f" @p ld.global{hint}{vector}.b32 {{{targets}}}, [${count}];}}",
        "r" * count,
        "pr",
    )
    def load(words: Pointer, index: int, inside: bool) -> Any:
        """`count` aligned words from words[index] on, or zeros unless `inside`."""
        found = tuple(words.run(index, count)) if inside else (i32(0),) * count
        return found if count > 1 else found[0]

    return load


ld_f32, ld_v4_f32 = _float_loads("")
ld_b32 = _word_load(1, "")
ld_v4_b32 = _word_load(4, "")
# A no-allocate load keeps its data out of L1, which suits data that is read once.
ld_no_allocate_f32, ld_no_allocate_v4_f32 = _float_loads(".L1::no_allocate")
ld_no_allocate_v4_b32 = _word_load(4, ".L1::no_allocate")
# These loads are also read-only (non-coherent), so no running launch may write their data.
ld_nc_b32 = _word_load(1, ".nc.L1::no_allocate")
ld_nc_v2_b32 = _word_load(2, ".nc.L1::no_allocate")
ld_nc_v4_b32 = _word_load(4, ".nc.L1::no_allocate")
# This is `ld_v4_b32` for an array of bytes.
ld_v4_b32_from_bytes = ld_words(16, "global", 0)


@instruction("ld.global.v2.f32 {$0, $1}, [$2];", "ff", "p")
def ld_v2_f32(x: Pointer, index: int) -> tuple[float, ...]:
    return tuple(x.run(index, 2))


@instruction("st.global.v4.f32 [$0], {$1, $2, $3, $4};", "", "pffff")
def st_v4_f32(out: Pointer, index: int, a: float, b: float, c: float, d: float) -> None:
    out.run(index, 4)[:] = a, b, c, d


@instruction("st.global.v4.b32 [$0], {$1, $2, $3, $4};", "", "prrrr")
def st_v4_b32(words: Pointer, index: int, a: int, b: int, c: int, d: int) -> None:
    words.run(index, 4)[:] = a, b, c, d


@instruction(
    "{.reg .b64 a, b; .reg .b128 v; ld.relaxed.gpu.global.b128 v, [$4]; mov.b128 {a, b}, v;"
    " mov.b64 {$0, $1}, a; mov.b64 {$2, $3}, b;}",
    "rrrr",
    "p",
)
def ld_relaxed_b128(words: Pointer, index: int) -> tuple[int, ...]:
    """It never gets an older copy from L1, so it can poll for what another block stores."""
    return tuple(words.run(index, 4))


@instruction(
    "{.reg .b64 a, b; .reg .b128 v; mov.b64 a, {$1, $2}; mov.b64 b, {$3, $4}; mov.b128 v, {a, b};"
    " st.relaxed.gpu.global.b128 [$0], v;}",
    "",
    "prrrr",
)
def st_relaxed_b128(words: Pointer, index: int, a: int, b: int, c: int, d: int) -> None:
    """Unlike with a vector store, `ld_relaxed_b128` sees all four words or none of them."""
    words.run(index, 4)[:] = a, b, c, d


@instruction("red.global.add.f32 [$0], $1;", "", "pf")
def red_add_f32(x: Pointer, index: int, value: float) -> None:
    """x[index] += value, atomically."""
    with simulator.ATOMIC:
        x[index] += f32(value)


@instruction("red.global.min.u64 [$0], $1;", "", "pl")
def red_min_u64(x: Pointer, index: int, value: int) -> None:
    """x[index] = min(x[index], value), atomically, with -1 counting as the largest."""
    with simulator.ATOMIC:
        x[index] = value if x[index] == -1 else min(x[index], value)


@instruction("atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;", "r", "pr")
def atom_inc(counter: Pointer, index: int, last: int) -> int:
    """Returns counter[index], and atomically increments it. It wraps from `last` to 0.

    It has acquire and release semantics: a thread that increments later sees what this thread
    wrote before, and what its block wrote before their last barrier.
    """
    with simulator.ATOMIC:
        turn = counter[index]
        counter[index] = 0 if turn >= last else turn + 1
    return turn


@instruction("prefetch.global.L2 [$0];", "", "p")
def prefetch_l2(x: Pointer, index: int) -> None:
    """Starts fetching x[index] into L2. L2 is coherent, so a later load still sees any write."""
    x.run(index, 1)


@instruction("prefetch.global.L2::evict_last [$0];", "", "p")
def prefetch_evict_last(x: Pointer, index: int) -> None:
    """Fetches x[index] into L2, and asks that its line be evicted last. It needs sm_80."""
    x.run(index, 1)


@instruction("cp.async.bulk.prefetch.L2.global [$0], $1;", "", "pr", hint_since=90)
def cp_async_bulk_prefetch(x: Pointer, index: int, nbytes: int) -> None:
    """Starts fetching `nbytes` into L2. The address and the length must be multiples of 16."""
    for at in (0, nbytes - 16):
        x.run(index + at // x.items.itemsize, 16 // x.items.itemsize)


# The remaining primitives take a raw address in place of a pointer and an index.


@instruction("ld.global.cg.v2.b64 {$0, $1}, [$2];", "ll", "l")
def ld_cg_v2_b64(address: int) -> tuple[int, ...]:
    """Sixteen aligned bytes as two integers, from L2 or DRAM but never from L1."""
    return tuple(host_bytes(int(address), 16).view(np.int64))


@instruction("st.global.v2.b64 [$0], {$1, $2};", "", "lll")
def st_v2_b64(address: int, low: int, high: int) -> None:
    host_bytes(int(address), 16).view(np.int64)[:] = low, high


@instruction("ld.volatile.global.u8 $0, [$1];", "r", "l")
def ld_volatile_u8(address: int) -> int:
    """A byte, read anew every time, so that it can be a flag that the host sets."""
    return i32(host_bytes(int(address), 1)[0])


@instruction("st.volatile.global.u8 [$0], $1;", "", "lr")
def st_volatile_u8(address: int, value: int) -> None:
    host_bytes(int(address), 1)[0] = value


@instruction("applypriority.global.L2::evict_normal [$0], 128;", "", "l", hint_since=80)
def applypriority_evict_normal(address: int) -> None:
    """Removes `evict_last` from an aligned L2 line of 128 bytes."""
