import numpy as np
import pytest
from kernel_checks import FLAT_PROBLEMS, RUNGS, check, check_special

import perfkit as pk

TUNED = [(name, rung) for name, rung in RUNGS if rung == "tuned"]
TUNED_ROWS = [name for name, _ in TUNED if name not in FLAT_PROBLEMS]


@pytest.mark.parametrize(("name", "rung"), RUNGS)
def test_ragged(name, rung):
    check(name, rung, {"n": 1031} if name in FLAT_PROBLEMS else {"rows": 1, "cols": 1036})


@pytest.mark.parametrize(("name", "rung"), [*TUNED, ("scale", "prebound")])
def test_unaligned_view(name, rung):
    check(name, rung, {"n": 70} if name in FLAT_PROBLEMS else {"rows": 2, "cols": 132}, skew=1)


@pytest.mark.parametrize("name", TUNED_ROWS)
@pytest.mark.parametrize(("rows", "cols"), [(5, 1), (3, 7), (1, 1024)])
def test_narrow_rows_and_full_tiles(name, rows, cols):
    check(name, "tuned", {"rows": rows, "cols": cols})


@pytest.mark.parametrize(("name", "rung"), TUNED)
def test_special_values(name, rung):
    check_special(name, rung, 12, pk.builtin(name)[0].reference)


def test_masked_warp_adds_nothing_to_a_softmax():
    from perfkit.kernels import softmax

    x, out = np.full((1, 2048), -np.inf, "f4"), np.empty((1, 2048), "f4")
    x[0, -2:] = 5
    softmax.online(x, out)
    np.testing.assert_allclose(out, softmax.reference(x), rtol=1e-6)
