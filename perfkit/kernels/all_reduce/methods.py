"""How the host queues each kind of all-reduce. The ranks may be on one card or on two."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from perfkit import driver
from perfkit.driver import Work, in_sequence
from perfkit.driver.views import View
from perfkit.errors import UsageError
from perfkit.kernels.all_reduce import protocols
from perfkit.lang import ceil_div

PATIENCE_S = 2.0


class Rank(NamedTuple):
    """One rank's values, its mailbox, its error word and its stream's handle."""

    x: View
    mail: View
    errors: View
    stream: int


class Pair(NamedTuple):
    """The two ranks of an all-reduce. `processors` is the smaller card's number of SMs."""

    ranks: tuple[Rank, Rank]
    processors: int
    patience_s: float = PATIENCE_S

    @property
    def n(self) -> int:
        return self.ranks[0].x.size

    @property
    def grid(self) -> int:
        return protocols.grid(self.n, self.processors)

    @property
    def sides(self) -> tuple[tuple[Rank, Rank], ...]:
        """Each rank with its peer."""
        return self.ranks, self.ranks[::-1]

    @property
    def stride(self) -> int:
        """The threads in the grid."""
        return self.grid * protocols.THREADS

    @property
    def patience_ns(self) -> int:
        return int(self.patience_s * 1e9)


def fewest_processors(streams: Iterable[int]) -> int:
    return min(
        driver.inside(driver.context_of_stream(each))(driver.processors)() for each in streams
    )


def host_bounce(pair: Pair) -> list[Work]:
    """Each rank copies to the host and waits, uploads to the other, and adds."""
    n = pair.n
    nbytes = 4 * n
    # An upload may still be running when the next all-reduce starts, so each rank has two pinned
    # buffers, which it uses in turn.
    pinned = driver.allocate_pinned(4 * nbytes)
    turns = itertools.cycle([(0, 1), (2, 3)])
    stagings = [rank.mail.flat(protocols.STAGING, n) for rank in pair.ranks]
    adds = [
        protocols.all_reduce_add()
        .over(ceil_div(n, protocols.THREADS), rank.x, staging, n)
        .bind_on_any_card(rank.stream)
        for rank, staging in zip(pair.ranks, stagings, strict=True)
    ]

    def all_reduce() -> None:
        if driver.is_capturing(pair.ranks[0].stream):
            raise UsageError("host_bounce waits on the host, so it cannot go into a graph.")
        buffers = [pinned.address + part * nbytes for part in next(turns)]
        for rank, buffer in zip(pair.ranks, buffers, strict=True):
            driver.queue_copy(buffer, rank.x.address, nbytes, rank.stream)
        for rank in pair.ranks:
            driver.wait_for(rank.stream)
        for rank, staging, buffer, add in zip(
            pair.ranks, stagings, buffers[::-1], adds, strict=True
        ):
            driver.queue_copy(staging.address, buffer, nbytes, rank.stream)
            add()

    return [all_reduce]


def push_fold(pair: Pair) -> list[Work]:
    """One kernel stores into the peer's staging buffer, and after an event a second one adds."""
    push_kernel = protocols.all_reduce_push_fold(folds=False)
    fold_kernel = protocols.all_reduce_push_fold(folds=True)
    events = [driver.Event(rank.stream) for rank in pair.ranks]
    pushes: list[Work] = []
    folds: list[Work] = []
    for (own, peer), event, peer_event in zip(pair.sides, events, events[::-1], strict=True):
        push = push_kernel.over(pair.grid, own.x, own.mail, peer.mail, pair.n, pair.stride)
        fold = fold_kernel.over(pair.grid, own.x, own.mail, own.mail, pair.n, pair.stride)
        pushes += [push.bind_on_any_card(own.stream), event.record]
        folds += [
            functools.partial(peer_event.make_wait, own.stream),
            fold.bind_on_any_card(own.stream),
        ]
    return [in_sequence(pushes + folds)]


def one_shot(pair: Pair) -> list[Work]:
    """Each rank runs one kernel, which reads both arrays and adds them between two barriers."""
    sizes = pair.n, pair.stride, pair.patience_ns
    return [
        protocols.all_reduce_one_shot()
        .over(pair.grid, own.x, peer.x, own.mail, peer.mail, own.errors, *sizes)
        .bind_on_any_card(own.stream)
        for own, peer in pair.sides
    ]


def low_latency(pair: Pair) -> list[Work]:
    """Each value and its flag travel in one store, so that there is no barrier and no fence."""
    sizes = pair.n, pair.stride, pair.patience_ns
    return [
        protocols.all_reduce_low_latency()
        .over(pair.grid, own.x, own.mail, peer.mail, own.errors, *sizes)
        .bind_on_any_card(own.stream)
        for own, peer in pair.sides
    ]


# Each method returns the work of one all-reduce: one item for each rank, or a single one for both.
METHODS: dict[str, Callable[[Pair], list[Work]]] = {
    fn.__name__: fn for fn in (host_bounce, push_fold, one_shot, low_latency)
}
