"""The simulator runs one launch at a time, so rank 1 is a process that shares the arrays."""

import mmap
import multiprocessing

import numpy as np
import pytest

from perfkit.driver.views import view_of
from perfkit.kernels.all_reduce import methods, protocols


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for name, value in {"THREADS": 16, "POLLS_PER_CHECK": 2}.items():
        monkeypatch.setattr(protocols, name, value)
    for method in ("push_fold", "one_shot", "low_latency"):  # The cached kernels have large blocks.
        name = f"all_reduce_{method}"
        monkeypatch.setattr(protocols, name, getattr(protocols, name).__wrapped__)


def shared(count, dtype):
    return np.frombuffer(mmap.mmap(-1, 4 * count), dtype)


def linked(n, patience_s):
    arrays = [
        [shared(n, "f4"), shared(protocols.mailbox_words(n), "i4"), shared(1, "i4")] for _ in "01"
    ]
    for rank, (x, _, _) in enumerate(arrays):
        x[:] = np.random.default_rng(rank).standard_normal(n)
    ranks = tuple(methods.Rank(*map(view_of, own), 0) for own in arrays)
    return arrays, methods.Pair(ranks, processors=2, patience_s=patience_s)


@pytest.mark.parametrize("epoch", [0, -2, 2**31 - 2])
@pytest.mark.parametrize("method", [methods.one_shot, methods.low_latency])
def test_all_reduces_in_a_row_across_the_wrap(method, epoch):
    arrays, pair = linked(53, 30)
    for _, mail, _ in arrays:
        mail[:] = epoch
    total, halves = arrays[0][0] + arrays[1][0], method(pair)
    peer = multiprocessing.get_context("fork").Process(target=lambda: [halves[1]() for _ in "123"])
    peer.start()
    for _ in "123":
        halves[0]()
    peer.join()
    for x, _, errors in arrays:
        assert (errors[0], x.tolist()) == (0, (4 * total).tolist())


@pytest.mark.parametrize("method", [methods.one_shot, methods.low_latency])
def test_a_rank_gives_up_on_a_peer_that_never_comes(method):
    ((x, _, errors), (_, _, others)), pair = linked(20, 0.05)
    before = x.copy()
    method(pair)[0]()
    assert (errors[0], others[0]) == (1, 0) and (x == before).all()


def test_staging_lets_a_rank_push_one_all_reduce_ahead():
    ((x0, _, _), (x1, _, _)), pair = linked(53, 1)
    total = x0 + x1

    def run(rank, folds):
        own, peer = pair.sides[rank]
        mail = own.mail if folds else peer.mail
        kernel = protocols.all_reduce_push_fold(folds)
        kernel.over(pair.grid, own.x, own.mail, mail, pair.n, pair.stride).bind()()

    for step in [(0, 0), (1, 0), (0, 1), (0, 0), (1, 1), (1, 0), (1, 1), (0, 1)]:
        run(*step)
    assert (x0 == 2 * total).all() and (x1 == 2 * total).all()
