"""How far an output may lie from the reference, element by element."""

import functools
import math
from dataclasses import asdict, dataclass

import numpy as np

from perfkit import arrays
from perfkit.arrays import Array
from perfkit.errors import require
from perfkit.spec.terms import is_non_negative

# The typical magnitude is estimated from about this many elements.
SAMPLE = 1 << 16


def sizes(values: Array) -> Array:
    """Magnitudes in float64, with 0 for NaN and infinities: those must be matched exactly."""
    return arrays.nan_to_num(abs(arrays.cast(values, np.float64)), 0.0, infinity=0.0)


def sample(values: Array) -> np.ndarray:
    """Evenly spaced elements, on the host. The step is odd, so that it visits every column."""
    return arrays.to_numpy(values.reshape(-1)[:: arrays.count(values) // SAMPLE | 1])


class Scale:
    """Statistics of an array's magnitudes. Each is computed in slices, when first needed."""

    def __init__(self, values: Array) -> None:
        self._flat = values.reshape(-1)

    @functools.cached_property
    def peak(self) -> float:
        peaks = arrays.map_slices(lambda part: float(sizes(self._flat[part]).max()), self._flat)
        return max(peaks, default=0.0)

    @functools.cached_property
    def rms(self) -> float:
        if not (peak := self.peak):
            return 0.0

        def squares(part: slice) -> float:
            return float(((sizes(self._flat[part]) / peak) ** 2).sum())

        return peak * math.sqrt(sum(arrays.map_slices(squares, self._flat)) / len(self._flat))

    @functools.cached_property
    def typical(self) -> float:
        """The median of the distinct non-zero magnitudes. A mask's constant counts only once."""
        fraction, exponent = np.frexp(sizes(sample(self._flat)))
        distinct = np.unique(np.ldexp(np.trunc(fraction * 2**20) / 2**20, exponent))
        return float(np.median(distinct[distinct > 0])) if distinct.any() else 0.0


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by atol + rtol·|true| + rms·(outputs' RMS) + peak·(largest |true|).

    `Tolerance()` demands the reference's value, rounded to the output's type.
    """

    rtol: float = 0.0
    atol: float = 0.0
    rms: float = 0.0
    peak: float = 0.0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            message = f"A tolerance's {name} must be a finite number from 0 up, not {value!r}."
            require(is_non_negative(value), message)

    def __str__(self) -> str:
        terms = {"": self.atol, "·|true|": self.rtol, "·RMS": self.rms, "·max|true|": self.peak}
        return " + ".join(f"{value:g}{unit}" for unit, value in terms.items() if value) or "exact"

    def allowed(self, expected: np.ndarray) -> np.ndarray:
        return self.rtol * sizes(expected) + self.shared(Scale(expected))

    def shared(self, scale: Scale) -> float:
        """The part of the allowed error that is the same for every element of an output."""
        of_rms = self.rms * scale.rms if self.rms else 0.0
        of_peak = self.peak * scale.peak if self.peak else 0.0
        return self.atol + of_rms + of_peak


def as_tolerance(value: "Tolerance | float | None") -> Tolerance | None:
    """A bare number is relative: to each true value, and to the outputs' RMS."""
    if value is None or isinstance(value, Tolerance):
        return value
    return Tolerance(rtol=value, rms=value)
