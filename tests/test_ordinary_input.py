"""Files, parameters and shapes as users really save and type them."""

import gzip
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from test_project import MEASURE, write_notebook
from toys import ROOT, add, made_up, normal, on_cpu

import perfkit as pk
from perfkit.cli import main
from perfkit.project import parameters

GOOD = (ROOT / "tests/formats/1.jsonl").read_bytes()
HALF = GOOD[: len(GOOD) // 2]
FIRST, _, REST = GOOD.partition(b"\n")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (GOOD + GOOD, "more than one run: another starts at line"),
        (HALF + GOOD, "more than one run"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\n", "LFS pointer.*lfs pull"),
        (b"<<<<<<< HEAD\n" + GOOD + b"=======\n" + GOOD, "merge conflict at line 1"),
        (FIRST + b"\n<<<<<<< HEAD\n" + REST, "merge conflict at line 2"),
        (gzip.compress(GOOD)[:-200], "damaged gzip"),
        (gzip.compress(GOOD)[:20] + bytes(500), "damaged gzip"),
    ],
    ids=range(7),
)
def test_a_file_that_is_not_one_run_names_its_cause(content, words, tmp_path):
    (tmp_path / "run.jsonl").write_bytes(content)
    with pytest.raises(pk.RunFileError, match=words):
        pk.load(tmp_path / "run.jsonl")


def test_a_gzip_file_loads_up_to_the_same_limit(tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    path = tmp_path / "old/1.jsonl.gz"
    path.write_bytes(gzip.compress(GOOD))
    assert pk.load(path).records == pk.load(ROOT / "tests/formats/1.jsonl").records
    assert main(["diff", str(path.parent), str(ROOT / "tests/formats"), "--fail-on-missing"]) == 0
    monkeypatch.setattr("perfkit.runs.reader.MAX_BYTES", len(GOOD) - 1)
    with pytest.raises(pk.RunFileError, match="which is the limit"):
        pk.load(path)


DEFAULTS = {"cols": [1000], "window": None, "cases": [("a", 1)], "name": "a", "scales": [1, 0.5]}


def read(assignment):
    return next(iter(parameters.changed(parameters.gather(None, [assignment]), DEFAULTS).values()))


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("cols=64,128,256", [64, 128, 256]),
        ("cols=4, 96", [4, 96]),
        ("cols=1024,2048", [1024, 2048]),
        ("cols=4_096", [4096]),
        ("cols=(2, 3)", [2, 3]),
        ("window=(2, None)", [2, None]),
        ("window=True", True),
        ("cases=[[b,2]]", [["b", 2]]),
        ("cases=[('b', 2), ('7', 3)]", [["b", 2], ["7", 3]]),
        ("scales=0.25,2", [0.25, 2]),
        ("name=None", "None"),
    ],
)
def test_a_parameter_is_read_as_it_was_meant(assignment, value):
    assert repr(read(assignment)) == repr(value)


def test_none_is_no_text():
    assert parameters.changed(parameters.gather(None, ["window=None"]), DEFAULTS) == {}


@pytest.mark.parametrize(
    "assignment", ["cols=4,096", "cols=[1,048,576]", "window=1,000,000", "cols=8,16,384"]
)
def test_a_number_with_thousands_is_not_split(assignment):
    with pytest.raises(pk.UsageError, match="could be one number or several"):
        read(assignment)


def test_digits_that_may_be_either_are_read_as_a_list_with_a_warning():
    with pytest.warns(UserWarning, match="2,500 is read as 2 numbers. Write 2500"):
        assert read("cols=2,500") == [2, 500]


def anything(seen):
    def inputs(rng, n, **keys):
        seen.append(keys)
        return normal(rng, n)

    return pk.Problem("anything", inputs, lambda x: 2 * x)


@pytest.mark.parametrize("pair", [(1, "1"), (None, "None"), ((2, 3), "2x3"), (np.half, "float16")])
def test_shapes_that_print_alike_are_refused(pair):
    with pytest.raises(pk.UsageError, match="both print as"):
        on_cpu([add], anything([]), [{"n": 8, "w": value} for value in pair])


@pytest.mark.parametrize("isolate", [False, True])
def test_a_shape_may_hold_types_tuples_and_none(isolate, tmp_path):
    seen = []
    keys = {"a": np.float16, "b": np.dtype("i1"), "c": (2, 3), "d": None}
    run = on_cpu([add], anything(seen), [{"n": 8, **keys}], isolate=isolate)
    assert seen[0] == keys and seen[0]["a"] is np.float16
    run.save(tmp_path / "run.jsonl")
    for each in (run, pk.load(tmp_path / "run.jsonl")):
        found = each.select(shapes={"n": 8, **keys}).frame[["shape", "status"]]
        assert found.values.tolist() == [["n=8 a=float16 b=int8 c=2x3 d=None", "ok"]]


def test_shapes_may_be_a_data_frame():
    shapes = [{"n": 8, "scale": 1.0, "w": 3}, {"n": 16, "scale": 0.5}]
    frame = on_cpu([add], anything([]), pd.DataFrame(shapes)).frame
    assert frame["shape"].tolist() == ["n=8 scale=1.0 w=3", "n=16 scale=0.5"]


def test_bench_takes_those_shapes_too():
    torch = pytest.importorskip("torch")

    def inputs(size, dtype, window):
        assert window is None
        return torch.ones(size, dtype=dtype)

    shapes = pd.DataFrame([{"size": (2, 3), "dtype": torch.float16, "window": None}])
    frame = pk.bench([add], inputs, shapes, device="cpu", rounds=1).frame
    assert frame[["shape", "status"]].values.tolist() == [
        ["size=2x3 dtype=float16 window=None", "ok"]
    ]


def test_a_diff_says_that_it_cannot_tell_a_small_loss_and_can_fail_on_a_vanished_row(
    tmp_path, capsys
):
    old, new = (str(tmp_path / name) for name in ("old.jsonl", "new.jsonl"))
    made_up({1: {"a": 100.0, "b": 50.0}}).save(old)
    made_up({1: {"a": 105.0}}).save(new)
    assert main(["diff", old, new, "--fail-on-regression"]) == 0
    told = " ".join(capsys.readouterr().out.split())
    assert "1 missing, 1 within drift" in told and "unchanged" not in told
    assert "cannot tell" in told and "up to 8" in told and "pk.from_git" in told
    assert main(["diff", old, new, "--fail-on-missing"]) == 1
    assert main(["diff", new, old, "--fail-on-missing"]) == 0


def test_an_interrupted_report_names_its_draft_in_one_line(tmp_path):
    waiting = "import time; open('../waiting', 'w').close(); time.sleep(60)"
    write_notebook(tmp_path, MEASURE.replace("run = study.finish()", waiting))
    process = subprocess.Popen(
        [sys.executable, "-m", "perfkit", "report", "toy"],
        cwd=tmp_path,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not (tmp_path / "waiting").exists() and process.poll() is None:
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGINT)
    told = process.communicate(timeout=30)[1]
    (draft,) = tmp_path.glob("build/drafts/*.partial")
    assert process.returncode == 130 and "Traceback" not in told
    assert told.splitlines()[-1].endswith(f"is kept in {draft.relative_to(tmp_path)}.")
    with pytest.warns(UserWarning, match="cut off"):
        assert "ok" in set(pk.load(draft).frame["status"])


def test_a_tuple_that_is_given_as_its_default_is_no_change():
    defaults = {"tile": (1, 2), "cases": [("a", 1)], "by_name": {"a": (1, 2)}}
    given = {"tile": "1, 2", "cases": "[(a, 1)]", "by_name": "{a: [1, 2]}"}
    assert parameters.changed(given, defaults) == {}
    assert parameters.changed({"tile": "2, 1"}, defaults) == {"tile": [2, 1]}


def test_keys_that_would_reach_the_notebook_as_text_are_refused():
    with pytest.raises(pk.UsageError, match="papermill passes keys as text"):
        parameters.changed({"tiles": "{4: 16}"}, {"tiles": {4: 8}})
