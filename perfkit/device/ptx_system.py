"""Accesses that are ordered at the scope of the whole system, so that another card can see them."""

import time
from typing import Any

import numpy as np

from perfkit.device.inline import instruction
from perfkit.device.ptx import f32, i32


@instruction("st.release.sys.global.b32 [$0], $1;", "", "pr")
def release(words: Any, index: int, value: int) -> None:
    """Whoever acquires this also sees all that this thread, and its block up to a barrier, did."""
    words[index] = value


@instruction("ld.acquire.sys.global.b32 $0, [$1];", "r", "p")
def acquire(words: Any, index: int) -> int:
    time.sleep(0)  # Lets the simulator's other threads run.
    return words[index]


@instruction("ld.relaxed.sys.global.f32 $0, [$1];", "f", "p")
def load(x: Any, index: int) -> float:
    """x[index], and never an older copy from a cache."""
    return x[index]


@instruction("{.reg .b64 v; mov.b64 v, {$1, $2}; st.relaxed.sys.global.b64 [$0], v;}", "", "pfr")
def send(words: Any, index: int, value: float, flag: int) -> None:
    """Two aligned words in one store, which is seen whole or not at all."""
    words.run(index, 2).view(np.int64)[0] = np.array([f32(value).view(i32), flag], i32).view("i8")[
        0
    ]


@instruction("{.reg .b64 v; ld.relaxed.sys.global.b64 v, [$2]; mov.b64 {$0, $1}, v;}", "fr", "p")
def receive(words: Any, index: int) -> tuple[float, int]:
    value, flag = np.array([words.run(index, 2).view(np.int64)[0]]).view(i32)
    return value.view(f32), flag
