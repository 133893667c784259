"""Shows whether a kernel that uses PDL waits for the launch before it."""

import numpy as np
from numba import cuda

from perfkit.device import gpu
from perfkit.driver.views import view_of
from perfkit.lang import Floats, Kernel, ptx


def late_writer(source: Floats, target: Floats, n: int, delay_ns: int) -> None:
    """Lets the next launch start at once, and only much later writes what that will read."""
    ptx.griddepcontrol_launch_dependents()
    start = ptx.globaltimer()
    while ptx.globaltimer() - start < delay_ns:
        pass
    for at in range(ptx.thread(), n, 256):
        target[at] = source[at]


def impatient(x: Floats, out: Floats) -> None:
    out[ptx.thread()] = x[ptx.thread()]


LATE_WRITER = Kernel(late_writer, 256, pdl=True)


def after_late_write(values, then):
    """Runs `then(array, stream)` in a graph, right behind a kernel that fills `array` late."""
    device = gpu.current()
    source, target = cuda.to_device(values), cuda.to_device(np.zeros_like(values))
    write = LATE_WRITER.over(1, view_of(source), view_of(target), values.nbytes // 4, 200_000)
    steps = [write.bind(device.stream), then(target, device.stream)]
    graph = device.clocks.capture(lambda: [step() for step in steps])
    graph()
    device.synchronize()
    graph.close()
