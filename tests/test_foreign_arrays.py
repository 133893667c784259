"""Refusals that need two cards, against a made-up driver."""

from types import SimpleNamespace

import numpy as np
import pytest

import perfkit as pk
from perfkit import driver
from perfkit.device.multi_gpu import MultiGpu
from perfkit.driver import cu, foreign_arrays
from perfkit.kernels import unary
from perfkit.kernels.all_reduce import Link

# An address's top bits give its card, and card 2 stands for managed memory.
CARD_SHIFT = 40


def on_card(card, offset=4096):
    interface = {"shape": (8,), "typestr": "<f4", "data": ((card << CARD_SHIFT) + offset, False)}
    return SimpleNamespace(__cuda_array_interface__=interface)


@pytest.fixture(autouse=True)
def two_cards(monkeypatch):
    def attribute(name, address):
        card = address >> CARD_SHIFT
        device = int(cu.CUmemorytype.CU_MEMORYTYPE_DEVICE)
        return {"IS_MANAGED": card == 2, "MEMORY_TYPE": device, "DEVICE_ORDINAL": card}[name]

    monkeypatch.setattr(foreign_arrays, "_attribute", attribute)
    monkeypatch.setattr(foreign_arrays, "card_count", lambda: 2)
    for module in (foreign_arrays, driver):
        monkeypatch.setattr(module, "ordinal", lambda: 0)


def test_a_launch_refuses_an_array_on_another_card():
    with pytest.raises(pk.UsageError, match="out lies on card 1, but the current card is 0"):
        unary.tuned(on_card(0), on_card(1), "neg")
    source = 'extern "C" __global__ void k(float* x) {}'
    with pytest.raises(pk.UsageError, match="x lies on card 1"):
        pk.cuda_kernel(source, "k", grid=1, block=1)(x=on_card(1))
    driver.require_current_card({"x": on_card(0), "managed": on_card(2), "n": 3})


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_another_rank_s_array_is_not_handed_to_a_library_that_would_move_it(library):
    view = driver.View(1 << CARD_SHIFT, (8,), (4,), np.dtype("f4"))
    with pytest.raises(pk.UnsupportedError, match="another card"):
        MultiGpu.__new__(MultiGpu).wrap(view, library)


def test_one_shot_refuses_a_pool_that_the_peer_cannot_reach(monkeypatch):
    monkeypatch.setattr(driver, "is_on_card_of", lambda context, address: True)
    monkeypatch.setattr(
        driver, "is_in_closed_pool", lambda address, card: address >> CARD_SHIFT == 1 != card
    )
    link = Link.__new__(Link)
    vars(link).update(n=8, method="one_shot", _contexts=[0, 1])
    with pytest.raises(pk.UsageError, match="x1 lies in a cudaMallocAsync pool"):
        link.bind(on_card(0), on_card(1))
