"""The row kernels in each kind of configuration, and at the shapes where the rule picks each."""

import dataclasses

import numpy as np
import pytest
from kernel_checks import ROW_PROBLEMS, answer, check, special_inputs
from layout_checks import CONFIGURATIONS, check_configuration, guarded, read_back

import perfkit as pk
from perfkit import driver
from perfkit.harness.check.case import Case
from perfkit.harness.check.judge import judge
from perfkit.kernels import softmax
from perfkit.lang import compiler

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def needs_clusters():
    if driver.card().arch < 90:
        pytest.skip("needs sm_90")


@pytest.mark.parametrize("kind", CONFIGURATIONS)
def test_edge_shapes(kind):
    check_configuration("rms_norm", "float16", kind)


@pytest.mark.parametrize("name", ROW_PROBLEMS)
@pytest.mark.parametrize(
    ("rows", "cols"), [(700_001, 13), (70, 30_001), (2, 600_001), (15, 600_001)]
)
def test_the_rule_s_other_configurations(name, rows, cols):
    check(name, "tuned", {"rows": rows, "cols": cols, "dtype": "float16"})


@pytest.mark.parametrize(("name", "dtype"), [("softmax", "float32"), ("rms_norm", "bfloat16")])
@pytest.mark.parametrize(("rows", "cols"), [(5, 2_000_000), (9, 300_001), (128, 152_064)])
def test_long_rows_in_shared_memory(name, dtype, rows, cols):
    shape = {"rows": rows, "cols": cols, "dtype": dtype}
    (kernel,) = pk.builtin(name)[1]["tuned"].kernels(**shape)
    if "shared memory" not in kernel.name:
        pytest.skip("needs a whole H100 or H200")
    check(name, "tuned", shape)


def test_a_row_too_long_for_a_cluster_may_be_written_in_place():
    case = Case(softmax.problem, {"rows": 2, "cols": 1_000_001}, seed=0)
    x = guarded(case.inputs["x"], 1)
    softmax.tuned(x, x)
    assert judge(case, {"out": read_back(x)}, None)["error_ratio"] <= 1


@pytest.mark.parametrize("variant", [softmax.tuned, softmax.tuned_pdl])
def test_two_launches_take_nan_and_masks_and_follow_each_other(variant):
    torch = pytest.importorskip("torch")
    x = torch.randn(3, 1_000_001, device="cuda")
    x[1, 5] = np.nan
    x[2, :900_000] = -np.inf
    out = torch.empty_like(x)
    assert len(variant.launches(x=x, out=out)) == 2
    for call in [variant.bind(x, out)] * 50:
        call()
    torch.testing.assert_close(out, x.softmax(-1), atol=0, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("name", ["silu_gate", "gelu_gate"])
def test_a_16_bit_gate_has_one_launch_for_its_tail_too(name):
    shape = {"n": 100_003, "dtype": "bfloat16"}
    assert len(pk.builtin(name)[1]["tuned"].kernels(**shape)) == 1
    check(name, "tuned", shape)


@pytest.mark.parametrize("name", ["softmax", "row_max"])
def test_the_instructions_for_sm_75_give_the_same_bits(name, monkeypatch):
    """Their PTX is assembled for this card, since it may not be an sm_75."""
    inputs = special_inputs(name, 1028)
    variant = pk.builtin(name)[1]["tuned"]
    shape = (9, 1028) if name == "softmax" else (9,)
    usual = answer(variant, inputs, shape)
    (kernel,) = variant.kernels(rows=9, cols=1028)
    older, arch = kernel.compile(75), driver.arch()
    assert "max.NaN" not in older.ptx and "redux" not in older.ptx
    cubin, _ = compiler._assemble(older.ptx, f"sm_{arch}")
    monkeypatch.setattr(kernel, "artifacts", {arch: dataclasses.replace(older, cubin=cubin)})
    monkeypatch.setattr(kernel, "_functions", {})
    np.testing.assert_array_equal(answer(variant, inputs, shape), usual)
    assert kernel._functions


@pytest.mark.parametrize(
    ("name", "cols", "dtype"),
    [("row_sum", 3, "float16"), ("softmax", 2, "float32"), ("rms_norm", 1, "bfloat16")],
)
def test_very_many_very_short_rows(name, cols, dtype):
    shape = {"rows": 300_007, "cols": cols, "dtype": dtype}
    assert "packed" in pk.builtin(name)[1]["tuned"].kernels(**shape)[0].name
    check(name, "tuned", shape)
