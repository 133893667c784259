"""Stand-ins for the headers that CUDA C++ files include, and that NVRTC lacks or cannot read."""

import math

import numpy as np

_INTEGERS = [f"{sign}int{size}_t" for sign in ("", "u") for size in (8, 16, 32, 64, "ptr")]
_CUB = """block/block_reduce block/block_scan block/block_load block/block_store
block/block_radix_sort warp/warp_reduce warp/warp_scan"""
_STD = "\nnamespace cuda { namespace std {} } namespace std { using namespace ::cuda::std; }\n"


def _macros(**values: object) -> str:
    lines = (f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in values.items())
    return "".join(lines)


def _limits(prefix: str, dtype: type[np.floating], suffix: str) -> str:
    facts = np.finfo(dtype)
    values = {"MAX": facts.max, "MIN": facts.tiny, "EPSILON": facts.eps}
    return _macros(**{f"{prefix}_{k}": f"{float(v)!r}{suffix}" for k, v in values.items()})


_TEXTS = {
    ("stdint.h", "cstdint"): "#include <cuda/std/cstdint>\n"
    + "".join(f"using cuda::std::{name};" for name in _INTEGERS),
    ("float.h", "cfloat"): _limits("FLT", np.float32, "f") + _limits("DBL", np.float64, ""),
    ("limits.h", "climits"): "#include <cuda/std/climits>",
    ("math.h", "cmath"): "#include <cuda/std/cmath>",
    ("stddef.h", "cstddef"): "#include <cuda/std/cstddef>",
    ("limits",): "#include <cuda/std/limits>",
    ("type_traits",): "#include <cuda/std/type_traits>",
    ("utility",): "#include <cuda/std/utility>",
    ("algorithm",): "#include <cuda/std/__algorithm/max.h>\n#include <cuda/std/__algorithm/min.h>",
    ("stdio.h", "cstdio", "stdlib.h", "cstdlib", "assert.h", "cassert", "string.h", "cstring"): "",
    ("cub/cub.cuh",): "".join(f"#include <cub/{name}.cuh>\n" for name in _CUB.split()),
    # Only host code uses these, and that is left out. Some bring in the 16-bit types.
    ("iostream", "fstream", "sstream", "iomanip", "string", "vector", "memory", "stdexcept"): "",
    ("chrono", "random", "time.h", "ctime", "sys/time.h", "unistd.h"): "",
    ("cublas_v2.h", "torch/extension.h", "torch/types.h", "ATen/cuda/CUDAContext.h"): (
        "#include <cuda_fp16.h>\n#include <cuda_bf16.h>"
    ),
}
HEADERS = {name: text + _STD for names, text in _TEXTS.items() for name in names}
# This comes before every source. Under nvcc, these names are there without any #include.
PRELUDE = "perfkit_prelude.h"
HEADERS[PRELUDE] = """#include <stdint.h>
typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned long ulong;
"""
HEADERS[PRELUDE] += _macros(
    INFINITY="__builtin_bit_cast(float, 0x7F800000)",
    NAN="__builtin_bit_cast(float, 0x7FC00000)",
    M_PI=math.pi,
    M_SQRT1_2=math.sqrt(0.5),
    M_SQRT2=math.sqrt(2),
    M_2_SQRTPI=2 / math.sqrt(math.pi),
    M_LOG2E=math.log2(math.e),
)
