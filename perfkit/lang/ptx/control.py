"""Where a thread is, programmatic dependent launch (PDL), and the clocks."""

import time

from perfkit.lang.numba_internals import cuda
from perfkit.lang.primitives import device_function, instruction
from perfkit.lang.types import i64, u32


@device_function
def thread() -> int:
    """threadIdx.x, zero-extended. Numba's is signed, which costs a sign extension per address."""
    return i64(u32(cuda.threadIdx.x))


@device_function
def block() -> int:
    return i64(u32(cuda.blockIdx.x))


@instruction("mov.b64 $0, $1;", "l", "l", pure=True)
def opaque(index: int) -> int:
    """Returns `index`, but hides its known bits from LLVM.

    LLVM turns an addition to bits that it knows to be zero into an OR, which a load cannot take as
    its constant offset.
    """
    return index


@instruction("exit;")
def exit_thread() -> None:
    """Ends this thread, even from inside a device function."""
    raise SystemExit


@instruction("trap;")
def trap() -> None:
    """Ends the launch with an error."""
    raise RuntimeError("the kernel has trapped")


@instruction("griddepcontrol.launch_dependents;")
def griddepcontrol_launch_dependents() -> None:
    """Lets the next launch on the stream begin while this one runs. It needs sm_90.

    Called ahead of `griddepcontrol_wait`, it lets that launch overlap the earlier ones too.
    """


@instruction("griddepcontrol.wait;")
def griddepcontrol_wait() -> None:
    """Waits until the launch before this one has ended. Until then, its writes may be unseen."""


@instruction("mov.u64 $0, %globaltimer;", "l")
def globaltimer() -> int:
    """The time in nanoseconds. It may tick as rarely as once a microsecond."""
    return time.perf_counter_ns()


@instruction("mov.u64 $0, %clock64;", "l")
def clock64() -> int:
    """This SM's cycle count."""
    return time.perf_counter_ns()
