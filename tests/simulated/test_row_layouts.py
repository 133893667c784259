import pytest
from layout_checks import CONFIGURATIONS, check_configuration

from perfkit import driver


@pytest.mark.parametrize("kind", CONFIGURATIONS)
@pytest.mark.parametrize(
    ("name", "dtype"), [("softmax", "float32"), ("rms_norm", "bfloat16"), ("row_sum", "float16")]
)
def test_every_kind_of_configuration(name, dtype, kind):
    check_configuration(name, dtype, kind)


@pytest.mark.parametrize("name", ["softmax", "row_max"])
def test_a_block_of_a_cluster_may_be_wholly_masked(name):
    check_configuration(name, "bfloat16", "a cluster", "masked")


def test_a_block_stages_several_turns_of_rows(monkeypatch):
    monkeypatch.setattr(driver, "processors", lambda: 1)
    monkeypatch.setitem(CONFIGURATIONS, "turns", ((301, 3), ("staged", 1, 4, 32), {}))
    for name in ("softmax", "row_max"):
        check_configuration(name, "float16", "turns")
