"""A thin layer over the CUDA driver, which knows no kernel.

It has contexts, memory, streams, graphs, views of other libraries' arrays, and NVML. Importing it
loads no CUDA package: the first call into the driver does.
"""

from perfkit.driver.api import SIMULATED, check, cu
from perfkit.driver.contexts import (
    Card,
    arch,
    bus_id,
    card,
    context,
    context_of_card,
    context_of_stream,
    enable_peer_access,
    inside,
    is_on_card_of,
    planning_for,
    processors,
    synchronize,
    why_no_gpu,
)
from perfkit.driver.memory import (
    Memory,
    allocate,
    allocate_pinned,
    free_bytes,
    host_bytes,
    queue_copy,
    read,
    read_when_idle,
    write,
)
from perfkit.driver.streams import (
    LAST_DEFAULT_STREAM,
    Event,
    Work,
    in_sequence,
    is_capturing,
    new_stream,
    stream_handle,
    wait_for,
)
