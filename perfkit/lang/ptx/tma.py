"""Copies by the Tensor Memory Accelerator (TMA), on sm_90 and later.

A box is the tile that one copy moves. Its address in shared memory must be a multiple of 1024.
"""

import numpy as np

from perfkit.driver import TensorMap, host_bytes
from perfkit.lang import simulator
from perfkit.lang.primitives import instruction
from perfkit.lang.ptx.barriers import emulate_arrival
from perfkit.lang.types import Pointer


@instruction("fence.proxy.async.shared::cta;")
def fence_proxy_async() -> None:
    """Makes this thread's writes to shared memory visible to TMA and to `wgmma`."""


@instruction(
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];",
    "",
    "rprr",
)
def cp_async_bulk(address: int, source: Pointer, index: int, nbytes: int, barrier: int) -> None:
    """Starts copying contiguous bytes, which arrive at `barrier`. All must be multiples of 16."""
    per_vector = 16 // source.items.itemsize
    for vector in range(nbytes // 16):
        values = source.run(index + vector * per_vector, per_vector)
        simulator.shared().at(address + 16 * vector, 16, np.int8)[:] = values.view(np.int8)
    emulate_arrival(barrier, 0, -nbytes)


def _box(tensor_map: TensorMap, address: int, row: int, col: int) -> tuple[np.ndarray, np.ndarray]:
    """For the emulations: the box's shared addresses, and its bytes that lie inside the matrix."""
    matrix = tensor_map.matrix
    size = matrix.dtype.itemsize
    if address % 1024 or not tensor_map.possible:
        raise ValueError("a misaligned box")
    shape = matrix.shape[0], matrix.shape[1] * size
    raw = host_bytes(*matrix.extent)
    whole: np.ndarray = np.ndarray(shape, np.uint8, raw, 0, (tensor_map.pitch, 1))
    places = simulator.swizzled(address + np.arange(tensor_map.rows * TensorMap.WIDTH)).reshape(
        tensor_map.rows, -1
    )
    return places, whole[row : row + tensor_map.rows, col * size : col * size + TensorMap.WIDTH]


@instruction("prefetch.tensormap [$0];", "", "l")
def prefetch_tensormap(tensor_map: TensorMap) -> None:
    """Starts fetching the tensor map, which TMA needs before it can move any data."""


@instruction(
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    " [$0], [$1, {$3, $2}], [$4];",
    "",
    "rlrrr",
)
def tma_load_2d(address: int, tensor_map: TensorMap, row: int, col: int, barrier: int) -> None:
    """Starts fetching the box whose corner is at `row` and `col`. Its bytes arrive at `barrier`."""
    places, inside = _box(tensor_map, address, row, col)
    memory = simulator.shared().dynamic()
    memory[places] = 0
    memory[places[: len(inside), : inside.shape[1]]] = inside
    emulate_arrival(barrier, 0, -places.size)


@instruction(
    "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$1, {$3, $2}], [$0];"
    " cp.async.bulk.commit_group;",
    "",
    "rlrr",
)
def tma_store_2d(address: int, tensor_map: TensorMap, row: int, col: int) -> None:
    places, inside = _box(tensor_map, address, row, col)
    inside[:] = simulator.shared().dynamic()[places[: len(inside), : inside.shape[1]]]


@instruction("cp.async.bulk.wait_group.read 0;")
def tma_store_wait_read() -> None:
    """Waits until TMA has read the shared memory of all of this thread's stores."""
