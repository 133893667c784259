import contextlib
import os

import gguf_files
import numpy as np
import pytest
from token_checks import DESIGNS, SMALL, VARIANTS, check_attention, check_token, transformer

import perfkit as pk
from perfkit import driver
from perfkit.kernels import decode_token
from perfkit.kernels.decode_token.generation import Decoder
from perfkit.kernels.quant_gemv import load_model

pytestmark = pytest.mark.gpu
# Its rows are sliced across clusters, and two blocks share each key-value head.
WIDE = SMALL._replace(layers=1, width=2816, feed_forward=8448, heads=24, kv_heads=2, head_size=128)


def runnable(variant_name="tuned"):
    if driver.card().arch < (90 if variant_name in VARIANTS[1:] else 80):
        pytest.skip("the card is too old")


@pytest.mark.parametrize("variant_name", ["plain", "tuned"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "dtype"),
    [(32, 8, 128, "bfloat16"), (9, 3, 64, "float16"), (12, 1, 128, "float16")],
)
def test_attention_s_edge_shapes(variant_name, heads, kv_heads, head_size, dtype):
    runnable()
    shape = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "dtype": dtype}
    for context in (1, 17, 128, 129, 1100, 9001):
        check_attention(variant_name, launches=2, context=context, **shape)
    for edge in ("large scores", "shorter"):
        check_attention(variant_name, edge, context=3000, **shape)


@pytest.mark.parametrize("variant_name", VARIANTS)
@pytest.mark.parametrize("architecture", DESIGNS)
def test_every_position_of_a_random_model(architecture, variant_name):
    """The cache grows past two chunks, so one graph serves one split, two and three."""
    runnable(variant_name)
    model = transformer(DESIGNS[architecture], layers=3)
    variant = decode_token.of_model(model)[1][variant_name]
    tokens = np.random.default_rng(0).integers(model.vocabulary, size=300).tolist()
    found = decode_token.agreement(model, variant, tokens)
    print(architecture, variant_name, found)
    assert max(found["logits"], found["keys"], found["values"]) < 0.03
    assert found["same_tokens"] >= 0.9 * len(tokens)


@pytest.mark.parametrize("variant_name", ["fused", "staged_pdl"])
def test_a_token_s_edge_shapes(variant_name):
    runnable(variant_name)
    model = transformer(WIDE)
    for context in (1, 129, 5000):
        check_token(model, variant_name, context, launches=2)


def test_overlapping_launches_give_the_same_bits_every_time():
    runnable("staged_pdl")
    model = transformer(DESIGNS["qwen3"], layers=3)
    variants = decode_token.of_model(model)[1]

    def generated(variant_name):
        with contextlib.closing(Decoder(model, variants[variant_name], capacity=600)) as decoder:
            token = 0
            for position in range(600):
                token = decoder.step(token, position)
            with pytest.raises(pk.UsageError, match="at position 600"):
                decoder.step(token, 600)
            return decoder.read("keys").tobytes(), decoder.read("logits").tobytes()

    assert generated("fused_pdl") == generated("fused")
    assert generated("staged_pdl") == generated("staged_pdl")


@pytest.fixture
def real_model(tmp_path):
    """PERFKIT_REAL_MODEL may name a file from `gguf_files.real_model`, which saves a download."""
    path = os.environ.get("PERFKIT_REAL_MODEL") or gguf_files.real_model(tmp_path / "real.gguf")
    return decode_token.Transformer(load_model(path))


@pytest.mark.full
def test_a_real_model(real_model):
    runnable("staged_pdl")
    problem, variants = decode_token.of_model(real_model)
    tokens = [token for token in gguf_files.REAL_TOKENS if token < real_model.vocabulary] * 6
    found = decode_token.agreement(real_model, variants["staged_pdl"], tokens)
    print(len(tokens), found)
    assert max(found["logits"], found["keys"], found["values"]) < 0.1
    assert found["same_tokens"] >= 0.9 * len(tokens)
    run = pk.compare(problem, variants, [{"context": 3}, {"context": 700}], rounds=1, warmup=0)
    assert set(run.frame["status"]) == {"ok"}
