"""Runs the quantised kernels as a user would, on the GPU or simulated, and judges them."""

import numpy as np
from numba import cuda

import perfkit as pk
from perfkit.driver import SIMULATED
from perfkit.harness.check.case import Case
from perfkit.harness.check.judge import judge
from perfkit.kernels import quant_gemv
from perfkit.kernels.quant_gemv import probes

PROBLEMS = ["gemv_q4_k", "gemv_q5_k", "gemv_q6_k", "gemv_q8_0"]
UNTOUCHED = np.float32(-77)


def there(array):
    return array.copy() if SIMULATED else cuda.to_device(array.copy())


def here(array):
    return array if SIMULATED else array.copy_to_host()


def arguments(variant, inputs):
    inputs = dict(inputs)
    return {
        name: there(array)
        for name, array in (variant.prepare(inputs.pop("weights")) | inputs).items()
    }


def check_gemv(name, variant_name, n, k, m, change=lambda inputs: None):
    problem, variants = pk.builtin(name)
    case = Case(problem, {"n": n, "k": k, "m": m}, seed=3)
    # The dict is updated in place, because the case's reference reads the same one.
    case.inputs |= {key: array.copy() for key, array in case.inputs.items()}
    change(case.inputs)
    out = there(np.full((m, n + 3), UNTOUCHED))
    variants[variant_name](**arguments(variants[variant_name], case.inputs), out=out[:, :n])
    out = here(out)
    assert (out[:, n:] == UNTOUCHED).all()
    # The bound is far inside the problem's tolerance, so that one wrong weight cannot hide.
    assert judge(case, {"out": out[:, :n].copy()}, problem.tolerance)["error_ratio"] < 0.05


def extremes(inputs):
    """Sets every code, packed scale and activation to its largest magnitude."""
    inputs["weights"][:] = 0xFF
    inputs["weights"][:, 1::2] = 0x9F  # This keeps the float16 scales finite.
    inputs["codes"][:] = -127
    inputs["sums"][:] = inputs["scales"] * -127 * 32


def check_quantize(variant_name, k, m):
    problem, variants = pk.builtin("quantize_q8")
    case = Case(problem, {"k": k, "m": m}, seed=3)
    outputs = {name: there(np.full(out.shape, 99, out.dtype)) for name, out in case.outputs.items()}
    variants[variant_name](x=there(case.inputs["x"]), **outputs)
    outputs = {name: here(array) for name, array in outputs.items()}
    judge(case, outputs, None)
    assert not (
        outputs["codes"][:, 96:128].any()
        or outputs["scales"][:, 3].any()
        or outputs["sums"][:, 3].any()
    )


def check_probe_sees(name, byte):
    """A probe's output must depend on a byte exactly if it is charged for reading it."""
    problem, variants = pk.builtin("gemv_q5_k")
    probe = (variants | {each.name: each for each in quant_gemv.cut_down()})[name]
    inputs = dict(Case(problem, {"n": 1, "k": 512}, seed=0).inputs)
    inputs["weights"] = np.zeros_like(inputs["weights"])
    inputs["weights"].view(np.int32)[0, byte // 4] = probes.RARE
    out = there(np.zeros((1, 1), "f4"))
    probe(
        **arguments(probe, inputs) if probe.prepare else {"weights": there(inputs["weights"])},
        out=out,
    )
    assert here(out).view(np.int32).any() == (name != "no_head" or byte % 176 >= 48)
