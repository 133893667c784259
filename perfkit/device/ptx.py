"""Small named primitives: a line of PTX each, above the Python twin that the simulator runs."""

import math
import time
from typing import Any

import numpy as np
from numba import cuda

from perfkit.device import simulator
from perfkit.device.base import host_bytes
from perfkit.device.inline import device_function, instruction
from perfkit.device.views import SIMULATED

f32: Any = np.float32
u8: Any = np.uint8
i32: Any = np.int32
u32: Any = np.uint32
i64: Any = np.int64


@device_function
def thread() -> int:
    """threadIdx.x. Numba's is signed, which costs sign extensions in every address."""
    return i64(u32(cuda.threadIdx.x))


@device_function
def block() -> int:
    return i64(u32(cuda.blockIdx.x))


# Arithmetic

# The mathematics library's precise exp. Python's raises on overflow, so the twin is NumPy's.
exp: Any = np.exp if SIMULATED else math.exp


@instruction("ex2.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
def exp2(x: float) -> float:
    """2 to the power x, within 2 units in the last place. Subnormal results become zero."""
    return np.exp2(f32(x))


@instruction("rcp.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
def reciprocal(x: float) -> float:
    return f32(1) / f32(x)


@instruction("sqrt.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
def sqrt(x: float) -> float:
    return np.sqrt(f32(x))


@instruction("rsqrt.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
def rsqrt(x: float) -> float:
    return f32(1) / np.sqrt(f32(x))


@instruction("fma.rn.f32 $0, $1, $2, $3;", "f", "fff", pure=True)
def fma(a: float, b: float, c: float) -> float:
    return f32(float(a) * float(b) + float(c))


@instruction("max.NaN.f32 $0, $1, $2;", "f", "ff", pure=True)
def maximum(a: float, b: float) -> float:
    """The larger value, or NaN if either is. Needs sm_80."""
    return np.maximum(f32(a), f32(b))


@instruction("{.reg .b16 h; cvt.rn.f16.f32 h, $1; cvt.f32.f16 $0, h;}", "f", "f", pure=True)
def round_to_half(x: float) -> float:
    return f32(np.float16(x))


@instruction(
    "{.reg .b32 a, b; mov.b32 a, $1; mov.b32 b, $2; lop3.b32 a, a, b, $3, 0xf8; mov.b32 $0, a;}",
    "f",
    "ffr",
    pure=True,
)
def after(value: float, loaded: float, zero: int) -> float:
    """`value`, once `loaded` has come. The assembler would put off a load that is not needed yet,
    and so wait for memory twice. `zero` is a 0 that it cannot see to be one."""
    return value


# Warps. All 32 lanes must reach these together.


@instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "f", "fr")
def shuffle_xor(value: float, mask: int) -> float:
    """The value of the lane whose number differs from ours in the bits of `mask`."""
    lane, values = simulator.exchange(f32(value))
    return values[lane ^ mask]


# Positive floats order like signed integers, and negative ones in reverse. Flipping the low 31 bits
# of the negative ones, which undoes itself, lets one integer instruction do five shuffles' work.
@instruction(
    "{.reg .b32 v, s; .reg .f32 q; max.NaN.f32 q, $1, $1; mov.b32 v, q;"
    " shr.s32 s, v, 31; lop3.b32 v, v, s, 0x7fffffff, 0x78; redux.sync.max.s32 v, v, -1;"
    " shr.s32 s, v, 31; lop3.b32 v, v, s, 0x7fffffff, 0x78; mov.b32 $0, v;}",
    "f",
    "f",
)
def warp_maximum(value: float) -> float:
    """The largest value of the warp, or NaN if any is. Needs sm_80."""
    return np.max(simulator.exchange(f32(value))[1])


# Floats in global memory. Accesses to four need an address that is a multiple of 16.


def _loads(hint: str) -> tuple[Any, Any]:
    """Guarded loads of one float and of four, with a cache hint."""

    @instruction(
        f"{{.reg .pred p; setp.ne.b32 p, $2, 0; mov.f32 $0, $3; @p ld.global{hint}.f32 $0, [$1];}}",
        "f",
        "prf",
    )
    def load1(x: Any, index: int, inside: bool, fill: float) -> float:
        """x[index] if `inside`, else `fill`. With no branch, many can be in flight at once."""
        return x[index] if inside else f32(fill)

    @instruction(
        "{.reg .pred p; setp.ne.b32 p, $5, 0;"
        " mov.f32 $0, $6; mov.f32 $1, $6; mov.f32 $2, $6; mov.f32 $3, $6;"
        f" @p ld.global{hint}.v4.f32 {{$0, $1, $2, $3}}, [$4];}}",
        "ffff",
        "prf",
    )
    def load4(x: Any, index: int, inside: bool, fill: float) -> tuple[float, ...]:
        return tuple(x.run(index, 4)) if inside else (f32(fill),) * 4

    return load1, load4


load1, load4 = _loads("")
# These tell the caches that the data will not be read again.
stream1, stream4 = _loads(".L1::no_allocate")


@instruction("st.global.v4.f32 [$0], {$1, $2, $3, $4};", "", "pffff")
def store4(out: Any, index: int, a: float, b: float, c: float, d: float) -> None:
    out.run(index, 4)[:] = a, b, c, d


@instruction("red.global.add.f32 [$0], $1;", "", "pf")
def add_to(x: Any, index: int, value: float) -> None:
    """x[index] += value, atomically."""
    with simulator.ATOMIC:
        x[index] += f32(value)


@instruction("prefetch.global.L2::evict_last [$0];", "", "p")
def pin(x: Any, index: int) -> None:
    """Fetches x[index] into L2, and asks that its line be the last to go. Needs sm_80."""
    x.run(index, 1)


@instruction("prefetch.global.L2 [$0];", "", "p")
def prefetch(x: Any, index: int) -> None:
    """Starts fetching x[index] into L2. L2 is coherent, so a later load still sees any write."""
    x.run(index, 1)


@instruction("cp.async.bulk.prefetch.L2.global [$0], $1;", "", "pr", hint_since=90)
def prefetch_run(x: Any, index: int, nbytes: int) -> None:
    """The same for a run of bytes, whose address and length must be multiples of 16."""
    for at in (0, nbytes - 16):
        x.run(index + at // x.items.itemsize, 16 // x.items.itemsize)


# Bytes at raw addresses


@instruction("ld.global.cg.v2.b64 {$0, $1}, [$2];", "ll", "l")
def read16(address: int) -> tuple[int, ...]:
    """Sixteen aligned bytes as two integers, from L2 or DRAM but never from L1."""
    return tuple(host_bytes(int(address), 16).view(np.int64))


@instruction("st.global.v2.b64 [$0], {$1, $2};", "", "lll")
def write16(address: int, low: int, high: int) -> None:
    host_bytes(int(address), 16).view(np.int64)[:] = low, high


@instruction("ld.volatile.global.u8 $0, [$1];", "r", "l")
def read_byte(address: int) -> int:
    """A byte, read anew every time, so that it can be a flag that the host sets."""
    return i32(host_bytes(int(address), 1)[0])


@instruction("st.volatile.global.u8 [$0], $1;", "", "lr")
def write_byte(address: int, value: int) -> None:
    host_bytes(int(address), 1)[0] = value


@instruction("applypriority.global.L2::evict_normal [$0], 128;", "", "l", hint_since=80)
def unpin(address: int) -> None:
    """Makes an aligned line of 128 bytes as evictable as any other."""


@instruction("red.global.min.u64 [$0], $1;", "", "pl")
def lower_to(x: Any, index: int, value: int) -> None:
    """x[index] = min(x[index], value), atomically, with -1 counting as the largest."""
    with simulator.ATOMIC:
        x[index] = value if x[index] == -1 else min(x[index], value)


# Programmatic dependent launch (PDL), on sm_90 and later


@instruction("griddepcontrol.launch_dependents;")
def let_next_start() -> None:
    """Lets the next launch on the stream begin while this one runs."""


@instruction("griddepcontrol.wait;")
def wait_for_previous() -> None:
    """Waits until the launch before this one has ended. Until then, its writes may be unseen."""


# Clocks


@instruction("mov.u64 $0, %globaltimer;", "l")
def nanoseconds() -> int:
    """Wall time. It may tick as rarely as once a microsecond."""
    return time.perf_counter_ns()


@instruction("mov.u64 $0, %clock64;", "l")
def cycles() -> int:
    """This multiprocessor's cycle count."""
    return time.perf_counter_ns()
