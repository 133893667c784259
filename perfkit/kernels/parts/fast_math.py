"""Exponentials by the hardware's approximate exp2, which is far cheaper than the precise exp."""

import math

from perfkit.lang import device_function, f32, ptx

LOG2_E = math.log2(math.e)


@device_function
def fast_exp(x: float) -> float:
    return ptx.exp2(x * f32(LOG2_E))


@device_function
def fast_sigmoid(x: float) -> float:
    return ptx.reciprocal(f32(1) + ptx.exp2(x * f32(-LOG2_E)))
