"""Moves chunks, of one float or of four, between global memory and a thread's registers."""

import functools
from typing import Any

from perfkit.device import ptx
from perfkit.device.inline import device_function

# About as many threads as a large card runs at once, and as many floats as they keep in flight.
WAVE_THREADS = 1 << 18
WAVE_FLOATS = 16 * WAVE_THREADS


@functools.cache
def chunk_access(width: int, streaming: bool = False) -> tuple[Any, Any]:
    """`load` and `store` for chunks of `width`. `values` is a local array, and `at` a constant."""
    load1, load4 = (ptx.stream1, ptx.stream4) if streaming else (ptx.load1, ptx.load4)

    @device_function
    def load(values: Any, at: int, x: Any, index: int, inside: bool, fill: float) -> None:
        if width == 1:
            values[at] = load1(x, index, inside, fill)
        else:
            values[at], values[at + 1], values[at + 2], values[at + 3] = load4(
                x, index, inside, fill
            )

    @device_function
    def store(out: Any, index: int, values: Any, at: int) -> None:
        if width == 1:
            out[index] = values[at]
        else:
            ptx.store4(out, index, values[at], values[at + 1], values[at + 2], values[at + 3])

    return load, store
