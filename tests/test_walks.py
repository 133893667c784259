import re

import numpy as np
import pytest
from walk_checks import PROBLEM, VARIANTS, philox, walked

import perfkit as pk
from perfkit.harness.check.case import Case
from perfkit.harness.check.judge import Fault, judge
from perfkit.kernels.walk_on_spheres import faults, laplace
from perfkit.lang.cache import compile_kernels


def case_of(walks=200_000, epsilon=1e-3, cap=128):
    return Case(PROBLEM, {"walks": walks, "epsilon": epsilon, "cap": cap}, seed=0)


def test_philox_gives_its_published_answers():
    assert philox([0] * 4, [0] * 2) == 0x6627E8D5
    assert philox([2**32 - 1] * 4, [2**32 - 1] * 2) == 0x408F276D


@pytest.mark.parametrize(
    "shape",
    [(1, 1e-2, 64), (77, 1e-4, 256), *((200_000, *s) for s in [(1e-4, 256), (0.3, 9), (1e-4, 2)])],
)
def test_honest_walks_pass(shape):
    case = case_of(*shape)
    assert judge(case, walked(case), None)["observed"]["worst_region"] < 0.8


@pytest.mark.parametrize("claimed_steps", [0, 128])
@pytest.mark.parametrize(
    ("fault", "words"),
    [("zeros", "region's mean is"), ("exact", "mean square"), ("biased", "mean")],
)
def test_faults_fail_and_keep_their_metrics(fault, words, claimed_steps):
    case = case_of()
    x, y = case.inputs["starts"].T
    estimates = {"zeros": 0 * x, "exact": x**3 - 3 * x * y * y}
    got = walked(case, 0.9)["estimates"] if fault == "biased" else estimates[fault]
    with pytest.raises(Fault, match=words) as raised:
        judge(case, {"estimates": got, "steps": np.full(len(x), claimed_steps, "i4")}, None)
    assert fault == "biased" or abs(raised.value.metrics["observed"]["mean_error"]) < 0.02


@pytest.mark.parametrize(("claimed_steps", "words"), [(0, "took no step"), (64, "met the cap")])
def test_counts_of_steps_must_be_possible_even_where_walks_are_few(claimed_steps, words):
    case = case_of(300, cap=64)
    with pytest.raises(Fault, match=words):
        judge(case, walked(case) | {"steps": np.full(300, claimed_steps, "i4")}, None)


def test_an_offset_fails_the_limit_on_the_mean_even_where_epsilon_would_allow_it():
    case = case_of(epsilon=0.05)
    got = walked(case)
    with pytest.raises(Fault, match=r"mean error is 0\.0\d+, allowed ±0\.02"):
        judge(case, got | {"estimates": np.minimum(got["estimates"] + np.float32(0.04), 1)}, None)


def test_the_cost_model():
    model = laplace.cost_model(np.array([1] * 31 + [9] + [2] * 7 + [5]), cap=9)
    wanted = {
        "p50": 1,
        "p90": 2,
        "p99": 9,
        "max": 9,
        "capped": 1,
        "mean": 59 / 40,
        "warp_longest": 7,
    }
    assert {name: model[name] for name in wanted} == wanted
    assert (model["predicted"], model["headroom"]) == pytest.approx((9 / 7, 7 * 40 / 59))


@pytest.mark.parametrize("change", [{"walks": 0}, {"epsilon": 0}, {"cap": 0.5}, {"seed_b": -1}])
def test_bad_shapes(change):
    with pytest.raises(pk.UsageError, match=f"{next(iter(change))} must"):
        pk.compare(PROBLEM, VARIANTS, [{"walks": 8, "epsilon": 0.1, "cap": 8} | change])


@pytest.mark.parametrize(
    "arch", [90, *(pytest.param(a, marks=pytest.mark.full) for a in (80, 120))]
)
def test_only_fold_has_no_branch_on_the_distance(arch):
    every = {
        each.name: each.kernels(walks=1, epsilon=0.1, cap=8)[0]
        for each in [*VARIANTS.values(), *faults]
    }
    compile_kernels(every.values(), arch)
    artifacts = {name: kernel.artifacts[arch] for name, kernel in every.items()}
    assert not any(each.stack_bytes or ".f64" in each.ptx for each in artifacts.values())

    def branches_on_a_float(ptx):
        tainted = set(re.findall(r"setp\.\w+\.f32\s+(%p\d+)", ptx))
        for target, sources in re.findall(r"\.pred\s+(%p\d+),(.*);", ptx) * 3:
            tainted |= {target} if tainted & set(re.findall(r"%p\d+", sources)) else set()
        return bool(tainted & set(re.findall(r"@!?(%p\d+)\s+bra", ptx)))

    assert branches_on_a_float(artifacts["while_loop"].ptx)
    assert not branches_on_a_float(artifacts["fold"].ptx)
