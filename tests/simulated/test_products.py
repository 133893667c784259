import pytest
from product_checks import (
    GEMM,
    GEMVS,
    check_gemm,
    check_gemv,
    check_narrow_gemv,
    extreme_codes,
    kernel_names,
    outlier,
)

import perfkit as pk
from perfkit import driver
from perfkit.driver.views import View
from perfkit.kernels.gemm_i8_dequant import hopper, on_hopper, small_m, streaming_b
from perfkit.lang import launcher


@pytest.mark.parametrize("variant_name", ["row", "tiled", "tuned_pdl"])
@pytest.mark.parametrize("name", GEMVS)
def test_grouped(name, variant_name):
    check_gemv(name, variant_name, 9 if variant_name == "tiled" else 19, 320, 64, outlier)


@pytest.mark.parametrize("group", [32, 128])
@pytest.mark.parametrize("name", GEMVS)
def test_other_groups(name, group):
    check_gemv(name, "tuned", 3, 3 * group, group)
    check_gemv(name, "tuned", 1, 256, group, extreme_codes)


@pytest.mark.parametrize("variant_name", ["row", "tiled", "tuned"])
@pytest.mark.parametrize(("name", "dtype"), [("gemv_q8", "float16"), ("gemv_q4", "bfloat16")])
def test_16_bit_x_and_y(name, dtype, variant_name):
    check_narrow_gemv(name, variant_name, 5, 320, dtype)


def test_warps_loop_over_k_for_a_small_m():
    @launcher
    def launch(a: View, b_t: View, scale: float, out: View):
        return streaming_b(a, b_t, scale, out, None, True, small_m.Config(16, 32, 2, 2))

    check_gemm(launch, 11, 35, 592, padding=1)


def test_a_cluster_shares_an_output_tile():
    (kernel,) = pk.builtin("gemv_q4")[1]["tuned_pdl"].kernels(rows=3, cols=1088)
    assert kernel.cluster == 2
    check_gemv("gemv_q4", "tuned_pdl", 3, 1088, 64)


@pytest.mark.parametrize("variant_name", kernel_names(GEMM)[:-1])
def test_ragged_matrices(variant_name):
    check_gemm(variant_name, 7, 35, 80, by_column=True, padding=2)


def test_rows_that_are_not_aligned():
    check_gemm("shared_dp4a", 3, 5, 21)


@pytest.mark.parametrize(
    "tile", [hopper.TileConfig(64, 64, stages=2, consumers=2), hopper.TileConfig(128, 32, stages=3)]
)
def test_the_pipeline_wraps_and_consumers_take_turns(tile, monkeypatch):
    monkeypatch.setattr(driver, "processors", lambda: 1)

    @launcher
    def launch(a: View, b_t: View, scale: float, out: View):
        return on_hopper(a, b_t, scale, out, column_scales=None, pdl=True, tile=tile)

    check_gemm(launch, 70, 68, 272, padding=4)
