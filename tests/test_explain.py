"""Findings, tables and the handling of ncu, on made-up counters and on the recorded ones."""

import collections
import functools
import pickle
import re
import sys
import time
import types

import pytest
from toys import ROOT, double, made_up, on_cpu

import perfkit as pk
from perfkit.harness import children, counting, pickling, profiler_children
from perfkit.profile import names, ncu, ncu_reader
from perfkit.profile.occupancy import Multiprocessor, occupancy
from perfkit.spec import Options

HOPPER = Multiprocessor(2048, 32, 65536, 233472, 1024)
LAUNCH = {"kernel": "k", "start_us": 0, "us": 100, "stream": 7, "grid": [4000, 1, 1]}
LAUNCH |= {"block": [256, 1, 1], "registers": 32, "shared_bytes": 0, "spill_bytes": 0}
LAUNCH |= {"waves": 100, "occupancy": 1, "limited_by": "warps"}
SOUND = {"ns": 1e5, "cycles": 2e5, "active_cycles": 2e5, "instructions": 1e6, "samples": 1e3}
SOUND |= {"load_sectors": 1e5, "ideal_load_sectors": 1e5, "dram_read_bytes": 4e6}
SOUND |= {"store_sectors": 0, "ideal_store_sectors": 0}
SOUND |= {"dram_write_bytes": 0, "idle_threads": 0, "busy_l2": 0.2, "stall_long_scoreboard": 0.5}
LINE = {"file": "<k>.py", "line": 10, "code": "a < b"}


def explained(launch=None, us=100, count=1, **metrics):
    """A variant of 100 µs, whose floor is 4 µs, on a card of four SMs."""
    key = {"problem": "p", "shape": "n=1", "variant": "k"}
    launches = [LAUNCH | {"us": us / count} | (launch or {})] * count
    lines = dict.fromkeys(ncu_reader.LOCATED, LINE)
    extra = [{"record": "trace", **key, "in_graph": True, "launches": launches}]
    if metrics.pop("counted", True):
        extra += [
            {"record": "counters", **key, "kernel": "k", "metrics": SOUND | metrics, "lines": lines}
        ]
    return made_up({1: {"k": us}}, extra=extra)


@pytest.mark.parametrize(
    ("kind", "launch", "metrics"),
    [
        ("uncoalesced", {}, {"load_sectors": 8e5, "dram_read_bytes": 8e6}),
        ("bank_conflicts", {}, {"wavefronts": 6e5, "ideal_wavefronts": 1e5}),
        ("occupancy", {"occupancy": 0.125, "limited_by": "registers"}, {}),
        ("occupancy", {"occupancy": 0.5, "limited_by": "block size"}, {"achieved_occupancy": 0.2}),
        ("small_grid", {"grid": [1, 1, 1], "waves": 0.03}, {}),
        ("small_grid", {"grid": [1, 1, 1], "waves": 0.03}, {"counted": False}),
        ("divergence", {}, {"idle_threads": 24e6}),
        ("spills", {"spill_bytes": 256}, {"local_sectors": 9e5}),
        ("float64", {}, {"float64_instructions": 4e5, "busy_fp64": 0.8}),
        ("extra_traffic", {}, {"dram_read_bytes": 40e6}),
        ("extra_traffic", {}, {"load_sectors": 1e7, "ideal_load_sectors": 1e7, "busy_l1": 0.9}),
        ("atomics", {}, {"atomic_instructions": 25e3, "atomic_sectors": 25e3}),
        ("launch_bound", {}, {"count": 50, "counted": False}),
        ("latency", {}, {"stall_long_scoreboard": 0.9}),
        ("instructions", {}, {"busy_issue": 0.8}),
        ("uncoalesced", {}, {"load_sectors": 8e5, "stall_long_scoreboard": 0.9}),
    ],
)
def test_each_flaw_is_found_alone(kind, launch, metrics):
    found = explained(launch, **metrics).findings
    assert found[["rank", "kind"]].to_numpy().tolist() == [[1, kind]]
    assert 20 <= found["cost_us"][0] <= 97 and found["advice"][0]


@pytest.mark.parametrize(
    ("launch", "metrics"),
    [
        ({}, {"wavefronts": 3200, "ideal_wavefronts": 100}),
        ({}, {"store_sectors": 800, "ideal_store_sectors": 100}),
        ({"occupancy": 0.125, "limited_by": "registers"}, {"busy_tensor": 0.8}),
        ({}, {"stall_long_scoreboard": 0.9, "busy_dram": 0.75}),
        ({"spill_bytes": 8}, {"local_sectors": 100}),
        ({}, {"float64_instructions": 5e4, "busy_fp64": 0.05}),
        ({}, {"atomic_instructions": 100, "atomic_sectors": 100}),
    ],
)
def test_a_flaw_that_costs_little_is_no_finding(launch, metrics):
    run = explained(launch, **metrics)
    assert run.findings.empty and "No rule explains the gap" in run.section.why().text


def test_a_masked_triton_load_gets_advice_of_its_own(monkeypatch):
    assert "mask" not in explained(load_sectors=8e5).findings["advice"][0]
    monkeypatch.setitem(LINE, "code", "x = tl.load(X + i, mask=i < n)")
    assert "mask only the last block" in explained(load_sectors=8e5).findings["advice"][0]


def test_variants_without_counters_are_not_called_alike():
    run = made_up({1: {"a": 1, "b": 2}})
    assert "a has no counters" in run.section.counters("a", "b").text


def test_a_kernel_at_its_floor_gets_none():
    run = explained(us=4.6, load_sectors=8e5, idle_threads=24e6)
    assert run.findings.empty and "No rule" not in run.section.why().text


def test_at_most_three_come_the_costliest_first_with_evidence_and_line(tmp_path):
    flaws = {
        "load_sectors": 8e5,
        "wavefronts": 8.5e5,
        "ideal_wavefronts": 1e5,
        "idle_threads": 20e6,
    }
    explained({"occupancy": 0.375, "limited_by": "registers"}, **flaws).save(tmp_path / "run")
    run = pk.load(tmp_path / "run").select("p")
    assert run.findings["kind"].tolist() == ["bank_conflicts", "uncoalesced", "divergence"]
    second = run.findings.iloc[1]
    assert second["evidence"] == "Loads fetch 8.0 times the sectors that they use (line 10)."
    assert (second["line"], second["advice"]) == (
        10,
        "Give neighbouring threads neighbouring addresses.",
    )
    assert (
        "(&lt;k&gt;.py, line 10: a &lt; b)" in run._repr_html_() and "uncoalesced" in run.markdown()
    )


def test_the_first_launches_of_a_kernel_stand_for_all():
    run = explained(count=10)
    assert run.kernels[["launches", "us", "share"]].to_numpy().tolist() == [[10, 100, 1]]
    assert run.counters[["dram_ratio", "sector_ratio", "busy_l2"]].iloc[
        0
    ].tolist() == pytest.approx([10, 1, 0.2])
    assert run.plot.timeline()._repr_html_().count("<title>k: k, 10.0 µs") == 10


def of_one_name(launches, counters, **fields):
    key = {"problem": "p", "shape": "n=1", "variant": "k"}
    traced = [LAUNCH | each for each in launches]
    extra = [{"record": "trace", **key, "in_graph": True, "launches": traced}]
    extra += [
        {"record": "counters", **key, "kernel": "k", "metrics": SOUND | each, "lines": {}} | fields
        for each in counters
    ]
    return made_up({1: {"k": 100}}, extra=extra)


def test_kernels_of_one_name_keep_their_own_counters():
    launches = [{"us": 90}, {"us": 10, "grid": [3000, 1, 1]}]
    run = of_one_name(launches, [{}, {"load_sectors": 32e5}])
    assert run.counters["grid"].tolist() == run.kernels["grid"].tolist()
    assert run.counters["sector_ratio"].tolist() == [1, 32]
    assert "uncoalesced" not in set(run.findings["kind"])
    assert of_one_name(launches, [{}], launch=1).counters["grid"].tolist() == [(3000, 1, 1)]


@pytest.mark.parametrize(("registers", "is_found"), [(32, True), (40, False)])
def test_a_launch_that_ncu_left_out_borrows_counters_only_from_the_same_code(registers, is_found):
    launches = [{"us": 10}, {"us": 90, "grid": [3000, 1, 1], "registers": registers}]
    run = of_one_name(launches, [{"load_sectors": 8e5}])
    assert len(run.counters) == 1 and ("uncoalesced" in set(run.findings["kind"])) == is_found


def test_a_run_without_the_pass_has_empty_tables_and_says_so():
    run = on_cpu([double])
    assert run.findings.empty and run.kernels.empty and run.counters.empty
    assert "explain=True" in run.section.why().text
    asked = on_cpu([double], explain=True)
    assert asked.findings.empty and "only a GPU's kernels" in repr(asked)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: "yes", "True, False or a pk.Explain"),
        (lambda: pk.Explain(metrics=["a,b --set full"]), "no metric's name"),
        (lambda: pk.Explain(variants="doubel"), "Did you mean 'double'"),
        (lambda: pk.Explain(shapes={"N": 1000}), "Did you mean 'n=1000'"),
        (lambda: pk.Explain(budget_s=0), "must be seconds"),
        (lambda: pk.Explain(shapes=["n=1"]), "must be dicts"),
    ],
)
def test_bad_settings(make, words):
    with pytest.raises(pk.UsageError, match=words):
        on_cpu([double], explain=make())


@pytest.mark.parametrize(
    ("launch", "fit"),
    [
        ((256, 43, 0), (5, 0.625, "registers")),
        ((64, 43, 49152), (4, 0.125, "shared memory")),
        ((32, 16, 0), (32, 0.5, "block size")),
        ((256, 202, 49152), (1, 0.125, "registers")),
        ((768, 16, 0), (2, 0.75, "warps")),
    ],
)
def test_occupancy(launch, fit):
    assert occupancy(HOPPER, *launch) == fit


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_Z5tiledILi32EEvPKfS1_Pfiii", "tiled<32>"),
        ("_ZN8__main__8by_blockB2v1B4cw51E5ArrayIfLi2E1C7mutable7alignedE", "by_block"),
        ("triton_poi_fused_add_0", "triton_poi_fused_add_0"),
        (
            "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_15CUDAFunctor_addIfEESt5arrayIPcLm3EEEEviT0_T1_",
            "vectorized_elementwise_kernel<CUDAFunctor_add>",
        ),
        ("_Zbroken", "_Zbroken"),
    ],
)
def test_readable_names(symbol, name):
    assert names.readable(symbol) == name


def test_instructions_are_told_apart_by_their_opcode():
    counts = collections.Counter(
        instructions=2, threads=64, true_threads=16, sectors=16, ideal_sectors=2
    )
    found = {
        op: ncu_reader._classified(op, counts)
        for op in ("LDG.E", "STG.E", "REDG.E", "BRA", "F2F.F64.F32", "REDUX")
    }
    assert found["LDG.E"]["excess_load_sectors"] == found["STG.E"]["excess_store_sectors"] == 14
    assert (found["LDG.E"]["idle_threads"], found["BRA"]["idle_threads"]) == (48, 0)
    assert [op for op in found if found[op].get("atomic_instructions")] == ["REDG.E"]
    assert [op for op in found if found[op].get("float64_instructions")] == ["F2F.F64.F32"]


def test_ncu_leaves_the_clocks_alone_and_its_refusals_say_what_to_do(tmp_path):
    words = " ".join(ncu.command(tmp_path / "ncu", tmp_path / "100%i", ncu.METRICS, cold=True))
    assert "--clock-control none" in words and "100%%i" in words
    assert "RestrictProfilingToAdminUsers" in ncu.why_failed(
        "==ERROR== ERR_NVGPUCTRPERM - The user"
    )
    refused = r"==ERROR== Failed to find metric regex:^no_such\.(sum|min|max|avg|pct|ratio)$"
    assert ncu.unknown_metric(refused) == "no_such" and ncu.unknown_metric("==PROF== fine") is None


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo '==ERROR== ERR_NVGPUCTRPERM'; exit 1", "may not read"),
        ("sleep 99", "ran out of time"),
    ],
)
def test_an_ncu_that_refuses_or_hangs_gives_a_reason(script, words, tmp_path, monkeypatch):
    (program := tmp_path / "ncu").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setattr(profiler_children, "GRACE_S", 0)
    deadline = time.monotonic() + 1
    with counting.Counting(program, b"", "p", Options(), deadline).started() as count:
        assert words in count({"row": ["k"]})["row"]


def test_numba_s_symbols_match_across_processes_and_options(tmp_path):
    first, second = (f"_ZN8__main__1kB{tags}E5ArrayIfE" for tags in ("2v1B4cw51", "3v12B4cw99"))
    assert names.stable(first) == names.stable(second) != names.stable(first.replace("1k", "1j"))
    words = ncu.command(tmp_path, tmp_path, [], True, [names.stable(first), "a$b"], 1)
    pattern = next(word for word in words if word.startswith("regex:")).removeprefix("regex:")
    assert (
        re.search(pattern, second) and re.search(pattern, "a$b") and not re.search(pattern, "a$bc")
    )


def test_no_row_gets_another_s_counters():
    plan = dict.fromkeys("abc", ("k",))
    launches = [{"symbol": "k", "of": row} for row in "ac"]
    found = counting.attributed(plan, launches, {0: "", 1: "out of memory", 2: ""}, "?")
    assert found == {"a": launches[:1], "b": "out of memory"}
    assert counting.attributed(plan, None, {0: ""}, "it hung") == {"b": "it hung"}
    too_many = counting.attributed(plan, launches * 2, dict.fromkeys(range(3), ""), "?")
    assert set(too_many.values()) == {counting.MISMATCH}


def test_the_costliest_kernels_all_occur_among_the_first_launches():
    launches = [{"symbol": s, "us": {"a": 9, "b": 5, "c": 1}[s]} for s in "c" + "a" * 20 + "b" * 9]
    assert counting.costliest(launches) == ["a"]
    assert counting.costliest([*launches[-1:], *launches]) == ["a", "b", "c"]


def test_profiled_launches_find_their_places_in_the_trace():
    traced = [{"kernel": "memcpy"}, *({"symbol": each} for each in "abaca")]
    assert counting.places(traced, [{"symbol": each} for each in "aca"]) == [1, 4, 3]


def send_result(packed, channel):
    channel.send(pickle.loads(packed)())


def test_a_child_gets_a_script_s_cached_function():
    @functools.cache
    def factorial(n=4):
        return n * factorial(n - 1) if n else 1

    assert children.run(functools.partial(send_result, pickling.dumps(factorial)), 10).items == [24]


def test_a_child_finds_a_module_that_was_loaded_by_its_path(tmp_path, monkeypatch):
    (path := tmp_path / "a solution").write_text("def answer(): return 42")
    module = types.ModuleType("loaded_by_path")
    module.__file__ = str(path)
    exec(path.read_text(), vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    task = functools.partial(send_result, pickling.dumps(module.answer))
    assert children.run(task, 10).items == [42]


def test_the_recorded_kernels_get_their_planted_flaws():
    run = pk.load(ROOT / "data/h200/why_slow.jsonl")
    first = run.findings.query("rank == 1").set_index("variant")
    assert len(set(first["kind"]) - {"latency", "instructions"}) == 10
    assert first["kind"]["few_registers"] == "spills"
    assert first["code"]["square_tile"].endswith("tile[lane, row]")
    assert first["kind"]["program_per_column"] == "uncoalesced" and "one_pass" not in first.index
    changed = run.section.counters("square_tile", "padded_tile").text
    assert "wavefronts over the ideal" in changed and "DRAM bytes" not in changed
