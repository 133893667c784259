"""Decorators for the functions that kernels call: helpers in Python, and lines of PTX."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

from perfkit.driver import SIMULATED
from perfkit.lang.numba_internals import HAS_CUDA, InlineAsm, cuda, intrinsic
from perfkit.lang.types import DeviceFunction

F = TypeVar("F", bound=DeviceFunction)


def device_function(fn: F) -> F:
    """Makes a helper for kernels. It is always inlined, because typing a real call needs a GPU."""
    helper = cuda.jit(device=True, inline="always")(fn) if HAS_CUDA else functools.partial(fn)
    vars(helper)["__fingerprint__"] = lambda: fn
    return cast(F, helper)


def instruction(
    text: str,
    gives: str = "",
    takes: str = "",
    *,
    updates: bool = False,
    pure: bool = False,
    hint_since: int = 0,
    fallback: tuple[int, str] | tuple[()] = (),
) -> Callable[[F], F]:
    """Makes a primitive of the PTX in `text`. The simulator runs the decorated body in its place.

    gives, takes: a letter for each output and input operand, which `text` calls $0, $1 and so on.
        `f` is a float32, `d` a float64, `r` an int32 and `l` an int64. Several outputs are a tuple.
        `p` takes two arguments, a pointer and an index, and passes that element's address.
        `s` does the same for a shared array, whose addresses have 32 bits.
    updates: the outputs are read as well as written. They are consecutive elements of a local
        array, which the first two arguments give as the array and an index. Nothing is returned.
    pure: the compiler may move or drop the instruction. Otherwise it keeps its order with every
        memory access.
    hint_since: the instruction is only a hint, and is left out on architectures older than this.
    fallback: an architecture, and the PTX that replaces `text` on those older than it. It must
        compute the same, since fingerprints leave it out.
    """
    asm = InlineAsm(text, gives, takes, updates, pure, hint_since)

    def decorate(emulation: F) -> F:
        compiles = HAS_CUDA and not SIMULATED
        primitive = intrinsic(asm, emulation, *fallback) if compiles else emulation
        vars(primitive)["__fingerprint__"] = lambda: tuple(asm)
        return cast(F, primitive)

    return decorate
