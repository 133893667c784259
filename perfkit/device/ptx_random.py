"""Primitives for Monte Carlo kernels: a counter-based generator, angles, and a warp's votes."""

from typing import Any

import numpy as np

from perfkit.device import simulator
from perfkit.device.inline import device_function, instruction
from perfkit.device.ptx import f32, i32

MULTIPLIERS, KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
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
def philox(counter: Any, key: Any) -> int:
    """The first word of Philox4x32-10 (Salmon et al., 2011), from four words and two."""
    state = philox_round(counter[0], counter[1], counter[2], counter[3], key[0], key[1])
    for _ in range(ROUNDS - 1):
        state = philox_round(state[0], state[1], state[2], state[3], state[4], state[5])
    return state[0]


@instruction(
    "{.reg .f32 a; mov.f32 a, $2; cos.approx.f32 $0, a; sin.approx.f32 $1, a;}",
    "ff",
    "f",
    pure=True,
)
def direction(angle: float) -> tuple[float, float]:
    """The cosine and sine of an angle from -π to π, within 2^-20."""
    return np.cos(f32(angle)), np.sin(f32(angle))


@instruction(
    "{.reg .pred p; .reg .b32 v, m; setp.ne.b32 p, $2, 0; vote.sync.ballot.b32 v, p, -1;"
    " mov.u32 m, %lanemask_lt; and.b32 m, m, v; popc.b32 $0, m; popc.b32 $1, v;}",
    "rr",
    "r",
)
def line_up(wants: bool) -> tuple[int, int]:
    """How many of the warp's lower lanes want something, and how many in all. All 32 must call."""
    lane, votes = simulator.exchange(bool(wants))
    return i32(sum(votes[:lane])), i32(sum(votes))
