import numpy as np
import pytest
from decode_checks import (
    EVERY_OP,
    LAYOUTS,
    STEP_VARIANTS,
    arguments,
    assert_right,
    check,
    check_strided_binary,
    check_strided_norm,
)
from gemv_checks import here, there
from late_write import after_late_write

import perfkit as pk
from perfkit import driver
from perfkit.harness.check.case import Case
from perfkit.lang.cache import compile_kernels
from perfkit.peers import decode

pytestmark = pytest.mark.gpu
SIZES = (2560, 100_003)
STEPS = [{"n": 9216, "k": 2560}, {"n": 1001, "k": 9216, "width": 1000, "pairs": 1}]
STEPS += [{"n": 5200, "k": 768, "width": 5120, "pairs": 2}]  # The pairs need more warps.


def runnable(variant_name):
    if driver.card().arch < (90 if variant_name.endswith("_pdl") else 80):
        pytest.skip("the card is too old")


@pytest.fixture(scope="module", autouse=True)
def compiled_together():
    wanted = [(name, {"op": op, "n": n}) for name, op in EVERY_OP for n in SIZES]
    wanted += [("decode_step", shape) for shape in STEPS]
    arch, kernels = driver.card().arch, []
    for name, shape in wanted:
        kernels += [
            k for v in pk.builtin(name)[1].values() if v.kernels for k in v.kernels(**shape)
        ]
    compile_kernels([kernel for kernel in kernels if not kernel.why_not(arch)], arch)


@pytest.mark.parametrize("variant_name", ["tuned", "tuned_pdl"])
@pytest.mark.parametrize(("name", "op"), EVERY_OP)
def test_edge_shapes(name, op, variant_name):
    runnable(variant_name)
    for n in SIZES:
        check(name, variant_name, op=op, n=n)
    if name == "norm":
        check(name, variant_name, eps=100.0, op=op, n=SIZES[0])


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_edge_shapes(layout, in_place):
    runnable("tuned")
    check_strided_norm(layout, "l2" if in_place else "rms", 132, in_place)
    check_strided_binary(layout, 132, in_place)


@pytest.mark.parametrize("variant_name", STEP_VARIANTS)
def test_the_step_s_edge_shapes(variant_name):
    runnable(variant_name)
    for shape in STEPS:
        check("decode_step", variant_name, 3, **shape)
        check("decode_step", variant_name, eps=2.0, **shape)


@pytest.mark.parametrize(("name", "op"), EVERY_OP)
def test_special_values_as_pytorch_gives_them(name, op):
    torch = pytest.importorskip("torch")
    runnable("tuned")
    problem, variants = pk.builtin(name)
    special = np.array([-np.inf, np.inf, np.nan, 3e38, -1e30, 200, -200, 0, 1e-9], "f4")
    case = Case(problem, {"op": op, "n": 2560}, seed=0)
    for value in special:
        inputs = {k: v.copy() for k, v in case.arrays.items()}
        next(iter(inputs.values()))[...] = value
        given = arguments(variants["tuned"], case) | {k: there(v) for k, v in inputs.items()}
        variants["tuned"](**given)
        tensors = {k: torch.tensor(v) for k, v in inputs.items()}
        want = decode.FUNCTIONS[name](**case.inputs | tensors, op=op).numpy()
        np.testing.assert_allclose(here(given["out"]), want, 1e-4, 1e-12, err_msg=str(value))


@pytest.mark.parametrize(
    ("name", "variant_name", "shape", "late"),
    [
        ("unary", "tuned_pdl", {"op": "neg", "n": 2560}, "x"),
        ("norm", "tuned_pdl", {"op": "rms", "n": 2560}, "x"),
        *(("binary", "tuned_pdl", {"op": "mul", "n": 2560}, late) for late in "ab"),
        *(
            ("decode_step", variant_name, STEPS[0], late)
            for variant_name in STEP_VARIANTS[1::2]
            for late in ("codes", "gains")
        ),
    ],
)
def test_pdl_waits_for_the_launch_before(name, variant_name, shape, late):
    runnable(variant_name)
    problem, variants = pk.builtin(name)
    case, bind = Case(problem, shape, seed=0), variants[variant_name].fn.bind
    given = arguments(variants[variant_name], case)
    after_late_write(case.inputs[late].copy(), lambda x, s: bind(**given | {late: x}, stream=s))
    assert_right(case, given)
