"""Runs the row kernels in each kind of tile configuration, on the GPU or simulated."""

import numpy as np
from numba import cuda

import perfkit as pk
from perfkit.driver import SIMULATED, View, view_of
from perfkit.driver.views import dense_strides
from perfkit.harness.check.case import Case
from perfkit.harness.check.judge import judge
from perfkit.kernels import rms_norm, softmax
from perfkit.kernels.parts import row_reduce, tiling
from perfkit.kernels.parts.tiling import Tiling

GUARD = 32
# Each has a shape, and the fields of a Tiling after its type. All are small enough to simulate.
CONFIGURATIONS = {
    "short aligned rows": ((9, 24), ("aligned", 2, 3, 32), {}),
    "a warp for each ragged row": ((3, 301), ("ragged", 32, 3, 64), {}),
    "several edges for each thread": ((9, 21), ("ragged", 2, 3, 32), {}),
    "ragged rows shorter than a vector": ((7, 3), ("ragged", 4, 1, 32), {}),
    "several tiles": ((2, 1203), ("ragged", 64, 1, 64), {}),
    "a cluster": ((2, 1001), ("ragged", 128, 2, 64), {}),
    "a cluster and several tiles": ((1, 2408), ("aligned", 128, 1, 64), {}),
    "shared tiles": ((2, 3001), ("ragged", 128, 2, 64), {"shared_tiles": 3}),
    "shared tiles and others": ((1, 4504), ("aligned", 128, 1, 64), {"shared_tiles": 2}),
    "spread": ((2, 1515), ("ragged", 64, 6, 64), {"spread": 6}),
    "spread over several tiles": ((1, 2301), ("ragged", 64, 2, 64), {"spread": 2}),
    "two launches": ((3, 1501), ("ragged", 128, 2, 64), {"launch": "second"}),
    "two launches over several tiles": ((1, 2408), ("aligned", 128, 1, 64), {"launch": "second"}),
    "staged": ((37, 13), ("staged", 2, 8, 32), {}),
    "staged single columns": ((35, 1), ("staged", 1, 1, 32), {}),
    "packed": ((301, 3), ("packed", 1, 3, 32), {}),
    "packed single columns": ((24, 1), ("packed", 1, 1, 32), {}),
}


def guarded(array, skew):
    """A copy on the device that starts `skew` elements past an aligned address, and its memory."""
    size = array.dtype.itemsize
    memory = np.full(array.size + skew + 2 * GUARD, 77, array.dtype)
    memory[GUARD + skew : -GUARD] = array.ravel()
    memory = memory.view(np.uint8) if SIMULATED else cuda.to_device(memory.view(np.uint8))
    address = view_of(memory).address + (GUARD + skew) * size
    strides = dense_strides(array.shape, size)
    return View(address, array.shape, strides, array.dtype, SIMULATED, memory)


def read_back(view):
    memory = (view.owner if SIMULATED else view.owner.copy_to_host()).view(view.dtype)
    inner = slice(-GUARD - view.size, -GUARD)
    assert (np.delete(memory, inner) == 77).all()
    return memory[inner].reshape(view.shape)


def planned(name, views, fields, changes):
    x, out = views["x"], views["out"]
    config = Tiling(x.dtype.name, *fields)
    if name.startswith("row_"):
        return row_reduce.launches(name[4:], x, out, tiling.fitted_to(config, x))
    config = tiling.fitted_to(config._replace(**changes), x, out)
    if name == "softmax":
        return softmax.launches(x, out, config)
    return rms_norm.launches(x, views["weight"], out, rms_norm.EPS, config)


def check_configuration(name, dtype, kind, edge_case=None):
    (rows, cols), fields, changes = CONFIGURATIONS[kind]
    problem = pk.builtin(name)[0]
    case = Case(problem, {"rows": rows, "cols": cols, "dtype": dtype}, seed=1)
    case = case.edge_case(edge_case) if edge_case else case
    arrays = case.arrays | {"out": np.full(case.outputs["out"].shape, np.nan, dtype)}
    views = {key: guarded(array, int(fields[0] == "ragged")) for key, array in arrays.items()}
    for launch in planned(name, views, fields, changes):
        launch.bind()()
    assert judge(case, {"out": read_back(views["out"])}, problem.tolerance)["error_ratio"] <= 1
