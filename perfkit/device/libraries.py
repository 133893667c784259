"""How Numba, CuPy and PyTorch each see the harness's memory and streams on a GPU."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import numpy as np

from perfkit.arrays import torch_dtype
from perfkit.driver import CaptureError, View
from perfkit.errors import why_not_importable
from perfkit.lang import cuda, numba_internals
from perfkit.spec import Library


class Numba:
    """Wraps memory and streams in one library's types. The other adapters derive from this one."""

    # This says whether the library may allocate while a graph is captured. Numba may not, as it
    # would free memory that the graph goes on using. PyTorch asks for that permission by itself.
    allocates_in_capture = False

    def why_not(self) -> str | None:
        return None

    def wrap(self, view: View) -> object:
        return numba_internals.device_array(view)

    def stream(self, handle: int) -> object:
        return cuda.external_stream(handle)

    def using(self, stream: Any) -> AbstractContextManager[object]:
        return contextlib.nullcontext()  # Numba has no current stream.

    def private_pool(self) -> AbstractContextManager[object]:
        """Sends allocations to a pool of their own, which lasts as long as the value given."""
        return contextlib.nullcontext()

    def release(self) -> None:
        """Frees the memory that the library has cached."""
        numba_internals.free_pending_memory()


class CuPy(Numba):
    """CuPy's arrays, streams and memory pools."""

    allocates_in_capture = True

    def why_not(self) -> str | None:
        return why_not_importable("cupy")

    def wrap(self, view: View) -> object:
        import cupy

        memory = cupy.cuda.UnownedMemory(view.address, view.extent[1], view)
        pointer = cupy.cuda.MemoryPointer(memory, 0)
        return cupy.ndarray(view.shape, view.dtype, pointer, view.strides)

    def stream(self, handle: int) -> object:
        import cupy

        if hasattr(cupy.cuda.Stream, "from_external"):
            return cupy.cuda.Stream.from_external(super().stream(handle))
        return cupy.cuda.ExternalStream(handle)

    def using(self, stream: Any) -> AbstractContextManager[object]:
        return stream

    @contextlib.contextmanager
    def private_pool(self) -> Iterator[object]:
        import cupy

        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            yield pool

    def release(self) -> None:
        sys.modules["cupy"].get_default_memory_pool().free_all_blocks()


class Torch(Numba):
    """PyTorch's tensors, streams and memory pools."""

    def why_not(self) -> str | None:
        if reason := why_not_importable("torch"):
            return reason
        return None if sys.modules["torch"].cuda.is_available() else "this PyTorch has no CUDA"

    def wrap(self, view: View) -> object:
        import torch

        # The interface has no name for bfloat16 or fp8, so all types travel as integers.
        typestr = np.dtype(f"i{view.dtype.itemsize}").str
        interface: dict[str, object] = {
            "shape": view.shape,
            "strides": view.strides,
            "typestr": typestr,
        }
        interface |= {"data": (view.address, False), "version": 2}
        holder = SimpleNamespace(__cuda_array_interface__=interface, view=view)
        return torch.as_tensor(holder, device="cuda").view(torch_dtype(view.dtype))

    def stream(self, handle: int) -> object:
        return sys.modules["torch"].cuda.ExternalStream(handle)

    def using(self, stream: Any) -> AbstractContextManager[object]:
        return sys.modules["torch"].cuda.stream(stream)

    @contextlib.contextmanager
    def private_pool(self) -> Iterator[object]:
        import torch

        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise CaptureError(f"PyTorch's {backend} allocator has no private pools")
        pool = torch.cuda.MemPool()
        # `torch.compile` frees cuBLAS's workspace whenever it records a CUDA graph of its own. If
        # it may do so, our graph must get another workspace, inside the pool.
        trees = sys.modules.get("torch._inductor.cudagraph_trees")
        own_workspace = trees.clear_cublas_manager() if trees else contextlib.nullcontext()
        # Only this thread's allocations go to the pool, so backward passes must run on it too.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, torch.cuda.use_mem_pool(pool), own_workspace:
            yield pool

    def release(self) -> None:
        sys.modules["torch"].cuda.empty_cache()


@functools.cache
def adapter(library: Library) -> Numba:
    return {"numba": Numba, "cupy": CuPy, "torch": Torch}[library]()
