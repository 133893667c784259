"""A whole token without a GPU: models, the reference, the gate, and the plans."""

import pickle
import time

import cloudpickle
import gguf
import gguf_files
import numpy as np
import pytest
from token_checks import DESIGNS, SMALL, TINY, transformer
from toys import on_cpu, row

import perfkit as pk
from perfkit import driver
from perfkit.harness.check.case import Case
from perfkit.kernels import decode_token
from perfkit.kernels.decode_token import problems
from perfkit.kernels.decode_token.calibration import RoundedPass
from perfkit.kernels.decode_token.reference import ForwardPass, Result
from perfkit.kernels.quant_gemv import load_model, random_model
from perfkit.lang.cache import compile_kernels

LLAMA_3_SCALING = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA_3_SCALING |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def assert_agrees_with_transformers(own, path, tokens):
    import torch

    forward = ForwardPass(decode_token.Transformer(load_model(gguf_files.converted(own, path))))
    with torch.no_grad():
        true = own(torch.tensor([tokens]), use_cache=True)
    logits = true.logits[0].numpy()
    whole = forward(np.array(tokens))
    np.testing.assert_allclose(whole.logits, logits, atol=2e-4 * logits.std())
    values = np.stack([layer.values[0].numpy() for layer in true.past_key_values.layers])
    np.testing.assert_allclose(whole.values, values, atol=1e-3 * values.std())
    last = forward(np.array(tokens[-1:]), whole.keys[:, :, :-1], whole.values[:, :, :-1])
    np.testing.assert_allclose(last.logits[0], logits[-1], atol=2e-4 * logits.std())


@pytest.mark.parametrize(
    ("architecture", "tied", "head_size", "scaling"),
    [
        ("llama", True, 64, {}),
        ("llama", False, 128, LLAMA_3_SCALING),
        ("qwen2", False, 64, {}),
        ("qwen3", True, 128, {}),
    ],
)
def test_the_reference_agrees_with_transformers(architecture, tied, head_size, scaling, tmp_path):
    transformers = pytest.importorskip("transformers")
    import torch

    config = transformers.AutoConfig.for_model(
        architecture,
        num_hidden_layers=2,
        hidden_size=96,
        intermediate_size=160,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=head_size,
        vocab_size=50,
        tie_word_embeddings=tied,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0} | scaling,
    )
    torch.manual_seed(0)
    own = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in own.parameters():  # The defaults would hide the biases and the gains.
        parameter.data.normal_(*((0, 0.1) if parameter.ndim == 2 else (1, 0.3)))
    assert_agrees_with_transformers(own, tmp_path / "own.gguf", list(range(3, 43)))


@pytest.mark.full
def test_the_reference_agrees_with_transformers_on_a_real_model(tmp_path):
    own = gguf_files.download_real_model()
    assert_agrees_with_transformers(own, tmp_path / "real.gguf", gguf_files.REAL_TOKENS)


class OtherRotaryLayout(RoundedPass):
    def rotated(self, heads, positions):
        size = heads.shape[-1]
        halves_as_neighbours = np.arange(size).reshape(2, -1).T.ravel()
        rotates_neighbours = self.transformer.rotates_neighbours
        order = halves_as_neighbours if rotates_neighbours else halves_as_neighbours.argsort()
        return super().rotated(heads[..., order], positions)[..., order.argsort()]


class PositionOffByOne(RoundedPass):
    def rotated(self, heads, positions):
        return super().rotated(heads, positions + 1)


class WrongHeadGroup(RoundedPass):
    """Query head h takes key-value head h % kv_heads."""

    def attention(self, queries, keys, values):
        own = np.arange(queries.shape[-3]) % keys.shape[-3]
        return super().attention(queries, keys[..., own, :, :], values[..., own, :, :])


class SkippedLayer(RoundedPass):
    """The last layer fills the cache, but leaves x as it was, so only the logits can tell."""

    def layer(self, prefix, x, keys, values):
        new, *entries = super().layer(prefix, x, keys, values)
        return (x if prefix == f"blk.{self.transformer.layers - 1}." else new), *entries


class MissingResidual(RoundedPass):
    sums = 0

    def residual(self, x, update):
        self.sums += 1
        return update if self.sums == 4 else x + update


class MissingOldestKey(RoundedPass):
    def attention(self, queries, keys, values):
        return super().attention(queries, keys[..., 1:, :], values[..., 1:, :])


class HalfOfTheCache(RoundedPass):
    def attention(self, queries, keys, values):
        kept = self.kept(np.arange(keys.shape[-2])) | (keys.shape[-2] < 10)
        kept[-1] = True
        return super().attention(queries, keys[..., kept, :], values[..., kept, :])

    def kept(self, places):
        return places < len(places) // 2


class EverySecondChunk(HalfOfTheCache):
    def kept(self, places):
        return places // 128 % 2 == 0


def as_variant(forward_pass, model, change=dict):
    """The variant gives the run whose activations are rounded to int8, as a kernel's are."""

    def token(token, position, keys, values):
        cache = (each[:, :, : position[0]] for each in (keys, values))
        runs = forward_pass(model)(np.stack([token, token]), *cache)
        found = problems.as_outputs(Result(runs.logits[1], runs.keys[:, 1], runs.values[:, 1]))
        types = {"logits": "f4", "next_token": "i4", "new_keys": "f2", "new_values": "f2"}
        return change({name: found[name].astype(types[name]) for name in found})

    return pk.Variant(token, name=forward_pass.__name__)


@pytest.mark.parametrize(
    ("architecture", "layers", "context"), [("llama", 36, 300), ("qwen3", 4, 8192)]
)
def test_the_gate_passes_int8_rounding_and_fails_each_mistake(architecture, layers, context):
    model = transformer(architecture=architecture, layers=layers, width=128, vocabulary=200)
    mistakes = [OtherRotaryLayout, PositionOffByOne, WrongHeadGroup, SkippedLayer]
    mistakes += [MissingResidual, MissingOldestKey, HalfOfTheCache, EverySecondChunk]
    variants = [as_variant(each, model) for each in (RoundedPass, *mistakes)]
    run = on_cpu(variants, decode_token.of_model(model)[0], [{"context": context}], rounds=1)
    assert run.frame["status"].tolist() == ["ok"] + ["failed"] * len(mistakes)
    assert all("what rounding to int8 allows" in reason for reason in run.frame["reason"][1:])
    assert "logits is off" in run.frame.set_index("variant")["reason"]["SkippedLayer"]


def test_the_reference_is_the_same_without_room_for_its_cache(monkeypatch):
    roomy, tight = transformer(), transformer()
    tokens = np.arange(3)
    expected = ForwardPass(roomy)(tokens).logits
    monkeypatch.setattr("perfkit.kernels.decode_token.transformer.host_free_bytes", lambda: 1)
    np.testing.assert_allclose(ForwardPass(tight)(tokens).logits, expected, atol=1e-4)
    assert len(roomy._dequantized) == len(roomy.matrices) and not tight._dequantized


def test_the_gate_fails_a_token_that_is_not_the_greedy_one():
    model = transformer()
    wrong = as_variant(RoundedPass, model, lambda out: out | {"next_token": out["next_token"] ^ 1})
    run = on_cpu([wrong], decode_token.of_model(model)[0], [{"context": 3}], rounds=1)
    assert "next_token is" in row(run).reason


def test_a_sensitive_draw_gets_a_tolerance_of_its_own():
    model = transformer(layers=6)
    problem = decode_token.of_model(model)[0]
    drawn = Case(problem, {"context": 200}, seed=0)
    # Among large random keys, a query's rounding decides which one it attends to.
    noise = np.random.default_rng(0).normal(0, 40, (2, *drawn.inputs["keys"].shape)).astype("f2")
    inputs = drawn.inputs | {"keys": noise[0], "values": noise[1]}
    seen = []
    for case in (drawn, Case(problem, drawn.shape, seed=0, inputs=inputs)):
        outputs = as_variant(RoundedPass, model)(**case.inputs)
        assert problem.check(case.expected, **case.inputs, **outputs) is None
        outputs["logits"] += 10
        assert "logits is off" in problem.check(case.expected, **case.inputs, **outputs)
        seen.append(problem.observe(case.expected, **case.inputs, **outputs)["logits_tolerance"])
    assert seen[1] > 2 * seen[0]


def test_a_random_model_s_activations_keep_their_scale():
    result = ForwardPass(transformer(SMALL, layers=24, tied=True))(np.arange(8))
    assert 0.7 < result.logits.std() < 1.4 and 0.7 < result.values[-1].std() < 1.4
    assert (result.logits.argmax(axis=1) != np.arange(8)).all()


@pytest.mark.parametrize(
    ("name", "weights", "nbytes", "finer"),
    [("Qwen3-4B", 4_022_468_096, 2.49, 2 * 18 + 1), ("Llama-3.1-8B", 8_030_261_312, 4.91, 33)],
)
def test_the_random_models_have_the_real_ones_sizes(name, weights, nbytes, finer):
    tensors = decode_token.Transformer(random_model(name)).model.tensors
    assert (tensors["n"] * tensors["k"]).sum() == weights
    assert round(tensors["bytes"].sum() / 1e9, 2) == nbytes
    assert (tensors["type"] == "q6_k").sum() == finer


F16 = ("f16", np.ones((64, 96), "f2"))


@pytest.mark.parametrize(
    ("metadata", "tensors", "words"),
    [
        ({"general.architecture": "gemma3"}, {}, "its architecture is gemma3"),
        ({}, {"blk.1.ffn_down.weight": F16}, "blk.1.ffn_down.weight is f16, and not q4_k"),
        ({}, {"blk.0.ffn_gate_inp.weight": F16}, "no kernel here uses its tensor blk.0.ffn_gate_i"),
        ({}, {"output_norm.weight": None}, "lacks the tensor output_norm.weight"),
        ({"llama.attention.key_length": 80}, {}, "64 or 128 dimensions, not 80"),
        ({"llama.attention.head_count_kv": 3}, {}, "4 heads cannot share 3"),
        ({"llama.attention.head_count_kv": [2, 2]}, {}, "is 128 by 64, where its metadata imply"),
        ({"llama.feed_forward_length": "wide"}, {}, "feed_forward_length is not one positive"),
        ({"llama.block_count": 2**30}, {}, "too few tensors"),
        ({"llama.rope.scaling.type": "yarn"}, {}, "has yarn scaling"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal is not True"),
        ({}, {"rope_freqs.weight": ("f32", np.zeros(32, "f4"))}, "rope_freqs.weight is not posi"),
        ({}, {"blk.0.ffn_up.weight": ("q8_0", np.zeros((2, 96, 68), "u1"))}, "two dimensions"),
        ({"llama.rope.dimension_count": 32}, {}, "only a part of each head"),
    ],
)
def test_a_model_that_cannot_be_decoded_says_why(metadata, tensors, words, tmp_path):
    own_metadata, own_tensors = gguf_files.contents(TINY)
    kept = {name: tensor for name, tensor in (own_tensors | tensors).items() if tensor}
    found = load_model(gguf_files.write(tmp_path / "m.gguf", own_metadata | metadata, kept))
    assert list(found.sweeps())
    with pytest.raises(pk.UnsupportedError, match=words):
        decode_token.Transformer(found)


def test_linear_scaling_slows_the_rotation(tmp_path):
    metadata, tensors = gguf_files.contents(TINY)
    metadata |= {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}
    scaled = decode_token.Transformer(
        load_model(gguf_files.write(tmp_path / "m", metadata, tensors))
    )
    np.testing.assert_allclose(4 * scaled.frequencies, transformer().frequencies)


def test_any_part_of_a_split_model_opens_all_of_it(tmp_path):
    gguf_files.write(tmp_path / "m.gguf", *gguf_files.contents(TINY), split_max_tensors=8)
    parts = sorted(tmp_path.iterdir())
    assert [part.name for part in parts] == [f"m-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    whole = ForwardPass(transformer())(np.arange(3)).logits
    for part in parts:
        found = ForwardPass(decode_token.Transformer(load_model(part)))(np.arange(3)).logits
        np.testing.assert_allclose(found, whole, atol=1e-5)
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(pk.UsageError, match="not of the same model"):
        load_model(parts[0])
    parts[2].unlink()
    with pytest.raises(pk.UsageError, match=r"m-00003-of-00003\.gguf: No such file"):
        load_model(parts[0])


def test_a_vocabulary_is_skipped_and_not_parsed(tmp_path):
    metadata, tensors = gguf_files.contents(TINY)
    vocabulary = {"tokens": ["a", "née", ""] * 50_000, "types": [1] * 150_000, "nested": [[1], [2]]}
    path = gguf_files.write(tmp_path / "m.gguf", vocabulary | metadata, tensors)
    start = time.process_time()
    found = load_model(path)
    assert time.process_time() - start < 2
    assert found.metadata["llama.block_count"] == 2 and "tokens" not in found.metadata
    assert (found.data("output.weight") == tensors["output.weight"][1]).all()


def test_a_string_that_is_cut_in_mid_character_does_no_harm(tmp_path):
    metadata, tensors = gguf_files.contents(TINY)
    path = gguf_files.write(tmp_path / "m.gguf", metadata | {"note": "cut here"}, tensors)
    path.write_bytes(path.read_bytes().replace(b"cut here", b"cut her\xc3"))
    assert load_model(path).metadata["note"] == "cut her\ufffd"


def test_a_huge_count_of_parts_is_refused_at_the_first_that_is_missing(tmp_path):
    metadata, tensors = gguf_files.contents(TINY)
    path = tmp_path / "m-00001-of-00002.gguf"
    with pytest.raises(pk.UsageError, match="No such file"):
        load_model(gguf_files.write(path, metadata | {"split.count": 2**30}, tensors))


def test_a_big_endian_file_is_named(tmp_path):
    settings = {"endianess": gguf.GGUFEndian.BIG}
    path = gguf_files.write(tmp_path / "m.gguf", *gguf_files.contents(TINY), **settings)
    with pytest.raises(pk.UsageError, match="big-endian"):
        load_model(path)


def test_a_model_too_large_for_the_card_is_refused_before_any_weight_is_drawn(monkeypatch):
    problem = pk.builtin("decode_token")[0]
    monkeypatch.setattr(driver, "why_no_gpu", lambda: None)
    monkeypatch.setattr(driver, "free_bytes", lambda: 8e9)
    monkeypatch.setattr("perfkit.kernels.quant_gemv.random_models.draw", None)
    with pytest.raises(pk.UsageError, match=r"too large: .* take 14\.5 GB, .* has 8\.0 GB free"):
        Case(problem, {"context": 128}, seed=0)


def test_a_child_process_gets_a_model_without_its_weights(tmp_path):
    path = gguf_files.write(tmp_path / "m.gguf", *gguf_files.contents(SMALL._replace(layers=4)))
    for model in (decode_token.Transformer(load_model(path)), transformer(SMALL, layers=4)):
        problem, variants = decode_token.of_model(model)
        tiles = variants["fused"].prepare()["tiles"]
        sent = cloudpickle.dumps((problem, variants))
        assert len(sent) < 50_000 < tiles.nbytes / 20
        assert (pickle.loads(sent)[1]["staged_pdl"].prepare()["tiles"] == tiles).all()


def test_the_launches_of_a_layer():
    variants = pk.builtin("decode_token")[1]
    counts = {name: len(variant.kernels(context=128)) for name, variant in variants.items()}
    assert counts["separate"] == 17 * 36 + 5 and counts["products_only"] == 4 * 36 + 3
    assert counts["fused"] == counts["fused_pdl"] == counts["staged_pdl"] == 5 * 36 + 3
    assert [kernel.pdl for kernel in variants["staged_pdl"].kernels(context=128)[:2]] == [0, 1]


@pytest.mark.parametrize(
    "architecture",
    ["qwen2", *(pytest.param(each, marks=pytest.mark.full) for each in ("llama", "qwen3"))],
)
def test_the_staged_kernels_compile_into_registers(architecture):
    variants = decode_token.of_model(transformer(DESIGNS[architecture], layers=1))[1]
    kernels = variants["staged_pdl"].kernels(context=1000)
    kernels += pk.builtin("decode_attention")[1]["tuned"].kernels(context=1000)
    compile_kernels(kernels, 90)
    for artifact in (kernel.artifacts[90] for kernel in kernels):
        assert artifact.stack_bytes == 0 and ".f64" not in artifact.ptx


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ({"context": 0}, "context must be a whole number"),
        ({"context": 8, "head_size": 96}, "64 or 128"),
        ({"context": 8, "kv_heads": 5}, "cannot share"),
        ({"context": 8, "dtype": "float32"}, "dtype"),
    ],
)
def test_attention_refuses_shapes_that_it_cannot_take(shape, words):
    with pytest.raises(pk.UsageError, match=words):
        Case(pk.builtin("decode_attention")[0], shape, seed=0)


def test_attention_s_reference_agrees_with_pytorch():
    torch = pytest.importorskip("torch")
    case = Case(pk.builtin("decode_attention")[0], {"context": 50, "heads": 6, "kv_heads": 2}, 0)
    query, keys, values = (
        torch.tensor(case.inputs[k].astype(float)) for k in list(case.inputs)[:3]
    )
    attend = torch.nn.functional.scaled_dot_product_attention
    true = attend(query[:, None], keys[:, :50], values[:, :50], enable_gqa=True)[:, 0]
    np.testing.assert_allclose(case.expected["out"], true.numpy(), atol=1e-12)
