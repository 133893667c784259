"""Interrupts, full disks, crashes and hangs keep every finished row, and the earlier recording."""

import ctypes
import errno
import os
import pickle
import re
import threading
import time

import pytest
from toys import add, double, doubling, on_cpu, python, row

import perfkit as pk
from perfkit import catalog
from perfkit.harness import isolation
from perfkit.spec.options import Options

SHAPES = [{"n": 10}, {"n": 20}, {"n": 30}]


@pytest.fixture
def earlier(tmp_path):
    path = tmp_path / "run.jsonl"
    on_cpu([add], save=path)
    content = path.read_bytes()
    yield path
    assert path.read_bytes() == content


def cut_off(path):
    with pytest.warns(UserWarning, match="cut off"):
        run = pk.load(path)
    assert not run.complete and "incomplete" in run.markdown()
    return run


def interrupted(x):
    if len(x) == 20:
        raise KeyboardInterrupt
    return 2 * x


@pytest.mark.parametrize("saved", [True, False])
def test_interrupt(earlier, saved):
    with pytest.raises(KeyboardInterrupt) as caught:
        on_cpu([interrupted], shapes=SHAPES, save=earlier if saved else None)
    run = cut_off(re.search(r"load\('(.*)'\)", caught.value.__notes__[0])[1])
    assert run.frame["status"].tolist() == ["ok", "skipped", "skipped"]
    assert "cut off" in row(run).reason


def test_killed_process(earlier):
    done = python(
        "import os, toys\n"
        "def dies(x): return os.kill(os.getpid(), 9) if len(x) == 30 else 2 * x\n"
        f"toys.on_cpu([dies], shapes={SHAPES}, save={str(earlier)!r})"
    )
    assert done.returncode == -9
    (partial,) = earlier.parent.glob("*.partial")
    assert cut_off(partial).frame["status"].tolist() == ["ok", "ok", "skipped"]


def test_full_disk(earlier, monkeypatch):
    write = os.write

    def filling(descriptor, data):
        if b'"shape":"n=20"' not in data:
            return write(descriptor, data)
        write(descriptor, data[:25])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "write", filling)
    with pytest.warns(match="No space"), pytest.raises(pk.Error, match="No space") as caught:
        on_cpu([add], shapes=SHAPES, save=earlier)
    assert set(caught.value.run.frame["status"]) == {"ok"}
    with pytest.warns(match="No space"), pytest.raises(pk.Error, match="No space"):
        caught.value.run.save(earlier)
    (partial,) = earlier.parent.glob("*.partial")
    assert cut_off(partial).frame["status"].tolist() == ["ok", "skipped", "skipped"]


def test_out_of_memory_costs_one_row_or_one_shape():
    def reference(x):
        if len(x) == 20:
            raise MemoryError("no room")
        return 2 * x

    def greedy(x):
        raise MemoryError

    run = on_cpu([double, greedy], pk.Problem("p", doubling.inputs, reference), SHAPES)
    assert run.frame["status"].tolist() == ["ok", "failed", "skipped", "skipped", "ok", "failed"]
    assert "out of memory" in run.frame["reason"][2]


def test_a_complete_run_leaves_no_other_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PERFKIT_CACHE", str(tmp_path))
    on_cpu([add])
    on_cpu([add], save=tmp_path / "kept.jsonl")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["kept.jsonl"]


def test_isolation_survives_crashes_and_hangs():
    calls = []

    def crashes_late(x):
        calls.append(1)
        return ctypes.string_at(0) if len(calls) > 2 else 2 * x

    def hangs(x):
        while True:
            time.sleep(1)

    variants = [
        double,
        crashes_late,
        hangs,
        {"exits": lambda x: os._exit(7), "wrong": lambda x: x},
        add,
    ]
    run = on_cpu(variants, isolate=True, timeout=4)
    assert run.frame["status"].tolist() == ["ok", *["failed"] * 4, "ok"] and not calls
    for words, found in zip(
        ["SIGSEGV", "time limit of 4 s", "code 7", "are wrong"],
        run.frame["reason"][1:5],
        strict=True,
    ):
        assert words in found


def test_isolation_survives_a_crash_or_a_hang_long_after_the_trial():
    def failing_late(fail):
        calls = []

        def variant(x):
            calls.append(1)
            return fail() if len(calls) > 60 else 2 * x

        return variant

    late = {"crashes": lambda: ctypes.string_at(0), "hangs": lambda: time.sleep(100)}
    variants = [double, {name: failing_late(fail) for name, fail in late.items()}, add]
    run = on_cpu(variants, isolate=True, timeout=2, rounds=40)
    assert run.frame["samples"].fillna(0).tolist() == [40, 0, 0, 40] and run.complete
    assert "SIGSEGV" in row(run, "crashes").reason and "time limit" in row(run, "hangs").reason


def test_isolation_blames_no_variant_for_an_error_of_the_reference():
    problem = pk.Problem("p", doubling.inputs, lambda x, n: 2 * x if n < 30 else 1 / 0)
    with pytest.raises(pk.UsageError, match="`reference` of problem 'p' raised ZeroDivisionError"):
        on_cpu([double], problem, SHAPES[1:], isolate=True)
    crashing = pk.Problem(
        "p",
        doubling.inputs,
        lambda x: 2 * x if x.any() else os.abort(),
        edge_cases={"zero": lambda x: {"x": 0 * x}},
    )
    with pytest.raises(pk.Error, match=r"inputs or reference: .*SIGABRT"):
        on_cpu([double], crashing, isolate=True)


FORKING = """
import os, sys, numpy as np, perfkit as pk
from toys import add, normal

def forking(leave, after=0):
    calls = []
    def fn(x):
        calls.append(1)
        if len(calls) > after:
            if not (pid := os.fork()):
                return leave()
            codes.add(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        return 2 * x
    return fn

codes = set()
variants = {
    "exits": forking(lambda: sys.exit(3)),
    "exits_late": forking(lambda: sys.exit(4), after=20),
    "raises": forking(lambda: 1 / 0),
    "returns": forking(lambda: None),
}
problem = pk.Problem("p", normal, forking(lambda: sys.exit(5)))
run = pk.compare(problem, variants, [{"n": 9}], device="cpu", rounds=8, warmup=0, save=%r)
print(sorted(codes), set(run.frame["status"]))
"""


def test_a_forked_child_never_carries_on_with_the_sweep(tmp_path):
    done = python(FORKING % str(tmp_path / "run.jsonl"), timeout=120)
    assert done.stdout == "[0, 1, 3, 4, 5] {'ok'}\n", done.stderr[-2000:]
    kinds = [record["record"] for record in pk.load(tmp_path / "run.jsonl").records]
    assert (kinds.count("gate"), kinds.count("run_end")) == (4, 1)


def test_isolation_names_what_it_cannot_send():
    lock = threading.Lock()
    with pytest.raises(pk.Error, match="variant 'locked'"):
        on_cpu({"locked": lambda x: lock and 2 * x}, isolate=True)


def test_isolation_sends_a_variant_as_it_was_before_it_ran():
    state = {}

    def keeps_a_lock(x):
        with state.setdefault("lock", threading.Lock()):
            return 2 * x

    assert set(on_cpu([keeps_a_lock], shapes=SHAPES[:2], isolate=True).frame["status"]) == {"ok"}


@pytest.mark.parametrize("name", catalog.names())
def test_built_in_variants_can_be_sent_to_a_child(name):
    problem, variants = pk.builtin(name)
    sent = pickle.loads(isolation.pack(problem, list(variants.values()), Options()))
    assert (sent[0].name, [each.name for each in sent[1]]) == (name, list(variants))
