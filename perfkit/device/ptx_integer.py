"""Primitives on 32-bit words: packed bytes, their dot products, and the int8 tensor cores."""

from typing import Any

import numpy as np

from perfkit.device import simulator
from perfkit.device.inline import device_function, instruction
from perfkit.device.ptx import f32, i32


def _as(dtype: str, *words: int) -> np.ndarray:
    """For the twins: the bytes of some words, as another type."""
    return np.array([int(word) & 0xFFFFFFFF for word in words], np.uint32).view(dtype)


def _loads(count: int, hint: str) -> Any:
    vector = f".v{count}" if count > 1 else ""
    targets = ", ".join(f"${at}" for at in range(count))
    zeros = " ".join(f"mov.b32 ${at}, 0;" for at in range(count))

    @instruction(
        f"{{.reg .pred p; setp.ne.b32 p, ${count + 1}, 0; {zeros}"
        f" @p ld.global{hint}{vector}.b32 {{{targets}}}, [${count}];}}",
        "r" * count,
        "pr",
    )
    def load(words: Any, index: int, inside: bool) -> Any:
        """`count` aligned words from words[index] on, or zeros unless `inside`."""
        found = tuple(words.run(index, count)) if inside else (i32(0),) * count
        return found if count > 1 else found[0]

    return load


load1, load4 = _loads(1, ""), _loads(4, "")
stream4 = _loads(4, ".L1::no_allocate")
# For data that no launch in flight writes, and that is read once.
fixed1, fixed2, fixed4 = (_loads(count, ".nc.L1::no_allocate") for count in (1, 2, 4))


@instruction(
    "{.reg .pred p; setp.ne.b32 p, $5, 0; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0;"
    " mov.b32 $3, 0; @p ld.global.v4.b32 {$0, $1, $2, $3}, [$4];}",
    "rrrr",
    "pr",
)
def load16(source: Any, index: int, inside: bool) -> tuple[int, ...]:
    """Like `load4`, from an array of bytes."""
    return tuple(source.run(index, 16).view(i32)) if inside else (i32(0),) * 4


@instruction("ld.global.v2.f32 {$0, $1}, [$2];", "ff", "p")
def load_pair(x: Any, index: int) -> tuple[float, ...]:
    return tuple(x.run(index, 2))


@instruction("shf.r.wrap.b32 $0, $1, $1, $2;", "r", "rr", pure=True)
def rotate_right(word: int, count: int) -> int:
    bits, count = int(word) & 0xFFFFFFFF, int(count)
    return _as("i4", bits >> count | bits << (32 - count))[0]


@instruction(
    "{.reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b;}",
    "ff",
    "r",
    pure=True,
)
def halves(word: int) -> tuple[float, ...]:
    """The two float16 values in a word, low one first."""
    return tuple(_as("f2", word).astype(f32))


@instruction(
    "{.reg .b32 s; mad.lo.s32 s, $2, 0x1111, 0x8880; prmt.b32 $0, $1, 0, s;}", "r", "rr", pure=True
)
def signed_byte(word: int, index: int) -> int:
    return i32(_as("i1", word)[index])


@instruction("bfe.s32 $0, $1, $2, $3;", "r", "rrr", pure=True)
def signed_field(word: int, first: int, count: int) -> int:
    return _as("i4", int(word) << 32 - first - count)[0] >> 32 - count


@instruction("prmt.b32 $0, $1, $2, 0x4321;", "r", "rr", pure=True)
def shift_in(word: int, byte: int) -> int:
    """Drops the lowest byte, and puts this one on top."""
    return _as("i4", int(word) >> 8 & 0xFFFFFF | int(byte) << 24)[0]


@instruction(
    "{.reg .b32 a, b, c, d; prmt.b32 a, $4, $5, 0x5140; prmt.b32 b, $4, $5, 0x7362;"
    " prmt.b32 c, $6, $7, 0x5140; prmt.b32 d, $6, $7, 0x7362; prmt.b32 $0, a, c, 0x5410;"
    " prmt.b32 $1, a, c, 0x7632; prmt.b32 $2, b, d, 0x5410; prmt.b32 $3, b, d, 0x7632;}",
    "rrrr",
    "rrrr",
    pure=True,
)
def transposed_bytes(a: int, b: int, c: int, d: int) -> tuple[int, ...]:
    """Result i holds byte i of each of the four."""
    return tuple(_as("i1", a, b, c, d).reshape(4, 4).T.ravel().view(i32))


@instruction(
    "{.reg .b32 v; cvt.rni.s32.f32 v, $1; add.s32 v, v, 0x808080; xor.b32 $0, v, 0x808080;}",
    "r",
    "f",
    pure=True,
)
def signed_digits(x: float) -> int:
    """The integer nearest to x, at most 2^30 in size, as four signed digits to base 256."""
    return _as("i4", int(nearest(x)) + 0x808080 ^ 0x808080)[0]


@instruction("mov.b32 $0, $1;", "f", "r", pure=True)
def as_float(word: int) -> float:
    return _as("f4", word)[0]


@instruction("mov.b32 $0, $1;", "r", "f", pure=True)
def as_word(x: float) -> int:
    return f32(x).view(i32)


@instruction(
    "{.reg .b32 v; mov.b32 v, $1; and.b32 v, v, 0x7f800000; redux.sync.max.u32 v, v, -1;"
    " mov.b32 $0, v;}",
    "f",
    "f",
)
def warp_power(x: float) -> float:
    """The warp's largest size, rounded down to a power of two. NaN counts as infinite."""
    sizes = np.array(simulator.exchange(f32(x))[1], f32).view(np.uint32) & 0x7F800000
    return sizes.max().view(f32)


# Adding 96 to a byte under 64 carries into no other, and flipping its top bit then takes off 128.
@instruction(
    "{.reg .b32 s; add.s32 s, $1, 0x60606060; xor.b32 $0, s, 0x80808080;}", "r", "r", pure=True
)
def less_32(word: int) -> int:
    """Takes 32 off each of four bytes from 0 to 63."""
    return (_as("i1", word) - 32).view(i32)[0]


@instruction("cvt.rni.s32.f32 $0, $1;", "r", "f", pure=True)
def nearest(x: float) -> int:
    """Rounds to the nearest integer, and ties to the even one. NaN gives 0."""
    return i32(np.rint(np.clip(np.nan_to_num(x), -(2**31), 2**31 - 128)))


@instruction("dp4a.s32.s32 $0, $1, $2, $3;", "r", "rrr", pure=True)
def dot4(a: int, b: int, c: int) -> int:
    """c plus the dot product of two words of four signed bytes."""
    return i32(c + _as("i1", a).astype(int) @ _as("i1", b))


@instruction("atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;", "r", "pr")
def count_off(counter: Any, index: int, last: int) -> int:
    """Gives counter[index] and adds one, going from `last` back to 0.

    Whoever counts later sees all that this thread, and its block up to a barrier, wrote before.
    """
    with simulator.ATOMIC:
        turn = counter[index]
        counter[index] = 0 if turn >= last else turn + 1
    return turn


@instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "r", "rr")
def shuffle_xor(word: int, mask: int) -> int:
    lane, words = simulator.exchange(word)
    return words[lane ^ mask]


@instruction("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "r", "r")
def uniform(word: int) -> int:
    """Lane 0's word. The assembler then knows that all lanes agree, and holds it only once."""
    return simulator.exchange(word)[1][0]


@instruction("shfl.sync.up.b32 $0, $1, $2, 0, -1;", "r", "rr")
def shuffle_up(word: int, by: int) -> int:
    """The word of the lane `by` below ours, or our own where there is none."""
    lane, words = simulator.exchange(word)
    return words[lane - by if lane >= by else lane]


@instruction(
    "{.reg .b32 same, m; match.any.sync.b32 same, $1, -1; mov.u32 m, %lanemask_lt;"
    " and.b32 m, m, same; popc.b32 $0, m;}",
    "r",
    "r",
)
def equals_below(word: int) -> int:
    """How many of the warp's lower lanes hold the same word."""
    lane, words = simulator.exchange(word)
    return i32(words[:lane].count(word))


@instruction("st.global.v4.b32 [$0], {$1, $2, $3, $4};", "", "prrrr")
def store4(words: Any, index: int, a: int, b: int, c: int, d: int) -> None:
    words.run(index, 4)[:] = a, b, c, d


def _mma(kind: str) -> Any:
    @instruction(
        f"mma.sync.aligned.m16n8k32.row.col.s32.{kind}.s8.s32"
        " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
        "rrrr",
        "r" * 10,
    )
    def mma(
        a0: int, a1: int, a2: int, a3: int, b0: int, b1: int, c0: int, c1: int, c2: int, c3: int
    ) -> tuple[int, ...]:
        """C + A @ B for a warp, with A 16 x 32 bytes and B 32 x 8 signed bytes. Needs sm_80.

        Lane 4g + t holds bytes 4t to 4t + 3: of A's rows g and g + 8 in a0 and a1, and of B's
        column g in b0. a2, a3 and b1 are the same, 16 bytes on. It holds columns 2t and 2t + 1 of
        C: of row g in c0 and c1, and of row g + 8 in c2 and c3.
        """
        lane, words = simulator.exchange((a0, a1, a2, a3, b0, b1))
        g, t = divmod(lane, 4)

        def line(group: int, first: int, second: int, dtype: str) -> np.ndarray:
            held = (words[4 * group + each][at] for at in (first, second) for each in range(4))
            return _as(dtype, *held).astype(int)

        rows = [line(g, at, at + 2, "u1" if kind == "u8" else "i1") for at in (0, 1)]
        products = [row @ line(2 * t + at, 4, 5, "i1") for row in rows for at in (0, 1)]
        return tuple(i32(c + more) for c, more in zip((c0, c1, c2, c3), products, strict=True))

    return mma


mma_signed, mma_unsigned = _mma("s8"), _mma("u8")


@device_function
def mma_into(sums: Any, at: int, a0: int, a1: int, a2: int, a3: int, b0: int, b1: int) -> None:
    """`mma_signed`, on the four sums from `at` on."""
    sums[at], sums[at + 1], sums[at + 2], sums[at + 3] = mma_signed(
        a0, a1, a2, a3, b0, b1, sums[at], sums[at + 1], sums[at + 2], sums[at + 3]
    )
