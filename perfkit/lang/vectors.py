"""Vector access: moves one float or four between global memory and a thread's registers."""

import functools

from perfkit.lang import ptx
from perfkit.lang.primitives import device_function
from perfkit.lang.types import DeviceFunction, LocalArray, Pointer

# A large card runs about this many threads at once, which is one wave.
WAVE_THREADS = 1 << 18
# One wave keeps about this many floats in flight.
WAVE_FLOATS = 16 * WAVE_THREADS


@functools.cache
def vector_access(width: int, no_allocate: bool = False) -> tuple[DeviceFunction, DeviceFunction]:
    """Returns `load` and `store` for vectors of `width` floats.

    Both move the elements from values[at] on, and `at` must be a compile-time constant. Where
    `inside` is false, `load` reads nothing and gives `fill`. `no_allocate` loads bypass L1.
    """
    load1 = ptx.ld_no_allocate_f32 if no_allocate else ptx.ld_f32
    load4 = ptx.ld_no_allocate_v4_f32 if no_allocate else ptx.ld_v4_f32

    @device_function
    def load(
        values: LocalArray, at: int, x: Pointer, index: int, inside: bool, fill: float
    ) -> None:
        if width == 1:
            values[at] = load1(x, index, inside, fill)
        else:
            loaded = load4(x, index, inside, fill)
            values[at], values[at + 1], values[at + 2], values[at + 3] = loaded

    @device_function
    def store(out: Pointer, index: int, values: LocalArray, at: int) -> None:
        if width == 1:
            out[index] = values[at]
        else:
            ptx.st_v4_f32(out, index, values[at], values[at + 1], values[at + 2], values[at + 3])

    return load, store
