"""Ways in which a time could mislead: skipped work, the order of rounds, caches and noise."""

import argparse
import collections
import functools
import itertools
import sys
import types
import weakref

import numpy as np
import pytest
from toys import add, double, made_up, on_cpu, row

import perfkit as pk
from perfkit.harness.check.case import Case
from perfkit.harness.timing.kept_arrays import kept_arrays
from perfkit.report.diff import Diff
from perfkit.runs.diff import Pair
from perfkit.selftest import false_wins

sine = pk.Problem("sine", lambda rng, n: {"x": rng.random(n, "f8")}, lambda x: np.sin(x))


def words(shown):
    return " ".join(repr(shown).split())


def honest(x, out):
    np.sin(x, out=out)


def skips(x, out):
    if out[-1] != np.sin(x[-1:])[0]:
        np.sin(x, out=out)


@pytest.mark.parametrize("n", [3000, 200_000])
def test_a_variant_that_skips_where_its_output_is_right_fails(n):
    run = on_cpu([honest, skips], sine, [{"n": n}], modes="batched")
    assert run.frame["status"].tolist() == ["ok", "failed"]
    assert "skips work where its outputs are already right" in row(run).reason


def test_so_does_one_that_finds_its_answer_in_memory_from_the_allocator():
    free = []

    def skips_in_reused_memory(x):
        block = free.pop() if free else np.zeros_like(x)
        out = np.frombuffer(block.data)
        weakref.finalize(out, free.append, block)
        skips(x, out)
        return out

    run = on_cpu([honest, skips_in_reused_memory], sine, [{"n": 10_000}], modes="batched")
    assert "already right" in row(run).reason


@pytest.fixture
def clock(monkeypatch):
    """A made-up clock, in microseconds, which only the test's variants advance."""
    now = [0]
    monkeypatch.setattr("time.perf_counter_ns", lambda: 1000 * now[0])
    return now


@pytest.mark.parametrize("period", [2, 3, 4])
def test_a_rhythm_in_the_host_s_times_accuses_nobody(clock, period):
    """Half of the launches, in a fixed rhythm, take five times as long."""

    def in_phase(phase):
        launches = itertools.count(phase)

        def variant(x, out):
            clock[0] += 5 if next(launches) % period < period / 2 else 1
            double(x, out)

        return variant

    run = on_cpu({f"phase_{phase}": in_phase(phase) for phase in range(period)}, rounds=1)
    assert set(run.frame["status"]) == {"ok"}


def memoised(clock, memo, sightings=1):
    """It keeps an answer once it has seen the inputs this often."""
    counts = collections.Counter()

    def variant(x, factor=1):
        key = x[:8].tobytes()
        counts[key] += 1
        clock[0] += 25 if key in memo else 1600
        answer = memo[key] if key in memo else np.sin(x)
        if counts[key] >= sightings:
            memo[key] = answer
        return factor * answer

    return variant


def test_a_memo_fails_again_when_it_is_run_again_and_when_it_is_shared(clock):
    memo = {}
    variants = {"honest": honest, "first": memoised(clock, memo), "second": memoised(clock, memo)}
    for _ in range(2):
        reasons = on_cpu(variants, sine, [{"n": 50_001}]).frame["reason"]
        assert ["remembers" in each for each in reasons] == [False, True, True]


def test_a_memo_fails_in_spite_of_a_random_scalar_or_a_late_start(clock):
    def inputs(rng, n):
        return {"x": rng.random(n), "factor": rng.random()}

    problem = pk.Problem("scaled", inputs, lambda x, factor: factor * np.sin(x))
    variants = {"at_once": memoised(clock, {}), "late": memoised(clock, {}, 2)}
    run = on_cpu(variants, problem, [{"n": 50_002}])
    assert all("remembers" in reason for reason in run.frame["reason"])


@pytest.mark.parametrize("count", [2, 3, 5])
def test_each_of_any_two_variants_goes_first_as_often_and_shapes_differ_in_their_order(count):
    variants = {f"v{number}": double for number in range(count)}
    run = on_cpu(variants, shapes=[{"n": 10 + i} for i in range(12)], rounds=8)
    orders = set()
    for _, samples in run.samples.groupby("shape"):
        rounds = [list(own["variant"]) for _, own in samples.groupby("round")]
        for a, b in itertools.combinations(variants, 2):
            assert sum(order.index(a) < order.index(b) for order in rounds) == 4
        orders.add(repr(rounds))
    assert len(orders) > 4


def test_the_first_launch_on_new_buffers_is_not_timed(clock, monkeypatch):
    """A launch takes 1000 µs on an output that none has touched."""
    touched = set()

    def slow_at_first(x, out):
        clock[0] += 1 if out.ctypes.data in touched else 1000
        touched.add(out.ctypes.data)
        double(x, out)

    monkeypatch.setattr("perfkit.harness.timing.sampler.LEAD_IN_US", 0)
    assert row(on_cpu([slow_at_first], rounds=8)).max_us == 1


def edited(run, kind, **fields):
    return pk.Run([each | fields if each["record"] == kind else each for each in run.records])


# DRAM takes 4 µs for these runs' bytes.
TOO_FAST = {1: {"base": 10, "magic": 1, "honest": 5}}


def test_a_row_above_the_dram_roof_never_wins():
    run = made_up(TOO_FAST)
    assert run.frame["suspect"].tolist() == [False, True, False]
    assert run.frame["verdict"].tolist() == ["baseline", "inconclusive", "improved"]
    assert "honest is fastest" in words(run) and "the true count with bytes=" in words(run)
    assert run.versus(["magic", "honest"], "base").frame["variant"].tolist() == ["honest"]
    assert run.versus("magic", "base").worst["verdict"] == "inconclusive"
    for faster_by in (None, 1.1):
        with pytest.raises(pk.RequirementError, match=r"passes the DRAM roof.*bytes="):
            run.require("magic", faster_by)
    before = made_up({1: {"base": 10, "magic": 8, "honest": 8}})
    changes = Diff([Pair("s", before, run)]).frame.set_index("variant")["change"]
    assert (changes["magic"], changes["honest"]) == ("inconclusive", "improved")


def test_nothing_loses_to_such_a_baseline_unless_it_is_above_the_roof_too():
    run = made_up({1: {"magic": 1, "honest": 5, "slower_magic": 2}})
    assert run.frame["verdict"].tolist() == ["baseline", "inconclusive", "regressed"]


def test_a_single_launch_may_leave_its_writes_in_l2():
    run = made_up({1: {"base": 10, "writes": 3.5}})
    assert row(run).suspect
    single = [{"variant": "writes", "clock": "graph", "launches": 1, "copies": 1}]
    records = (
        each | {"series": single}
        if each.get("series", [{}])[0].get("variant") == "writes"
        else each
        for each in run.records
    )
    assert row(pk.Run(records)).verdict == "improved"


def test_declared_bytes_and_other_modes_only_get_a_warning():
    declared = edited(made_up(TOO_FAST), "case", declared_bytes=True)
    warm = made_up({1: {"base": {("warm", "graph"): 10}, "magic": {("warm", "graph"): 1}}})
    for run in (declared, warm):
        run.require("magic", 5)
        assert row(run, "magic").verdict == "improved"
        assert "Declare the true cost with bytes= or flops=" in words(run)


def test_bench_declares_bytes():
    torch = pytest.importorskip("torch")
    options = {"device": "cpu", "rounds": 1}
    given = pk.bench([lambda x: x[:2] + 1], torch.ones(100), bytes=16, **options)
    default = pk.bench([lambda x: x[:2] + 1], torch.ones(100), **options)
    assert (row(given).bytes, row(default).bytes) == (16, 408)
    assert [run.entries[0].case.get("declared_bytes") for run in (given, default)] == [True, None]


def with_samples(baseline, candidate):
    run = made_up({1: {"a": 1, "b": 1}})
    times = {"a": iter(baseline), "b": iter(candidate)}
    records = [
        each | {"samples": [[0, next(times[each["series"][0]["variant"]])] for _ in range(5)]}
        if each["record"] == "timing"
        else each
        for each in run.records
    ]
    return pk.Run(records)


def test_a_run_too_noisy_to_be_read_says_so():
    busy = with_samples([6000] * 22 + [2000] * 18, [2400] * 18 + [800] * 22)
    assert row(busy, "a").median_us / row(busy).median_us > 7 and row(busy).speedup == 2.5
    assert row(busy).noisy and "too noisy to be read" in words(busy)
    assert "too noisy" in Diff([Pair("s", busy, busy)]).summary().text
    a_few_outliers = with_samples([20, 20, 20, 20, 900] * 8, [10] * 40)
    assert not a_few_outliers.frame["noisy"].any()


def test_diff_blames_no_kernel_for_the_multi_stream_state():
    def run(small, large, **start):
        return edited(
            made_up({1: {"small": small, "large": large}}, nbytes=4), "run_start", **start
        )

    def changes(old, new):
        return dict(Diff([Pair("s", old, new)]).frame[["variant", "change"]].to_numpy())

    used = run(1.72, 12, multi_stream=True)
    assert changes(run(1.34, 10), used) == {"small": "inconclusive", "large": "regressed"}
    assert changes(used, run(1.34, 10)) == {"small": "inconclusive", "large": "improved"}
    assert changes(run(1.34, 10, multi_stream=True), used)["small"] == "regressed"
    assert not on_cpu([add]).info["multi_stream"]


class OnCard:
    """Stands for an array of 4,096 bytes on a GPU."""

    def __init__(self, address):
        self._address = address

    @property
    def __cuda_array_interface__(self):
        return {"shape": (1024,), "typestr": "<f4", "data": (self._address, False)}


WEIGHTS = OnCard(1 << 20)
UNUSED = OnCard(2 << 20)


def uses_a_global(x):
    return WEIGHTS, x.UNUSED


class Layer:
    __slots__ = ("__table",)

    def __init__(self):
        self.__table = {"q": [OnCard(3 << 20)]}

    def forward(self, x):
        return self.__table


class Shared:
    weights = OnCard(4 << 20)

    def __call__(self, x):
        return self.weights


@functools.lru_cache(maxsize=4)
def uploaded(n):
    return OnCard(5 << 20)


def test_kept_arrays_are_found_wherever_python_keeps_them(monkeypatch):
    own = OnCard(6 << 20)
    module = types.ModuleType("my_weights")
    vars(module).update(__file__=__file__, w=own, other=UNUSED)
    monkeypatch.setitem(sys.modules, "my_weights", module)

    def imports(x):
        import my_weights

        return my_weights.w

    uploaded(1)
    options, chained = argparse.Namespace(w=own), collections.ChainMap({"w": own})
    error = np.exceptions.AxisError(0)  # It stands for any library's object.
    error.data = own
    bare = types.SimpleNamespace(__cuda_array_interface__=own.__cuda_array_interface__)
    variants = {
        "WEIGHTS": lambda x: uses_a_global(x),
        "own": lambda x: own,
        "w": lambda x, w=own: w,
        "self['w']": functools.partial(add, w=own),
        "self._Layer__table['q']": Layer().forward,
        "Shared.weights": Shared(),
        "uploaded()": lambda x: uploaded(1),
        "my_weights.w": imports,
        "options.w": lambda x: options,
        "chained.maps['w']": lambda x: chained,
        "error.data": lambda x: error,
        "bare": lambda x: bare,
    }
    for name, fn in variants.items():
        assert [(size, found) for (_, size), (found, _) in kept_arrays(fn).items()] == [
            (4096, name)
        ]
    host = np.ones(1000)
    assert not kept_arrays(lambda x: np.add(host, x))


def test_the_kept_weights_of_the_self_test_are_found(monkeypatch):
    monkeypatch.setattr(false_wins.cuda, "to_device", lambda array: OnCard(1 << 20))
    false_wins.codes_on_card(1, 1)
    found = [len(kept_arrays(fn)) for fn in (false_wins.passed, false_wins.kept)]
    false_wins.codes_on_card.cache_clear()
    assert found == [0, 1]


def test_kept_arrays_are_found_through_pytorch_s_wrappers():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Identity())
    model[0].table = OnCard(1 << 20)

    def step(x):
        return model(x)

    for fn in (step, torch.no_grad()(step), torch.compile(step), pk.torch_compile(step).fn):
        assert [name for name, _ in kept_arrays(fn).values()] == ["model.0.table"]


def test_the_problem_of_the_kept_weights_can_be_drawn_and_solved():
    case = Case(false_wins.fixed_weights, {"rows": 8, "cols": 64}, seed=0)
    assert (case.outputs["y"].shape, case.outputs["y"].dtype) == ((8,), np.float32)
    assert (case.inputs["codes"] == case.another_draw().inputs["codes"]).all()
