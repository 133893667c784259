"""Kernels that do only a part of the work, to show where the time goes.

Each folds all that it loads into a checksum, on which a store depends, so no load can be dropped.
"""

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.kernels.parts import traffic
from perfkit.kernels.parts.traffic import RARE
from perfkit.kernels.parts.variants import planned_variant
from perfkit.kernels.quant_gemv import template
from perfkit.kernels.quant_gemv.formats import FORMATS, Format, super_blocks_in
from perfkit.kernels.quant_gemv.problems import Sizes
from perfkit.lang import (
    Array,
    Kernel,
    Launch,
    Stream,
    Words,
    ceil_div,
    i32,
    launcher,
    ptx,
    specialized,
)
from perfkit.spec.variant import Variant

THREADS = 256
WARPS = THREADS // 32
Q5_K = FORMATS["q5_k"]
SUPER_BLOCK_WORDS = Q5_K.aligned_bytes // 4
# A q5_k super-block has a header of four words, eight words of fifth bits, and then its nibbles.
FIFTH_BITS_AT = 4
NIBBLES_AT = 12
NIBBLE_WORDS = 32


def read_floor(form: Format) -> Variant:
    @launcher
    def read_floor(weights: Array, out: Array, stream: Stream = None) -> Launch:
        """Reads the weights' GGUF bytes in one flat sweep, and does nothing with them."""
        return traffic.flat_read(weights, out)

    def example_arguments(n: int, k: int, m: int = 1) -> dict[str, View]:
        return {
            "weights": placeholder(n, form.row_bytes(k), dtype=np.uint8),
            "out": placeholder(m, n),
        }

    return planned_variant(
        read_floor,
        example_arguments,
        role="probe",
        bytes=lambda n, k: n * form.row_bytes(k) // 16 * 16,
    )


@specialized
def q5_k_gemv_loads(like_default: bool, header: bool, reduces: bool) -> Kernel:
    """A warp loads a row of q5_k super-blocks, 16 bytes for each lane at a time.

    like_default: it loads the nibbles in the pattern of `default`, and not the row straight on.
    header: in that pattern, it also loads each super-block's header and fifth bits.
    reduces: it ends with a warp reduction and a store.
    """
    words_walked = NIBBLE_WORDS if like_default else SUPER_BLOCK_WORDS

    def kernel(blocks: Words, out: Words, n: int, blocks_per_row: int) -> None:
        lane = ptx.thread() & 31
        row = ptx.block() * WARPS + (ptx.thread() >> 5)
        row_start = min(row, n - 1) * blocks_per_row * SUPER_BLOCK_WORDS
        checksum = i32(0)
        for word in range(4 * lane, blocks_per_row * words_walked, 4 * 32):
            block_start = row_start + (word >> 5) * SUPER_BLOCK_WORDS
            index = block_start + NIBBLES_AT + (word & 31) if like_default else row_start + word
            a, b, c, d = ptx.ld_v4_b32(blocks, index, True)
            checksum = i32(checksum + (a ^ b ^ c ^ d))
            if like_default and header:
                a, b, c, d = ptx.ld_v4_b32(blocks, block_start, True)
                e, f, g, h = ptx.ld_v4_b32(blocks, block_start + FIFTH_BITS_AT + (word & 7), True)
                checksum = i32(checksum + (a ^ b ^ c ^ d) + (e ^ f ^ g ^ h))
        if reduces:
            for step in range(5):
                checksum = i32(checksum + ptx.shfl_bfly_b32(checksum, 1 << step))
        if row < n and (lane == 0 if reduces else checksum == RARE):
            out[row] = checksum

    return Kernel(kernel, THREADS)


def _probe(name: str, about: str, *, like_default: bool, header: bool, reduces: bool) -> Variant:
    def plan(units: View, _: template.Activations, out: View, sizes: Sizes) -> Launch:
        kernel = q5_k_gemv_loads(like_default, header, reduces)
        return kernel.over(ceil_div(sizes.n, WARPS), units, out, sizes.n, super_blocks_in(sizes.k))

    def bytes_read(n: int, k: int) -> int:
        return n * super_blocks_in(k) * 4 * (SUPER_BLOCK_WORDS if header else NIBBLE_WORDS)

    return template.checked_variant(
        Q5_K, plan, name=name, about=about, role="probe", bytes=bytes_read
    )


def cut_down() -> list[Variant]:
    """Returns probes for `gemv_q5_k`, each a step on the way from a plain read to `default`."""
    loads = "A warp loads its row, 16 bytes for each lane at a time."
    loads_shuffle = "A warp loads its row, and ends with a warp reduction and a store."
    no_head = "Loads the nibbles as the kernel does, and nothing else."
    loads_only = "Loads all of the weights as the kernel does, and decodes nothing."
    return [
        _probe("loads", loads, like_default=False, header=True, reduces=False),
        _probe("loads_shuffle", loads_shuffle, like_default=False, header=True, reduces=True),
        _probe("no_head", no_head, like_default=True, header=False, reduces=True),
        _probe("loads_only", loads_only, like_default=True, header=True, reduces=True),
    ]
