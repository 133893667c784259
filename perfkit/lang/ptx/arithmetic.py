"""Arithmetic on float32. An emulation may be more exact than its instruction."""

import math

import numpy as np

from perfkit.driver import SIMULATED
from perfkit.lang.primitives import instruction
from perfkit.lang.types import DeviceFunction, f32, i32

# This is the precise exp. The simulator uses NumPy's, because Python's raises on overflow.
exp: DeviceFunction = np.exp if SIMULATED else math.exp


@instruction("ex2.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
def exp2(x: float) -> float:
    """2 to the power x, within 2 units in the last place. Subnormal results become zero."""
    return np.exp2(f32(x))


@instruction("lg2.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
def log2(x: float) -> float:
    return np.log2(f32(x))


@instruction("rcp.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
def reciprocal(x: float) -> float:
    return f32(1) / f32(x)


@instruction("sqrt.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
def sqrt(x: float) -> float:
    return np.sqrt(f32(x))


@instruction("rsqrt.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
def rsqrt(x: float) -> float:
    return f32(1) / np.sqrt(f32(x))


@instruction("fma.rn.f32 $0, $1, $2, $3;", "f", "fff", pure=True)
def fma(a: float, b: float, c: float) -> float:
    return f32(float(a) * float(b) + float(c))


# This computes the same as max.NaN, which came with sm_80.
MAX_NAN_FALLBACK = (
    "{{.reg .pred p; .reg .f32 m; setp.nan.f32 p, {a}, {b}; max.f32 m, {a}, {b};"
    " selp.f32 {out}, 0f7FFFFFFF, m, p;}}"
)


@instruction(
    "max.NaN.f32 $0, $1, $2;",
    "f",
    "ff",
    pure=True,
    fallback=(80, MAX_NAN_FALLBACK.format(out="$0", a="$1", b="$2")),
)
def maximum(a: float, b: float) -> float:
    """The larger value, or NaN if either is."""
    return np.maximum(f32(a), f32(b))


@instruction("{.reg .pred p; setp.ne.b32 p, $3, 0; selp.f32 $0, $1, $2, p;}", "f", "ffr", pure=True)
def selp(a: float, b: float, chosen: bool) -> float:
    """`a if chosen else b`. On a local array, LLVM can turn Python's form into a dynamic index."""
    return a if chosen else b


@instruction(
    "{.reg .f32 a; mov.f32 a, $2; cos.approx.f32 $0, a; sin.approx.f32 $1, a;}",
    "ff",
    "f",
    pure=True,
)
def cos_sin(angle: float) -> tuple[float, float]:
    """The cosine and sine of an angle from -π to π, within 2^-20."""
    return np.cos(f32(angle)), np.sin(f32(angle))


@instruction("{.reg .b16 h; cvt.rn.f16.f32 h, $1; cvt.f32.f16 $0, h;}", "f", "f", pure=True)
def round_to_half(x: float) -> float:
    return f32(np.float16(x))


@instruction("cvt.rni.s32.f32 $0, $1;", "r", "f", pure=True)
def cvt_rni_s32(x: float) -> int:
    """Rounds to the nearest integer, and ties to the even one. NaN gives 0."""
    return i32(np.rint(np.clip(np.nan_to_num(x), -(2**31), 2**31 - 128)))


@instruction(
    "{.reg .b32 a, b; mov.b32 a, $1; mov.b32 b, $2; lop3.b32 a, a, b, $3, 0xf8; mov.b32 $0, a;}",
    "f",
    "ffr",
    pure=True,
)
def depend_on(value: float, loaded: float, zero: int) -> float:
    """Returns `value` unchanged, but makes it depend on `loaded`.

    ptxas may sink a load to its first use, and the thread then waits for DRAM twice. `zero` must
    be 0 at run time, but not a compile-time constant.
    """
    return value
