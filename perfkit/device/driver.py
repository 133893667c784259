"""The CUDA driver: finding the card, checking calls, contexts, streams and memory."""

import functools
import sys
import threading
import weakref
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from perfkit.device.base import Card, Memory
from perfkit.device.views import SIMULATED, is_tensor
from perfkit.errors import DeviceError, UsageError

SUCCESS = cu.CUresult.CUDA_SUCCESS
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


def _free(address: int) -> None:
    context()  # The collector may run on a thread that has never used the card.
    cu.cuMemFree(address)  # Unchecked: after a fault in a kernel, every call fails.


def write(address: int, data: np.ndarray, stream: int = 0) -> None:
    """Copies a dense host array to the card, and waits."""
    context()
    check(cu.cuMemcpyHtoDAsync(address, data.ctypes.data, data.nbytes, stream))
    check(cu.cuStreamSynchronize(stream))


def read(address: int, nbytes: int, stream: int = 0) -> np.ndarray:
    context()
    data = np.empty(nbytes, np.uint8)
    if nbytes:
        check(cu.cuMemcpyDtoHAsync(data.ctypes.data, address, nbytes, stream))
    check(cu.cuStreamSynchronize(stream))
    return data
