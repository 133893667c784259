"""The one kernel with which `perfkit doctor` tries the compiler and the card."""

import numpy as np

from perfkit import driver
from perfkit.driver import View
from perfkit.errors import DeviceError
from perfkit.lang import Kernel, Words, ptx
from perfkit.lang.cache import compile_afresh

THREADS = 32


def squares(out: Words) -> None:
    out[ptx.thread()] = ptx.thread() * ptx.thread()


def compile_and_run() -> str:
    """Says what was done. The cache is left out, since it would hide a broken compiler."""
    arch = driver.arch()
    kernel = Kernel(squares, THREADS)
    kernel.artifacts[arch] = compile_afresh(kernel, arch)
    if driver.why_no_gpu():
        return f"compiled for sm_{arch}, and not run"
    expected = np.arange(THREADS, dtype=np.int32) ** 2
    memory = driver.allocate(expected.nbytes)
    driver.write(memory.address, np.zeros_like(expected))
    kernel.over(1, View(memory.address, expected.shape, expected.strides, expected.dtype)).bind()()
    if driver.read_when_idle(memory.address, memory.nbytes).tobytes() != expected.tobytes():
        raise DeviceError("a kernel ran, but gave a wrong result")
    return f"compiled for sm_{arch}, and ran rightly"
