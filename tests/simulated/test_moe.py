import pytest
from moe_checks import all_dropped, check_moe, some_dropped, three_bad

from perfkit import driver
from perfkit.kernels.moe import counting, pipelined, sorting

SMALL = {"experts": 2, "tokens": 1, "top": 3, "hidden": 64, "intermediate": 64}


@pytest.mark.parametrize("change", [some_dropped, three_bad])
@pytest.mark.parametrize("variant_name", ["argsort", "counting"])
def test_moe_group(variant_name, change):
    check_moe(
        "moe_group", variant_name, {"experts": 37, "tokens": 13, "top": 3, "hidden": 8}, change
    )


@pytest.mark.parametrize("variant_name", ["argsort", "counting"])
def test_moe_group_in_several_launches(variant_name, monkeypatch):
    monkeypatch.setattr(sorting, "TILE", 32)
    monkeypatch.setattr(counting, "SEGMENT", 256)
    monkeypatch.setattr(counting, "IDS_PER_THREAD", 1)
    tokens = 20 if variant_name == "argsort" else 70
    check_moe(
        "moe_group", variant_name, {"experts": 5, "tokens": tokens, "hidden": 8}, some_dropped
    )


@pytest.mark.parametrize("change", [some_dropped, three_bad, all_dropped])
@pytest.mark.parametrize("variant_name", ["separate", "fused"])
def test_moe_combine(variant_name, change):
    check_moe(
        "moe_combine", variant_name, {"experts": 4, "tokens": 2, "top": 3, "hidden": 264}, change
    )


@pytest.mark.parametrize(
    ("variant_name", "shape"),
    [
        ("counting", {"experts": 1, "top": 2}),
        ("tuned", {"experts": 4, "top": 2}),
        ("tuned_grouped", {"experts": 4, "hidden": 320}),
        ("tuned_argsort", {"experts": 3, "tokens": 4, "top": 4, "routing": "skewed"}),
    ],
)
def test_moe_layer(variant_name, shape):
    check_moe(
        "moe_layer", variant_name, SMALL | shape, some_dropped if "tokens" not in shape else len
    )


def test_moe_layer_through_the_pipeline(monkeypatch):
    """One block takes every work item, and only 32 of its 64 rows exist in the second product."""
    config = pipelined.TileConfig(fragments=1, consumers=4, producers=2, blocks_per_sm=1)
    monkeypatch.setattr(pipelined, "choose", lambda *sizes: config)
    monkeypatch.setattr(driver, "processors", lambda: 1)
    check_moe("moe_layer", "tuned_grouped", SMALL | {"experts": 3}, some_dropped)


def test_moe_group_by_whole_k_tiles(monkeypatch):
    monkeypatch.setattr(driver, "processors", lambda: 1)
    check_moe("moe_group", "counting", {"experts": 5, "tokens": 3, "hidden": 328}, some_dropped)
