"""What the other rows get when a row goes wrong under the tracer or under ncu."""

import math
import pickle
import time
from pathlib import Path

import pytest

from perfkit.harness import children, explaining
from perfkit.harness.counting import NO_REPORT, Counting
from perfkit.harness.profiler_children import MAX_RESTARTS, NO_TIME, TOO_MANY
from perfkit.profile import ncu
from perfkit.spec import Options

LAUNCHES = [{"symbol": "k"}]
CRASHED = "its process crashed (SIGSEGV)"


def outcome_of(rows, success):
    """A child ends at a row whose name begins with "crash", and survives one with "raise"."""
    items = []
    for at, row in enumerate(rows):
        if row.startswith("crash"):
            return children.Outcome(items, None, CRASHED, row, "")
        items.append((at, "it raised" if row.startswith("raise") else success))
    return children.Outcome(items, None, None, rows[-1], "")


@pytest.fixture(params=["tracer", "ncu"])
def results_of(request, monkeypatch):
    """It gives each row's result, and the number of children that it took."""
    started = []

    def tracer(task, timeout, launcher, deadline):
        started.append(task.args[1])
        return outcome_of(started[-1], LAUNCHES)

    def profiler(task, timeout, launcher, deadline):
        while not task.args[1].exists():
            time.sleep(0.001)
        started.append(pickle.loads(task.args[1].read_bytes()))
        outcome = outcome_of(started[-1], "")
        launches = [*LAUNCHES] * sum(not error for _, error in outcome.items)
        Path(launcher[2]).write_bytes(pickle.dumps(launches))
        return outcome

    def run(rows, deadline=math.inf):
        if request.param == "tracer":
            return explaining.traced(b"", rows, 60, deadline), len(started)
        with Counting(Path("ncu"), b"", "p", Options(), deadline).started() as count:
            return count(dict.fromkeys(rows, ("k",))), len(started)

    monkeypatch.setattr(children, "run", tracer if request.param == "tracer" else profiler)
    monkeypatch.setattr(ncu, "read", lambda _, report, metrics: pickle.loads(report.read_bytes()))
    return run


def test_a_crash_costs_no_other_row(results_of):
    results, started = results_of(["a", "crash", "b"])
    stopped = f"the child process stopped at crash: {CRASHED}"
    assert results == {"a": LAUNCHES, "crash": stopped, "b": LAUNCHES}
    assert started == 2


def test_a_crash_at_the_last_row_starts_no_child(results_of):
    assert results_of(["a", "crash"])[1] == 1


def test_a_row_past_the_last_restart_is_not_blamed(results_of):
    crashes = [f"crash {at}" for at in range(MAX_RESTARTS + 1)]
    results, started = results_of([*crashes, "a"])
    assert results["a"] == TOO_MANY and started == MAX_RESTARTS + 1
    assert all(f"stopped at {row}:" in results[row] for row in crashes)


def test_no_child_starts_after_the_deadline(results_of):
    results, started = results_of(["a", "crash", "b"], time.monotonic() - 1)
    assert results == {"a": LAUNCHES, "crash": NO_TIME, "b": NO_TIME} and started == 1


def test_children_that_ran_to_their_end_are_not_said_to_have_stopped(results_of):
    results, started = results_of([*(f"raise {at}" for at in range(MAX_RESTARTS + 1)), "a"])
    # The tracer goes on after an exception. ncu starts again, as its report has no marks.
    assert results.pop("a") == (LAUNCHES if started == 1 else TOO_MANY)
    assert set(results.values()) == {"it raised"}


def test_a_child_that_fails_at_its_start_is_not_started_again(results_of, monkeypatch):
    outcomes = iter([children.Outcome([], None, CRASHED, "", "")])
    monkeypatch.setattr(children, "run", lambda *arguments: next(outcomes))
    stopped = f"the child process stopped at its start: {CRASHED}"
    assert results_of(["a", "b"])[0] == {"a": stopped, "b": stopped}


def test_an_ncu_that_leaves_no_report_says_so(monkeypatch):
    monkeypatch.setattr(children, "run", lambda *arguments: outcome_of(["a"], ""))
    with Counting(Path("ncu"), b"", "p", Options(), math.inf).started() as count:
        assert count({"a": ["k"]}) == {"a": NO_REPORT}
