"""The mixture of experts' references, routings and checks."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit import driver
from perfkit.driver.views import placeholder
from perfkit.harness.check.case import Case
from perfkit.kernels.moe import combine, group, layer, routing, tensor

SHAPE = {
    "experts": 5,
    "tokens": 3,
    "routing": "random",
    "top": 2,
    "hidden": 64,
    "intermediate": 128,
}


def test_routings():
    def ids(kind):
        return routing.draw_ids(np.random.default_rng(0), 8, 16, kind, 4)

    assert (ids("uniform").ravel() == np.arange(64) % 8).all()
    assert (ids("skewed")[:, :3] == 0).all() and set(ids("skewed")[:, 3]) == set(range(1, 8))
    assert {len(set(token)) for token in ids("random")} == {4}


def test_the_order_is_stable_with_dropped_routes_last():
    order = routing.true_order(np.array([[2, -1], [0, 2], [9, 0]]), 4)
    assert [each.ravel().tolist() for each in order] == [
        [2, 5, 0, 3, 1, 4],
        [0, 0, 2, 2, -1, -1],
        [0, 2, 2, 4, 4],
        [2, -1, 0, 3, -1, 1],
    ]


def test_the_layer_s_reference_and_cost_follow_the_definition():
    case = Case(layer.problem, SHAPE, 0)
    given = case.inputs

    def matrix(name, expert):
        codes = np.stack([given[name][expert] % 16, given[name][expert] // 16], -1)
        scales, biases = (
            given[f"{name}_{part}"][expert].repeat(64, 1) for part in ("scales", "biases")
        )
        return codes.reshape(scales.shape) * scales.astype(float) + biases

    out = np.zeros((3, 64))
    for (token, j), expert in np.ndenumerate(given["ids"]):
        gate, up = np.split(matrix("gate_up", expert) @ given["x"][token], 2)
        out[token] += (
            given["weights"][token, j] * matrix("down", expert) @ (gate / (1 + np.exp(-gate)) * up)
        )
    assert case.expected["out"] == pytest.approx(out, abs=1e-12)
    one = sum(array[0].nbytes for name, array in given.items() if name.startswith(("gate", "down")))
    assert case.bytes == len(set(given["ids"].flat)) * one + 2 * 3 * 64 * 4 + 2 * 6 * 4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"routing": "skew"}, "Did you mean 'skewed'"),
        ({"experts": 2000}, "experts must be at most 1,024"),
        ({"tokens": 0}, "tokens must be a whole number"),
        ({"hidden": 72}, "multiples of 64"),
    ],
)
def test_bad_shapes(change, words):
    with pytest.raises(pk.UsageError, match=words):
        pk.compare(*pk.builtin("moe_layer"), [SHAPE | change])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ids": placeholder(3, 2, dtype="i8")}, "ids must be int32"),
        ({"work": placeholder(16, dtype="u1")}, "work must be at least"),
        ({"down_scales": placeholder(5, 64, 1)}, "down_scales must have the shape"),
        ({"x": placeholder(192)}, "two dimensions"),
    ],
)
def test_bad_arrays(change, words):
    with pytest.raises(pk.UsageError, match=words):
        layer.tuned(**layer.example_arguments(**SHAPE) | change)


@pytest.mark.parametrize(
    ("part", "output", "other"), [(group, "places", "ids"), (combine, "out", "rows")]
)
def test_outputs_may_not_overlap_inputs(part, output, other):
    given = {
        k: replace(v, address=(1 + at) << 30)
        for at, (k, v) in enumerate(part.example_arguments(experts=8, tokens=3).items())
    }
    assert part.variants[0].fn.launches(**given)
    given[output] = replace(given[output], address=given[other].address + 16)
    with pytest.raises(pk.UsageError, match=f"{output} must not overlap {other}"):
        part.variants[0].fn.launches(**given)


def launched(tokens, arch=90, **changes):
    shape = {"experts": 128, "top": 8, "hidden": 2048, "intermediate": 768} | changes
    with driver.planning_for(arch, 132):
        launches = layer.tuned.launches(**layer.example_arguments(tokens=tokens, **shape))
    return [launch.kernel.name.partition("(")[0] for launch in launches]


def test_the_tuned_layer_chooses_its_kernels_by_the_work_and_the_card():
    assert launched(1) == launched(1, arch=80) == ["gate_up_gemv", "down_gemv"]
    assert launched(16)[1:3] == ["tensor_core_experts"] * 2
    assert launched(256)[1:3] == ["pipelined_experts"] * 2
    assert launched(256, arch=80)[1:3] == launched(256, arch=120)[1:3] == launched(16)[1:3]
    assert "down_gemv" not in launched(100, experts=8, hidden=64, intermediate=64)


def test_a_few_tokens_are_grouped_if_the_output_overwrites_their_ids():
    arrays = layer.example_arguments(**SHAPE).items()
    given = {name: replace(view, address=(1 + at) << 30) for at, (name, view) in enumerate(arrays)}
    over_ids = replace(given["out"], address=given["ids"].address)
    assert len(layer.tuned.launches(**given | {"out": given["x"]})) == 2
    assert len(layer.tuned.launches(**given | {"out": over_ids})) == 4


def test_counting_is_one_launch_where_the_routes_allow():
    assert [
        len(group.counting.launches(**group.example_arguments(8, n))) for n in (1, 512, 513)
    ] == [1, 1, 3]


@given(st.integers(1, 100_000), st.integers(1, 1024), st.integers(1, 200), st.integers(1, 200))
def test_the_tuned_rule_covers_every_row_and_k_tile(routes, experts, pieces, groups):
    _, row_warps, split_k = tensor.choose(routes, experts, 32 * pieces, 64 * groups)
    assert 32 * pieces % (16 * row_warps) == 0 and split_k <= -(-groups // 4)
