import numpy as np
import pytest
from gemv_checks import (
    PROBLEMS,
    arguments,
    check_gemv,
    check_probe_sees,
    check_quantize,
    extremes,
    there,
)
from late_write import after_late_write

import perfkit as pk
from perfkit import driver
from perfkit.harness.check.case import Case
from perfkit.harness.check.judge import judge
from perfkit.lang.cache import compile_kernels

pytestmark = pytest.mark.gpu
VARIANTS = [name for name, each in pk.builtin("gemv_q4_k")[1].items() if each.role == "kernel"]


def shapes_of(name):
    """Returns (n, k, m) for one row, ragged rows, many tiles, and for q8_0 a ragged k."""
    ragged = [(5, 32, 1), (19, 800, 3)] if name == "gemv_q8_0" else []
    return [(1, 256, 1), (33, 768, 3), (1001, 5888, 1), (2049, 9216, 4), *ragged]


def runnable(name, variant_name):
    if reason := pk.builtin(name)[1][variant_name].supports(driver.card(), n=1, k=256):
        pytest.skip(reason)


@pytest.fixture(scope="module", autouse=True)
def compiled_together():
    arch, kernels = driver.card().arch, []
    for name in PROBLEMS:
        for variant in pk.builtin(name, VARIANTS)[1].values():
            kernels += [
                each for n, k, m in shapes_of(name) for each in variant.kernels(n=n, k=k, m=m)
            ]
    compile_kernels([kernel for kernel in kernels if not kernel.why_not(arch)], arch)


@pytest.mark.parametrize("variant_name", VARIANTS)
@pytest.mark.parametrize("name", PROBLEMS)
def test_edge_shapes(name, variant_name):
    runnable(name, variant_name)
    for shape in shapes_of(name):
        check_gemv(name, variant_name, *shape)
    for m in (1, 2):
        check_gemv(name, variant_name, 2, 256, m, extremes)


@pytest.mark.parametrize("name", PROBLEMS)
def test_edge_shapes_of_clusters(name):
    """Warps have no tile, one or several, in clusters of two and of three."""
    runnable(name, "tuned_pdl")
    n, seen = 16 * driver.processors() + 5, set()
    short = 1184 if name == "gemv_q8_0" else 1280
    for variant_name, k, m in [("tuned_pdl", short, 1), ("tuned", 4096, 1), ("tuned", 4864, 4)]:
        seen |= {each.cluster for each in pk.builtin(name)[1][variant_name].kernels(n=n, k=k, m=m)}
        check_gemv(name, variant_name, n, k, m)
    assert seen == ({2, 3} if name in ("gemv_q6_k", "gemv_q8_0") else {2})


@pytest.mark.parametrize("variant_name", ["warp_per_block", "wide_loads"])
def test_quantizer_edge_shapes(variant_name):
    for k, m in [(128, 1), (2560, 1), (9248, 3)]:
        check_quantize(variant_name, k, m)


@pytest.mark.parametrize("late", ["codes", "scales", "sums"])
@pytest.mark.parametrize(
    "shape",
    [{"n": 33, "k": 768, "m": 3}, {"n": 2560, "k": 1280, "m": 1}, {"n": 47, "k": 9216, "m": 4}],
)
def test_pdl_waits_for_the_launch_that_writes_the_activations(late, shape):
    runnable("gemv_q4_k", "tuned_pdl")
    problem, variants = pk.builtin("gemv_q4_k")
    case, out = Case(problem, shape, seed=0), there(np.zeros((shape["m"], shape["n"]), "f4"))
    given, bind = arguments(variants["tuned_pdl"], case.inputs), variants["tuned_pdl"].fn.bind
    after_late_write(
        case.inputs[late].copy(), lambda x, s: bind(**given | {late: x}, out=out, stream=s)
    )
    assert judge(case, {"out": out.copy_to_host()}, problem.tolerance)["error_ratio"] <= 1


@pytest.mark.parametrize("name", ["read_floor", "loads", "loads_shuffle", "no_head", "loads_only"])
def test_the_compiler_kept_each_probe_s_loads(name):
    for byte in range(0, 2 * 176, 4):
        check_probe_sees(name, byte)
