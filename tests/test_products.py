import numpy as np
import pytest
from product_checks import GEMM
from toys import CARD

import perfkit as pk
from perfkit.driver import Card
from perfkit.driver.views import placeholder
from perfkit.harness.check.case import Case
from perfkit.harness.check.judge import Fault, judge
from perfkit.kernels import gemm_i8_dequant
from perfkit.kernels.gemm_i8_dequant import hopper


@pytest.mark.parametrize("group", [32, 64, 128])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_gemv_s_reference_weight_by_weight(bits, group):
    case = Case(pk.builtin(f"gemv_q{bits}")[0], {"rows": 2, "cols": 256, "group": group}, 0)
    codes, scales, zeros, x = (case.inputs[k].tolist() for k in ("codes", "scales", "zeros", "x"))

    def weight(row, col):
        nibble = codes[row][col // 2] >> 4 * (col % 2) & 15
        code = codes[row][col] if bits == 8 else nibble - 16 * (nibble > 7)
        return scales[row][col // group] * (code - zeros[row][col // group])

    want = [sum(weight(row, col) * x[col] for col in range(256)) for row in range(2)]
    np.testing.assert_allclose(case.expected["y"], want, rtol=1e-12)
    assert case.bytes == 2 * 256 * bits // 8 + 2 * 2 * 4 * 256 // group + 4 * 256 + 4 * 2


@pytest.mark.parametrize("name", ["gemv_q4", "gemv_q8"])
def test_the_gemv_s_tolerance_refuses_an_x_of_16_bits(name):
    case = Case(pk.builtin(name)[0], {"rows": 64, "cols": 4096}, 0)
    rounded = case.inputs | {"x": case.inputs["x"].astype("f2").astype("f8")}
    with pytest.raises(Fault):
        judge(case, {"y": case.problem.reference(**rounded)["y"].astype("f4")}, None)


def test_the_gemm_s_tolerance_sees_a_sum_that_is_off_by_one():
    case = Case(pk.builtin(GEMM)[0], {"m": 8, "n": 8, "k": 4096}, 0)
    sums, scale = case.inputs["a"].astype(int) @ case.inputs["b"], case.inputs["scale"]
    judge(case, {"out": sums.astype("f4") * scale}, case.problem.tolerance)
    sums[3, 5] += 1
    with pytest.raises(Fault, match=r"1 of 64 .* \[3, 5\]"):
        judge(case, {"out": sums.astype("f4") * scale}, case.problem.tolerance)


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        (GEMM, {"m": 1, "n": 1, "k": 2**17}, "overflow int32"),
        (GEMM, {"m": 0, "n": 1, "k": 1}, "m must be a whole number"),
        ("gemv_q4", {"rows": 1, "cols": 96}, "multiple of the group"),
        ("gemv_q8", {"rows": 1, "cols": 96, "group": 48}, "32, 64 or 128"),
    ],
)
def test_bad_shapes(name, shape, words):
    with pytest.raises(pk.UsageError, match=words):
        pk.compare(*pk.builtin(name), [shape])


def test_bad_arrays():
    a, long = placeholder(2, 16, dtype="i1"), placeholder(2, 2**17, dtype="i1")
    tuned = pk.builtin("gemv_q4")[1]["tuned"]
    calls = {
        "overflow int32": lambda: gemm_i8_dequant.tuned(long, long, 1.0, placeholder(2, 2)),
        r"b must have the shape \(16, 2\)": lambda: gemm_i8_dequant.plain(
            a, a, 1.0, placeholder(2, 2)
        ),
        "a must be int8": lambda: gemm_i8_dequant.tuned(
            placeholder(2, 16), a, 1.0, placeholder(2, 2)
        ),
        "column_scales must": lambda: gemm_i8_dequant.tuned(
            a, a, 1.0, placeholder(2, 2), placeholder(3)
        ),
        "tiles must be what": lambda: tuned(a, placeholder(64), placeholder(2)),
        "zeros must be a NumPy": lambda: tuned.prepare(np.ones((2, 32), "i1"), np.ones((2, 1)), 0),
    }
    for words, call in calls.items():
        with pytest.raises(pk.UsageError, match=words):
            call()


def test_wgmma_is_for_sm_90_alone():
    card = Card(**{k: v for k, v in CARD.items() if k != "short_name"} | {"arch": 120})
    variants, shape = pk.builtin(GEMM)[1], {"m": 64, "n": 64, "k": 64}
    assert variants["tuned"].supports(card, **shape) == "it needs sm_90, not sm_120"
    assert variants["mma_async"].supports(card, **shape) is None


@pytest.mark.parametrize(("m", "n"), [(512, 512), (2048, 2048), (3000, 5000), (16, 14336)])
def test_the_tile_fills_the_card(m, n):
    tile = hopper.choose(m, n)
    assert -(-m // tile.rows) * -(-n // tile.cols) > 64
