"""Streams, and the events that order them."""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from perfkit.arrays import is_tensor
from perfkit.driver.api import check, cu
from perfkit.driver.contexts import context, context_of_stream, inside
from perfkit.errors import UsageError

# The handles up to this one all name a default stream.
LAST_DEFAULT_STREAM = 2
# Calling one of these queues launches or copies, whose arguments are already bound.
Work = Callable[[], object]


def in_sequence(steps: Sequence[Work]) -> Work:
    def each() -> None:
        for step in steps:
            step()

    return steps[0] if len(steps) == 1 else each


def new_stream() -> int:
    """Creates a blocking stream.

    Work on the default stream is ordered with it, and breaks its capture instead of escaping it.
    """
    context()
    return int(check(cu.cuStreamCreate(0)))


class Event:
    """A CUDA event on one stream, which other streams of any card can wait for."""

    def __init__(self, stream: int) -> None:
        self.stream = stream
        with inside(context_of_stream(stream)):
            self._event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
        weakref.finalize(self, cu.cuEventDestroy, self._event).atexit = False

    def record(self) -> None:
        check(cu.cuEventRecord(self._event, self.stream))

    def make_wait(self, other: int) -> None:
        """Makes the stream `other` wait for the work that came before the last `record`."""
        check(cu.cuStreamWaitEvent(other, self._event, 0))


def wait_for(stream: int) -> None:
    check(cu.cuStreamSynchronize(stream))


def is_capturing(stream: int) -> bool:
    status = check(cu.cuStreamIsCapturing(stream))
    return bool(status != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)


def stream_handle(stream: Any, array: object = None) -> int:
    """The handle of any library's stream. None means the current stream of `array`'s library."""
    if stream is None and is_tensor(array):
        stream = sys.modules["torch"].cuda.current_stream()
    elif stream is None and type(array).__module__.startswith("cupy"):
        stream = sys.modules["cupy"].cuda.get_current_stream()
    if stream is None or isinstance(stream, int):
        return stream or 0
    for attribute in ("cuda_stream", "ptr", "handle"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute) or 0)
    raise UsageError(f"stream is a {type(stream).__name__}; pass a Numba, CuPy or PyTorch stream.")
