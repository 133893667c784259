"""Several cards as one device. Each rank has its stream and its arrays on its own card."""

import functools
from collections.abc import Sequence

import numpy as np

from perfkit import driver
from perfkit.device import gpu
from perfkit.device.base import Jobs
from perfkit.driver import Memory, View
from perfkit.errors import UnsupportedError
from perfkit.spec import Library


def of(ordinals: Sequence[int]) -> gpu.Gpu:
    """The first card's clocks time everything. If all are one card, that is an ordinary `Gpu`."""
    contexts = tuple(map(driver.context_of_card, ordinals))
    with driver.inside(contexts[0]):
        return gpu.current() if len(set(contexts)) == 1 else _several(contexts)


@functools.cache
def _several(contexts: tuple[int, ...]) -> "MultiGpu":
    return MultiGpu(contexts)


class MultiGpu(gpu.Gpu):
    """A kernel may be unable to reach another card, so the driver copies and the host compares."""

    def __init__(self, contexts: Sequence[int]) -> None:
        super().__init__()
        self.contexts = list(contexts)
        self.peer_access = driver.enable_peer_access(contexts)

    def allocate(self, nbytes: int, rank: int = 0) -> Memory:
        with driver.inside(self._context_of(rank)):
            return super().allocate(nbytes)

    def wrap(self, view: View, library: Library) -> object:
        if library != "numba" and driver.card_of(view.address) not in (None, driver.ordinal()):
            # PyTorch would copy it to the first card, and CuPy would launch there.
            raise UnsupportedError("only Numba's arrays can lie on another card than the first")
        return super().wrap(view, library)

    def copy(self, jobs: Jobs) -> None:
        for target, source, nbytes in np.asarray(jobs).tolist():
            driver.queue_copy(target, source, nbytes, self.stream)

    def differences(self, jobs: Jobs) -> list[int]:
        def first(target: int, source: int, nbytes: int) -> int:
            differs = self.download(target, nbytes) != self.download(source, nbytes)
            return int(differs.argmax()) if differs.any() else -1

        self.synchronize()
        return [first(*job) for job in np.asarray(jobs).tolist()]

    def synchronize(self) -> None:
        for context in self.contexts:
            with driver.inside(context):
                super().synchronize()
