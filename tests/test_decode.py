import re
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.driver.views import View, placeholder, view_of
from perfkit.harness.check.case import Case
from perfkit.harness.check.judge import Fault, judge
from perfkit.kernels import binary, glu, norm, unary
from perfkit.kernels.parts import strided
from perfkit.kernels.quant_gemv import load_model, model
from perfkit.kernels.quant_gemv.formats import FORMATS, random_weights

F32 = np.dtype("f4")
SQUARE = View(64, (4, 4), (16, 4), F32)


def test_a_glu_of_bfloat16_needs_sm_80():
    x = placeholder(64, dtype="bfloat16")
    (launch,) = glu.tuned.launches(gate=x, up=x, out=x, op="silu")
    assert "sm_80" in launch.kernel.why_not(75)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.randoms(), st.booleans())
def test_merged_axes_reach_the_same_elements_in_the_same_order(shape, random, keep_last):
    whole = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    part = whole[tuple(slice(None, None, random.choice([1, 2])) for _ in shape)]
    part = part.transpose(random.sample(range(len(shape)), len(shape)))
    axes = strided.axes([view_of(part)], keep_last)[::-1]
    places = np.tensordot([a.steps[0] for a in axes], np.indices([a.size for a in axes]), 1)
    assert places.ravel().tolist() == part.ravel().tolist()
    assert not keep_last or axes[-1].size == part.shape[-1]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: unary.tuned(placeholder(4), placeholder(4), "sigmod"), "Did you mean 'sigmoid'"),
        (lambda: unary.tuned(placeholder(4), placeholder(4), 3), "op must be text"),
        (lambda: norm.tuned(placeholder(1, 1, 1, 1, 1), placeholder(1)), "1 to 4 dimensions"),
        (lambda: norm.tuned(View(64, (4,), (-4,), F32), placeholder(4)), "from 0 up"),
        (lambda: norm.tuned(placeholder(4), View(0, (4,), (0,), F32)), "must not be broadcast"),
        (
            lambda: binary.tuned(placeholder(2, 4), placeholder(2), placeholder(2, 4), "add"),
            "does not broadcast",
        ),
        (
            lambda: binary.tuned(placeholder(4), placeholder(2, 4), placeholder(4), "add"),
            "does not broadcast",
        ),
        (lambda: binary.tuned(SQUARE, SQUARE.flat(0, 4), SQUARE, "sub"), "out overlaps b"),
        (lambda: binary.tuned(SQUARE, SQUARE.flat(4, 4), SQUARE, "sub"), "out overlaps b"),
        (lambda: norm.tuned(SQUARE, View(64, (4, 4), (4, 16), F32)), "out overlaps x"),
        (lambda: pk.compare(*pk.builtin("glu"), [{"op": "tanh", "n": 4}]), "'tanh'"),
        (lambda: pk.compare(*pk.builtin("decode_step"), [{"n": 8, "k": 256}]), "at most n = 8"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(pk.UsageError, match=words):
        call()


def test_the_step_s_launches():
    variants = pk.builtin("decode_step")[1]
    counts = {name: len(each.kernels(n=9216, k=2560)) for name, each in variants.items()}
    assert list(counts.values()) == [13, 13, 7, 7, 2, 2, 1, 1, 1]
    for each in variants.values():
        assert {kernel.pdl for kernel in each.kernels(n=9216, k=2560)} == {each.pdl}


def test_a_step_that_leaves_a_pair_out_fails():
    case = Case(pk.builtin("decode_step")[0], {"n": 64, "k": 256, "width": 64}, 0)
    given = {k: v for k, v in case.inputs.items() if k != "sums"}
    short = case.problem.reference(**given | {"gains": given["gains"][1:]})
    with pytest.raises(Fault, match="of 'last' are wrong"):
        judge(case, {k: v.astype("f4") for k, v in short.items()}, case.problem.tolerance)


def written(path, tensors, **fields):
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    for key, value in fields.items():
        writer.add_uint16(key.replace("_", "."), value)
    for name, (kind, *rows, k) in tensors.items():
        if kind in FORMATS:
            data = random_weights(FORMATS[kind], rng, np.prod(rows), k).reshape(*rows, -1)
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind.upper()])
        else:
            writer.add_tensor(name, np.ones((*rows, k), kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


TENSORS = {
    "token_embd.weight": ("q6_k", 5, 256),
    "blk.0.attn_norm.weight": ("f4", 256),
    "blk.0.attn_q.weight": ("q8_0", 3, 96),
    "blk.1.attn_q.weight": ("q8_0", 3, 96),
    "blk.0.ffn_up_exps.weight": ("q4_k", 2, 3, 256),
    "<script>$x$|": ("f2", 4, 32),
}


@pytest.mark.parametrize("tied", [True, False])
def test_every_tensor_of_a_file_is_timed_or_listed(tmp_path, tied):
    output = {} if tied else {"output.weight": ("q6_k", 5, 256)}
    found = load_model(written(tmp_path / "a model.gguf", TENSORS | output))
    assert found.tensors["use"].tolist()[:6] == [
        model.TIMED if tied else model.LOOKUP,
        *(model.VECTOR, model.TIMED, model.TIMED, model.EXPERTS, model.OTHER_TYPE),
    ]
    assert found.tensors["bytes"].tolist()[:6] == [1050, 1024, 306, 306, 864, 256]
    sweeps = {name: (problem, shapes) for name, problem, shapes in found.sweeps()}
    assert sweeps.keys() == {"gemv_q6_k", "gemv_q8_0"}
    problem, (shape,) = sweeps["gemv_q8_0"]
    drawn = {Case(problem, shape, seed).inputs["weights"].tobytes() for seed in range(8)}
    in_file = gguf.GGUFReader(tmp_path / "a model.gguf").tensors[2:4]
    assert drawn == {tensor.data.tobytes() for tensor in in_file}
    with pytest.raises(pk.UsageError, match="no q8_0 matrix of 4 by 96"):
        Case(problem, {"n": 4, "k": 96}, 0)
    assert Case(problem, shape, 0).outputs["out"].shape == (1, 3)


@given(st.floats(0, 1))
def test_a_model_cut_anywhere_gets_a_clear_error(tmp_path_factory, share):
    path = written(tmp_path_factory.mktemp("cut") / "cut.gguf", TENSORS)
    path.write_bytes(path.read_bytes()[: int(share * (path.stat().st_size - 1))])
    with pytest.raises(pk.UsageError, match=r"cut.gguf is (cut off|not a GGUF)"):
        load_model(path)


def test_files_that_are_no_whole_model(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    endless = struct.pack("<4sIQQQ4sIIQ", b"GGUF", 3, 0, 1, 4, b"list", 9, 5, 2**60)
    (tmp_path / "endless.gguf").write_bytes(endless)
    files = {
        "No such file": tmp_path / "missing.gguf",
        "Cannot read": "~nobody-at-all/a.gguf",
        "ends too early": tmp_path / "endless.gguf",
        "Is a directory": tmp_path,
        "not a GGUF file": tmp_path / "notes.txt",
        "holds no tensors": written(tmp_path / "empty.gguf", {}),
        "one of 3 parts, so its name": written(tmp_path / "part.gguf", TENSORS, split_count=3),
    }
    for words, path in files.items():
        with pytest.raises(pk.UsageError, match=words):
            load_model(path)


def test_the_made_up_model_has_four_billion_weights():
    tensors = load_model().tensors
    assert round((tensors["n"] * tensors["k"]).sum() / 1e9, 1) == 4.0


@pytest.mark.parametrize("tensors", [TENSORS, {"<script>$x$|": ("f2", 4, 32)}])
def test_the_report_on_a_file_that_was_never_timed(tmp_path, monkeypatch, tensors):
    from toys import ROOT

    from perfkit.cli import main
    from perfkit.project import recordings

    if not recordings.find(ROOT, "gguf_model"):
        pytest.skip("gguf_model has no recording to replay")
    monkeypatch.chdir(ROOT)
    path = written(tmp_path / "a model.gguf", tensors)
    flags = ["--recorded", "--out", str(tmp_path), "-p", f"model={path}"]
    assert main(["report", "gguf_model", *flags]) == 0
    page = next(tmp_path.glob("reports/*/gguf_model.html")).read_text()
    assert "&lt;script&gt;$x$|" in page and "<script" not in page
    assert "– ms" not in page and re.search('"answer">[^<]*(lack of data|lacks the times)', page)
