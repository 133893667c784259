"""Launches captured once, so that the GPU can run them again with no help from the host."""

import gc
from typing import Any

from cuda.bindings import driver as cu

from perfkit.device.base import Work
from perfkit.device.driver import SUCCESS, check
from perfkit.device.libraries import Numba


class CaptureError(Exception):
    """The work did something that a graph cannot hold, such as using the default stream."""


class UnjoinedError(CaptureError):
    """The work forked another stream, and did not wait for it."""


class Graph:
    """What `work` queues on `stream`. Call `close` when done with it."""

    def __init__(self, work: Work, stream: int, library: Numba) -> None:
        self.stream = cu.CUstream(stream)
        self.graph = self.executable = self.pool = None
        collecting = gc.isenabled()
        gc.disable()  # Freeing device memory would end the capture.
        try:
            with library.private_pool() as self.pool:
                self.graph = self._capture(work, library.allocates_in_capture)
            self.nodes = int(check(cu.cuGraphGetNodes(self.graph, 0))[1])
            self.executable = check(cu.cuGraphInstantiate(self.graph, 0))
        except BaseException:
            self.close()
            raise
        finally:
            if collecting:
                gc.enable()

    def _capture(self, work: Work, relaxed: bool) -> Any:
        name = "CU_STREAM_CAPTURE_MODE_" + ("RELAXED" if relaxed else "THREAD_LOCAL")
        check(cu.cuStreamBeginCapture(self.stream, getattr(cu.CUstreamCaptureMode, name)))
        try:
            work()
        except BaseException as error:
            status, graph = cu.cuStreamEndCapture(self.stream)
            if status == SUCCESS:
                cu.cuGraphDestroy(graph)
            if isinstance(error, Exception):
                raise CaptureError(str(error)) from None
            raise
        status, graph = cu.cuStreamEndCapture(self.stream)
        if status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNJOINED:
            raise UnjoinedError
        if status != SUCCESS:
            raise CaptureError(status.name)
        return graph

    def __call__(self) -> None:
        check(cu.cuGraphLaunch(self.executable, self.stream))

    def kernels(self) -> list[dict[str, Any]]:
        """What the driver knows of each kernel in the graph, whichever library compiled it."""
        found = []
        for node in check(cu.cuGraphGetNodes(self.graph, self.nodes))[0]:
            if check(cu.cuGraphNodeGetType(node)) != cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
                continue
            status, launch = cu.cuGraphKernelNodeGetParams(node)
            if status != SUCCESS:
                continue
            facts = {
                "blocks": launch.gridDimX * launch.gridDimY * launch.gridDimZ,
                "threads": launch.blockDimX * launch.blockDimY * launch.blockDimZ,
            }
            for fact, name in (("registers", "NUM_REGS"), ("local_bytes", "LOCAL_SIZE_BYTES")):
                key = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                status, value = cu.cuFuncGetAttribute(key, launch.func)
                facts[fact] = value if status == SUCCESS else None
            found.append(facts)
        return found

    def close(self) -> None:
        # Unchecked: after a fault in a kernel, every call fails.
        if self.executable is not None:
            cu.cuGraphExecDestroy(self.executable)
        if self.graph is not None:
            cu.cuGraphDestroy(self.graph)
        self.graph = self.executable = self.pool = None
