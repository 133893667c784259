"""What the kernels share whose producer warps fill a pipeline of stages in shared memory."""

from perfkit.lang import device_function, i32

# TMA's 128-byte swizzle repeats every eight rows, so a box must start at a multiple of this.
ALIGNMENT = 1024


@device_function
def advance(stage: int, parity: int, stages: int) -> tuple[int, int]:
    """Returns the next stage and its barriers' phase parity, which flips at each wrap."""
    wraps = stage == stages - 1
    return i32(0 if wraps else stage + 1), i32(parity ^ wraps)
