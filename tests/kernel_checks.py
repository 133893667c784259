"""Calls a built-in kernel as a user would, on the GPU or simulated, and judges its answer."""

import numpy as np
from numba import cuda

import perfkit as pk
from perfkit.driver import SIMULATED, View, view_of
from perfkit.harness.check.case import Case
from perfkit.harness.check.judge import judge

ROW_PROBLEMS = ("rms_norm", "softmax", "row_sum", "row_max")
FLAT_PROBLEMS = ("scale", "silu_gate", "gelu_gate")
# This has the problem's name and the variant's name for each of these problems' kernels.
KERNEL_VARIANTS = [
    (name, variant.name)
    for name in (*FLAT_PROBLEMS, *ROW_PROBLEMS)
    for variant in pk.builtin(name)[1].values()
    if variant.role == "kernel" and variant.kernels
]
UNTOUCHED = np.float32(-77)


def place(array, skew=0):
    """The array on the device, as a view `skew` elements into longer rows, and those rows."""
    whole = np.full((*array.shape[:-1], array.shape[-1] + skew), UNTOUCHED, array.dtype)
    whole[..., skew:] = array
    memory = whole if SIMULATED else cuda.to_device(whole.view(f"u{whole.itemsize}"))
    address = view_of(memory).address + skew * whole.itemsize
    return View(address, array.shape, whole.strides, array.dtype, SIMULATED, memory), memory


def answer(variant, inputs, out_shape, skew=0):
    arrays = {k: place(v, skew)[0] for k, v in inputs.items() if isinstance(v, np.ndarray)}
    dtype = next(iter(arrays.values())).dtype
    out, whole = place(np.full(out_shape, UNTOUCHED, dtype), skew)
    variant(**inputs | arrays, out=out)
    whole = whole if SIMULATED else whole.copy_to_host().view(dtype)
    assert (whole[..., :skew] == UNTOUCHED).all()
    return np.ascontiguousarray(whole[..., skew:])


def check(name, variant, shape, skew=0):
    problem, variants = pk.builtin(name)
    case = Case(problem, shape, seed=1)
    got = answer(variants[variant], case.inputs, case.outputs["out"].shape, skew)
    assert judge(case, {"out": got}, problem.tolerance)["error_ratio"] <= 1


def special_inputs(name, cols):
    """Infinities, NaN and huge values, alone and in company."""
    inf, rng = np.inf, np.random.default_rng(2)
    if name in FLAT_PROBLEMS:
        values = np.array(
            [-inf, inf, np.nan, 3e38, -3e38, 1e30, -1e30, 200, -200, 0, -0.0, 1], "f4"
        )
        gate, up = (
            each.ravel() for each in np.meshgrid(values, np.array([1, 0, -inf, 1e30], "f4"))
        )
        return {"x": gate, "factor": 2.0} if name == "scale" else {"gate": gate, "up": up}
    x = rng.standard_normal((9, cols), dtype="f4")
    x[0], x[1, : cols - 1], x[2, -1], x[3, cols // 2] = -inf, -inf, np.nan, inf
    x[4, 0], x[5], x[6], x[7, 0] = 3e38, x[5] * 1e30, 0, -np.nan
    x[8] = -3e38 if name == "softmax" else -abs(x[8])
    weights = {"weight": rng.standard_normal(cols, dtype="f4"), "eps": 1e-6}
    return {"x": x} | (weights if name == "rms_norm" else {})


def check_special(name, variant, cols, reference):
    """`reference` works in float32, as PyTorch does: where that overflows, so must we."""
    inputs = special_inputs(name, cols)
    with np.errstate(all="ignore"):
        want = reference(**inputs)
    got = answer(pk.builtin(name)[1][variant], inputs, want.shape)
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4 if name == "row_sum" else 1e-12)
