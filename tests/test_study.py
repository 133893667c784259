import pandas as pd
import pytest
from toys import add, double, doubling, made_up, normal, on_cpu, python, row

import perfkit as pk

SHAPES = [{"n": 10}, {"n": 20}]
SETTINGS = {"rounds": 4, "warmup": 0, "modes": ["solo", "batched"]}


@pytest.fixture
def project(tmp_path, monkeypatch, no_gpu):
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    return tmp_path


@pytest.fixture
def recorded(project):
    return on_cpu([double, add], shapes=SHAPES, save=project / "data/cpu/toy.jsonl", **SETTINGS)


def test_replay_gives_the_recorded_rows(recorded, capsys):
    study = pk.Study("toy", **SETTINGS)
    pd.testing.assert_frame_equal(
        study.compare(doubling, [double, add], SHAPES).frame, recorded.frame
    )
    assert not study.live and study.finish().complete
    assert capsys.readouterr().err.count("\n") == 1


def test_replay_serves_a_subset_with_another_baseline(recorded):
    run = pk.Study("toy", **SETTINGS).compare(doubling, [add, double], SHAPES[1:], modes="solo")
    before = recorded.frame.query("shape == 'n=20' and mode == 'solo'").iloc[-1]
    assert len(run.frame) == 2 and row(run).speedup == pytest.approx(1 / before.speedup)


@pytest.mark.parametrize(
    ("change", "words", "served"),
    [
        ({"shapes": [{"n": 10}, {"n": 11}]}, "lacks the shape n=11", 4),
        ({"variants": {"double": double, "new": add}}, "lacks the variant new", 4),
        ({"seed": 1}, "with seed 1 lacks", 0),
    ],
)
def test_replay_names_what_is_missing(recorded, capsys, change, words, served):
    run = pk.Study("toy", **SETTINGS).compare(
        doubling, **{"variants": [double, add], "shapes": SHAPES} | change
    )
    assert words in capsys.readouterr().err and "recording lacks" in run.markdown()
    assert run.frame["median_us"].notna().sum() == served and len(run.frame) == 8


def test_replay_names_a_missing_mode(project, capsys):
    made_up({1: {"add": 5}}, "doubling").save(project / "data/test/toy.jsonl")
    run = pk.Study("toy", modes=["warm", "cold"]).compare(doubling, [add], [{"n": 1}])
    assert (
        run.frame["status"].tolist() == ["skipped", "ok"] and "mode warm" in capsys.readouterr().err
    )


def test_changed_code_is_marked_stale(recorded):
    run = pk.Study("toy", **SETTINGS).compare(
        doubling, {"double": double, "add": lambda x: 2 * x}, SHAPES
    )
    assert run.frame.groupby("variant")["stale"].all().to_dict() == {"double": False, "add": True}
    assert "the code has changed" in run.markdown()


def test_replay_makes_no_inputs_compiles_nothing_and_imports_no_peer(project):
    made_up({1: {"tuned": 5, "torch": 6}}, "silu_gate").save(project / "data/test/toy.jsonl")
    done = python(
        f"import dataclasses, os, sys, perfkit as pk; os.chdir({str(project)!r})\n"
        "problem, variants = pk.builtin('silu_gate', ['tuned', 'torch'])\n"
        "problem = dataclasses.replace(problem, inputs=lambda rng, n: sys.exit(5))\n"
        "run = pk.Study('toy').compare(problem, variants, [{'n': 1}])\n"
        "kernel, = variants['tuned'].kernels(n=1)\n"
        "print(run.frame['status'].tolist(), 'torch' in sys.modules, kernel.artifacts)"
    )
    assert done.stdout == "['ok', 'ok'] False {}\n", done.stderr


def test_a_live_study_gathers_sweeps_and_never_writes_data(project):
    study = pk.Study("toy", fallback="cpu", rounds=2, warmup=0)
    study.compare(doubling, [add], SHAPES)
    study.finish()
    study.compare(doubling, [add], SHAPES[:1])  # As when a cell is run again.
    assert len(study.compare(pk.Problem("other", normal, add), [add], SHAPES).frame) == 2
    assert study.observe("answer", lambda: (4, 2)) == [4, 2]
    assert len(study.finish().frame) == 4 and not (project / "data").exists()


def test_an_observation_replays_without_being_called(project):
    study = pk.Study("toy", fallback="cpu")
    study.observe("answer", lambda: 42)
    study.finish().save(project / "data/cpu/toy.jsonl")
    again = pk.Study("toy")
    assert (again.observe("answer", lambda: 1 / 0), again.observe("other", lambda: 1)) == (42, None)


def test_no_gpu_and_no_recording(project):
    with pytest.raises(pk.Error, match="no recording"):
        pk.Study("toy")


def test_replay_tells_sweeps_and_observations_of_one_name_apart(project, capsys):
    _values = [2, 1]

    def story(study):
        tries = [study.compare(doubling, {"v": fn}, SHAPES[:1]) for fn in (lambda x: x, add)]
        seen = [study.observe("next", lambda: _values.pop()) for _ in range(2)]
        return [row(run).status for run in tries], seen

    live = pk.Study("toy", fallback="cpu")
    assert story(live) == (["failed", "ok"], [1, 2])
    assert "failed its gate" in live.finish().markdown()
    live.finish().save(project / "data/cpu/toy.jsonl")
    assert story(pk.Study("toy")) == (["failed", "ok"], [1, 2])
    assert "changed" not in capsys.readouterr().err
