import gc
from contextlib import closing, nullcontext

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numba import cuda

import perfkit as pk
from perfkit import driver
from perfkit.device import multi_gpu, utility_kernels
from perfkit.driver.graphs import Graph
from perfkit.driver.views import View, placeholder
from perfkit.kernels.all_reduce import Link, protocols
from perfkit.kernels.all_reduce.methods import METHODS
from perfkit.lang import Floats, Kernel, Longs, f32, ptx, specialized

pytestmark = pytest.mark.gpu
SPINNING = ["one_shot", "low_latency"]


@pytest.fixture(params=["one card", "two cards"])
def devices(request):
    if request.param == "two cards" and driver.check(cu.cuDeviceGetCount()) < 2:
        pytest.skip("there is only one card")
    return [0, int(request.param == "two cards")]


class Ranks:
    """A link, and an array for each rank with a guard element at both ends."""

    def __init__(self, devices, n, method, **settings):
        self.n, self.contexts = n, [driver.context_of_card(card) for card in devices]
        self.streams = [driver.inside(context)(driver.new_stream)() for context in self.contexts]
        try:
            self.link = Link(n, self.streams, method, **settings)
        except pk.UnsupportedError as error:
            pytest.skip(str(error))
        self.xs = [self.array(rank, np.zeros(n + 2, "f4")).flat(1, n) for rank in (0, 1)]

    def array(self, rank, values):
        memory = driver.inside(self.contexts[rank])(driver.allocate)(values.nbytes)
        driver.write(memory.address, values)
        return View(memory.address, values.shape, values.strides, values.dtype, owner=memory)

    def read(self, view):
        return driver.read(*view.extent).view(view.dtype)

    def reduce_and_check(self, values):
        for x, own in zip(self.xs, values, strict=True):
            driver.write(x.address, own)
        all_reduce = self.link.bind(*self.xs)
        all_reduce()
        self.link.check()
        with np.errstate(over="ignore"):
            total = np.pad(values[0] + values[1], 1)
        assert all(self.read(x.flat(-1, self.n + 2)).tobytes() == total.tobytes() for x in self.xs)


def any_finite(n):
    """Random bits, and those that could pass for a flag, a zero's sign or an overflow."""
    words = np.random.default_rng(n).integers(0, 2**32, (2, n), np.uint32)
    words[:, :6] = [0, 1, 2, 2**31, 0x7F7FFFFF, 0xFF7FFFFF][:n]
    return np.nan_to_num(words.view("f4"))


@pytest.mark.parametrize("method", METHODS)
def test_any_size_and_any_finite_value(devices, method):
    for n in (1, 7, 1025, 65536, 300_001):
        ranks = Ranks(devices, n, method)
        for _ in range(3):
            ranks.reduce_and_check(any_finite(n))


@pytest.mark.parametrize("method", ["host_bounce", "push_fold"])
def test_edge_shapes(method):
    """compute-sanitizer may run one kernel at a time, so these do not wait for each other."""
    for n in (1, 1025, 70_001):
        Ranks([0, 0], n, method).reduce_and_check(any_finite(n))


@pytest.mark.parametrize("method", SPINNING)
def test_a_lone_rank_on_edge_shapes(method):
    for n in (1, 1025):
        ranks = Ranks([0, 0], n, method, patience_s=1e-4)
        ranks.link.bind(*ranks.xs, rank=0)()
        with pytest.raises(pk.DeviceError):
            ranks.link.check()


@specialized
def refill() -> Kernel:
    """Counts wrong sums, writes the next values, and now and then makes this rank late."""

    def kernel(x: Floats, state: Longs, n: int, rank: int) -> None:
        turn = state[ptx.block()]
        for at in range(ptx.block() * 256 + ptx.thread(), n, 16 * 256):
            if turn > 0 and x[at] != f32(3 * (turn + at)):
                state[16] = turn
            x[at] = f32((1 + rank) * (turn + 1 + at))
        start = ptx.globaltimer()
        while turn % 7 == 3 * rank and ptx.globaltimer() - start < 8000:
            pass
        cuda.syncthreads()
        if ptx.thread() == 0:
            state[ptx.block()] = turn + 1

    return Kernel(kernel, 256)


@pytest.mark.parametrize("epoch", [-50_001, 2**31 - 50_000])
@pytest.mark.parametrize("method", METHODS)
def test_100_000_all_reduces_with_late_ranks_across_the_wrap(devices, method, epoch):
    if method == "host_bounce" and epoch > 0:
        pytest.skip("it has no epoch")
    ranks = Ranks(devices, 5000, method)
    states = [ranks.array(rank, np.zeros(17, "i8")) for rank in (0, 1)]
    for state in ranks.link._states:
        driver.write(state.address, np.full(protocols.mailbox_words(ranks.n), epoch, "i4"))
    fills = [
        refill().over(16, ranks.xs[rank], states[rank], ranks.n, rank).bind_on_any_card(stream)
        for rank, stream in enumerate(ranks.streams)
    ]
    all_reduce = ranks.link.bind(*ranks.xs)
    first, second = map(driver.Event, ranks.streams)

    def several():
        first.record()
        first.make_wait(second.stream)
        for _ in range(125):  # The count is odd, so that replays start in either slot.
            for step in (*fills, all_reduce):
                step()
        second.record()
        second.make_wait(first.stream)

    if method == "host_bounce":
        for _ in range(800):
            several()
    else:
        with closing(Graph(several, first.stream, nullcontext(), relaxed=False)) as graph:
            for _ in range(800):
                graph()
            driver.wait_for(first.stream)
    ranks.link.check()
    assert [ranks.read(state).tolist() for state in states] == [[100_000] * 16 + [0]] * 2
    assert all((ranks.read(x) == 3 * (100_000 + np.arange(ranks.n))).all() for x in ranks.xs)


@pytest.mark.alone
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("method", SPINNING)
def test_a_peer_that_never_comes(devices, method, rank):
    ranks = Ranks(devices, 70_000, method, patience_s=0.2)
    ranks.reduce_and_check(any_finite(70_000))
    alone = ranks.link.bind(*ranks.xs, rank=rank)
    for _ in range(90):
        alone()
    with pytest.raises(pk.DeviceError, match=f"peer of rank {rank} did not come within 0.2 s"):
        ranks.link.check()
    ranks.reduce_and_check(any_finite(70_000))


@pytest.mark.parametrize("method", SPINNING)
def test_a_late_peer_is_waited_for(devices, method):
    ranks = Ranks(devices, 3000, method)
    ranks.reduce_and_check(any_finite(3000))
    utility_kernels.pause().over(1, 50_000_000).bind_on_any_card(ranks.streams[1])()
    ranks.reduce_and_check(any_finite(3000))


def compared(devices):
    shapes = [{"n": 1000}, {"n": 70_001, "compute_us": 5}]
    options = {"modes": ["batched", "warm"], "rounds": 4, "warmup": 0, "devices": devices}
    return pk.compare(*pk.builtin("all_reduce"), shapes, **options)


def test_through_compare(devices):
    run = compared(devices)
    rows = run.frame.query("variant != 'host_bounce' or mode != 'warm'")
    linked = multi_gpu.of(devices).peer_access
    assert ((rows["status"] == "ok") == (linked | (rows["variant"] == "host_bounce"))).all(), set(
        rows["reason"]
    )
    assert set(run.frame["emulated"]) == {devices == [0, 0]}


def test_two_cards_without_peer_access(monkeypatch):
    """A second context on the same card stands in for the second card."""
    first = driver.context()
    second = driver.check(cu.cuCtxCreate(None, 0, driver.check(cu.cuDeviceGet(0))))
    cu.cuCtxPopCurrent()
    monkeypatch.setattr(driver, "context_of_card", [first, int(second)].__getitem__)
    monkeypatch.setattr(driver, "enable_peer_access", lambda contexts: False)
    rows = compared([0, 1]).frame.query("mode == 'batched'")
    assert rows["status"].tolist() == ["ok", *["skipped"] * 3] * 2, set(rows["reason"])
    assert all("cannot reach" in reason for reason in rows.query("status != 'ok'")["reason"])


def test_an_all_reduce_keeps_its_link_and_streams_alive():
    x0, x1 = (cuda.to_device(np.ones(8, "f4")) for _ in range(2))
    all_reduce = Link(8, (cuda.stream() for _ in range(2))).bind(x0, x1)
    gc.collect()
    cuda.current_context().memory_manager.deallocations.clear()
    cuda.current_context().deallocations.clear()
    all_reduce()
    assert x0.copy_to_host().tolist() == x1.copy_to_host().tolist() == [2] * 8


def test_bad_input():
    streams = [driver.new_stream(), driver.new_stream()]
    x, y = cuda.device_array(8, "f4"), cuda.device_array(8, "f4")
    for call, words in [
        (lambda: Link(8, streams).bind(x, x), "must not overlap"),
        (lambda: Link(8, streams).bind(x, np.ones(8, "f4")), "x1 must lie"),
        (lambda: Link(8, streams).bind(x, placeholder(9)), "x1 must have the shape"),
        (lambda: Link(8, streams, "push_fold").bind(x, y, rank=0), "only one_shot"),
        (lambda: compared([0, 99]), "There is no card 99"),
    ]:
        with pytest.raises(pk.UsageError, match=words):
            call()
