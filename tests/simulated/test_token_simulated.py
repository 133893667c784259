import numpy as np
import pytest
from token_checks import DESIGNS, check_attention, check_token, transformer

from perfkit import driver
from perfkit.driver import view_of
from perfkit.kernels.decode_token import greedy


@pytest.mark.parametrize("variant_name", ["plain", "tuned"])
def test_attention_with_an_odd_group(variant_name):
    check_attention(variant_name, context=19, heads=3, kv_heads=1)


def test_attention_merges_splits_in_every_launch():
    shape = {"heads": 1, "kv_heads": 1, "head_size": 64, "dtype": "float16"}
    check_attention("tuned", launches=2, context=260, **shape)


def test_a_split_loops_over_its_chunks(monkeypatch):
    monkeypatch.setattr(driver, "processors", lambda: 1)
    check_attention("tuned", context=150, heads=2, kv_heads=1, head_size=64)


@pytest.mark.parametrize(
    ("architecture", "variant_name", "context", "changes"),
    [
        ("qwen2", "separate", 1, {"width": 64, "heads": 1}),
        ("qwen3", "fused", 20, {"heads": 2, "feed_forward": 256}),
        ("llama", "staged_pdl", 5, {"width": 32, "feed_forward": 64, "types": ("q8_0", "q8_0")}),
    ],
)
def test_a_token(architecture, variant_name, context, changes):
    model = transformer(DESIGNS[architecture], layers=1, kv_heads=1, vocabulary=40, **changes)
    check_token(model, variant_name, context)


@pytest.mark.parametrize(("count", "places"), [(5, [3]), (4100, [4099]), (4100, [2500, 300, 2049])])
def test_the_greedy_token_is_the_first_of_the_largest(count, places):
    logits = -np.arange(1, count + 1, dtype="f4")
    logits[places] = -0.5
    arrays = logits, np.zeros(6, "f4"), np.zeros(1, "i4"), np.zeros(1, "i4")
    greedy.launch(*map(view_of, arrays), pdl=False).bind()()
    assert arrays[3][0] == min(places) and arrays[2][0] == 0
