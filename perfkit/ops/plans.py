"""Caches launch plans, so that a call with known shapes only fills in addresses and launches."""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from perfkit.arrays import numpy_dtype
from perfkit.driver import SIMULATED, View, Work
from perfkit.errors import UsageError
from perfkit.lang import Launcher

MAX_PLANS = 4096
# While a launch is planned, tensor i has the address (i + 1) << TENSOR_SHIFT, plus its alignment.
TENSOR_SHIFT = 48


class Step(NamedTuple):
    """A bound launch, which reads its `arguments` anew each time.

    `pointers` has, for each of those that is an address, its position, its tensor, and its offset.
    """

    work: Work
    arguments: Any
    pointers: list[tuple[int, int, int]]


def launch(launcher: Launcher[...], tensors: Sequence[torch.Tensor], *scalars: float) -> None:
    """Launches on the current stream of the tensors' card."""
    if SIMULATED:
        launcher(*tensors, *scalars, stream=0)
        return
    card = tensors[-1].get_device()
    if card >= 0 and card != torch.cuda.current_device():
        with torch.cuda.device(card):
            launch(launcher, tensors, *scalars)
        return
    addresses = [each.data_ptr() for each in tensors]
    layouts = tuple(
        (each.shape, each.stride(), each.dtype, each.device, address % 16)
        for each, address in zip(tensors, addresses, strict=True)
    )
    # `torch.cuda.current_stream` would take longer than all the rest.
    stream = torch._C._cuda_getCurrentRawStream(card) if card >= 0 else 0  # noqa: SLF001
    for work, arguments, pointers in _plans.get(launcher, layouts, scalars, stream):
        for position, tensor, offset in pointers:
            arguments[position] = addresses[tensor] + offset
        work()


def _plan(
    launcher: Launcher[...],
    layouts: tuple[tuple[Any, ...], ...],
    scalars: tuple[float, ...],
    stream: int,
) -> list[Step]:
    names = list(launcher.__signature__.parameters)
    devices = {name: layout[3] for name, layout in zip(names, layouts, strict=False)}
    if len(set(devices.values())) > 1 or layouts[0][3].type != "cuda":
        places = ", ".join(f"{name} on {device}" for name, device in devices.items())
        raise UsageError(f"perfkit.ops needs all tensors on one GPU, and got {places}.")
    views = [_view(at, *layout) for at, layout in enumerate(layouts)]
    torch.cuda.set_device(layouts[0][3])  # A new thread has no CUDA context until this.
    steps = []
    for planned in launcher.launches(**dict(zip(names, [*views, *scalars], strict=False))):
        cells = np.array([planned.cells()], np.int64)
        pointers = []
        for position, argument in enumerate(planned.arguments):
            if isinstance(argument, View):
                tensor = (argument.address >> TENSOR_SHIFT) - 1
                pointers.append((position, tensor, argument.address - views[tensor].address))
        steps.append(Step(planned.bind_cells(cells, stream)[0], memoryview(cells[0]), pointers))
    return steps


def _view(
    at: int, shape: Sequence[int], steps: Sequence[int], kind: Any, device: Any, alignment: int
) -> View:
    dtype = numpy_dtype(kind)
    strides = tuple(step * dtype.itemsize for step in steps)
    return View(((at + 1) << TENSOR_SHIFT) + alignment, tuple(shape), strides, dtype)


class _Plans(threading.local):
    """Each thread has its own plans, because a call writes into them."""

    def __init__(self) -> None:
        self.get = functools.lru_cache(MAX_PLANS)(_plan)


_plans = _Plans()
