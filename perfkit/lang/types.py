"""The types that kernels, device functions and launchers are annotated with."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from perfkit.driver import TensorMap, View

# Kernels cast with these. They are untyped, because Numba's rules of promotion are not Python's.
f32: Any = np.float32
u8: Any = np.uint8
i32: Any = np.int32
u32: Any = np.uint32
i64: Any = np.int64

# A kernel's parameters are these pointers, a `TensorMap`, `int` (64 bits) or `float` (32 bits).
Floats = Annotated[Any, np.dtype(np.float32)]
Bytes = Annotated[Any, np.dtype(np.int8)]
Words = Annotated[Any, np.dtype(np.int32)]
Longs = Annotated[Any, np.dtype(np.int64)]

# These names say where a device function's array lies. Numba infers the element types.
Pointer: TypeAlias = Any  # It lies in global memory.
SharedArray: TypeAlias = Any
LocalArray: TypeAlias = Any  # It lies in registers, provided that every index is a constant.
DeviceFunction: TypeAlias = Callable[..., Any]

# A launcher's caller passes any library's array or stream. Its body gets each array as a `View`.
if TYPE_CHECKING:
    Array: TypeAlias = Any
else:
    Array = View
Stream: TypeAlias = object


class Parameter(NamedTuple):
    """How a kernel's parameter is passed. For a pointer, `dtype` is the type of the elements."""

    dtype: np.dtype
    kind: Literal["pointer", "scalar", "tensor_map"]

    @classmethod
    def of(cls, annotation: object) -> "Parameter":
        if annotation is int:
            return cls(np.dtype(np.int64), "scalar")
        if annotation is float:
            return cls(np.dtype(np.float32), "scalar")
        if annotation is TensorMap:
            return cls(np.dtype(np.int64), "tensor_map")
        return cls(get_args(annotation)[1], "pointer")
