"""The language that kernels are written in: Python for Numba, with inline PTX.

    from perfkit.lang import Array, Floats, Kernel, Launch, ceil_div, launcher, ptx, specialized

    @specialized
    def add_one(threads: int) -> Kernel:
        def kernel(x: Floats, n: int) -> None:
            at = ptx.block() * threads + ptx.thread()
            if at < n:
                x[at] += 1

        return Kernel(kernel, threads)

    @launcher
    def plain(x: Array) -> Launch:
        return add_one(256).over(ceil_div(x.size, 256), x, x.size)

    plain(my_array)               # This packs the arguments, and launches.
    again = plain.bind(my_array)  # This packs them once, and each again() only launches.

The folder also holds the compiler, its cache, and the simulator. All of it imports without the CUDA
packages, so that launches can be planned and recordings replayed anywhere.
"""

from perfkit.lang.kernel import Kernel, Launch, ceil_div, specialized
from perfkit.lang.launchers import Launcher, launcher, partial_launcher
from perfkit.lang.numba_internals import cuda
from perfkit.lang.primitives import device_function, instruction
from perfkit.lang.types import *
