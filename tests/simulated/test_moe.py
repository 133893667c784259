import pytest
from moe_checks import all_dropped, check_moe, some_dropped, three_bad

from perfkit.kernels.moe import counting, sorting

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
        ("tuned", {"experts": 4, "hidden": 320}),
        ("tuned_argsort", {"experts": 3, "tokens": 4, "top": 4, "routing": "skewed"}),
    ],
)
def test_moe_layer(variant_name, shape):
    check_moe(
        "moe_layer", variant_name, SMALL | shape, some_dropped if "tokens" not in shape else len
    )
