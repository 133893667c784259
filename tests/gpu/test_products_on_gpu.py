import numpy as np
import pytest
from gemv_checks import there
from late_write import after_late_write
from product_checks import (
    GEMM,
    GEMVS,
    all_lowest,
    arguments,
    changed_case,
    check_gemm,
    check_gemv,
    check_narrow_gemv,
    extreme_codes,
    gemv_answer,
    kernel_names,
    outlier,
    times_x,
)

import perfkit as pk
from perfkit import driver
from perfkit.harness.check.judge import judge
from perfkit.kernels.gemm_i8_dequant.product import MAX_K
from perfkit.lang.cache import compile_kernels

pytestmark = pytest.mark.gpu
GEMV_SHAPES = [(1, 32, 32), (37, 320, 64), (100, 4224, 128), (530, 9280, 32)]
# m, n, k, by_column and the output's padding: ragged in every way, and each tile that `tuned` has.
GEMM_SHAPES = [(1, 1, 1, False, 0), (130, 259, 77, True, 2), (65, 33, 1168, True, 0)]
GEMM_SHAPES += [(200, 100, 16, False, 4), (13, 77, 5008, True, 3), (50, 21, 1040, False, 0)]
LARGE = [(600, 601, 1200, False, 0), (700, 900, 1200, True, 0), (1100, 1104, 1040, False, 0)]
LARGE += [(3000, 2900, 48, False, 0), (1400, 2100, 720, True, 0), (1410, 2051, 720, False, 0)]


def runnable(name, variant_name):
    shape = {"m": 1, "n": 1, "k": 16} if name == GEMM else {"rows": 1, "cols": 64}
    if reason := pk.builtin(name)[1][variant_name].supports(driver.card(), **shape):
        pytest.skip(reason)


@pytest.fixture(scope="module", autouse=True)
def compiled_together():
    arch, kernels = driver.card().arch, []
    for name in (GEMM, *GEMVS):
        keys = ("m", "n", "k", "by_column") if name == GEMM else ("rows", "cols", "group")
        for variant in pk.builtin(name, kernel_names(name))[1].values():
            for shape in GEMM_SHAPES + LARGE if name == GEMM else GEMV_SHAPES:
                kernels += variant.kernels(**dict(zip(keys, shape, strict=False)))
    compile_kernels([kernel for kernel in kernels if not kernel.why_not(arch)], arch)


@pytest.mark.parametrize("variant_name", kernel_names("gemv_q4"))
@pytest.mark.parametrize("name", GEMVS)
def test_gemv_edge_shapes(name, variant_name):
    runnable(name, variant_name)
    for shape in GEMV_SHAPES:
        check_gemv(name, variant_name, *shape)
    for change in (outlier, extreme_codes, times_x(0), times_x(1e-25), times_x(1e30)):
        check_gemv(name, variant_name, 37, 320, 64, change)


@pytest.mark.parametrize("variant_name", ["row", "tiled", "tuned"])
@pytest.mark.parametrize(("name", "dtype"), [("gemv_q8", "float16"), ("gemv_q4", "bfloat16")])
def test_16_bit_x_and_y(name, dtype, variant_name):
    runnable(name, variant_name)
    check_narrow_gemv(name, variant_name, 100, 4224, dtype)


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_an_x_that_is_not_finite_never_gives_a_finite_y(value):
    runnable("gemv_q4", "tuned")
    case = changed_case(
        "gemv_q4", {"rows": 37, "cols": 320}, lambda each: each["x"].put(300, value)
    )
    assert not np.isfinite(gemv_answer("gemv_q4", "tuned", case)).any()


@pytest.mark.parametrize("variant_name", kernel_names(GEMM))
def test_gemm_edge_shapes(variant_name):
    runnable(GEMM, variant_name)
    for shape in GEMM_SHAPES:
        check_gemm(variant_name, *shape)


def test_gemm_edge_shapes_of_every_tile():
    runnable(GEMM, "tuned")
    for shape in LARGE:
        check_gemm("tuned", *shape)


@pytest.mark.parametrize("variant_name", kernel_names(GEMM))
def test_the_largest_sums_do_not_overflow(variant_name):
    runnable(GEMM, variant_name)
    for k in (MAX_K, MAX_K // 16 * 16):
        check_gemm(variant_name, 2, 4, k, change=all_lowest)


@pytest.mark.parametrize(
    ("name", "shape", "late"),
    [
        *(("gemv_q4", {"rows": 37, "cols": cols}, "x") for cols in (320, 1088)),
        *((GEMM, {"m": 65, "n": 33, "k": 1168, "by_column": True}, k) for k in ("a", "b_t")),
        (GEMM, {"m": 13, "n": 77, "k": 5008, "by_column": True}, "b_t"),
    ],
)
def test_pdl_waits_for_the_launch_before(name, shape, late):
    runnable(name, "tuned_pdl")
    case, variant = changed_case(name, shape, lambda inputs: None), pk.builtin(name)[1]["tuned_pdl"]
    ((key, layout),) = case.outputs.items()
    given = arguments(variant, case) | {key: there(np.zeros(layout.shape, "f4"))}
    after_late_write(
        given[late].copy_to_host(), lambda x, s: variant.fn.bind(**given | {late: x}, stream=s)
    )
    assert judge(case, {key: given[key].copy_to_host()}, case.problem.tolerance)["error_ratio"] <= 1


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        (GEMM, {"m": 70, "n": 40, "k": 208, "by_column": True}),
        ("gemv_q4", {"rows": 40, "cols": 384, "group": 128}),
        ("gemv_q4", {"rows": 40, "cols": 384, "group": 128, "dtype": "bfloat16"}),
    ],
)
def test_the_peers_and_probes_pass_the_gate_on_other_shapes(name, shape):
    pytest.importorskip("triton")
    runnable(name, "tuned_pdl")
    rows = pk.compare(*pk.builtin(name), [shape], rounds=1, warmup=0).frame
    assert set(rows["status"]) == {"ok"} and set(rows["clock"]) == {"graph"}, set(rows["reason"])
