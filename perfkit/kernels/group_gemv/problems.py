"""The two problems, and the checks that their kernels share."""

import math

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UsageError
from perfkit.kernels.parts import edge_cases, operands
from perfkit.spec.problem import Problem

GROUPS = (32, 64, 128)


def check_shape(rows: int, cols: int, group: int) -> None:
    operands.counts(rows=rows, cols=cols)
    if not isinstance(group, int) or group not in GROUPS:
        raise UsageError(f"group must be 32, 64 or 128, not {group!r}.")
    if cols % group:
        raise UsageError(f"cols must be a multiple of the group, {group}, not {cols}.")


def unpacked(codes: np.ndarray, bits: int) -> np.ndarray:
    """Returns a signed byte for each weight. A byte's low nibble belongs to the even column."""
    if bits == 8:
        return codes
    return np.stack([codes << 4, codes], axis=-1).reshape(len(codes), -1) >> 4


def large(x: np.ndarray) -> dict[str, np.ndarray]:
    """A float16 x grows only so far that y, of about sqrt(cols) times its size, stays finite."""
    return {"x": 4096 / math.sqrt(x.size) * x} if x.dtype == np.float16 else edge_cases.large(x)


def problem(bits: int) -> Problem:
    def inputs(
        rng: np.random.Generator, rows: int, cols: int, group: int = 64, dtype: str = "float32"
    ) -> dict[str, np.ndarray]:
        check_shape(rows, cols, group)
        group_shape = rows, cols // group
        limit = 2 ** (bits - 1)
        return {
            "codes": rng.integers(-128, 128, (rows, cols * bits // 8), np.int8),
            "scales": rng.uniform(0.5 / limit, 1.5 / limit, group_shape).astype(np.float32),
            "zeros": rng.uniform(-limit / 4, limit / 4, group_shape).astype(np.float32),
            "x": operands.normal(rng, cols, dtype),
        }

    def group_dots(codes: np.ndarray, x: np.ndarray, groups: int) -> np.ndarray:
        return np.einsum("rgc,gc->rg", codes.reshape(len(codes), groups, -1), x.reshape(groups, -1))

    def reference(
        codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, x: np.ndarray
    ) -> dict[str, np.ndarray]:
        groups = scales.shape[1]
        dots = group_dots(unpacked(codes, bits), x, groups)
        x_sums = x.reshape(groups, -1).sum(axis=1)
        return {"y": (scales * (dots - zeros * x_sums)).sum(axis=1)}

    def magnitude(
        codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, x: np.ndarray
    ) -> np.ndarray:
        """Sums the magnitudes of a row's terms, as if every code had the average magnitude."""
        x_sums = np.abs(x).reshape(scales.shape[1], -1).sum(axis=1)
        return (np.abs(scales) * (2 ** (bits - 2) + np.abs(zeros))) @ x_sums

    return Problem(
        f"gemv_q{bits}",
        inputs,
        reference,
        flops=lambda rows, cols: 2 * rows * cols,
        outputs=lambda dtype: dtype,
        magnitude=magnitude,
        unit="fp32",
        edge_cases={
            "large": large,
            "zero": edge_cases.zero,
            "constant": edge_cases.constant,
            "tiny": lambda x: {"x": 1e-34 * x},
        },
    )


def check_weights(bits: int, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> None:
    """Checks the host arrays that a `prepare` gets."""
    arrays = {"codes": codes, "scales": scales, "zeros": zeros}
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.ndim != 2:
            raise UsageError(f"{name} must be a NumPy array of two dimensions.")
    views = [placeholder(*array.shape, dtype=array.dtype) for array in arrays.values()]
    x = placeholder(codes.shape[1] * 8 // bits)
    y = placeholder(len(codes))
    checked_sizes(bits, views[0], views[1], views[2], x, y)


def checked_sizes(
    bits: int, codes: View, scales: View, zeros: View, x: View, y: View
) -> tuple[int, int, int]:
    """Checks a launch's arrays, and returns its rows, its columns and the size of a group."""
    rows, groups = operands.matrices(scales=scales)
    cols = x.size
    check_shape(rows, cols, cols // max(groups, 1))
    operands.dense((rows, cols * bits // 8), np.int8, codes=codes)
    operands.dense((rows, groups), scales=scales, zeros=zeros)
    dtype = operands.element_type(x=x, y=y)
    operands.dense((cols // groups * groups,), dtype, x=x)
    operands.dense((rows,), dtype, y=y)
    if codes.address % 4:
        raise UsageError("codes must start at a multiple of 4 bytes.")
    return rows, cols, cols // groups


def example_arguments(
    bits: int, rows: int, cols: int, group: int = 64, dtype: str = "float32"
) -> dict[str, View]:
    check_shape(rows, cols, group)
    per_group = placeholder(rows, cols // group)
    codes = placeholder(rows, cols * bits // 8, dtype=np.int8)
    return {
        "codes": codes,
        "scales": per_group,
        "zeros": per_group,
        "x": placeholder(cols, dtype=dtype),
        "y": placeholder(rows, dtype=dtype),
    }
