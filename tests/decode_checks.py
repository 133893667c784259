"""Runs the decode step's kernels as a user would, on the GPU or simulated, and judges them."""

import inspect

import numpy as np
from gemv_checks import UNTOUCHED, here, there

import perfkit as pk
from perfkit.driver.views import View, view_of
from perfkit.harness.check.case import Case
from perfkit.harness.check.judge import judge
from perfkit.kernels import binary, glu, norm, unary

OPS = {"unary": unary.REFERENCES, "glu": glu.OPS, "norm": norm.OPS, "binary": binary.OPS}
EVERY_OP = [(name, op) for name, ops in OPS.items() for op in ops]
STEP_VARIANTS = [k for k, each in pk.builtin("decode_step")[1].items() if each.role == "kernel"]
# These are ways to take a tensor of four dimensions out of a larger dense one.
LAYOUTS = {
    "dense": lambda whole: whole,
    "gaps": lambda whole: whole[:, 1:, ::2, 4:],
    "permuted": lambda whole: whole.transpose(1, 3, 0, 2),
    "heads": lambda whole: whole.transpose(0, 2, 1, 3),
    "unaligned": lambda whole: whole[1, :, :, 1:],
    "column": lambda whole: whole[0, :, 0, 3:4],
    "vector": lambda whole: whole[1, 2, :, 5],
}


def arguments(variant, case):
    def placed(value):
        value = np.zeros(value.shape, value.dtype) if isinstance(value, pk.Scratch) else value
        return there(value) if isinstance(value, np.ndarray) else value

    outputs = {name: np.full(out.shape, UNTOUCHED) for name, out in case.outputs.items()}
    values = case.keys | case.inputs | case.prepared(variant) | outputs
    return {
        k: placed(v) for k, v in values.items() if k in inspect.signature(variant.fn).parameters
    }


def assert_right(case, given):
    outputs = {name: here(given[name]) for name in case.outputs}
    assert judge(case, outputs, case.problem.tolerance)["error_ratio"] <= 1


def check(name, variant_name, launches=1, eps=None, **shape):
    problem, variants = pk.builtin(name)
    case = Case(problem, shape, seed=2)
    if eps:  # A later norm undoes an earlier one's error, unless eps is large.
        case.inputs["eps"] = eps
    given = arguments(variants[variant_name], case)
    for _ in range(launches):  # Each must leave its scratch memory fit for the next.
        given |= {k: there(np.full(out.shape, UNTOUCHED)) for k, out in case.outputs.items()}
        variants[variant_name](**given)
        assert_right(case, given)


class Placed:
    """A dense array on the device, and a strided part of it."""

    def __init__(self, whole, take):
        self.before, self.take, self.whole = whole, take, there(whole)
        self.values = part = take(whole)
        address = view_of(self.whole).address + part.ctypes.data - whole.ctypes.data
        self.view = View(address, part.shape, part.strides, part.dtype, owner=self.whole)

    def assert_holds(self, values, rtol):
        want = self.before.copy()
        self.take(want)[...] = values
        np.testing.assert_allclose(here(self.whole), want, rtol=rtol)


def _source_and_target(layout, cols, in_place):
    rng = np.random.default_rng(4)
    x = Placed(rng.standard_normal((2, 3, 3, cols), "f4"), LAYOUTS[layout])
    return x, x if in_place else Placed(np.full(x.values.shape[::-1], UNTOUCHED), np.transpose)


def check_strided_norm(layout, op, cols, in_place):
    x, out = _source_and_target(layout, cols, in_place)
    norm.tuned(x.view, out.view, op)
    out.assert_holds(norm.reference(x.values.astype(float), 1e-6, op), 2e-6)


def check_strided_binary(layout, cols, in_place):
    for kept in ([1, 1, 1, 1], [0, 1, 0, 1], [1, 0, 1, 0], [1], [0]):
        a, out = _source_and_target(layout, cols, in_place)
        shape = [
            n if keep else 1 for n, keep in zip(a.values.shape[::-1], kept[::-1], strict=False)
        ]
        b = np.random.default_rng(5).standard_normal(shape[::-1], "f4")
        binary.tuned(a.view, there(b), out.view, "sub")
        out.assert_holds(a.values - b, 0)
