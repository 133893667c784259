"""Loads a cubin, and packs a launch's arguments so that launching is a single driver call."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NewType

import numpy as np

from perfkit.driver.api import SUCCESS, check, cu
from perfkit.driver.contexts import attribute
from perfkit.driver.streams import Work
from perfkit.driver.tensor_maps import TensorMap
from perfkit.errors import UnsupportedError

# This is the driver's CUfunction.
Function = NewType("Function", object)
# Every card with clusters runs this many blocks in one. A whole H100 or H200 runs twice as many.
PORTABLE_CLUSTER = 8


class LaunchConfig(NamedTuple):
    """All that a launch needs besides its function, its arguments and its stream."""

    grid: tuple[int, ...]
    threads: int | tuple[int, ...]
    shared_bytes: int
    pdl: bool
    cluster: int


def load_function(cubin: bytes, entry: str, shared_bytes: int, cluster: int = 1) -> Function:
    """Loads a kernel into the current context, and allows it this shared memory and cluster."""
    module = check(cu.cuModuleLoadData(cubin))
    function = check(cu.cuModuleGetFunction(module, entry.encode()))
    if shared_bytes:
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if cu.cuFuncSetAttribute(function, limit, shared_bytes)[0] != SUCCESS:
            most = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
            raise UnsupportedError(
                f"it needs {shared_bytes:,} bytes of dynamic shared memory, "
                f"and a block has at most {most:,} in all"
            )
    if cluster > PORTABLE_CLUSTER:
        allowed = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        check(cu.cuFuncSetAttribute(function, allowed, 1))
    return Function(function)


def bind_launches(
    function: Function,
    config: LaunchConfig,
    stream: int,
    values: np.ndarray,
    tensor_maps: Mapping[int, TensorMap],
    keep_alive: object,
) -> list[Work]:
    """Returns a launch for each row of `values`, which holds every argument as 64 bits.

    `tensor_maps` names the columns that are tensor maps. Their values are the matrices' addresses.
    """
    # The driver takes an array of pointers, one to each argument.
    pointers = values.ctypes.data + 8 * np.arange(values.size).reshape(values.shape)
    alive = [keep_alive, values, pointers]
    for column, tensor_map in tensor_maps.items():
        for row in range(len(values)):
            encoded = tensor_map.encode(int(values[row, column]))
            alive.append(encoded)
            pointers[row, column] = encoded.getPtr()
    launch_kernel = cu.cuLaunchKernelEx
    driver_config = _driver_config(config, stream)

    def bound(address: int) -> Work:
        def launch(_alive: object = alive) -> None:
            result = launch_kernel(driver_config, function, address, 0)
            if result[0] != SUCCESS:
                check(result)

        return launch

    first = pointers.ctypes.data
    row_bytes = 8 * values.shape[1]
    return [bound(first + row * row_bytes) for row in range(len(values))]


def _driver_config(config: LaunchConfig, stream: int) -> Any:
    packed = cu.CUlaunchConfig()
    packed.gridDimX, packed.gridDimY, packed.gridDimZ = (*config.grid, 1, 1)[:3]
    block = (config.threads,) if isinstance(config.threads, int) else config.threads
    packed.blockDimX, packed.blockDimY, packed.blockDimZ = (*block, 1, 1)[:3]
    packed.sharedMemBytes = config.shared_bytes
    packed.hStream = cu.CUstream(stream)
    attributes = []
    if config.pdl:
        overlap = cu.CUlaunchAttribute()
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        attributes.append(overlap)
    if config.cluster > 1:
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = config.cluster, 1, 1
        attributes.append(cluster)
    if attributes:
        packed.attrs = attributes
        packed.numAttrs = len(attributes)
    return packed
