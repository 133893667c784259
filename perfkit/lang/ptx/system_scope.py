"""Accesses that are ordered at the scope of the whole system, so that another card can see them."""

import time

import numpy as np

from perfkit.lang.primitives import instruction
from perfkit.lang.types import Pointer, f32, i32


@instruction("st.release.sys.global.b32 [$0], $1;", "", "pr")
def st_release_sys(words: Pointer, index: int, value: int) -> None:
    """A thread that acquires this also sees what this block wrote before its last barrier."""
    words[index] = value


@instruction("ld.acquire.sys.global.b32 $0, [$1];", "r", "p")
def ld_acquire_sys(words: Pointer, index: int) -> int:
    time.sleep(0)  # This lets the simulator's other threads run.
    return words[index]


@instruction("ld.relaxed.sys.global.f32 $0, [$1];", "f", "p")
def ld_relaxed_sys_f32(x: Pointer, index: int) -> float:
    """x[index], and never an older copy from a cache."""
    return x[index]


@instruction("{.reg .b64 v; mov.b64 v, {$1, $2}; st.relaxed.sys.global.b64 [$0], v;}", "", "pfr")
def st_relaxed_sys_pair(words: Pointer, index: int, value: float, flag: int) -> None:
    """Two aligned words in one store, which is seen whole or not at all."""
    pair = np.array([f32(value).view(i32), flag], i32)
    words.run(index, 2).view(np.int64)[0] = pair.view(np.int64)[0]


@instruction("{.reg .b64 v; ld.relaxed.sys.global.b64 v, [$2]; mov.b64 {$0, $1}, v;}", "fr", "p")
def ld_relaxed_sys_pair(words: Pointer, index: int) -> tuple[float, int]:
    value, flag = np.array([words.run(index, 2).view(np.int64)[0]]).view(i32)
    return value.view(f32), flag
