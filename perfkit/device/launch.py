"""A kernel with its arguments, and how those are packed so that a launch is one driver call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from cuda.bindings import driver as cu

from perfkit.device import driver, simulator
from perfkit.device.base import Work
from perfkit.device.views import SIMULATED, Boxes

if TYPE_CHECKING:
    from perfkit.device.kernel import Kernel


@dataclass(frozen=True)
class Launch:
    kernel: "Kernel"
    grid: tuple[int, int]
    arguments: tuple[Any, ...]

    def bind(self, stream: int = 0) -> Work:
        """Packs the arguments. Each call of the result is one call into the driver."""
        if not SIMULATED:
            return self.bind_cells(np.array([self.cells()], np.int64), stream)[0]
        values = [
            dtype.type(value) if kind == "scalar" else simulator.argument(value, dtype)
            for value, (dtype, kind) in zip(self.arguments, self.kernel.parameters, strict=True)
        ]
        return lambda: simulator.launch(self.kernel, self.grid, values)

    def bind_on_any_card(self, stream: int) -> Work:
        """`bind`, for a stream that may belong to another card than this thread's."""
        if SIMULATED or (context := driver.context_of_stream(stream)) == driver.context():
            return self.bind(stream)
        with driver.inside(context):
            return driver.inside(context)(self.bind(stream))

    def cells(self) -> list[int]:
        """Each argument as 64 bits. Arrays and boxes give their address."""
        return [
            _bits(dtype.type(value)) if kind == "scalar" else value.address
            for value, (dtype, kind) in zip(self.arguments, self.kernel.parameters, strict=True)
        ]

    def bind_cells(self, cells: np.ndarray, stream: int) -> list[Work]:
        """A launch like this one for each row of `cells`."""
        if 0 in self.grid:
            return [lambda: None] * len(cells)
        function, config = self.kernel.load(), self._config(stream)
        table = cells.ctypes.data + 8 * np.arange(cells.size).reshape(cells.shape)
        alive: list[Any] = [self, cells, table]
        for at, value in enumerate(self.arguments):
            for row in range(len(cells)) if isinstance(value, Boxes) else ():
                alive.append(_tensor_map(value, int(cells[row, at])))
                table[row, at] = alive[-1].getPtr()
        launch, success = cu.cuLaunchKernelEx, driver.SUCCESS

        def bound(address: int) -> Work:
            def go(_alive: Any = alive) -> None:
                result = launch(config, function, address, 0)
                if result[0] != success:
                    driver.check(result)

            return go

        first, pitch = table.ctypes.data, 8 * cells.shape[1]
        return [bound(first + row * pitch) for row in range(len(cells))]

    def _config(self, stream: int) -> Any:
        kernel, config, names = self.kernel, cu.CUlaunchConfig(), cu.CUlaunchAttributeID
        config.gridDimX, config.gridDimY, config.gridDimZ = *self.grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes, config.hStream = kernel.shared_bytes, cu.CUstream(stream)
        extras = []
        if kernel.pdl:
            overlap = cu.CUlaunchAttribute()
            overlap.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            extras.append(overlap)
        if kernel.cluster > 1:
            cluster = cu.CUlaunchAttribute()
            cluster.id, size = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster.value.clusterDim
            size.x, size.y, size.z = kernel.cluster, 1, 1
            extras.append(cluster)
        if extras:
            config.attrs, config.numAttrs = extras, len(extras)
        return config


def _bits(scalar: np.generic) -> int:
    return int(scalar.view(f"i{scalar.itemsize}"))


def _tensor_map(boxes: Boxes, address: int) -> Any:
    (rows, cols), size = boxes.matrix.shape, boxes.matrix.dtype.itemsize
    kind = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"
    encoded = cu.cuTensorMapEncodeTiled(
        getattr(cu.CUtensorMapDataType, kind),
        2,
        address,
        [cu.cuuint64_t(cols), cu.cuuint64_t(rows)],
        [cu.cuuint64_t(boxes.pitch)],
        [cu.cuuint32_t(boxes.WIDTH // size), cu.cuuint32_t(boxes.rows)],
        [cu.cuuint32_t(1)] * 2,
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return driver.check(encoded)


def in_turn(steps: Sequence[Work]) -> Work:
    def each() -> None:
        for step in steps:
            step()

    return steps[0] if len(steps) == 1 else each


def bind_copies(plan: Callable[[int], Sequence[Launch]], count: int, stream: int) -> list[Work]:
    """The launches of `plan(copy)` for each copy of the buffers, bound.

    Planning costs far more than launching. So where the first two plans and the last show that
    only addresses change, and in even steps, the plans between them are not made.
    """
    if count > 3 and (samples := [plan(copy) for copy in (0, 1, count - 1)])[0]:
        outlines = [[_outline(launch) for launch in launches] for launches in samples]
        if outlines[0] == outlines[1] == outlines[2]:
            spread = [_spread(same, count) for same in zip(*samples, strict=True)]
            if all(cells is not None for cells in spread):
                pairs = zip(samples[0], spread, strict=True)
                bound = [launch.bind_cells(np.asarray(cells), stream) for launch, cells in pairs]
                return [in_turn(steps) for steps in zip(*bound, strict=True)]
    return [in_turn([launch.bind(stream) for launch in plan(copy)]) for copy in range(count)]


def _outline(launch: Launch) -> tuple[Any, ...]:
    boxes = [(b.matrix.shape, b.pitch, b.rows) for b in launch.arguments if isinstance(b, Boxes)]
    return launch.kernel, launch.grid, boxes


def _spread(same: Sequence[Launch], count: int) -> np.ndarray | None:
    first, second, last = np.array([launch.cells() for launch in same], np.int64)
    cells = first + np.outer(np.arange(count), second - first)
    return cells if (cells[-1] == last).all() else None
