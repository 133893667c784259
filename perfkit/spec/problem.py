"""What is to be computed: inputs, the true answer, and what it costs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import DTypeLike

from perfkit.dtypes import Unit
from perfkit.errors import require, unknown
from perfkit.spec.terms import UNITS, Default, Library
from perfkit.spec.tolerance import Tolerance, as_tolerance

UNIT_OF_THE_TYPES = cast(Unit, Default("fp32"))


@dataclass(frozen=True)
class Output:
    """An output's type, shape and strides (in elements). What is left out follows the reference."""

    dtype: DTypeLike | None = None
    shape: Sequence[int] | None = None
    strides: Sequence[int] | None = None


@dataclass(frozen=True)
class Problem:
    """An operation, apart from any way of computing it. Its functions take what they name.

    inputs(rng, **shape): named NumPy arrays and scalars.
    reference(**inputs): the true answer, from floats widened to float64. One array is named `out`.
    flops(**shape): the operations. They are never guessed, though PyTorch may count them.
    bytes(**shape, **inputs): the traffic; by default the inputs plus the outputs, each once.
    outputs: a type or an `Output` for all of them, a dict of those by name, or a function of the
        shape that gives either.
    inplace: the names of inputs that variants update, and that the reference returns.
    tolerance: replaces the default one.
    magnitude(**inputs): the size of the terms behind each output, for the default tolerance.
    check(**inputs, **outputs): replaces the comparison with the reference, which it gets as
        `expected` if it names that. It fails a variant by returning False or a reason, or raising.
    observe(**inputs, **outputs): a dict of small values, recorded with each variant's gate.
        It may name `expected` too.
    edge_cases: further inputs by name, which are checked at every shape and never timed. Each is a
        function of the inputs, the shape and `rng`, and returns the inputs that it replaces.
    identical: all variants must give the same bits.
    ranks: how many streams a variant that names `streams` gets.
    homes: the rank of each array that is not rank 0's. With `devices`, it lies on that one's card.
    unit: the compute roof that applies: "fp64", "fp32", "tf32", "bf16", "fp8", "int8" or "none". By
        default it follows the types.
    arrays: with "torch", all of these functions, and the variants, take and give tensors. They run
        on the device, and PyTorch's generators are seeded for `inputs`.
    """

    name: str
    inputs: Callable[..., Mapping[str, Any]]
    reference: Callable[..., Any] | None = None
    _: KW_ONLY
    flops: Callable[..., float] | None = None
    bytes: Callable[..., float] | None = None
    outputs: Any = None
    inplace: Sequence[str] = ()
    tolerance: Tolerance | float | None = None
    magnitude: Callable[..., Any] | None = None
    check: Callable[..., Any] | None = None
    observe: Callable[..., Mapping[str, Any]] | None = None
    edge_cases: Mapping[str, Callable[..., Mapping[str, Any]]] = field(default_factory=dict)
    identical: bool = False
    ranks: int = 1
    homes: Mapping[str, int] = field(default_factory=dict)
    unit: Unit = UNIT_OF_THE_TYPES
    arrays: Literal["numpy", "torch"] = "numpy"

    def __post_init__(self) -> None:
        require(isinstance(self.name, str) and bool(self.name), "A problem's name must be text.")
        for part in ("inputs", "reference", "flops", "bytes", "magnitude", "check", "observe"):
            value = getattr(self, part)
            absent = value is None and part != "inputs"
            require(absent or callable(value), f"{self.part(part)} must be a function.")
        checkable = self.reference is not None or (self.check and (self.outputs or self.inplace))
        require(
            bool(checkable), f"Problem {self.name!r} needs a reference, or a check and outputs."
        )
        listed = isinstance(self.edge_cases, Mapping) and all(
            isinstance(name, str) and callable(fn) for name, fn in self.edge_cases.items()
        )
        require(listed, "edge_cases must be a dict of names to functions.")
        require(isinstance(self.ranks, int) and self.ranks > 0, "ranks must be 1 or more.")
        housed = isinstance(self.homes, Mapping) and all(
            rank in range(self.ranks) for rank in self.homes.values()
        )
        require(housed, f"homes must be a dict of arrays' names to ranks under {self.ranks}.")
        names = (self.inplace,) if isinstance(self.inplace, str) else self.inplace or ()
        require(np.iterable(names), f"inplace must name inputs, such as ['x'], not {names!r}.")
        if self.unit not in UNITS:
            raise unknown("unit", self.unit, UNITS)
        if self.arrays not in ("numpy", "torch"):
            raise unknown("kind of arrays", self.arrays, ("numpy", "torch"))
        object.__setattr__(self, "inplace", tuple(names))
        object.__setattr__(self, "tolerance", as_tolerance(self.tolerance))

    @property
    def library(self) -> Library:
        return "torch" if self.arrays == "torch" else "numba"

    def part(self, name: str) -> str:
        """How messages name one of its functions."""
        return f"`{name}` of problem {self.name!r}"
