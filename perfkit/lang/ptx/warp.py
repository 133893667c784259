"""Shuffles, votes and reductions within a warp. All 32 lanes must reach each of these together."""

import numpy as np

from perfkit.lang import simulator
from perfkit.lang.primitives import instruction
from perfkit.lang.ptx.arithmetic import MAX_NAN_FALLBACK
from perfkit.lang.types import f32, i32


@instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "f", "fr")
def shfl_bfly_f32(value: float, mask: int) -> float:
    """The value of the lane whose number differs from ours in the bits of `mask`."""
    lane, values = simulator.exchange(f32(value))
    return values[lane ^ mask]


@instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "r", "rr")
def shfl_bfly_b32(word: int, mask: int) -> int:
    lane, words = simulator.exchange(word)
    return words[lane ^ mask]


@instruction("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "f", "fr")
def shfl_idx_f32(value: float, source: int) -> float:
    """The value of the lane `source`."""
    return simulator.exchange(f32(value))[1][source]


@instruction("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "r", "r")
def shfl_lane_0(word: int) -> int:
    """Lane 0's word. ptxas then knows that all lanes agree, and uses a uniform register."""
    return simulator.exchange(word)[1][0]


@instruction("shfl.sync.idx.b32 $0, $1, $2, 0x1c1f, -1;", "r", "rr")
def shfl_in_quad(word: int, source: int) -> int:
    """The word of lane `source` among the four neighbouring lanes that ours belongs to."""
    lane, words = simulator.exchange(word)
    return words[lane & ~3 | source]


@instruction("shfl.sync.up.b32 $0, $1, $2, 0, -1;", "r", "rr")
def shfl_up(word: int, by: int) -> int:
    """The word of the lane `by` below ours, or our own where there is none."""
    lane, words = simulator.exchange(word)
    return words[lane - by if lane >= by else lane]


_MAX_BY_SHUFFLES = " ".join(
    f"shfl.sync.bfly.b32 w, v, {mask}, 31, -1; {MAX_NAN_FALLBACK.format(out='v', a='v', b='w')}"
    for mask in (1, 2, 4, 8, 16)
)


# Positive floats order like signed integers, and negative ones in reverse. Flipping the low 31 bits
# of the negative ones, which undoes itself, lets one integer instruction do five shuffles' work.
@instruction(
    "{.reg .b32 v, s; .reg .f32 q; max.NaN.f32 q, $1, $1; mov.b32 v, q;"
    " shr.s32 s, v, 31; lop3.b32 v, v, s, 0x7fffffff, 0x78; redux.sync.max.s32 v, v, -1;"
    " shr.s32 s, v, 31; lop3.b32 v, v, s, 0x7fffffff, 0x78; mov.b32 $0, v;}",
    "f",
    "f",
    fallback=(80, f"{{.reg .f32 v, w; mov.f32 v, $1; {_MAX_BY_SHUFFLES} mov.f32 $0, v;}}"),
)
def redux_max_f32(value: float) -> float:
    """The largest value of the warp, or NaN if any is."""
    return np.max(simulator.exchange(f32(value))[1])


@instruction(
    "{.reg .b32 v; mov.b32 v, $1; and.b32 v, v, 0x7f800000; redux.sync.max.u32 v, v, -1;"
    " mov.b32 $0, v;}",
    "f",
    "f",
)
def redux_max_exponent(x: float) -> float:
    """The warp's largest magnitude, rounded down to a power of two. NaN counts as infinite."""
    sizes = np.array(simulator.exchange(f32(x))[1], f32).view(np.uint32) & 0x7F800000
    return sizes.max().view(f32)


@instruction(
    "{.reg .b32 same, m; match.any.sync.b32 same, $1, -1; mov.u32 m, %lanemask_lt;"
    " and.b32 m, m, same; popc.b32 $0, m;}",
    "r",
    "r",
)
def match_any_rank(word: int) -> int:
    """How many of the warp's lower lanes hold the same word."""
    lane, words = simulator.exchange(word)
    return i32(words[:lane].count(word))


@instruction(
    "{.reg .pred p; .reg .b32 v, m; setp.ne.b32 p, $2, 0; vote.sync.ballot.b32 v, p, -1;"
    " mov.u32 m, %lanemask_lt; and.b32 m, m, v; popc.b32 $0, m; popc.b32 $1, v;}",
    "rr",
    "r",
)
def ballot_rank(wants: bool) -> tuple[int, int]:
    """Counts the lanes in which `wants` is true: those below this one, and all of them."""
    lane, votes = simulator.exchange(bool(wants))
    return i32(sum(votes[:lane])), i32(sum(votes))


@instruction(
    "{.reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p;}",
    "r",
    "r",
)
def vote_any(condition: bool) -> int:
    return i32(any(simulator.exchange(bool(condition))[1]))


@instruction("bar.warp.sync -1;")
def bar_warp_sync() -> None:
    """Each lane sees what the others wrote to shared memory before this."""
    simulator.exchange(None)


@instruction("{.reg .pred p; elect.sync _|p, -1; selp.b32 $0, 1, 0, p;}", "r")
def elect_sync() -> int:
    """True in one lane of the warp, and always the same one. It needs sm_90."""
    return simulator.exchange(None)[0] == 0
