"""All that knows CUDA, and the CPU device. Only this folder uses numba-cuda's extension API."""

import numpy as np

# numba-cuda 0.30 looks this name up at its first compile, and NumPy 2.5 no longer has it.
if not hasattr(np, "row_stack"):
    np.row_stack = np.vstack  # type: ignore[attr-defined, unused-ignore]
