import numpy as np
import pytest

from perfkit.device import tensor_roof, utility_kernels
from perfkit.driver.views import view_of
from perfkit.harness.check.case import Case
from perfkit.harness.check.judge import Fault, judge
from perfkit.selftest import calibration, faults, sums


def aligned(nbytes):
    store = np.zeros(nbytes + 16, np.uint8)
    return store[-store.ctypes.data % 16 :][:nbytes]


def run_job(compare, target, source):
    table = np.array([target.ctypes.data, source.ctypes.data, source.nbytes, -1])
    utility_kernels.copy_or_compare(compare).over(1, view_of(table)).bind()()
    return table[3]


@pytest.mark.parametrize("skew", [0, 3])
def test_jobs_copy_and_find_the_first_difference(skew):
    source, target = aligned(4203)[skew:], aligned(4203)[skew:]
    source[:] = np.arange(len(source)) % 251
    run_job(False, target, source)
    assert (target == source).all()
    assert run_job(True, target, source) == -1
    for at in (len(source) - 1, 4111, 37):
        target[at] += 1
        assert run_job(True, target, source) == at


def test_roof_kernels_do_the_work_that_they_are_credited_with():
    source, target = aligned(utility_kernels.TILE_BYTES), aligned(utility_kernels.TILE_BYTES)
    utility_kernels.fill_varied().over(1, source.ctypes.data).bind()()
    assert len(np.unique(source.view(np.int64))) == utility_kernels.TILE_BYTES // 8
    utility_kernels.stream_bytes(True, utility_kernels.VECTORS).over(
        1, target.ctypes.data, source.ctypes.data
    ).bind()()
    assert (target == source).all()
    out = np.zeros(utility_kernels.THREADS, "f4")
    utility_kernels.multiply_add().over(1, view_of(out), 1.0, 2).bind()()
    assert out[0] == sum(range(utility_kernels.CHAINS)) + 2 * utility_kernels.FMAS_PER_STEP


@pytest.mark.parametrize(
    ("loop", "unit"),
    [(tensor_roof.warp_loop, unit) for unit in tensor_roof.UNITS]
    + [(tensor_roof.warpgroup_loop, unit) for unit in tensor_roof.WARPGROUP_UNITS],
)
def test_each_step_of_a_tensor_loop_adds_products_of_varied_bits(loop, unit, monkeypatch):
    monkeypatch.setattr(tensor_roof, "CHAINS", 1)
    monkeypatch.setattr(tensor_roof, "THREADS", 32 if loop is tensor_roof.warp_loop else 128)
    out = np.zeros((2, tensor_roof.THREADS), "f4")
    for steps, row in enumerate(out):
        loop.__wrapped__(unit).over(1, view_of(row), steps).bind()()
    assert len(set(out[0].tolist())) == 1 and len(set(out[1].tolist())) > 24


@pytest.mark.parametrize("released", [0, 1])
def test_the_blocking_kernel_gives_up_only_if_never_released(released):
    flags = np.array([released, 0], np.uint8)
    utility_kernels.block_stream().over(1, flags.ctypes.data, 1_000_000).bind()()
    assert flags[1] == 1 - released


@pytest.mark.parametrize("fault", ["NONE", "FAST", "OFF", "NAN", "INF", "ZEROS", "FLUSH", "HALF"])
def test_example_faults_are_faults(fault):
    case = Case(faults.problem, {"rows": 4, "cols": 64, "size": 1e-12}, seed=0)
    out = np.zeros((4, 64), "f4")
    faults.compute(case.inputs["x"], out, 1e-12, getattr(faults, fault))
    if fault in ("NONE", "FAST"):
        assert judge(case, {"out": out}, None)["error_ratio"] < 1
    else:
        with pytest.raises(Fault):
            judge(case, {"out": out}, None)


def test_sum_in_pieces():
    x, out = np.arange(2 * 37, dtype="f4").reshape(2, 37), np.ones(2, "f4")
    for launch in sums.in_pieces(view_of(x), view_of(out), 5):
        launch.bind()()
    assert (out == x.sum(axis=1)).all()


def test_a_calibration_block_doubles_its_tile():
    x, out = (aligned(4 * calibration.TILE).view("f4") for _ in range(2))
    x[:] = np.arange(len(x))
    calibration.double_again().over(1, view_of(x), view_of(out)).bind()()
    assert (out == 2 * x).all()
