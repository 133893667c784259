"""Accesses to shared memory by 32-bit address, and asynchronous copies into it (sm_80)."""

import numpy as np

from perfkit.lang import simulator
from perfkit.lang.primitives import instruction
from perfkit.lang.types import DeviceFunction, Pointer, SharedArray, f32, i32


@instruction("{.reg .u64 a; cvta.to.shared.u64 a, $1; cvt.u32.u64 $0, a;}", "r", "p", pure=True)
def cvta_shared(array: SharedArray, index: int) -> int:
    """The address of array[index], for the array `cuda.shared.array(0, ...)` of bytes."""
    return i32(index)


@instruction("ld.shared.f32 $0, [$1];", "f", "r")
def ld_shared_f32(address: int) -> float:
    return simulator.shared().at(address, 1, f32)[0]


@instruction("ld.shared.b32 $0, [$1];", "r", "r")
def ld_shared_b32(address: int) -> int:
    return simulator.shared().at(address, 1, i32)[0]


@instruction("ld.shared.v2.b32 {$0, $1}, [$2];", "rr", "r")
def ld_shared_v2_b32(address: int) -> tuple[int, ...]:
    return tuple(simulator.shared().at(address, 2, i32))


@instruction("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "rrrr", "r")
def ld_shared_v4_b32(address: int) -> tuple[int, ...]:
    return tuple(simulator.shared().at(address, 4, i32))


@instruction("st.shared.f32 [$0], $1;", "", "rf")
def st_shared_f32(address: int, value: float) -> None:
    simulator.shared().at(address, 1, f32)[0] = value


@instruction("{.reg .pred p; setp.ne.b32 p, $2, 0; @p st.shared.f32 [$0], $1;}", "", "sfr")
def st_shared_f32_if(array: SharedArray, index: int, value: float, chosen: bool) -> None:
    """A predicated store to any shared array. Behind a branch, its address would come late."""
    if chosen:
        array[index] = value


@instruction("red.shared.add.s32 [$0], $1;", "", "sr")
def red_shared_add_s32(array: SharedArray, index: int, value: int) -> None:
    """array[index] += value, atomically, in any shared array."""
    with simulator.ATOMIC:
        array[index] += i32(value)


@instruction("st.shared.v2.f32 [$0], {$1, $2};", "", "rff")
def st_shared_v2_f32(address: int, a: float, b: float) -> None:
    simulator.shared().at(address, 2, f32)[:] = a, b


@instruction("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", "", "rrrrr")
def st_shared_v4_b32(address: int, a: int, b: int, c: int, d: int) -> None:
    simulator.shared().at(address, 4, i32)[:] = a, b, c, d


@instruction("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", "rrrr", "r")
def ldmatrix_x4(address: int) -> tuple[int, ...]:
    """Loads four matrices of eight 16-byte rows for a warp.

    Lane 8i + r gives the address of row r of matrix i. Lane 4g + t gets word t of row g of each.
    """
    lane, addresses = simulator.exchange(address)
    return tuple(
        simulator.shared().at(addresses[8 * i + lane // 4], 4, i32)[lane % 4] for i in range(4)
    )


@instruction("cp.async.cg.shared.global [$0], [$1], 16, $2;", "", "rpr")
def cp_async_16(address: int, source: Pointer, index: int, nbytes: int) -> None:
    """Starts copying 16 aligned bytes. With `nbytes` 0, it reads nothing and writes zeros."""
    count = 16 // source.items.itemsize
    simulator.shared().at(address, 16, np.int8)[:] = (
        source.run(index, count).view(np.int8) if nbytes else 0
    )


@instruction("cp.async.cg.shared.global.L2::128B [$0], [$1], 16;", "", "rp")
def cp_async_16_prefetching(address: int, source: Pointer, index: int) -> None:
    """Like `cp_async_16`, but it also fetches the rest of the 128-byte line into L2."""
    cp_async_16(address, source, index, 16)


@instruction("cp.async.ca.shared.global.L2::128B [$0], [$1], 4, $2;", "", "rpr")
def cp_async_4(address: int, source: Pointer, index: int, nbytes: int) -> None:
    """Like `cp_async_16_prefetching`, for 32 bits. With `nbytes` 0, it only writes a zero."""
    simulator.shared().at(address, 1, source.items.dtype)[0] = source[index] if nbytes else 0


@instruction("cp.async.commit_group;")
def cp_async_commit_group() -> None:
    """Makes a group of the copies that this thread has started since its last group."""


def cp_async_wait_group(pending: int) -> DeviceFunction:
    @instruction(f"cp.async.wait_group {pending};")
    def wait() -> None:
        """Waits until at most `pending` of this thread's groups are unfinished."""

    return wait
