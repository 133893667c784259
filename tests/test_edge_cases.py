"""Further inputs that are checked and never timed, and checks that are too weak to be trusted."""

import dataclasses
import weakref

import numpy as np
import pytest
from edge_checks import SHAPES
from token_checks import transformer
from toys import add, double, doubling, on_cpu, row

import perfkit as pk
from perfkit import catalog
from perfkit.harness.check.case import Case
from perfkit.kernels import decode_token

ranged = dataclasses.replace(doubling, edge_cases={"large": lambda x: {"x": 1e6 * x}})


def clipped(x):
    return 2 * x.clip(-100, 100)


def test_an_edge_case_fails_a_variant_and_is_never_timed():
    largest = []

    def watched(x):
        largest.append(abs(x).max())
        return 2 * x

    run = on_cpu([watched, clipped], ranged, [{"n": 100}, {"n": 101}])
    assert run.frame["status"].tolist() == ["ok", "failed"] * 2
    assert row(run).reason.startswith("on the edge case 'large': 101 of 101 elements")
    assert "limits={'large'" in row(run).reason and set(run.samples["variant"]) == {"watched"}
    assert sum(value > 100 for value in largest) == 2
    assert "checked at every shape: large" in run.section.correctness().text


def test_a_stated_limit_passes_and_stands_in_the_report(tmp_path):
    limited = pk.Variant(clipped, limits={"large": "it clips at <100>"})
    on_cpu([add, limited], ranged, save=tmp_path / "run.jsonl").require("clipped")
    run = pk.load(tmp_path / "run.jsonl")
    for block in (run.section.summary(), run.section.correctness()):
        assert "'large': clipped of doubling. The stated limit: it clips at <100>." in block.text
        assert "&lt;100&gt;" in block.html
    assert "limit" not in repr(run.select(variants=["add"]))


def test_an_edge_case_may_write_into_its_copy_draw_and_change_a_scalar():
    def spike(x, n, rng):
        x[rng.integers(n)] = 1000
        return {"x": x.astype("f8"), "factor": -3.0}

    problem = pk.Problem(
        "scaled",
        lambda rng, n: {"x": rng.random(n, "f4"), "factor": 2.0},
        lambda x, factor: factor * x,
        edge_cases={"spike": spike},
    )
    variants = {
        "right": lambda x, factor: factor * x,
        "fixed": lambda x: 2 * x,
        "clips": lambda x, factor: factor * x.clip(0, 1),
    }
    assert on_cpu(variants, problem).frame["status"].tolist() == ["ok", "failed", "failed"]


def test_prepare_runs_again_only_if_its_inputs_are_replaced():
    calls = []

    def of(name):
        return lambda values: calls.append(name) or {"twice": 2 * values}

    problem = pk.Problem(
        "sum",
        lambda rng, n: {name: rng.random(n, "f4") for name in "ab"},
        lambda a, b: 2 * a + 2 * b,
        edge_cases={"zero": lambda a: {"a": 0 * a}},
    )
    variants = {
        "a": pk.Variant(lambda twice, b: twice + 2 * b, prepare=lambda a: of("a")(a)),
        "b": pk.Variant(lambda twice, a: twice + 2 * a, prepare=lambda b: of("b")(b)),
    }
    assert set(on_cpu(variants, problem, [{"n": 10}]).frame["status"]) == {"ok"}
    assert calls.count("a") > calls.count("b")


@pytest.mark.parametrize(
    ("edge_cases", "words"),
    [
        ([lambda x: {"x": x}], "a dict of names to functions"),
        ({"e": lambda y: {}}, "Unknown argument 'y'"),
        ({"e": lambda x: x}, "must return a dict"),
        ({"e": lambda x: {"xs": x}}, "Did you mean 'x'"),
        ({"e": lambda x: {"x": x[:3]}}, r"shape \(1000,\)"),
        ({"e": lambda x: 1 / 0}, "edge case 'e' of problem 'doubling' raised ZeroDivisionError"),
    ],
)
def test_a_bad_edge_case_is_named_before_any_variant_runs(edge_cases, words):
    with pytest.raises(pk.UsageError, match=words):
        on_cpu(
            {"never": lambda x: pytest.fail("it ran")},
            dataclasses.replace(doubling, edge_cases=edge_cases),
        )


def test_limits_need_reasons():
    with pytest.raises(pk.UsageError, match="names to reasons"):
        pk.Variant(double, limits=["large"])
    with pytest.raises(pk.UsageError, match="Did you mean 'large'"):
        on_cpu([pk.Variant(double, limits={"lrage": "why"})], ranged)
    assert "limit" not in repr(on_cpu([pk.Variant(double, limits={"large": "why"})]))


def test_no_variant_finds_another_s_answer_to_an_edge_case_in_its_memory():
    free = []

    def allocating(leaves_early):
        def variant(x):
            block = free.pop() if free else np.zeros_like(x)
            out = np.frombuffer(block.data, x.dtype)
            weakref.finalize(out, free.append, block)
            return out if leaves_early and not x.any() else np.multiply(x, 2, out=out)

        return variant

    problem = dataclasses.replace(doubling, edge_cases={"zero": lambda x: {"x": 0 * x}})
    run = on_cpu({"right": allocating(False), "lazy": allocating(True)}, problem)
    assert row(run, "right").status == "ok" and "unwritten" in row(run).reason


def test_an_edge_case_keeps_its_input_s_strides_and_gradient():
    torch = pytest.importorskip("torch")

    def step(x):
        x.T.view(-1).square().sum().backward()

    edge_cases = {"zero": lambda x: torch.zeros(x.shape), "large": lambda x: x.mul_(100)}
    options = {"edge_cases": edge_cases, "device": "cpu", "rounds": 1}
    assert (
        row(pk.bench([step], lambda: torch.randn(4, 8).T.requires_grad_(), **options)).status
        == "ok"
    )
    with pytest.raises(pk.UsageError, match="'zero' must return all of the arguments"):
        pk.bench(
            [lambda x, y=1: x + y],
            lambda: (torch.ones(2), 2),
            **options | {"edge_cases": {"zero": lambda x, y: x}},
        )

    problem = pk.Problem(
        "padded",
        lambda rng: {"x": rng.random((4, 10), "f4")[:, :8]},
        lambda x: x,
        edge_cases={"zero": lambda: {"x": np.zeros((4, 8))}},
    )
    assert (
        row(
            on_cpu(
                {"pitch": lambda x: x * (x.strides[0] / 40) + (x.strides[0] - 40)}, problem, [{}]
            )
        ).status
        == "ok"
    )


def test_bench_takes_edge_cases_by_position():
    torch = pytest.importorskip("torch")

    def unshifted(x, scale):
        powers = (scale * x).exp()
        return powers / powers.sum(-1, keepdim=True)

    run = pk.bench(
        [lambda x, scale: (scale * x).softmax(-1), unshifted],
        lambda: (torch.randn(8, 64), 2.0),
        edge_cases={
            "same": lambda x, scale: (x, scale),
            "large": lambda x, scale: (x.mul_(50), scale),
        },
        device="cpu",
        rounds=1,
    )
    assert run.frame["status"].tolist() == ["ok", "failed"] and "'large'" in row(run).reason


def softmax(x, lowest=None):
    powers = np.exp(x - x.max(1, keepdims=True, initial=-np.inf if lowest is None else lowest))
    return powers / powers.sum(1, keepdims=True)


def online_softmax(x):
    """It computes exp(-inf + inf) while all that it has seen is masked."""
    return softmax(x) + 0 * np.exp(x[:, :1] - x[:, :1])


def rms(x):
    return np.sqrt(np.mean(x * x, 1, keepdims=True))


KNOWN_BUGS = [
    ("softmax", "large", lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
    ("softmax", "negative", lambda x: softmax(x, lowest=0)),
    ("softmax", "masked", online_softmax),
    ("row_max", "negative", lambda x: x.max(1, initial=0)),
    ("row_max", "masked", lambda x: x.max(1, initial=np.finfo("f4").min)),
    ("rms_norm", "small", lambda x, weight, eps: x / (rms(x) + eps) * weight),
    ("silu_gate", "large", lambda gate, up: gate * np.exp(gate) / (1 + np.exp(gate)) * up),
    (
        "gemm_i8_dequant",
        "large",
        lambda a, b, scale: sum(map(np.outer, a.T.astype("f4"), b)) * scale,
    ),
]


@pytest.mark.parametrize(("name", "edge", "wrong"), KNOWN_BUGS)
def test_known_range_bugs_fail_the_built_in_problems(name, edge, wrong):
    with np.errstate(all="ignore"):
        found = row(on_cpu([wrong], pk.builtin(name)[0], SHAPES[name][:1], rounds=1))
    assert found.reason.startswith(f"on the edge case {edge!r}"), found.reason


@pytest.mark.parametrize("name", catalog.names())
def test_every_built_in_problem_has_edge_cases_that_its_eager_peers_pass(name):
    is_whole_model = name == "decode_token"
    problem, variants = decode_token.of_model(transformer()) if is_whole_model else pk.builtin(name)
    case = Case(problem, SHAPES[name][0], seed=0)
    assert problem.edge_cases
    assert not any(case.has_inputs_of(case.edge_case(edge)) for edge in problem.edge_cases)
    if peers := [v for v in variants.values() if v.role == "peer" and v.name != "torch_compile"]:
        frame = on_cpu(peers, problem, SHAPES[name], rounds=1).frame
        assert frame[frame["status"] == "failed"]["reason"].tolist() == []


def uniform_pair(dtype):
    return lambda rng, n: {name: rng.random(n, "f4").astype(dtype) for name in "ab"}


def mean_square(a, b, skipped=0):
    count = len(a) - int(len(a) * skipped)
    return np.mean(np.square(a[:count] - b[:count]), keepdims=True)


@pytest.mark.parametrize("seed", range(3))
def test_a_mean_that_skips_terms_fails_or_is_named_with_the_tolerance_that_fails_it(seed):
    problem = pk.Problem("mse", uniform_pair("f4"), lambda a, b: mean_square(a, b))
    variants = pk.grid(mean_square, skipped=[0, 1 / 16])
    run = on_cpu(variants, problem, [{"n": 1 << 21}], rounds=1, seed=seed)
    warning = "the check is weak for mean_square(skipped=0.0625) at mse"
    assert row(run).status == "failed" or (warning in run.markdown().replace("\\", ""))
    assert "weak for mean_square(skipped=0) " not in repr(run)
    tight = dataclasses.replace(problem, tolerance=1e-5)
    run = on_cpu(variants, tight, [{"n": 1 << 21}], rounds=1, seed=seed)
    assert run.frame["status"].tolist() == ["ok", "failed"]


def test_a_sum_term_by_term_still_passes_and_is_warned_of_only_where_a_term_could_hide():
    def in_order(a):
        return np.cumsum(a)[-1:]

    def inputs(rng, n):
        return {"a": rng.random(n, "f4")}

    problem = pk.Problem("sum", inputs, lambda a: a.sum(keepdims=True))
    short, long = (on_cpu([in_order], problem, [{"n": n}], rounds=1) for n in (4000, 1 << 22))
    assert row(short).status == row(long).status == "ok"
    assert "weak" not in repr(short) and "tolerance=1e-5" in " ".join(repr(long).split())


def test_an_answer_that_hardly_depends_on_the_inputs_is_warned_of():
    problem = pk.Problem("mse", uniform_pair("f2"), lambda a, b: mean_square(a, b))
    variant = {"half": lambda a, b: mean_square(a.astype("f4"), b, 0.5).astype("f2")}
    run = on_cpu(variant, problem, [{"n": 1 << 21}], rounds=1)
    assert row(run).status == "ok" and "the check of mse is weak" in repr(run)
    assert "weak" not in repr(on_cpu([add]))
    ramp = {"ramp": lambda a: {"a": np.linspace(0, 2, len(a))}}
    run = on_cpu(variant, dataclasses.replace(problem, edge_cases=ramp), [{"n": 1 << 21}], rounds=1)
    assert row(run).status == "failed" and "weak" not in repr(run)
