"""Runs the group-quantised GEMVs and the int8 GEMM as a user would, and judges them."""

import inspect

import numpy as np
from gemv_checks import UNTOUCHED, here, there
from layout_checks import guarded, read_back

import perfkit as pk
from perfkit.harness.check.case import Case
from perfkit.harness.check.judge import judge

GEMM = "gemm_i8_dequant"
GEMVS = ["gemv_q8", "gemv_q4"]


def kernel_names(name):
    return [
        variant_name for variant_name, each in pk.builtin(name)[1].items() if each.role == "kernel"
    ]


def changed_case(name, shape, change):
    case = Case(pk.builtin(name)[0], shape, seed=5)
    # The reference shares this dictionary, so it is updated and not replaced.
    case.inputs.update({key: value.copy() for key, value in case.inputs.items()})
    change(case.inputs)
    return case


def arguments(variant, case):
    values, names = case.inputs | case.prepared(variant), inspect.signature(variant.fn).parameters
    return {k: there(v) if v.ndim else v for k, v in values.items() if k in names}


def gemv_answer(name, variant_name, case):
    variant, y = (
        pk.builtin(name)[1][variant_name],
        there(np.full(case.shape["rows"] + 1, UNTOUCHED)),
    )
    variant(**arguments(variant, case), y=y[:-1])
    assert here(y)[-1] == UNTOUCHED
    return here(y)[:-1]


def check_gemv(name, variant_name, rows, cols, group, change=lambda inputs: None):
    case = changed_case(name, {"rows": rows, "cols": cols, "group": group}, change)
    assert judge(case, {"y": gemv_answer(name, variant_name, case)}, None)["error_ratio"] < 0.5


def check_narrow_gemv(name, variant_name, rows, cols, dtype):
    case = changed_case(name, {"rows": rows, "cols": cols, "dtype": dtype}, lambda inputs: None)
    variant = pk.builtin(name)[1][variant_name]
    x, y = guarded(case.inputs["x"], 0), guarded(np.zeros(rows, dtype), 0)
    weights = case.prepared(variant) or case.inputs
    variant(**{k: there(v) for k, v in weights.items() if k != "x"}, x=x, y=y)
    assert judge(case, {"y": read_back(y)}, None)["error_ratio"] < 0.5


def times_x(factor):
    return lambda inputs: np.multiply(inputs["x"], np.float32(factor), out=inputs["x"])


def outlier(inputs):
    inputs["x"][3] = 1e4


def extreme_codes(inputs):
    inputs["codes"][:] = -128
    inputs["x"][:] = np.nextafter(np.float32(-2), 0)


def check_gemm(launch, m, n, k, by_column=False, padding=0, change=lambda inputs: None):
    """`launch` is a variant's name, or a function that takes what `tuned` does."""
    case = changed_case(GEMM, {"m": m, "n": n, "k": k, "by_column": by_column}, change)
    variant = pk.builtin(GEMM)[1][launch if isinstance(launch, str) else "tuned"]
    out = there(np.full((m + 1, n + padding), UNTOUCHED))
    (variant if isinstance(launch, str) else launch)(**arguments(variant, case), out=out[:m, :n])
    out = here(out)
    assert (out[m] == UNTOUCHED).all() and (out[:, n:] == UNTOUCHED).all()
    assert judge(case, {"out": out[:m, :n].copy()}, case.problem.tolerance)["error_ratio"] <= 1


def all_lowest(inputs):
    inputs["a"][:] = inputs["b"][:] = -128
