import pytest
from moe_checks import all_dropped, check_moe, some_dropped, three_bad

from perfkit.kernels.moe import counting, sorting

SMALL = {"experts": 2, "tokens": 1, "top": 3, "hidden": 64, "intermediate": 64}


@pytest.mark.parametrize("change", [some_dropped, three_bad])
@pytest.mark.parametrize("rung", ["argsort", "counting"])
def test_moe_group(rung, change):
    check_moe("moe_group", rung, {"experts": 37, "tokens": 13, "top": 3, "hidden": 8}, change)


@pytest.mark.parametrize("rung", ["argsort", "counting"])
def test_moe_group_in_several_launches(rung, monkeypatch):
    monkeypatch.setattr(sorting, "TILE", 32)
    monkeypatch.setattr(counting, "CHUNK", 256)
    monkeypatch.setattr(counting, "PER", 1)
    tokens = 20 if rung == "argsort" else 70
    check_moe("moe_group", rung, {"experts": 5, "tokens": tokens, "hidden": 8}, some_dropped)


@pytest.mark.parametrize("change", [some_dropped, three_bad, all_dropped])
@pytest.mark.parametrize("rung", ["separate", "fused"])
def test_moe_combine(rung, change):
    check_moe("moe_combine", rung, {"experts": 4, "tokens": 2, "top": 3, "hidden": 264}, change)


@pytest.mark.parametrize(
    ("rung", "shape"),
    [
        ("counting", {"experts": 1, "top": 2}),
        ("tuned", {"experts": 4, "hidden": 320}),
        ("tuned_argsort", {"experts": 3, "tokens": 4, "top": 4, "routing": "skewed"}),
    ],
)
def test_moe_layer(rung, shape):
    check_moe("moe_layer", rung, SMALL | shape, some_dropped if "tokens" not in shape else len)
