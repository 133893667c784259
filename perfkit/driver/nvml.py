"""Reads the card's state through NVIDIA's management library (NVML). It changes no setting."""

import contextlib
import functools
from typing import Any

from perfkit.spec import Conditions

# These bits of the clock-event mask mean a slowdown. The others mean idling or a chosen clock.
THROTTLES = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal limit",
    0x40: "thermal slowdown",
    0x80: "power brake",
}


@functools.cache
def _card(bus_id: str) -> Any:
    try:
        import pynvml

        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)
    except Exception:  # The library is missing, or a container hides it.
        return None


def conditions(bus_id: str) -> Conditions:
    """Throttling, other processes and the clock. What cannot be read is left out."""
    if (card := _card(bus_id)) is None:
        return {}
    import pynvml

    found: Conditions = {}
    with contextlib.suppress(pynvml.NVMLError):
        mask = pynvml.nvmlDeviceGetCurrentClocksEventReasons(card)
        found["throttled"] = [name for bit, name in THROTTLES.items() if mask & bit]
    with contextlib.suppress(pynvml.NVMLError):
        # This counts all but one, because a container's process ids differ from the driver's.
        found["others"] = max(len(pynvml.nvmlDeviceGetComputeRunningProcesses(card)) - 1, 0)
    with contextlib.suppress(pynvml.NVMLError):
        found["sm_mhz"] = pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM)
    return found


def driver_version(bus_id: str) -> str | None:
    if _card(bus_id) is None:
        return None
    import pynvml

    return str(pynvml.nvmlSystemGetDriverVersion())
