"""Rows of a few elements, of which a thread takes as many as a vector has elements.

Those rows fill a whole number of vectors, and their sums or maxima fill one. With a thread for each
row, starting the blocks would take longer than moving the bytes.
"""

from typing import Any

from perfkit.kernels.parts import typed
from perfkit.kernels.parts.tiling import Tiling
from perfkit.lang import DeviceFunction, LocalArray, Pointer, cuda, device_function, f32, i32, ptx


def in_registers(
    config: Tiling, operation: DeviceFunction, pdl: bool, reduces: bool
) -> DeviceFunction:
    """Like `row_kernels.over_rows`. The operation gets rows that lie in local arrays of floats."""
    threads, cols = config.threads, config.vectors_per_thread
    own_rows = typed.vector_width(config.dtype)
    out_cols = 1 if reduces else cols
    count, out_count, vector_words = own_rows * cols, own_rows * out_cols, 4 * cols
    _, load_vector, unpack_vector, store_vector = typed.access(config.dtype, own_rows)
    _, load_element, unpack_element, store_element = typed.access(config.dtype, 1)

    @device_function
    def apply(values: LocalArray, results: LocalArray, extras: Any) -> None:
        for row in range(own_rows):
            cursor = 0, 0, cols, cols
            operation((values, row * cols, 1), (results, row * out_cols, 1), cursor, extras)

    @device_function
    def run(x: Pointer, out: Pointer, sizes: tuple[int, ...], extras: Any) -> None:
        vectors, elements = cuda.local.array(vector_words, i32), cuda.local.array(count, i32)
        values, results = cuda.local.array(count, f32), cuda.local.array(out_count, f32)
        first_row = (ptx.block() * threads + ptx.thread()) * own_rows
        rows_left = sizes[0] - first_row
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            ptx.griddepcontrol_wait()
        if rows_left >= own_rows:
            for j in range(cols):
                load_vector(vectors, j, x, first_row * cols + j * own_rows, True)
            for j in range(cols):
                unpack_vector(values, vectors, j)
            apply(values, results, extras)
            for j in range(out_cols):
                store_vector(out, first_row * out_cols + j * own_rows, results, j, True)
        elif rows_left > 0:
            for i in range(count):
                load_element(elements, i, x, first_row * cols + i, i // cols < rows_left)
            for i in range(count):
                unpack_element(values, elements, i)
            apply(values, results, extras)
            for i in range(out_count):
                store_element(out, first_row * out_cols + i, results, i, i // out_cols < rows_left)

    return run
