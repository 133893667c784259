"""How Numba, CuPy and PyTorch each see the harness's memory and streams on a GPU."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from perfkit.device.views import BFLOAT16, View
from perfkit.errors import describe

TITLES = {"numba": "Numba", "cupy": "CuPy", "torch": "PyTorch"}


def why_not_importable(module: str) -> str | None:
    title = TITLES.get(module, module)
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        return f"{title} is not installed" if error.name == module else f"{title}: {error}"
    except Exception as error:  # A broken installation can raise anything.
        return f"{title} cannot be imported: {describe(error)}"
    return None


class Numba:
    # Whether it may allocate while a graph is being captured. Numba may not: it would free memory
    # that the graph goes on using. PyTorch asks for that permission by itself.
    allocates_in_capture = False

    def why_not(self) -> str | None:
        return None

    def wrap(self, view: View) -> Any:
        from cuda.bindings.driver import CUdeviceptr
        from numba import cuda

        memory = cuda.cudadrv.driver.MemoryPointer(
            cuda.current_context(), CUdeviceptr(view.address), view.extent[1], owner=view
        )
        array = cuda.cudadrv.devicearray.DeviceNDArray
        return array(view.shape, view.strides, view.dtype, gpu_data=memory)

    def stream(self, handle: int) -> Any:
        from numba import cuda

        return cuda.external_stream(handle)

    def using(self, stream: Any) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()  # Numba has no current stream.

    def private_pool(self) -> AbstractContextManager[Any]:
        """Sends allocations to a pool of their own, which lasts as long as the value given."""
        return contextlib.nullcontext()

    def release(self) -> None:
        from numba import cuda

        cuda.current_context().memory_manager.deallocations.clear()


class CuPy(Numba):
    allocates_in_capture = True

    def why_not(self) -> str | None:
        return why_not_importable("cupy")

    def wrap(self, view: View) -> Any:
        import cupy

        memory = cupy.cuda.UnownedMemory(view.address, view.extent[1], view)
        pointer = cupy.cuda.MemoryPointer(memory, 0)
        return cupy.ndarray(view.shape, view.dtype, pointer, view.strides)

    def stream(self, handle: int) -> Any:
        import cupy

        if hasattr(cupy.cuda.Stream, "from_external"):
            return cupy.cuda.Stream.from_external(super().stream(handle))
        return cupy.cuda.ExternalStream(handle)

    def using(self, stream: Any) -> AbstractContextManager[Any]:
        return stream

    @contextlib.contextmanager
    def private_pool(self) -> Iterator[Any]:
        import cupy

        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            yield pool

    def release(self) -> None:
        sys.modules["cupy"].get_default_memory_pool().free_all_blocks()


class Torch(Numba):
    def why_not(self) -> str | None:
        if reason := why_not_importable("torch"):
            return reason
        return None if sys.modules["torch"].cuda.is_available() else "this PyTorch has no CUDA"

    def wrap(self, view: View) -> Any:
        import torch

        # The interface has no name for bfloat16, so that travels as integers of its size.
        typestr = "<i2" if view.dtype == BFLOAT16 else view.dtype.str
        interface: dict[str, Any] = {
            "shape": view.shape,
            "strides": view.strides,
            "typestr": typestr,
        }
        interface |= {"data": (view.address, False), "version": 2}
        holder = SimpleNamespace(__cuda_array_interface__=interface, view=view)
        tensor = torch.as_tensor(holder, device="cuda")
        return tensor.view(torch.bfloat16) if view.dtype == BFLOAT16 else tensor

    def stream(self, handle: int) -> Any:
        return sys.modules["torch"].cuda.ExternalStream(handle)

    def using(self, stream: Any) -> AbstractContextManager[Any]:
        return sys.modules["torch"].cuda.stream(stream)

    @contextlib.contextmanager
    def private_pool(self) -> Iterator[Any]:
        import torch

        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            yield pool

    def release(self) -> None:
        sys.modules["torch"].cuda.empty_cache()


@functools.cache
def library(name: str) -> Numba:
    return {"numba": Numba, "cupy": CuPy, "torch": Torch}[name]()
