"""How the tuned kernels hold 4-bit weights in registers, and dequantize them to bf16 for an mma.

A k-tile is 256 columns: four quantization groups. Lane 4g + t takes group t of each k-tile, in two
or four rows. For q from 0 on, those are the rows g, g + 8, half + g and half + g + 8. Row q has its
eight words of codes from words[8q] on, and its scale and bias from scale_bias[2q] on.

A dot product does not depend on the order of its columns. So the inputs are put in the order in
which the codes unpack (see `rows.bf16_offset`), and the weights need no repacking.
"""

from perfkit.lang import LocalArray, Pointer, device_function, f32, ptx

# These are the codes, the scales, the biases, the groups in a row, and `half`.
Matrix = tuple[Pointer, Pointer, Pointer, int, int]


@device_function
def load(
    words: LocalArray, scale_bias: LocalArray, rows: int, matrix: Matrix, first: int, inside: bool
) -> None:
    """`first` is the index of the lane's group in its first row."""
    codes, scales, biases, groups, half = matrix
    for q in range(rows):
        group = first + (8 * (q & 1) + half * (q >> 1)) * groups
        for i in range(8 * q, 8 * q + 8, 4):
            loaded = ptx.ld_v4_b32(codes, 8 * group + (i & 4), inside)
            words[i], words[i + 1], words[i + 2], words[i + 3] = loaded
        scale_bias[2 * q] = ptx.ld_f32(scales, group, inside, 0)
        scale_bias[2 * q + 1] = ptx.ld_f32(biases, group, inside, 0)


@device_function
def pack_scales(packed: LocalArray, scale_bias: LocalArray, rows: int) -> None:
    """A weight is scale * (code - 8) + middle. Each of those two goes into a word twice."""
    for q in range(rows):
        scale = scale_bias[2 * q]
        middle = ptx.fma(scale, f32(8), scale_bias[2 * q + 1])
        packed[2 * q] = ptx.cvt_bf16x2(scale, scale)
        packed[2 * q + 1] = ptx.cvt_bf16x2(middle, middle)


@device_function
def dequantize(
    a: LocalArray, words: LocalArray, packed: LocalArray, step: tuple[int, int, int], decodes: bool
) -> None:
    """Makes the A fragment of the `step` (h, w, s), for half h of the matrix.

    A word has four pairs of codes, and the step takes pairs s and s + 1 of word w.
    """
    h, w, s = step
    for i in range(4):
        q = 2 * h + (i & 1)
        shift = 4 * (s + (i >> 1))
        word = words[8 * q + w]
        scales, middles = packed[2 * q], packed[2 * q + 1]
        if decodes:
            a[i] = ptx.dequantize_u4_bf16x2(word, shift, scales, middles)
        else:  # The probe still uses every loaded value, so that no load is removed.
            a[i] = word if shift == 0 else scales if shift == 4 else middles
