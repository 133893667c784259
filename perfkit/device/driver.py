"""The CUDA driver: finding the card, checking calls, contexts, streams and memory."""

import contextlib
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from perfkit.device.base import Card, Memory
from perfkit.device.views import SIMULATED, is_tensor
from perfkit.errors import DeviceError, UsageError

SUCCESS = cu.CUresult.CUDA_SUCCESS
# The handles up to this one all name a default stream.
LAST_DEFAULT_STREAM = 2
_first: list[Any] = []
_first_lock = threading.Lock()


def check(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which gives its status first."""
    status, *values = result
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if status != SUCCESS:
        raise DeviceError(f"the CUDA driver answered {status.name}")
    return values[0] if len(values) == 1 else values


@functools.cache
def why_no_gpu() -> str | None:
    """None where a GPU can be used. This makes no context, so it takes none of the card."""
    if SIMULATED:
        return "no GPU: NUMBA_ENABLE_CUDASIM is set"
    try:
        (status,) = cu.cuInit(0)
    except Exception:  # Which exception a missing libcuda raises depends on the bindings' version.
        return "no GPU: the NVIDIA driver is not installed"
    if status != SUCCESS:
        return f"no GPU: the driver answered {status.name}"
    return None if check(cu.cuDeviceGetCount()) else "no GPU: the driver sees no card"


def context() -> int:
    """This thread's context. A thread without one gets the one that perfkit used first."""
    if reason := why_no_gpu():
        raise DeviceError(reason)
    current = check(cu.cuCtxGetCurrent())
    if not _first:
        with _first_lock:
            if not _first:
                _first.append(check(cu.cuDevicePrimaryCtxRetain(_device())))
    if not int(current):
        current = _first[0]
        check(cu.cuCtxSetCurrent(current))
    return int(current)


@functools.cache
def context_of_card(ordinal: int) -> int:
    if reason := why_no_gpu():
        raise DeviceError(reason)
    if not 0 <= ordinal < (count := check(cu.cuDeviceGetCount())):
        raise UsageError(f"There is no card {ordinal}: the driver sees {count}, counted from 0.")
    return int(check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(ordinal)))))


def is_on_card_of(context: int, address: int) -> bool:
    owner = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    with inside(context):
        return int(check(cu.cuPointerGetAttribute(owner, address))) == int(_device())


def context_of_stream(stream: int) -> int:
    return int(check(cu.cuStreamGetCtx(stream)))


@contextlib.contextmanager
def inside(other: int) -> Iterator[None]:
    """Makes another context this thread's own for a while."""
    check(cu.cuCtxPushCurrent(cu.CUcontext(other)))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


def enable_peer_access(contexts: Sequence[int]) -> bool:
    """Lets kernels in each of these contexts reach the others' memory, if the cards can."""
    devices = {}
    for each in contexts:
        with inside(each):
            devices[each] = _device()
    for own, other in itertools.permutations(devices, 2):
        if not check(cu.cuDeviceCanAccessPeer(devices[own], devices[other])):
            return False
        with inside(own):
            answer = cu.cuCtxEnablePeerAccess(cu.CUcontext(other), 0)
        if answer[0] != cu.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED:
            check(answer)
    return True


def _device() -> Any:
    if _first and not int(check(cu.cuCtxGetCurrent())):
        check(cu.cuCtxSetCurrent(_first[0]))
    status, device = cu.cuCtxGetDevice()
    return device if status == SUCCESS else check(cu.cuDeviceGet(0))


def card() -> Card:
    """The card that this thread's launches go to."""
    if reason := why_no_gpu():
        raise DeviceError(reason)
    return _card(int(_device()))


def processors() -> int:
    """The card's multiprocessors. With no GPU, launches are planned as for a large one."""
    return 132 if why_no_gpu() else card().processors


def arch() -> int:
    """The card's architecture. With no GPU, launches are planned as for sm_90."""
    return 90 if why_no_gpu() else card().arch


@functools.cache
def _card(ordinal: int) -> Card:
    device = check(cu.cuDeviceGet(ordinal))

    def attribute(name: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(key, device)))

    version = check(cu.cuDriverGetVersion())
    return Card(
        kind="gpu",
        name=check(cu.cuDeviceGetName(128, device)).split(b"\0")[0].decode().strip(),
        arch=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        processors=attribute("MULTIPROCESSOR_COUNT"),
        cache_bytes=attribute("L2_CACHE_SIZE"),
        memory_bytes=int(check(cu.cuDeviceTotalMem(device))),
        driver=f"CUDA {version // 1000}.{version % 1000 // 10}",
    )


def bus_id() -> str:
    return str(check(cu.cuDeviceGetPCIBusId(32, _device())).split(b"\0")[0].decode().strip())


def new_stream() -> int:
    """A blocking stream: work on the default stream orders with it, and breaks its capture."""
    context()
    return int(check(cu.cuStreamCreate(0)))


class Marker:
    """A place in a stream that other streams, of any card, can wait for."""

    def __init__(self, stream: int) -> None:
        self.stream = stream
        with inside(context_of_stream(stream)):
            self.event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
        weakref.finalize(self, cu.cuEventDestroy, self.event).atexit = False

    def place(self) -> None:
        check(cu.cuEventRecord(self.event, self.stream))

    def hold_back(self, other: int) -> None:
        check(cu.cuStreamWaitEvent(other, self.event, 0))


def wait_for(stream: int) -> None:
    check(cu.cuStreamSynchronize(stream))


def is_capturing(stream: int) -> bool:
    status = check(cu.cuStreamIsCapturing(stream))
    return bool(status != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)


def stream_handle(stream: Any, array: Any = None) -> int:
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


def free_bytes() -> int:
    context()
    return int(check(cu.cuMemGetInfo())[0])


def allocate(nbytes: int) -> Memory:
    """Device memory, freed when the last reference to it goes."""
    context()
    memory = Memory(int(check(cu.cuMemAlloc(max(nbytes, 1)))), nbytes)
    weakref.finalize(memory, _free, memory.address).atexit = False
    return memory


def allocate_pinned(nbytes: int) -> Memory:
    """Host memory that every card can copy to and from without the host's help."""
    context()
    memory = Memory(int(check(cu.cuMemHostAlloc(nbytes, cu.CU_MEMHOSTALLOC_PORTABLE))), nbytes)
    weakref.finalize(memory, _free, memory.address, cu.cuMemFreeHost).atexit = False
    return memory


def queue_copy(target: int, source: int, nbytes: int, stream: int) -> None:
    """Between any two of the cards' memories and pinned memory."""
    check(cu.cuMemcpyAsync(target, source, nbytes, stream))


def _free(address: int, free: Any = cu.cuMemFree) -> None:
    context()  # The collector may run on a thread that has never used the card.
    free(address)  # Unchecked: after a fault in a kernel, every call fails.


def write(address: int, data: np.ndarray, stream: int = 0) -> None:
    """Copies a dense host array to the card, and waits."""
    context()
    check(cu.cuMemcpyHtoDAsync(address, data.ctypes.data, data.nbytes, stream))
    check(cu.cuStreamSynchronize(stream))


def read_when_idle(address: int, nbytes: int) -> np.ndarray:
    """`read`, after all work of this thread's card, on whichever stream."""
    context()
    check(cu.cuCtxSynchronize())
    return read(address, nbytes)


def read(address: int, nbytes: int, stream: int = 0) -> np.ndarray:
    context()
    data = np.empty(nbytes, np.uint8)
    if nbytes:
        check(cu.cuMemcpyDtoHAsync(data.ctypes.data, address, nbytes, stream))
    check(cu.cuStreamSynchronize(stream))
    return data
