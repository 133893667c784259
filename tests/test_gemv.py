"""The quantised formats on the host: their fields, their repacking, and their errors."""

import gguf
import numpy as np
import pytest
from gemv_checks import PROBLEMS
from hypothesis import given
from hypothesis import strategies as st
from toys import on_cpu, row

import perfkit as pk
from perfkit.driver.views import placeholder
from perfkit.harness.check.case import Case
from perfkit.kernels import quant_gemv, quantize_q8
from perfkit.kernels.quant_gemv import formats, problems, tensor, tiles

forms = st.sampled_from(list(formats.FORMATS.values()))


@given(forms, st.integers(1, 20), st.integers(1, 3), st.integers(0, 99))
def test_fields_agree_with_the_gguf_package(form, n, super_blocks, seed):
    weights = formats.random_weights(form, np.random.default_rng(seed), n, 256 * super_blocks)
    codes, sub_scales, super_scales = (
        part.copy() for part in formats.fields(form, formats.aligned_super_blocks(form, weights))
    )
    d = super_scales.view("f2").astype(float)
    if form.bits == 8:
        ours = codes.view("i1") * sub_scales.view("f2").astype(float).repeat(32, 2)[..., 0]
    elif form.bits == 6:
        ours = d * sub_scales.view("i1").reshape(n, super_blocks, 16).repeat(16, 2) * (codes - 32.0)
    else:
        scale, least = np.moveaxis(sub_scales.repeat(32, 2), 3, 0)
        ours = d[..., :1] * scale * codes - d[..., 1:] * least
    theirs = gguf.dequantize(weights, gguf.GGMLQuantizationType[form.name.upper()])
    np.testing.assert_allclose(ours.reshape(n, -1), theirs, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("form", formats.FORMATS.values(), ids=str)
@pytest.mark.parametrize("repack", [formats.aligned_super_blocks, tiles.pack])
def test_repacking_loses_no_bit(form, repack):
    """Every bit of the weights lands in a place of its own."""
    bits = 8 * form.row_bytes(256)
    lone = np.packbits(np.eye(bits, dtype=bool), axis=1)
    weights = np.zeros((bits, 16, lone.shape[1]), np.uint8)
    weights[:, 11] = lone
    landed = np.unpackbits(repack(form, weights.reshape(16 * bits, -1)).reshape(bits, -1), axis=1)
    assert (landed.sum(axis=1) == 1).all() and landed.sum(axis=0).max() == 1


@pytest.mark.parametrize(
    ("name", "block", "aligned"),
    list(zip(PROBLEMS, [144, 176, 210, 272], [144, 176, 224, 272], strict=True)),
)
def test_inputs_and_costs(name, block, aligned):
    problem, variants = pk.builtin(name)
    case = Case(problem, {"n": 40, "k": 512, "m": 3}, seed=0)
    assert case.bytes == 40 * 2 * block + 3 * (512 + 16 * 8) + 3 * 40 * 4
    assert case.outputs["out"].strides == (4 * 43, 4)
    assert case.prepared(variants["default"])["units"].shape == (40, 2, aligned)
    assert case.prepared(variants["tuned"])["tiles"].shape[:2] == (3, 2)
    form = formats.FORMATS[name.removeprefix("gemv_")]
    d = (
        case.inputs["weights"]
        .reshape(-1, form.block_bytes)[:, form.f16_offsets[0] :][:, :2]
        .copy()
        .view("f2")
    )
    assert d.min() < 0 < d.max() and 5e-4 < abs(d).min() < abs(d).max() < 2e-3
    assert 0 < (case.inputs["scales"] == 0).sum() < 10


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("gemv_q4_k", {"n": 4, "k": 288}, "multiple of 256 for q4_k"),
        ("gemv_q8_0", {"n": 4, "k": 40}, "multiple of 32 for q8_0"),
        ("gemv_q6_k", {"n": 4, "k": 256, "m": 5}, "from 1 to 4"),
        ("gemv_q5_k", {"n": 0, "k": 256}, "n must be"),
        ("quantize_q8", {"k": 33}, "multiple of 32"),
    ],
)
def test_shapes_that_cannot_be(name, shape, words):
    with pytest.raises(pk.Error, match=words):
        pk.compare(*pk.builtin(name), [shape], device="cpu")


def test_arrays_that_cannot_be():
    variants = pk.builtin("gemv_q4_k")[1]
    fine = problems.example_arguments(
        16, 256, 1, tiles=tiles.packed_shape(formats.FORMATS["q4_k"], 16, 256)
    )
    for change, words in [
        ({"tiles": placeholder(16, 144, dtype="u1")}, "`prepare` gives"),
        ({"codes": placeholder(1, 256)}, "int8"),
        ({"sums": placeholder(1, 4)}, "sums must have the shape"),
        ({"out": placeholder(2, 16)}, "out must have the shape"),
    ]:
        with pytest.raises(pk.Error, match=words):
            variants["tuned"](**fine | change)
    with pytest.raises(pk.Error, match="144-byte blocks"):
        variants["tuned"].prepare(np.zeros((4, 100), "u1"))
    with pytest.raises(pk.Error, match="multiple of 32"):
        quant_gemv.launch_shape("gemv_q4_k", 1, 100)


@pytest.mark.parametrize(
    ("part", "spoil"),
    [
        ("code", lambda v: v - np.sign(v)),
        ("scale", lambda v: v * 1.00001),
        ("sum", lambda v: v + 0.001),
    ],
)
def test_the_quantizer_s_check_can_fail(part, spoil):
    def spoiled(x):
        found = quantize_q8.reference(x)
        return found | {f"{part}s": spoil(found[f"{part}s"]).astype(found[f"{part}s"].dtype)}

    def in_float32(x):
        found = quantize_q8.reference(x)
        return found | {"sums": found["sums"].astype("f4")}

    run = on_cpu(
        [in_float32, lambda x: spoiled(x) | {"sums": spoiled(x)["sums"].astype("f4")}],
        quantize_q8.problem,
        [{"k": 2560}],
    )
    assert row(run, "in_float32").status == "ok" and f"wrong {part}" in row(run).reason


@given(forms, st.integers(1, 300_000), st.integers(1, 400), st.integers(1, 4), st.booleans())
def test_the_tuned_rule_gives_any_shape_a_split_k_group_that_fits(form, n, count, m, pdl):
    group, single_tile, _ = tensor.choose(form, n, 256 * count, m, pdl)
    assert 1 <= group.warps * group.min_blocks_per_sm <= 32
    assert group.total_warps < count + group.cluster
    assert single_tile == (group.total_warps == count)
    assert group.grid(n) == -(-n // 16) * group.cluster
