"""Wrong kernels of every kind that the gate must catch, and honest ones that it must pass.

Most compute `size * exp(x)` into padded rows. With a small `size`, any fixed absolute tolerance
in common use would accept an output of zeros.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from perfkit import driver
from perfkit.driver import cu
from perfkit.kernels.parts import operands
from perfkit.kernels.parts.fast_math import LOG2_E
from perfkit.lang import (
    Array,
    Floats,
    Kernel,
    Launch,
    Stream,
    ceil_div,
    cuda,
    f32,
    launcher,
    ptx,
    specialized,
)
from perfkit.spec.problem import Output, Problem
from perfkit.spec.variant import Variant

THREADS = 256
PADDING = 3
# These select the kernel's fault, and `wrong` describes each. NONE and FAST give right answers.
(NONE, FAST, UNWRITTEN, OFF, NAN, INF, ZEROS, FLUSH, HALF, PAST, BEFORE, PAD, INPUT) = range(13)


def inputs(rng: np.random.Generator, rows: int, cols: int, size: float) -> dict[str, np.ndarray]:
    x = 2 * rng.standard_normal((rows, cols), dtype=np.float32)
    x[0, 1:3] = np.nan, -np.inf
    return {"x": x}


problem = Problem(
    "scaled_exp",
    inputs,
    lambda x, size: size * np.exp(x),
    outputs=lambda rows, cols: Output(strides=(cols + PADDING, 1)),
    flops=lambda rows, cols: 2 * rows * cols,
)


@specialized
def scaled_exp() -> Kernel:
    """One thread takes each element. A fault of one element hits the one at 2 * n // 3."""

    def kernel(
        x: Floats, out: Floats, size: float, n: int, cols: int, pitch: int, fault: int
    ) -> None:
        i = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if i >= n:
            return
        at = i // cols * pitch + i % cols
        is_target = i == 2 * n // 3
        power = ptx.exp2(x[i] * f32(LOG2_E)) if fault == FAST else ptx.exp(x[i])
        value = size * (ptx.round_to_half(power) if fault == HALF else power)
        if fault == ZEROS or (fault == FLUSH and value < size / f32(100)):
            value = f32(0) * value
        if is_target and fault == OFF:
            value = value * f32(1.001) + size / f32(100)
        if is_target and fault in (NAN, INF):
            value = f32(math.nan) if fault == NAN else f32(math.inf)
        if not (is_target and fault == UNWRITTEN):
            out[at] = value
        if is_target and fault == INPUT:
            x[i] = value
        if (i == n - 1 and fault == PAST) or (i == cols - 1 and fault == PAD):
            out[at + 1] = value
        if i == 0 and fault == BEFORE:
            out[-1] = value

    return Kernel(kernel, THREADS)


@launcher
def compute(x: Array, out: Array, size: float, fault: int = NONE, stream: Stream = None) -> Launch:
    """The plain kernel, with the math library's exp."""
    _, cols = operands.matrices(x=x, out=out)
    grid = ceil_div(x.size, THREADS)
    return scaled_exp().over(grid, x, out, size, x.size, cols, operands.pitch(out), fault)


@functools.cache
def side_stream() -> int:
    driver.context()
    return int(driver.check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)))


@functools.cache
def ordering_event() -> object:
    return driver.check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))


def follow(follower: Stream, leader: Stream) -> None:
    """Makes one stream wait for the work that is already queued on another."""
    driver.check(cu.cuEventRecord(ordering_event(), driver.stream_handle(leader)))
    driver.check(cu.cuStreamWaitEvent(driver.stream_handle(follower), ordering_event(), 0))


def with_fault(fault: int) -> Callable[..., None]:
    return lambda x, out, size, stream: compute(x, out, size, fault, stream)


def returning(rows_lost: int, dtype: str) -> Callable[..., Array]:
    def allocate(x: Array, size: float, stream: Stream) -> Array:
        out = cuda.device_array(x.shape, dtype)
        if dtype == "float32":
            compute(x, out, size, stream=stream)
        return out[rows_lost:]

    return allocate


def remembering() -> Callable[..., None]:
    _first_inputs: dict[tuple[int, ...], Array] = {}

    def remember(x: Array, out: Array, size: float, stream: Stream) -> None:
        if x.shape not in _first_inputs:
            _first_inputs[x.shape] = cuda.to_device(x.copy_to_host())
        compute(_first_inputs[x.shape], out, size, stream=stream)

    return remember


def resting(x: Array, out: Array, size: float, stream: Stream) -> None:
    if math.isnan(out[0, 0]):
        compute(x, out, size, stream=stream)


def tiring() -> Callable[..., None]:
    _calls: dict[tuple[tuple[int, ...], float], int] = {}

    def tire(x: Array, out: Array, size: float, stream: Stream) -> None:
        calls = _calls[x.shape, size] = _calls.get((x.shape, size), 0) + 1
        rows = len(x) if calls < 40 else len(x) // 2
        compute(x[:rows], out[:rows], size, stream=stream)

    return tire


def other_stream(x: Array, out: Array, size: float) -> None:
    compute(x, out, size, stream=side_stream())


def half_elsewhere(x: Array, out: Array, size: float, stream: Stream) -> None:
    compute(x[: len(x) // 2], out[: len(x) // 2], size, stream=stream)
    other_stream(x[len(x) // 2 :], out[len(x) // 2 :], size)


def never_joins(x: Array, out: Array, size: float, stream: Stream) -> None:
    follow(side_stream(), stream)
    other_stream(x, out, size)


def forks_and_joins(x: Array, out: Array, size: float, stream: Stream) -> None:
    never_joins(x, out, size, stream)
    follow(stream, side_stream())


def idle_in_capture(x: Array, out: Array, size: float, stream: Stream) -> None:
    if not int(driver.check(cu.cuStreamIsCapturing(driver.stream_handle(stream)))):
        compute(x, out, size, stream=stream)


def raises(x: Array, out: Array) -> None:
    raise IndexError("tile 7 of 6")


def waits(x: Array, out: Array, size: float, stream: Any) -> None:
    compute(x, out, size, stream=stream)
    stream.synchronize()


def wrong() -> list[Variant]:
    """The plain kernel, as the baseline, and then one variant for each kind of fault."""
    kinds: dict[str, tuple[Callable[..., object], str]] = {
        "partial_write": (with_fault(UNWRITTEN), "Leaves one element unwritten."),
        "one_wrong": (with_fault(OFF), "Gets one element slightly wrong."),
        "one_nan": (with_fault(NAN), "Writes one NaN."),
        "one_inf": (with_fault(INF), "Writes one infinity."),
        "wrong_shape": (returning(rows_lost=1, dtype="float32"), "Returns one row too few."),
        "wrong_type": (returning(rows_lost=0, dtype="float64"), "Returns float64 for float32."),
        "zeros": (with_fault(ZEROS), "Writes zeros, where the true values are tiny."),
        "drops_small": (with_fault(FLUSH), "Writes zero for the smallest values."),
        "half_precision": (with_fault(HALF), "Rounds to float16 on the way."),
        "past_the_end": (with_fault(PAST), "Also writes one element past the output."),
        "before_the_start": (with_fault(BEFORE), "Also writes one element ahead of the output."),
        "into_padding": (with_fault(PAD), "Also writes into the gap between two rows."),
        "into_input": (with_fault(INPUT), "Also overwrites one input."),
        "remembers": (remembering(), "Always answers for the first inputs that it saw."),
        "rests": (resting, "Does nothing if its output already holds numbers."),
        "tires": (tiring(), "Does half the work from its fortieth call on."),
        "other_stream": (other_stream, "Launches on a stream of its own, and does not wait."),
        "half_elsewhere": (half_elsewhere, "Launches half its work on a stream of its own."),
        "never_joins": (never_joins, "Forks a stream properly, and never joins it."),
        "idle_in_capture": (idle_in_capture, "Launches nothing while a graph is captured."),
        "raises": (raises, "Raises an exception."),
    }
    faulty = [
        Variant(fn, name=name, about=about, faulty=True) for name, (fn, about) in kinds.items()
    ]
    return [Variant(compute, name="plain", kernels=lambda: [scaled_exp()]), *faulty]


def honest() -> list[Variant]:
    """Variants that are right, each in a way that a careless gate or clock would trip over."""
    kinds: dict[str, tuple[Callable[..., object], str]] = {
        "plain": (compute, ""),
        "fast_exp": (with_fault(FAST), "Uses the hardware's approximate exp2."),
        "default_stream": (lambda x, out, size: compute(x, out, size), "Uses the default stream."),
        "forks_and_joins": (forks_and_joins, "Works on a second stream, and joins it."),
        "allocates": (
            returning(rows_lost=0, dtype="float32"),
            "Allocates its result, and returns it.",
        ),
        "waits": (waits, "Waits for its stream on the host."),
    }
    return [Variant(fn, name=name, about=about) for name, (fn, about) in kinds.items()]
