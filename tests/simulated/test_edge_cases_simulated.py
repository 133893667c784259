import inspect

import numpy as np
import pytest
from edge_checks import SHAPES

import perfkit as pk
from perfkit.harness.check.case import Case
from perfkit.harness.check.judge import Fault, judge

# The simulator runs one launch at a time, and would take minutes for the largest kernels.
CHOSEN = {"scale": "prebound", "quantize_q8": "wide_loads", "walk_on_spheres": "while_loop"}
CHOSEN |= {"norm_mul": "fused", "moe_group": "counting", "moe_combine": "fused"}
CHOSEN |= {"decode_step": "fused_chain"}
LEFT_OUT = ("all_reduce", "gemm_i8_dequant", "moe_layer", "decode_token")
NAMES = [name for name in SHAPES if name not in LEFT_OUT]


def check(variant, case):
    prepared = case.prepared(variant).items()
    made = {k: np.zeros(v.shape, v.dtype) if isinstance(v, pk.Scratch) else v for k, v in prepared}
    outputs = {name: np.zeros(out.shape, out.dtype) for name, out in case.outputs.items()}
    given = case.keys | case.inputs | made
    given = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in given.items()} | outputs
    variant(**{k: v for k, v in given.items() if k in inspect.signature(variant.fn).parameters})
    judge(case, outputs, variant.tolerance or case.problem.tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_passes_its_problem_s_edge_cases_but_for_its_stated_limits(name):
    problem, variants = pk.builtin(name)
    variant = variants[CHOSEN.get(name, "tuned")]
    failed = set()
    for shape in SHAPES[name]:
        for edge in problem.edge_cases:
            try:
                check(variant, Case(problem, shape, seed=0).edge_case(edge))
            except Fault:
                failed.add(edge)
    assert failed == set(variant.limits)


@pytest.mark.parametrize("name", ["gemv_q4", "gemv_q8"])
def test_the_tuned_gemv_is_right_down_to_its_stated_limit(name):
    problem, variants = pk.builtin(name)
    drawn = Case(problem, SHAPES[name][0], seed=0)
    inputs = drawn.inputs | {"x": 1e-30 * drawn.inputs["x"]}
    check(variants["tuned"], Case(problem, drawn.shape, seed=0, inputs=inputs))
    assert "1e-30" in variants["tuned"].limits["tiny"]
