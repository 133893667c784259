import pytest
from walk_checks import KERNEL_VARIANTS, PROBLEM, VARIANTS, check_variants

import perfkit as pk
from perfkit.kernels.walk_on_spheres import faults

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("walks", "epsilon", "cap"), [(1, 1e-2, 64), (33, 0.5, 1), (2049, 1e-3, 7), (20_001, 1e-3, 128)]
)
def test_edge_shapes(walks, epsilon, cap):
    check_variants(
        KERNEL_VARIANTS, walks=walks, epsilon=epsilon, cap=cap, seed_a=2**32 - 1, seed_b=0
    )


def test_the_gate_passes_every_variant_and_no_fault():
    shapes = [{"walks": 500_001, "epsilon": 1e-3, "cap": 64}]
    rows = pk.compare(PROBLEM, [VARIANTS, faults], shapes, rounds=1, warmup=0).frame
    assert ((rows["status"] == "failed") == rows["faulty"]).all(), rows["reason"].tolist()
    assert rows[rows["faulty"]]["reason"].str.contains("the problem's check says").all()
