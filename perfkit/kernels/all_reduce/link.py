"""The all-reduce for a program of your own. A `Link` owns the mailboxes and the error words."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from perfkit import driver
from perfkit.driver import Work, in_sequence
from perfkit.driver.views import View, placeholder, view_of
from perfkit.errors import DeviceError, UnsupportedError, UsageError
from perfkit.kernels.all_reduce import methods, protocols
from perfkit.kernels.all_reduce.methods import METHODS, Pair, Rank
from perfkit.kernels.parts import operands
from perfkit.lang import Array, Stream

NO_PEER_ACCESS = "the two cards cannot reach each other's memory, so only host_bounce works"


class Link:
    """All-reduces arrays of `n` floats between two streams, which may belong to two cards.

    A rank waits `patience_s` for its peer, and then gives up.
    """

    def __init__(
        self,
        n: int,
        streams: Iterable[Stream],
        method: str = "low_latency",
        patience_s: float = methods.PATIENCE_S,
    ) -> None:
        operands.counts(n=n)
        operands.choice("method", method, METHODS)
        if not isinstance(patience_s, int | float) or not 0 < patience_s <= 3600:
            raise UsageError(f"patience_s must be over 0 and at most 3600, not {patience_s!r}.")
        streams = list(streams) if np.iterable(streams) else []
        handles = [driver.stream_handle(each) for each in streams]
        two_different = len(handles) == 2 and handles[0] != handles[1]
        if not two_different or min(handles) <= driver.LAST_DEFAULT_STREAM:
            raise UsageError(
                "A link needs two different streams, and neither may be a default one."
            )
        self.n = n
        self.method = method
        self.patience_s = patience_s
        self._streams = streams  # This keeps the streams alive while their handles are in use.
        self._handles = handles
        self._contexts = [driver.context_of_stream(handle) for handle in handles]
        if method != "host_bounce" and not driver.enable_peer_access(self._contexts):
            raise UnsupportedError(NO_PEER_ACCESS)
        self._states: list[View] = []  # A rank's state is its mailbox, and then its error word.
        self._processors = methods.fewest_processors(handles)
        for context in self._contexts:
            with driver.inside(context):
                state = placeholder(protocols.mailbox_words(n) + 1, dtype=np.int32)
                memory = driver.allocate(4 * state.size)
                self._states.append(replace(state, address=memory.address, owner=memory))
        self._reset()

    def bind(self, x0: Array, x1: Array, rank: int | None = None) -> Work:
        """Each call of the result queues an all-reduce, after which both arrays hold the sum.

        With `rank`, it queues only that rank's half, which suits a thread that drives one card.
        """
        views = {"x0": view_of(x0, "x0"), "x1": view_of(x1, "x1")}
        operands.dense((self.n,), **views)
        operands.apart(views, {})
        for (name, x), context in zip(views.items(), self._contexts, strict=True):
            if x.on_host or x.address % 4 or not driver.is_on_card_of(context, x.address):
                raise UsageError(f"{name} must lie, aligned, on the card of its rank's stream.")
        if self.method == "one_shot":
            self._require_peer_can_read(views)
        for array, handle in zip((x0, x1), self._handles, strict=True):
            driver.wait_for_producers({"x": array}, handle)
        words = protocols.mailbox_words(self.n)
        zero, one = (
            Rank(x, state.flat(0, words), state.flat(words, 1), handle)
            for x, state, handle in zip(views.values(), self._states, self._handles, strict=True)
        )
        halves = METHODS[self.method](Pair((zero, one), self._processors, self.patience_s))
        if rank is not None and (rank not in (0, 1) or len(halves) == 1):
            raise UsageError("rank must be 0 or 1, and only one_shot and low_latency take one.")
        queue = in_sequence(halves) if rank is None else halves[rank]
        # The default argument keeps the link's memory alive for as long as the result lives.
        return lambda _alive=self: queue()  # type: ignore[misc]

    def _require_peer_can_read(self, views: Mapping[str, View]) -> None:
        for (name, x), peer in zip(views.items(), self._contexts[::-1], strict=True):
            if driver.is_in_closed_pool(x.address, peer):
                raise UsageError(
                    f"{name} lies in a cudaMallocAsync pool, which peer access does not cover. "
                    "Open it to the other card with cudaMemPoolSetAccess, or use low_latency."
                )

    def check(self) -> None:
        """Waits for both ranks. If one has given up, makes the link usable again, and raises."""
        failed = []
        for rank, (state, handle) in enumerate(zip(self._states, self._handles, strict=True)):
            if driver.read(state.flat(state.size - 1, 1).address, 4, handle).any():
                failed.append(f"rank {rank}")
        if failed:
            self._reset()
            raise DeviceError(
                f"The peer of {' and of '.join(failed)} did not come within {self.patience_s:g} s, "
                "so the arrays reduced since the last check hold no valid sums. Both ranks must "
                "queue the same all-reduces. The link is ready for use again."
            )

    def _reset(self) -> None:
        for state, handle in zip(self._states, self._handles, strict=True):
            driver.write(state.address, np.zeros(state.size, np.int32), handle)
