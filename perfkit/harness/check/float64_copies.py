"""Copies of a reference's inputs in float64, which reuse each other's host memory.

Each run of a reference gets copies of its own. For a large array, faulting in new pages takes much
longer than the copying, above all in a virtual machine.
"""

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from perfkit import arrays
from perfkit.arrays import Array

# glibc reuses smaller allocations by itself.
MIN_REUSED_BYTES = 32 << 20
_unused: ContextVar[list[np.ndarray]] = ContextVar("unused")


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """Inside, a copy that nothing refers to any more leaves its memory to the next of its size."""
    token = _unused.set([])
    try:
        yield
    finally:
        _unused.reset(token)


def float64_copy(array: Array) -> Array:
    """A copy in float64, with its elements in the same order in memory."""
    if arrays.is_tensor(array):
        return array.detach().to(arrays.torch_dtype(np.float64), copy=True)
    if not array.flags.c_contiguous:
        return array.astype(np.float64)
    source = array.reshape(-1)
    target = _empty(array.size)
    arrays.map_slices(lambda part: np.copyto(target[part], source[part], "unsafe"), source)
    return target.reshape(array.shape)


def _empty(size: int) -> np.ndarray:
    unused = _unused.get(None)
    if unused is None or 8 * size < MIN_REUSED_BYTES:
        return np.empty(size)
    sizes = [block.size for block in unused]
    if size in sizes:
        block = unused.pop(sizes.index(size))
    else:
        unused.clear()  # They were an earlier shape's.
        block = np.empty(size)
    # Views of an array made from a buffer keep that array alive, so this waits for the last view.
    handed_out = np.frombuffer(block.data)
    weakref.finalize(handed_out, unused.append, block)
    return handed_out
