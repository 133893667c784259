"""The launches of one sample: how many there are, and the copies of the buffers that they use."""

import math

from perfkit.device.base import Device
from perfkit.harness.check.binding import Binding
from perfkit.harness.check.staging import Buffers

# `cold` rotates over this many times the size of L2.
COLD_FACTOR = 4


def cold_copies(device: Device, bytes_moved: int) -> int:
    """The copies that a launch must rotate over, so that it finds none of its data in L2."""
    return math.ceil(COLD_FACTOR * device.card.cache_bytes / max(bytes_moved, 1))


def fitting_launches(sample_us: float, launch_us: float) -> int:
    """The launches that fit into a sample. A power of two gives similar variants the same count."""
    return int(2 ** int(math.log2(max(sample_us / launch_us, 1))))


class Rotation:
    """Launches a variant on each copy of the buffers in turn.

    results: what each copy's last launch returned. A result lives until that copy's next launch,
        so that results rotate as buffers do.
    """

    def __init__(self, binding: Binding, buffers: Buffers, copies: int, launches: int) -> None:
        self._device = binding.device
        self._ranks = binding.case.problem.ranks
        self.results: list[object] = [None] * copies
        calls = binding.calls(buffers, copies)
        order = [launch % copies for launch in range(launches)]
        self._schedule = [(copy, calls[copy]) for copy in order]

    def launch(self, count: int | None = None) -> None:
        """Makes all the launches, or the first `count` of them."""
        results = self.results
        schedule = self._schedule if count is None else self._schedule[:count]
        if self._ranks == 1:  # This spares the host's clock the cost of a context manager.
            for copy, call in schedule:
                results[copy] = None
                results[copy] = call()
            return
        with self._device.forked(self._ranks):
            for copy, call in schedule:
                results[copy] = None
                results[copy] = call()
