import numpy as np
import pytest
from kernel_checks import FLAT_PROBLEMS, KERNEL_VARIANTS, check, check_special

import perfkit as pk

TUNED = [(name, variant) for name, variant in KERNEL_VARIANTS if variant == "tuned"]
TUNED_ROWS = [name for name, _ in TUNED if name not in FLAT_PROBLEMS]


@pytest.mark.parametrize(("name", "variant"), KERNEL_VARIANTS)
def test_ragged(name, variant):
    check(name, variant, {"n": 1031} if name in FLAT_PROBLEMS else {"rows": 1, "cols": 1036})


@pytest.mark.parametrize(
    ("name", "variant"), [each for each in KERNEL_VARIANTS if each[0] != "scale"]
)
def test_bfloat16(name, variant):
    shape = {"n": 75} if name in FLAT_PROBLEMS else {"rows": 1, "cols": 75}
    check(name, variant, shape | {"dtype": "bfloat16"})


@pytest.mark.parametrize(("name", "variant"), [*TUNED, ("scale", "prebound")])
def test_unaligned_view(name, variant):
    check(name, variant, {"n": 70} if name in FLAT_PROBLEMS else {"rows": 2, "cols": 132}, skew=1)


@pytest.mark.parametrize("name", TUNED_ROWS)
@pytest.mark.parametrize(("rows", "cols"), [(5, 1), (3, 7), (1, 1024)])
def test_narrow_rows_and_full_tiles(name, rows, cols):
    check(name, "tuned", {"rows": rows, "cols": cols})


@pytest.mark.parametrize(("name", "variant"), TUNED)
def test_special_values(name, variant):
    check_special(name, variant, 12, pk.builtin(name)[0].reference)


@pytest.mark.parametrize("cols", [1024, 1021])
def test_the_prefetch_of_a_later_row_stays_inside_the_matrix(monkeypatch, cols):
    from perfkit.kernels.parts import row_kernels, tiling

    for module in (row_kernels, tiling):
        monkeypatch.setattr(module, "WAVE_BYTES", 4096)
    for name in ("softmax", "rms_norm"):
        (kernel,) = pk.builtin(name)[1]["tuned"].kernels(rows=3, cols=cols)
        assert "many" in kernel.name and kernel.threads == kernel.recipe[1][0].threads_per_row
        check(name, "tuned", {"rows": 3, "cols": cols})


def test_probes_move_their_bytes():
    from perfkit.kernels.parts import traffic

    x, out = np.arange(1030, dtype="f4").reshape(1, -1), np.zeros((1, 1030), "f4")
    traffic.copies(x, out)
    assert (out[0, :1028] == x[0, :1028]).all() and not out[0, 1028:].any()
    traffic.pairs(x, x, out)
    assert (out[0, :1028] == 2 * x[0, :1028]).all()
    x[:], out[:] = 0, 0
    traffic.reads(x, out)
    assert not out.any()
    x.view("i4")[0, 1027] = traffic.RARE
    traffic.reads(x, out)
    assert out[0, 0]


def test_masked_warp_adds_nothing_to_a_softmax():
    from perfkit.kernels import softmax

    x, out = np.full((1, 2048), -np.inf, "f4"), np.empty((1, 2048), "f4")
    x[0, -2:] = 5
    softmax.online(x, out)
    np.testing.assert_allclose(out, softmax.reference(x), rtol=1e-6)


@pytest.mark.parametrize("in_place", [False, True])
def test_blocks_share_a_lone_row_unless_it_is_normed_in_place(in_place):
    from perfkit.kernels import rms_norm

    x, weight = np.random.default_rng(0).standard_normal((2, 1, 1028), dtype="f4")
    want, out = rms_norm.reference(x, weight, 1e-6), x if in_place else np.empty_like(x)
    (launch,) = rms_norm.tuned.launches(x=x, weight=weight[0], out=out)
    assert (launch.grid == (1, 1)) == in_place
    rms_norm.tuned(x, weight[0], out)
    np.testing.assert_allclose(out, want, rtol=1e-5)


def test_an_eps_of_a_narrow_type_is_not_lost():
    from perfkit.kernels import rms_norm

    x, out = np.zeros((1, 1), "f4"), np.ones((1, 1), "f4")
    rms_norm.two_pass(x, np.ones(1, "f4"), out, np.float16(1e-6))
    assert out[0, 0] == 0
