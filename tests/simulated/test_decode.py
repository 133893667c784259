import numpy as np
import pytest
from decode_checks import EVERY_OP, LAYOUTS, check, check_strided_binary, check_strided_norm

from perfkit.kernels import norm


@pytest.mark.parametrize(("name", "op"), EVERY_OP)
def test_every_op(name, op):
    check(name, "tuned", op=op, n=37)
    check(name, "tuned_pdl", op=op, n=520)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided(layout, in_place):
    check_strided_norm(layout, "l2" if in_place else "rms", 12, in_place)
    check_strided_binary(layout, 12, in_place)


def test_the_l2_norm_s_eps():
    check("norm", "tuned", eps=50.0, op="l2", n=36)
    zeros = np.zeros(4, "f4")
    norm.tuned(zeros, zeros, "l2", 1e-30)
    assert not zeros.any()


@pytest.mark.parametrize("variant_name", ["separate", "fused_pdl"])
def test_a_pair(variant_name):
    check("norm_mul", variant_name, eps=2.0, n=36)
    check("norm_mul", variant_name, n=36, rows=3)


@pytest.mark.parametrize(
    "variant_name", ["separate_pdl", "fused_pairs", "fused_chain_pdl", "one_launch"]
)
def test_the_step(variant_name):
    launches = 2 if variant_name == "one_launch" else 1  # The second needs the counter at 0 again.
    check("decode_step", variant_name, launches, eps=2.0, n=37, k=512, width=20, pairs=3)
