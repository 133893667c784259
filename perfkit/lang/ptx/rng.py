"""The counter-based random number generator Philox4x32-10 (Salmon et al., 2011)."""

import numpy as np

from perfkit.lang.primitives import device_function, instruction
from perfkit.lang.types import i32

MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
ROUNDS = 10


@instruction(
    "{.reg .b64 p, q; .reg .b32 ph, qh, c1, c3, k0, k1, pl, ql;"
    " mov.b32 c1, $7; mov.b32 c3, $9; mov.b32 k0, $10; mov.b32 k1, $11;"
    f" mul.wide.u32 p, $6, {MULTIPLIERS[0]}; mul.wide.u32 q, $8, {MULTIPLIERS[1]};"
    " mov.b64 {pl, ph}, p; mov.b64 {ql, qh}, q;"
    " lop3.b32 $0, qh, c1, k0, 0x96; mov.b32 $1, ql; lop3.b32 $2, ph, c3, k1, 0x96; mov.b32 $3, pl;"
    f" add.u32 $4, k0, {KEY_STEPS[0]}; add.u32 $5, k1, {KEY_STEPS[1]};}}",
    "rrrrrr",
    "rrrrrr",
    pure=True,
)
def philox_round(c0: int, c1: int, c2: int, c3: int, k0: int, k1: int) -> tuple[int, ...]:
    c0, c1, c2, c3, k0, k1 = (int(word) & 0xFFFFFFFF for word in (c0, c1, c2, c3, k0, k1))
    p, q = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
    words = q >> 32 ^ c1 ^ k0, q, p >> 32 ^ c3 ^ k1, p, k0 + KEY_STEPS[0], k1 + KEY_STEPS[1]
    return tuple(np.array([word & 0xFFFFFFFF for word in words], np.uint32).view(i32))


@device_function
def philox(counter: tuple[int, ...], key: tuple[int, ...]) -> int:
    """The first random word for a counter of four words and a key of two."""
    state = philox_round(counter[0], counter[1], counter[2], counter[3], key[0], key[1])
    for _ in range(ROUNDS - 1):
        state = philox_round(state[0], state[1], state[2], state[3], state[4], state[5])
    return state[0]
