"""The four ways to join two ranks, as the host queues them. One card and two take the same code."""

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
    x: View
    mail: View
    errors: View
    stream: int


class Pair(NamedTuple):
    """`processors` is the smaller card's count of multiprocessors."""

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
    def sizes(self) -> tuple[int, int, int]:
        return self.n, self.grid * protocols.THREADS, int(self.patience_s * 1e9)


def fewest_processors(streams: Iterable[int]) -> int:
    return min(
        driver.inside(driver.context_of_stream(each))(driver.processors)() for each in streams
    )


def host_bounce(pair: Pair) -> list[Work]:
    """Each rank copies to the host and waits, uploads to the other, and adds."""
    n, nbytes = pair.n, 4 * pair.n
    # An upload may still be under way when the next join starts, so joins take two sets in turn.
    pinned, turns = driver.allocate_pinned(4 * nbytes), itertools.cycle([(0, 1), (2, 3)])
    stagings = [rank.mail.flat(protocols.STAGING, n) for rank in pair.ranks]
    adds = [
        protocols.add()
        .over(ceil_div(n, protocols.THREADS), rank.x, staging, n)
        .bind_on_any_card(rank.stream)
        for rank, staging in zip(pair.ranks, stagings, strict=True)
    ]

    def join() -> None:
        if driver.is_capturing(pair.ranks[0].stream):
            raise UsageError("host_bounce waits on the host, so it cannot go into a graph.")
        places = [pinned.address + part * nbytes for part in next(turns)]
        for rank, place in zip(pair.ranks, places, strict=True):
            driver.queue_copy(place, rank.x.address, nbytes, rank.stream)
        for rank in pair.ranks:
            driver.wait_for(rank.stream)
        for rank, staging, place, add in zip(pair.ranks, stagings, places[::-1], adds, strict=True):
            driver.queue_copy(staging.address, place, nbytes, rank.stream)
            add()

    return [join]


def push_fold(pair: Pair) -> list[Work]:
    """A kernel stores into the peer's staging, events order the streams, and a second one adds."""
    markers = [driver.Event(rank.stream) for rank in pair.ranks]
    pushes: list[Work] = []
    folds: list[Work] = []
    for (own, peer), marker, peers in zip(pair.sides, markers, markers[::-1], strict=True):
        push, fold = (
            protocols.staged(adds).over(pair.grid, own.x, own.mail, mail, *pair.sizes[:2])
            for adds, mail in ((False, peer.mail), (True, own.mail))
        )
        pushes += [push.bind_on_any_card(own.stream), marker.record]
        folds += [functools.partial(peers.make_wait, own.stream), fold.bind_on_any_card(own.stream)]
    return [in_sequence(pushes + folds)]


def one_shot(pair: Pair) -> list[Work]:
    """One kernel a rank: a barrier in peer memory, read both and add, and a barrier again."""
    return [
        protocols.one_shot()
        .over(pair.grid, own.x, peer.x, own.mail, peer.mail, own.errors, *pair.sizes)
        .bind_on_any_card(own.stream)
        for own, peer in pair.sides
    ]


def low_latency(pair: Pair) -> list[Work]:
    """Each value and its flag travel in one store, so that there is no barrier and no fence."""
    return [
        protocols.low_latency()
        .over(pair.grid, own.x, own.mail, peer.mail, own.errors, *pair.sizes)
        .bind_on_any_card(own.stream)
        for own, peer in pair.sides
    ]


# Each gives the work of one join: a piece for each rank, or one for both.
METHODS: dict[str, Callable[[Pair], list[Work]]] = {
    fn.__name__: fn for fn in (host_bounce, push_fold, one_shot, low_latency)
}
