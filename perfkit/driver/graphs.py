"""CUDA graphs: launches that are captured once, and then replayed without the host's help."""

import gc
from contextlib import AbstractContextManager
from typing import Any

from perfkit.driver.api import SUCCESS, check, cu
from perfkit.driver.streams import Work
from perfkit.spec import LaunchedKernel


class CaptureError(Exception):
    """The work did something that a graph cannot hold, such as using the default stream."""


class UnjoinedError(CaptureError):
    """The work forked another stream, and did not wait for it."""


class Graph:
    """The graph of what `work` queues on `stream`. Call it to launch it, and `close` it after use.

    pool: is entered during the capture. The memory pool that it gives lives as long as the graph.
    relaxed: lets `work` make calls that a capture otherwise forbids, such as allocating.
    """

    def __init__(
        self, work: Work, stream: int, pool: AbstractContextManager[object], relaxed: bool
    ) -> None:
        self.stream = cu.CUstream(stream)
        self.graph = self.executable = None
        self.pool: object = None
        collecting = gc.isenabled()
        gc.disable()  # Freeing device memory would end the capture.
        try:
            with pool as self.pool:
                self.graph = self._capture(work, relaxed)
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

    def kernels(self) -> list[LaunchedKernel]:
        """What the driver knows of each kernel in the graph, whichever library compiled it."""
        found = []
        for node in check(cu.cuGraphGetNodes(self.graph, self.nodes))[0]:
            if check(cu.cuGraphNodeGetType(node)) != cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
                continue
            status, launch = cu.cuGraphKernelNodeGetParams(node)
            if status != SUCCESS:
                continue
            found.append(
                LaunchedKernel(
                    blocks=launch.gridDimX * launch.gridDimY * launch.gridDimZ,
                    threads=launch.blockDimX * launch.blockDimY * launch.blockDimZ,
                    registers=_attribute(launch.func, "NUM_REGS"),
                    local_bytes=_attribute(launch.func, "LOCAL_SIZE_BYTES"),
                )
            )
        return found

    def close(self) -> None:
        # The statuses are not checked, because every call fails after a kernel has faulted.
        if self.executable is not None:
            cu.cuGraphExecDestroy(self.executable)
        if self.graph is not None:
            cu.cuGraphDestroy(self.graph)
        self.graph = self.executable = self.pool = None


def _attribute(function: object, name: str) -> int | None:
    key = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    status, value = cu.cuFuncGetAttribute(key, function)
    return value if status == SUCCESS else None
