"""Runs the mixture of experts as a user would, on the GPU or simulated, and judges it."""

import inspect

import numpy as np
import pytest
from gemv_checks import here, there

import perfkit as pk
from perfkit.harness.check.case import Case
from perfkit.harness.check.judge import judge
from perfkit.harness.check.layout import sentinel
from perfkit.kernels import moe

KERNEL_VARIANTS = [
    (name, variant_name)
    for name in ("moe_group", "moe_combine", "moe_layer")
    for variant_name, variant in pk.builtin(name)[1].items()
    if variant.role == "kernel"
]


def table(inputs):
    return inputs["ids" if "ids" in inputs else "places"].reshape(-1)


def all_to_one(inputs):
    table(inputs)[:] = 1


def some_dropped(inputs):
    table(inputs)[::3] = -1
    inputs.get("weights", np.zeros(1)).reshape(-1)[::3] = np.nan


def all_dropped(inputs):
    table(inputs)[:] = -1


def three_bad(inputs):
    table(inputs)[[0, 2, -1]] = -2, 2**31 - 1, -(2**31)


def check_moe(name, variant_name, shape, change=lambda inputs: None):
    problem, variants = pk.builtin(name)
    variant, case = variants[variant_name], Case(problem, {"routing": "random"} | shape, seed=3)
    # The reference shares this dictionary, so it is updated and not replaced.
    case.inputs.update({key: value.copy() for key, value in case.inputs.items()})
    change(case.inputs)
    given = {key: there(value) for key, value in case.inputs.items()}
    for key, scratch in case.prepared(variant).items():  # Working memory may hold anything.
        given[key] = there(np.full(scratch.shape, 255 * (key == "work"), scratch.dtype))
    for key, out in case.outputs.items():
        given[key] = there(np.full(out.shape, sentinel(out.dtype, None)).view(out.dtype))
    variant(**{k: v for k, v in given.items() if k in inspect.signature(variant.fn).parameters})
    outputs = {key: here(given[key]) for key in case.outputs}
    assert judge(case, outputs, variant.tolerance or problem.tolerance)["error_ratio"] < 0.9
    if change is three_bad:
        with pytest.raises(pk.UsageError, match="3 routes had an expert id"):
            moe.check(given["errors"])
    moe.check(given["errors"])
    return outputs
