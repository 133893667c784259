"""Primitives on shared memory: plain accesses, asynchronous copies, clusters, the copy engine
(TMA), and the barriers that tell when data has arrived."""

import dataclasses
import time
from typing import Any

import numpy as np

from perfkit.device import simulator
from perfkit.device.base import host_bytes
from perfkit.device.inline import instruction
from perfkit.device.ptx import f32, i32
from perfkit.device.views import Boxes

# About ten seconds. A wait that takes longer is a bug, and ends the launch with an error.
PATIENCE_CYCLES = 2**34


def at(address: int, count: int, dtype: Any) -> np.ndarray:
    """For the twins: aligned elements of this block's dynamic shared memory."""
    memory, nbytes = simulator.shared().dynamic(), count * np.dtype(dtype).itemsize
    if address % nbytes or not 0 <= address <= len(memory) - nbytes:
        raise IndexError(f"{nbytes} bytes at {address} of {len(memory)} shared ones")
    return memory[address : address + nbytes].view(dtype)


def swizzled(addresses: np.ndarray) -> np.ndarray:
    """For the twins: where the bytes of a box really lie."""
    return addresses ^ (addresses >> 7 & 7) << 4


@instruction("{.reg .u64 a; cvta.to.shared.u64 a, $1; cvt.u32.u64 $0, a;}", "r", "p", pure=True)
def address_of(array: Any, index: int) -> int:
    """The address of array[index], for the array `cuda.shared.array(0, ...)` of bytes."""
    return i32(index)


@instruction("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "rrrr", "r")
def load4(address: int) -> tuple[int, ...]:
    return tuple(at(address, 4, i32))


@instruction("ld.shared.f32 $0, [$1];", "f", "r")
def load_float(address: int) -> float:
    return at(address, 1, f32)[0]


@instruction("{.reg .pred p; setp.ne.b32 p, $2, 0; @p st.shared.f32 [$0], $1;}", "", "sfr")
def store_if(array: Any, index: int, value: float, chosen: bool) -> None:
    """For any shared array. Behind a branch, its address would be worked out only at the last."""
    if chosen:
        array[index] = value


@instruction("st.shared.f32 [$0], $1;", "", "rf")
def store_float(address: int, value: float) -> None:
    at(address, 1, f32)[0] = value


@instruction("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", "", "rrrrr")
def store4(address: int, a: int, b: int, c: int, d: int) -> None:
    at(address, 4, i32)[:] = a, b, c, d


@instruction("st.shared.v2.f32 [$0], {$1, $2};", "", "rff")
def store_pair(address: int, a: float, b: float) -> None:
    at(address, 2, f32)[:] = a, b


@instruction("bar.warp.sync -1;")
def sync_warp() -> None:
    """Each lane sees what the others wrote to shared memory before this."""
    simulator.exchange(None)


@instruction("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", "rrrr", "r")
def load_matrices(address: int) -> tuple[int, ...]:
    """Four matrices of eight 16-byte rows. Lane 8i + r names row r of matrix i, and lane 4g + t
    gets word t of row g of each."""
    lane, addresses = simulator.exchange(address)
    return tuple(at(addresses[8 * i + lane // 4], 4, i32)[lane % 4] for i in range(4))


# Asynchronous copies, on sm_80 and later


@instruction("cp.async.cg.shared.global [$0], [$1], 16, $2;", "", "rpr")
def copy16(address: int, source: Any, index: int, nbytes: int) -> None:
    """Starts copying 16 aligned bytes. With `nbytes` 0, it reads nothing and writes zeros."""
    count = 16 // source.items.itemsize
    at(address, 16, np.int8)[:] = source.run(index, count).view(np.int8) if nbytes else 0


@instruction("cp.async.commit_group;")
def commit_copies() -> None:
    """Makes a group of this thread's copies since the last group."""


def copies_done(pending: int) -> Any:
    @instruction(f"cp.async.wait_group {pending};")
    def wait() -> None:
        """Waits until at most `pending` of this thread's groups are unfinished."""

    return wait


# Barriers of 8 bytes, on sm_90 and later. A phase ends once enough threads have arrived and all the
# bytes that they announced have too.


@dataclasses.dataclass
class _Barrier:
    count: int = 0
    arrived: int = 0
    due: int = 0
    phase: int = 0


def _barrier(address: int) -> _Barrier:
    return simulator.shared().of_block(int(address), _Barrier)


def _advance(address: int, arrivals: int, nbytes: int) -> None:
    with simulator.ATOMIC:
        state = _barrier(address)
        state.arrived, state.due = state.arrived + arrivals, state.due + nbytes
        if (state.arrived, state.due) == (state.count, 0):
            state.arrived, state.phase = 0, state.phase ^ 1


@instruction("mbarrier.init.shared::cta.b64 [$0], $1;", "", "rr")
def make_barrier(address: int, count: int) -> None:
    at(address, 1, np.int64)[:] = 0
    _barrier(address).count = count


@instruction(
    "{.reg .pred p; setp.ne.b32 p, $1, 0; @p mbarrier.arrive.shared::cta.b64 _, [$0];}", "", "rr"
)
def arrive(barrier: int, chosen: bool) -> None:
    if chosen:
        _advance(barrier, 1, 0)


@instruction("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "", "rr")
def arrive_expecting(barrier: int, nbytes: int) -> None:
    _advance(barrier, 1, nbytes)


def _waiting(order: str) -> Any:
    attempt = f"mbarrier.try_wait.parity{order}.shared::cta.b64 p, [$0], $1; @p bra DONE;"

    @instruction(
        f"{{.reg .pred p; .reg .u64 a, b; {attempt} mov.u64 a, %clock64; AGAIN: {attempt}"
        f" mov.u64 b, %clock64; sub.u64 b, b, a; setp.lt.u64 p, b, {PATIENCE_CYCLES};"
        " @p bra AGAIN; trap; DONE:}",
        "",
        "rr",
    )
    def wait(barrier: int, parity: int) -> None:
        """Waits for the end of the phase of this parity. The first phase is the even one."""
        deadline = time.monotonic() + simulator.PATIENCE_S
        while _barrier(barrier).phase == parity:
            if time.monotonic() > deadline:
                raise TimeoutError("a barrier's phase never ended")
            time.sleep(0.01)

    return wait


# After the second, a thread also sees what the cluster's other blocks sent.
wait, wait_for_sent = _waiting(""), _waiting(".acquire.cluster")


@instruction("fence.proxy.async.shared::cta;")
def publish() -> None:
    """Shows this thread's writes to shared memory to the copy engine and to `wgmma`."""


# Clusters, on sm_90 and later. The simulator runs blocks in turn, so only a later one can receive.


@instruction("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;")
def join_cluster() -> None:
    """Tells the cluster that this warp runs, and has made its barriers."""


@instruction("barrier.cluster.wait.aligned;")
def cluster_joined() -> None:
    """Waits until every warp of the cluster has joined."""


@instruction(
    "{.reg .b32 a, b; mapa.shared::cluster.u32 a, $1, $0; mapa.shared::cluster.u32 b, $3, $0;"
    " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [a], $2, [b];}",
    "",
    "rrfr",
)
def send_float(rank: int, address: int, value: float, barrier: int) -> None:
    """Stores into the cluster's block `rank`. Four bytes arrive at that block's `barrier`."""
    with simulator.shared().of_cluster(rank):
        store_float(address, value)
        _advance(barrier, 0, -4)


# The copy engine, on sm_90 and later. A box's address is a multiple of 1024.


@instruction("{.reg .pred p; elect.sync _|p, -1; selp.b32 $0, 1, 0, p;}", "r")
def is_elected() -> int:
    """True in one lane of the warp, and always the same one. All 32 must call."""
    return simulator.exchange(None)[0] == 0


def _box(boxes: Boxes, address: int, row: int, col: int) -> tuple[np.ndarray, np.ndarray]:
    """The box's shared addresses, and its bytes in the matrix, of which there may be fewer."""
    matrix, size = boxes.matrix, boxes.matrix.dtype.itemsize
    if address % 1024 or not boxes.possible:
        raise ValueError("a misaligned box")
    shape, raw = (matrix.shape[0], matrix.shape[1] * size), host_bytes(*matrix.extent)
    whole: np.ndarray = np.ndarray(shape, np.uint8, raw, 0, (boxes.pitch, 1))
    places = swizzled(address + np.arange(boxes.rows * Boxes.WIDTH)).reshape(boxes.rows, -1)
    return places, whole[row : row + boxes.rows, col * size : col * size + Boxes.WIDTH]


@instruction(
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    " [$0], [$1, {$3, $2}], [$4];",
    "",
    "rlrrr",
)
def load_box(address: int, boxes: Boxes, row: int, col: int, barrier: int) -> None:
    """Starts fetching the box whose corner is at `row` and `col`. Its bytes arrive at `barrier`."""
    (places, inside), memory = _box(boxes, address, row, col), simulator.shared().dynamic()
    memory[places] = 0
    memory[places[: len(inside), : inside.shape[1]]] = inside
    _advance(barrier, 0, -places.size)


@instruction("prefetch.tensormap [$0];", "", "l")
def prefetch_map(boxes: Boxes) -> None:
    """Starts fetching the description of `boxes`, which the engine needs before any data."""


@instruction(
    "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$1, {$3, $2}], [$0];"
    " cp.async.bulk.commit_group;",
    "",
    "rlrr",
)
def store_box(address: int, boxes: Boxes, row: int, col: int) -> None:
    places, inside = _box(boxes, address, row, col)
    inside[:] = simulator.shared().dynamic()[places[: len(inside), : inside.shape[1]]]


@instruction("cp.async.bulk.wait_group.read 0;")
def boxes_read() -> None:
    """Waits until the engine has read all that this thread gave it to store."""
