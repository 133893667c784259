"""Asynchronous barriers (mbarrier) and thread block clusters, on sm_90 and later.

An mbarrier takes 8 bytes of shared memory. Its phase ends once the expected count of threads has
arrived, and so have all the bytes that they announced.
"""

import dataclasses
import time

import numpy as np

from perfkit.lang import simulator
from perfkit.lang.primitives import instruction
from perfkit.lang.ptx.shared_memory import st_shared_f32
from perfkit.lang.types import DeviceFunction

# This is about ten seconds. A longer wait is a bug, and ends the launch with an error.
TIMEOUT_CYCLES = 2**34


@dataclasses.dataclass
class _Barrier:
    """The state of an mbarrier in the simulator."""

    count: int = 0
    arrived: int = 0
    pending_bytes: int = 0
    phase: int = 0


# The simulator keeps a cluster's barrier as an mbarrier of its first block, at this address.
_CLUSTER_BARRIER = -1


def _barrier(address: int) -> _Barrier:
    if address == _CLUSTER_BARRIER:
        memory = simulator.shared()
        return memory.of_block(address, lambda: _Barrier(memory.cluster * memory.threads))
    return simulator.shared().of_block(int(address), _Barrier)


def emulate_arrival(address: int, arrivals: int, nbytes: int) -> None:
    with simulator.ATOMIC:
        state = _barrier(address)
        state.arrived += arrivals
        state.pending_bytes += nbytes
        if (state.arrived, state.pending_bytes) == (state.count, 0):
            state.arrived = 0
            state.phase ^= 1


@instruction("mbarrier.init.shared::cta.b64 [$0], $1;", "", "rr")
def mbarrier_init(address: int, count: int) -> None:
    simulator.shared().at(address, 1, np.int64)[:] = 0
    _barrier(address).count = count


@instruction(
    "{.reg .pred p; setp.ne.b32 p, $1, 0; @p mbarrier.arrive.shared::cta.b64 _, [$0];}", "", "rr"
)
def mbarrier_arrive(barrier: int, chosen: bool) -> None:
    if chosen:
        emulate_arrival(barrier, 1, 0)


@instruction("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "", "rr")
def mbarrier_arrive_expect_tx(barrier: int, nbytes: int) -> None:
    emulate_arrival(barrier, 1, nbytes)


@instruction("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", "", "r")
def cp_async_mbarrier_arrive(barrier: int) -> None:
    """This thread arrives once all the `cp.async` copies that it has started are complete."""
    emulate_arrival(barrier, 1, 0)


def _waiting(order: str) -> DeviceFunction:
    attempt = f"mbarrier.try_wait.parity{order}.shared::cta.b64 p, [$0], $1; @p bra DONE;"

    @instruction(
        f"{{.reg .pred p; .reg .u64 a, b; {attempt} mov.u64 a, %clock64; AGAIN: {attempt}"
        f" mov.u64 b, %clock64; sub.u64 b, b, a; setp.lt.u64 p, b, {TIMEOUT_CYCLES};"
        " @p bra AGAIN; trap; DONE:}",
        "",
        "rr",
    )
    def wait(barrier: int, parity: int) -> None:
        """Waits for the end of the phase of this parity. The first phase is the even one."""
        deadline = time.monotonic() + simulator.TIMEOUT_S
        while _barrier(barrier).phase == parity:
            if time.monotonic() > deadline:
                raise TimeoutError("a barrier's phase never ended")
            time.sleep(0.01)

    return wait


mbarrier_wait = _waiting("")
# After this one, a thread also sees what the other blocks of its cluster stored with `st.async`.
mbarrier_wait_cluster = _waiting(".acquire.cluster")


@instruction("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;")
def barrier_cluster_arrive() -> None:
    """Tells the cluster that this warp is running, and has initialised its mbarriers."""
    with simulator.shared().of_cluster(0):
        emulate_arrival(_CLUSTER_BARRIER, 1, 0)


@instruction("barrier.cluster.wait.aligned;")
def barrier_cluster_wait() -> None:
    """Waits until every warp of the cluster has arrived."""
    with simulator.shared().of_cluster(0):
        mbarrier_wait(_CLUSTER_BARRIER, 0)


@instruction(
    "{.reg .b32 a, b; mapa.shared::cluster.u32 a, $1, $0; mapa.shared::cluster.u32 b, $3, $0;"
    " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [a], $2, [b];}",
    "",
    "rrfr",
)
def st_async_f32(rank: int, address: int, value: float, barrier: int) -> None:
    """Stores into the cluster's block `rank`. Four bytes arrive at that block's `barrier`."""
    with simulator.shared().of_cluster(rank):
        st_shared_f32(address, value)
        emulate_arrival(barrier, 0, -4)
