import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu

from perfkit import driver
from perfkit.driver.views import View
from perfkit.kernels import scale

pytestmark = pytest.mark.gpu


def round_trip(seed, stream=0):
    """Allocates, uploads, copies on the card, scales there, and reads back."""
    values = np.random.default_rng(seed).random(1000 + seed, dtype="f4")
    first, second = driver.allocate(values.nbytes), driver.allocate(values.nbytes)
    driver.write(first.address, values, stream)
    driver.check(cu.cuMemcpyDtoDAsync(second.address, first.address, values.nbytes, stream))
    views = [View(memory.address, values.shape, (4,), values.dtype) for memory in (second, first)]
    scale.prebound(*views, 2.0, stream)
    copied, scaled = (driver.read(each.address, values.nbytes, stream).view("f4") for each in views)
    assert (copied == values).all() and (scaled == 2 * values).all()
    return driver.card(), driver.context()


def test_a_hundred_threads_come_and_go():
    ours = driver.card(), driver.context()
    for seed in range(100):
        with ThreadPoolExecutor(1) as fresh:
            assert fresh.submit(round_trip, seed).result() == ours


def test_two_threads_at_once_on_streams_of_their_own():
    together = threading.Barrier(2)

    def work(first_seed):
        stream = driver.new_stream()
        together.wait(30)
        return stream, {round_trip(first_seed + at, stream) for at in range(200)}

    with ThreadPoolExecutor(2) as pool:
        (one, seen), (other, also_seen) = pool.map(work, [0, 1000])
    assert one != other and seen == also_seen == {(driver.card(), driver.context())}
