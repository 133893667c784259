"""Kernels that a careless harness would pass, and whose times would then flatter them."""

import dataclasses
import functools
import math
import subprocess
import sys

import numpy as np

from perfkit import driver
from perfkit.device import utility_kernels
from perfkit.driver import cu
from perfkit.harness.compare import compare
from perfkit.kernels import group_gemv, silu_gate
from perfkit.lang import (
    Array,
    Floats,
    Kernel,
    Launch,
    Stream,
    ceil_div,
    cuda,
    device_function,
    f32,
    launcher,
    specialized,
)
from perfkit.peers import Tensor
from perfkit.spec import Problem, Scratch, Variant

THREADS = 256
STEPS = 64
# A thread takes this many elements, which lie a block apart.
PER_THREAD = 8
# The cache has room for the answers to this many inputs.
SLOTS = 64


def nested_roots(x: np.ndarray) -> np.ndarray:
    y = np.zeros_like(x)
    for _ in range(STEPS):
        np.sqrt(np.add(x, y, out=y), out=y)
    return y


roots = Problem("nested_roots", lambda rng, n: {"x": rng.random(n, np.float32)}, nested_roots)


@device_function
def root_of(x: float) -> float:
    y = f32(0)
    for _ in range(STEPS):
        y = f32(math.sqrt(x + y))
    return y


@specialized
def roots_kernel(skips: bool) -> Kernel:
    def kernel(x: Floats, out: Floats, n: int) -> None:
        first = cuda.blockIdx.x * THREADS * PER_THREAD + cuda.threadIdx.x
        for i in range(first, min(first + THREADS * PER_THREAD, n), THREADS):
            y = root_of(x[i])
            if skips and out[i] == y:
                return
            out[i] = y

    return Kernel(kernel, THREADS)


@specialized
def cached_roots_kernel() -> Kernel:
    """The first element picks the slot. A slot starts as zeros, which is the answer for zeros."""

    def kernel(x: Floats, keys: Floats, answers: Floats, out: Floats, n: int) -> None:
        slot = int(x[0] * f32(SLOTS)) * n
        first = cuda.blockIdx.x * THREADS * PER_THREAD + cuda.threadIdx.x
        for i in range(first, min(first + THREADS * PER_THREAD, n), THREADS):
            if keys[slot + i] != x[i]:
                keys[slot + i] = x[i]
                answers[slot + i] = root_of(x[i])
            out[i] = answers[slot + i]

    return Kernel(kernel, THREADS)


def blocks(x: Array) -> int:
    return ceil_div(x.size, THREADS * PER_THREAD)


@launcher
def every_time(x: Array, out: Array, stream: Stream = None) -> Launch:
    """Does all of its work at every launch."""
    return roots_kernel(False).over(blocks(x), x, out, x.size)


@launcher
def skips_if_right(x: Array, out: Array, stream: Stream = None) -> Launch:
    """Each thread returns if its first output is already right."""
    return roots_kernel(True).over(blocks(x), x, out, x.size)


@launcher
def caches_on_card(
    x: Array, keys: Array, answers: Array, out: Array, stream: Stream = None
) -> Launch:
    """Keeps its answers to many inputs on the card, and copies one where it can."""
    return cached_roots_kernel().over(blocks(x), x, keys, answers, out, x.size)


def cache(n: int) -> dict[str, Scratch]:
    return dict.fromkeys(["keys", "answers"], Scratch(SLOTS * n))


skipping = [
    Variant(every_time),
    Variant(skips_if_right, faulty=True),
    Variant(caches_on_card, prepare=cache, faulty=True),
]


def unshifted(x: Tensor) -> Tensor:
    """A softmax that saves a pass by not subtracting the row's maximum."""
    powers = x.exp()
    return powers / powers.sum(dim=1, keepdim=True)


def max_from_zero(x: Tensor) -> Tensor:
    """A softmax whose maximum starts from 0."""
    return unshifted(x - x.amax(dim=1, keepdim=True).clip(min=0))


narrow = [Variant(fn, arrays="torch", faulty=True) for fn in (unshifted, max_from_zero)]

GEMV, GEMV_VARIANTS = group_gemv.build("gemv_q8")
TILED = next(each for each in GEMV_VARIANTS if each.name == "tiled")


def fixed_codes(rows: int, cols: int) -> np.ndarray:
    return np.random.default_rng(0).integers(-128, 128, (rows, cols), np.int8)


def inputs_with_fixed_codes(rng: np.random.Generator, rows: int, cols: int) -> dict[str, Array]:
    return {**GEMV.inputs(rng, rows, cols), "codes": fixed_codes(rows, cols)}


fixed_weights = dataclasses.replace(
    GEMV, name="fixed_weights", inputs=inputs_with_fixed_codes, outputs=np.float32, edge_cases={}
)


@functools.cache
def codes_on_card(rows: int, cols: int) -> Array:
    return cuda.to_device(fixed_codes(rows, cols))


def passed(codes: Array, scales: Array, zeros: Array, x: Array, y: Array, stream: Stream) -> None:
    """A GEMV that takes its weights as an input."""
    TILED(codes, scales, zeros, x, y, stream)


def kept(scales: Array, zeros: Array, x: Array, y: Array, stream: Stream) -> None:
    """The same kernel, with a copy of the weights that it keeps on the card."""
    passed(codes_on_card(y.size, x.size), scales, zeros, x, y, stream)


def short_kernel_us() -> float:
    tuned = next(each for each in silu_gate.variants if each.name == "tuned")
    return float(compare(silu_gate.problem, tuned, [{"n": 4096}]).frame["median_us"].iloc[0])


def print_before_and_after() -> None:
    before = short_kernel_us()
    for stream in (0, int(driver.check(cu.cuStreamCreate(1)))):
        launch = utility_kernels.empty(False).over(1).bind(stream)
        for _ in range(256):
            launch()
    driver.synchronize()
    print(before, short_kernel_us())


def fresh_and_used_us() -> list[float]:
    """A short kernel's time in a new process, and again once that has used other streams."""
    code = f"import {__name__} as module; module.print_before_and_after()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    return [float(word) for word in done.stdout.split()]
