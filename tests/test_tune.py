"""`pk.tune` on the CPU, with variants whose times and faults are known."""

import dataclasses
import itertools
import os
import re
import signal
import time

import numpy as np
import pytest
from toys import doubling, made_up, row

import perfkit as pk
from perfkit.harness.recorder import Recorder
from perfkit.harness.tuning.finalists import finalists
from perfkit.harness.tuning.screening import Result, Screen
from perfkit.harness.tuning.search import Search
from perfkit.project.configuration import RunConfiguration

SHAPES = [{"n": 100}, {"n": 200}]


class Clock:
    """It stands in for the CPU's clock, so that the machine's load cannot change a winner."""

    ns = 0


@pytest.fixture(autouse=True)
def made_up_clock(monkeypatch):
    noise = np.random.default_rng(0)

    def read():
        Clock.ns += int(noise.integers(1000, 3000))
        return Clock.ns

    monkeypatch.setattr("time.perf_counter_ns", read)


def spend(us):
    Clock.ns += round(1000 * us)


def tiled(x, out, tile, fault="none"):
    """It is fastest where `tile` is a hundredth of n. Each fault makes it faster still."""
    if fault == "raises":
        raise RuntimeError("no such kernel")
    if fault == "crashes":
        os.abort()
    if fault == "wrong" or (fault == "wrong at 200" and len(x) == 200):
        return
    np.add(x, x, out=out)
    if fault == "none":
        spend(400 * (1 + abs(tile - len(x) / 100)) * (1.5 if (tile, len(x)) == (2, 100) else 1))


def tune(space, variant=tiled, shapes=SHAPES, **options):
    options = {"device": "cpu", "rounds": 8, "warmup": 0} | options
    return pk.tune(doubling, variant, space, shapes, **options)


def kept(caught):
    with pytest.warns(UserWarning, match="cut off"):
        return pk.load(re.search(r"pk.load\('(.*)'\)", caught.value.__notes__[0])[1])


def test_each_shape_has_its_winner_and_one_is_best_over_all(tmp_path):
    tune({"tile": range(12, 0, -1)}, save=tmp_path / "run")
    run = pk.load(tmp_path / "run")
    best = run.best()
    assert best[["n", "tile"]].to_numpy().tolist() == [[100, 1], [200, 2]]
    assert best["median_us"].tolist() == pytest.approx([400, 400], 0.01)
    assert re.search(r"tiled\(tile=1\) is best over all shapes.*% at n=200", repr(run))
    assert "Of 12 configurations, 12 were tried" in repr(run) and len(repr(run).splitlines()) < 16
    assert "dropped early" in row(run, "tiled(tile=9)").reason
    assert row(run, "tiled(tile=12)").verdict == "baseline"
    (line, _) = run.plot.parameters().axes[0].lines
    assert len(line.get_ydata()) == 12 and line.get_ydata()[0] == 1


def test_the_winner_s_time_comes_from_fresh_samples():
    run = tune({"tile": [1, 2, 3]}, shapes=SHAPES[:1])
    own = run.samples.query("variant == 'tiled(tile=1)'")["us"]
    assert len(own) == 8 and run.best()["median_us"][0] == own.median()


@pytest.mark.parametrize("fault", ["wrong", "wrong at 200"])
def test_no_configuration_wins_without_the_whole_gate(fault):
    run = tune({"fault": [fault, "none"], "tile": range(1, 12)})
    assert run.best()[["fault", "tile"]].to_numpy().tolist() == [["none", 1], ["none", 2]]
    assert "failed" in set(run.wide().query("fault == @fault and tile == 5")["status"])
    assert row(run, "tiled(fault=none, tile=1)").verdict == "baseline"


def test_what_cannot_run_is_skipped_with_its_reason():
    run = tune({"tile": [1, 2], "fault": ["raises", "none"]})
    skipped = row(run, "tiled(tile=1, fault=raises)")
    assert skipped.status == "skipped" and "no such kernel" in skipped.reason
    assert repr(run).count("no such kernel") == 1 and len(run.best()) == 2
    nothing = tune({"tile": [1], "fault": ["raises"]})
    assert nothing.best().empty and "no configuration was right" in nothing._repr_html_()


def test_in_a_comparison_too_a_lack_of_resources_is_no_failure():
    class OutOfResources(Exception):
        pass

    def greedy(x):
        raise OutOfResources("out of resource: shared memory, Required: 300000")

    found = row(pk.compare(doubling, greedy, SHAPES[:1], device="cpu"))
    assert found.status == "skipped" and "shared memory" in found.reason


def test_a_constraint_takes_parameters_and_shape_keys():
    run = tune({"tile": [1, 2, 3, 50]}, constraint=lambda tile, n: tile < 10 and tile != n / 100)
    assert run.best()["tile"].tolist() in ([2, 1], [2, 3], [3, 1], [3, 3])
    assert (
        "constraint" in row(run, "tiled(tile=1)").reason and "tiled(tile=50)" not in run.variants()
    )


def test_kernels_are_not_asked_for_where_the_constraint_bars_them(monkeypatch):
    asked = set()

    def needed_kernels(variants, shapes, device):
        asked.update((each.grid["tile"], shape["n"]) for each in variants for shape in shapes)
        return {}

    monkeypatch.setattr("perfkit.harness.compiling.needed_kernels", needed_kernels)
    tune({"tile": [1, 2]}, constraint=lambda tile, n: tile == n / 100)
    assert asked == {(1, 100), (2, 200)}


def test_a_budget_samples_a_space_that_is_too_large():
    def wide(x, a, b, c):
        spend(300)
        return x + x

    space = dict.fromkeys("abc", range(10**4))
    with pytest.raises(pk.UsageError, match="1,000,000,000,000 configurations"):
        tune(space, wide)
    run = tune(space, wide, budget_s=1)
    assert len(run.best()) == 2 and run.wide()["a"].nunique() > 2 and run.complete


def test_an_interrupt_keeps_what_is_done():
    def interrupted(x, out, tile):
        if tile == 5:
            raise KeyboardInterrupt
        tiled(x, out, tile)

    with pytest.raises(KeyboardInterrupt) as caught:
        tune({"tile": [3, 1, 5, 7]}, interrupted)
    run = kept(caught)
    assert run.best()["tile"].tolist() == [1] and not run.complete
    assert "not reached" in row(run, "interrupted(tile=7)").reason


def test_an_interrupt_in_the_finals_keeps_them_too():
    calls = itertools.count()

    def interrupted(x, out, tile):
        if next(calls) == 50:
            raise KeyboardInterrupt
        tiled(x, out, tile)

    with pytest.raises(KeyboardInterrupt) as caught:
        tune({"tile": [3, 1]}, interrupted, SHAPES[:1], rounds=40)
    assert kept(caught).best()["tile"].tolist() == [1]


def test_an_interrupt_keeps_what_a_child_has_screened():
    parent = os.getpid()

    def interrupting(x, out, tile):
        if tile == 5:
            os.kill(parent, signal.SIGINT)
            time.sleep(60)
        tiled(x, out, tile)

    # A shell starts its background jobs with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            tune({"tile": [1, 5]}, interrupting, SHAPES[:1], isolate=True)
    finally:
        signal.signal(signal.SIGINT, before)
    assert kept(caught).best()["tile"].tolist() == [1]


def test_a_constraint_that_raises_midway_loses_nothing():
    with pytest.raises(pk.UsageError, match="ZeroDivisionError") as caught:
        tune({"tile": [2, 1, 0]}, constraint=lambda tile, n: n == 100 or n % tile == 0, budget_s=60)
    assert kept(caught).best()["tile"].tolist()[0] == 1


def late(wrong, monkeypatch):
    """Tunes past the deadline: a slow first configuration, a fast one, and faster wrong ones."""

    def mixed(x, out, k):
        if k < 2:
            tiled(x, out, 1 if k else 6)

    run_finals = Search.run_finals
    monkeypatch.setattr(Search, "run_finals", lambda search, deadline: run_finals(search, 0))
    return tune({"k": range(2 + wrong)}, mixed, SHAPES[:1], rounds=40)


def test_past_the_deadline_a_few_wrong_finalists_are_still_replaced(monkeypatch):
    assert late(4, monkeypatch).best()["k"].tolist() == [1]


def test_a_winner_by_lack_of_time_is_told_as_one(monkeypatch):
    run = late(1500, monkeypatch)
    assert run.best()["k"].tolist() == [0] and "time ran out" in row(run, "mixed(k=1)").reason
    assert re.search(r"Time ran out before the gate of [\d,]+ that seemed as fast", repr(run))


def test_a_budget_leaves_out_the_finalists_that_it_has_no_time_for():
    times = {"s": {"first": 900, "a": 10, "b": 10.1, "c": 10.2, "d": 10.3}}
    assert set(finalists(times, "s", "first", (), np.inf)) == set(times["s"])
    assert finalists(times, "s", "first", (), 25) == ["a", "b"]
    assert finalists(times, "s", "first", {"a"}, 1) == ["b"]


def test_a_slow_first_configuration_does_not_spend_the_budget_many_times_over():
    calls = []

    def uneven(x, out, ms):
        calls.append(ms)
        spend(1000 * ms)
        np.add(x, x, out=out)

    run = tune({"ms": [100, 1]}, uneven, SHAPES[:1], rounds=100, budget_s=10)
    assert run.best()["ms"].tolist() == [1] and calls.count(100) < 10


def test_a_shape_without_a_winner_is_named():
    run = tune({"tile": [1, 3]}, constraint=lambda n: n == 100)
    assert "tiled(tile=1) is fastest at n=100. There is no winner at n=200." in repr(run)


def test_a_parameter_may_have_a_name_that_perfkit_uses_too():
    def clashing(x, out, n, variant, ties):
        tiled(x, out, n)

    run = tune({"n": [5, 1], "variant": ["a"], "ties": [7]}, clashing, SHAPES[:1])
    columns = ["n", "grid_n", "grid_variant", "grid_ties", "ties"]
    assert run.best()[columns].to_numpy().tolist() == [[100, 1, "a", 7, []]]


def test_a_finalist_that_the_gate_skips_is_replaced():
    def picky(x, out, k):
        if k < 3 and np.isinf(x).any():
            raise pk.UnsupportedError("no infinities")
        tiled(x, out, 1 if k < 3 else 5)

    edge = {"inf": lambda x: {"x": np.full_like(x, np.inf)}}
    problem = dataclasses.replace(doubling, edge_cases=edge)
    run = pk.tune(problem, picky, {"k": range(4)}, SHAPES[:1], device="cpu", rounds=8)
    assert run.best()["k"].tolist() == [3] and "no infinities" in row(run, "picky(k=1)").reason


def test_equals_that_a_budget_left_out_are_not_called_slower(monkeypatch):
    def screened(self, variants, deadline):
        return (Result(each.name, 1e6) for each in variants)

    monkeypatch.setattr(Screen, "first_times", screened)
    run = tune({"tile": [1, 2, 3]}, shapes=SHAPES[:1], budget_s=10)
    assert len(run.best()) == 1 and "gate of 2 that seemed as fast" in repr(run)


def test_sweeps_at_two_shapes_count_their_space_once(no_gpu):
    study = pk.Study("s", rounds=8, warmup=0, fallback="cpu")
    for shape in SHAPES:
        study.tune(doubling, tiled, {"tile": [1, 2, 3]}, [shape])
    assert "Of 3 configurations, 3 were tried" in repr(study.finish())


def test_wrong_finalists_do_not_make_the_right_one_be_timed_again_and_again():
    calls = []

    def mostly_wrong(x, out, k):
        if k == 0:
            calls.append(k)
            tiled(x, out, 1)

    run = tune({"k": range(60)}, mostly_wrong, SHAPES[:1], rounds=40)
    assert run.best()["k"].tolist() == [0] and len(calls) < 200
    assert "and 1 passed the gate" in repr(run)


def test_none_is_a_value_like_any_other_and_the_winner_is_explained_by_its_function_s_name():
    def optional(x, out, k):
        tiled(x, out, 1 if k is None else 2 + k)

    run = tune({"k": [1, None, 2]}, optional, SHAPES[:1], explain=pk.Explain(variants="optional"))
    assert run.best()["k"][0] is None and "For optional(k=None), only a GPU" in repr(run)
    assert len(run.plot.parameters().axes[0].get_xticks()) == 3


def test_a_configuration_that_fails_in_one_problem_is_still_plotted_for_another():
    def configured(problem, second):
        records = made_up({1: {"h(t=1)": 10, "h(t=2)": second}}, problem).records
        (sweep,) = (each for each in records if each["record"] == "sweep")
        for t, variant in enumerate(sweep["variants"], 1):
            variant["grid"] = {"t": t}
        return records

    first, second = configured("p", "bad"), configured("q", 20)
    run = pk.Run([*first[:-1], *(each for each in second[1:] if each["record"] != "roof")])
    assert len(run.plot.parameters().axes[0].get_xticks()) == 2


def test_a_suspect_configuration_is_not_the_one_to_be_explained(monkeypatch):
    def record(search, recorder):
        times = {100: {"tiled(tile=1)": 100, "tiled(tile=2)": 20_000}}
        # These are far more bytes than this host's cache could excuse.
        recorder.records += made_up(times, "doubling", nbytes=4 * 10**9).records[1:-1]

    monkeypatch.setattr(Search, "record", record)
    monkeypatch.setattr(Recorder, "measure_roofs", lambda recorder: None)
    run = tune({"tile": [1, 2]}, shapes=SHAPES[:1], explain=True)
    assert [*run.entries[0].unexplained] == run.best()["variant"].tolist() == ["tiled(tile=2)"]


def test_only_a_configuration_that_may_exist_can_be_named_for_explaining():
    wanted = pk.Explain(variants="tiled(tile=1)")
    assert "only a GPU" in repr(tune({"tile": [1]}, shapes=SHAPES[:1], explain=wanted))
    with pytest.raises(pk.UsageError, match=r"Did you mean 'tiled\(tile=2\)'"):
        pk.compare(doubling, pk.grid(tiled, tile=[2]), SHAPES, device="cpu", explain=wanted)


def test_isolation_survives_a_configuration_that_crashes():
    run = tune({"fault": ["crashes", "none"], "tile": [1]}, shapes=SHAPES[:1], isolate=True)
    assert run.best()["fault"].tolist() == ["none"]
    assert "SIGABRT" in row(run, "tiled(fault=crashes, tile=1)").reason


@pytest.mark.parametrize(
    ("space", "options", "words"),
    [
        ([1, 2], {}, "must be a dict"),
        ({}, {}, "must be a dict"),
        ({1: [4]}, {}, "must be text"),
        (
            {"tile": range(10**6)},
            {"constraint": lambda tile: False, "budget_s": 1},
            "of 100,000 random ones",
        ),
        ({"tile": 4}, {}, "list of values"),
        ({"tile": []}, {}, "list of values"),
        ({"tyle": [1]}, {}, "Did you mean 'tile'"),
        ({"tile": [1]}, {"budget_s": -1}, "number of seconds"),
        ({"tile": [1]}, {"constraint": lambda tile: False}, "allows no configuration"),
        ({"tile": [1]}, {"constraint": lambda tyle: True}, "tyle"),
        ({"tile": [1]}, {"round": 3}, "Did you mean 'rounds'"),
        ({"tile": [1]}, {"variant": [tiled, spend]}, "one variant"),
    ],
)
def test_bad_input(space, options, words):
    with pytest.raises(pk.UsageError, match=words):
        tune(space, **options)


def test_best_names_ties_and_serves_a_plain_grid():
    times = {f"k(size={at})": 10 + (0.001 * at if at < 3 else at) for at in range(200)}
    run = made_up({1: times | {"k(size=200)": "bad"}})
    (best,) = run.best().to_dict("records")
    assert sorted([best["variant"], *best["ties"]]) == [f"k(size={at})" for at in range(3)]
    assert "in a tie with 2 more" in repr(run) and len(repr(run).splitlines()) < 20


def test_a_study_replays_a_tuning_and_notices_another_space(tmp_path, monkeypatch, no_gpu):
    def tuned(configuration, tiles):
        for name, value in configuration.as_environment().items():
            monkeypatch.setenv(name, value)
        study = pk.Study("s", rounds=8, warmup=0, fallback="cpu")
        study.tune(doubling, tiled, {"tile": tiles}, SHAPES)
        return study.finish()

    path = str(tmp_path / "s.jsonl")
    live = tuned(RunConfiguration(record_to=path), [3, 2, 1])
    again = tuned(RunConfiguration(replay_from=path), [3, 2, 1])
    assert again.best().equals(live.best()) and not again.frame["stale"].any()
    assert again.plot.parameters()._repr_html_() == live.plot.parameters()._repr_html_()
    assert tuned(RunConfiguration(replay_from=path), [3, 2]).frame["stale"].all()
