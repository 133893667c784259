import pytest
from gemv_checks import PROBLEMS, check_gemv, check_probe_sees, check_quantize, extremes

from perfkit import driver
from perfkit.kernels.quant_gemv import tensor
from perfkit.kernels.quant_gemv.formats import FORMATS


@pytest.mark.parametrize("name", PROBLEMS)
def test_tuned(name):
    check_gemv(name, "tuned", 17, 512, 1)
    check_gemv(name, "tuned_pdl", 3, 288 if name == "gemv_q8_0" else 768, 3)
    check_gemv(name, "tuned", 2, 256, 1, extremes)
    check_gemv(name, "tuned", 2, 256, 4, extremes)


@pytest.mark.parametrize(("tiles", "m", "pdl", "cluster"), [(5, 1, True, 2), (13, 2, False, 3)])
def test_a_cluster_shares_an_output_tile(tiles, m, pdl, cluster):
    """Its warps outnumber the tiles, so some have none."""
    group = tensor.choose(FORMATS["q6_k"], 17, 256 * tiles, m, pdl).group
    assert group.cluster == cluster and group.total_warps > tiles
    check_gemv("gemv_q6_k", "tuned_pdl" if pdl else "tuned", 17, 256 * tiles, m)


def test_tuned_walks_along_a_long_row_on_a_card_without_clusters(monkeypatch):
    monkeypatch.setattr(driver, "arch", lambda: 80)
    check_gemv("gemv_q5_k", "tuned", 1, 23 * 256, 2)


@pytest.mark.parametrize("name", PROBLEMS)
def test_template_decodes(name):
    check_gemv(name, "default", 3, 288 if name == "gemv_q8_0" else 1280, 2)
    check_gemv(name, "word", 2, 256, 1)


@pytest.mark.parametrize("variant_name", ["rows2", "rows4", "wide", "lanes64", "lanes128"])
def test_template_shares_rows(variant_name):
    check_gemv("gemv_q4_k", variant_name, 3, 4352 if "lanes" in variant_name else 256, 1)


@pytest.mark.parametrize("variant_name", ["warp_per_block", "wide_loads"])
def test_quantize(variant_name):
    check_quantize(variant_name, 160, 1)


@pytest.mark.parametrize("name", ["read_floor", "loads", "loads_shuffle", "no_head", "loads_only"])
def test_probe(name):
    check_probe_sees(name, 176 + 20)
