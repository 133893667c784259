"""What is to be computed: inputs, the true answer, and what it costs."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from perfkit.errors import UsageError, unknown
from perfkit.harness import calls
from perfkit.harness.calls import require
from perfkit.harness.tolerance import Tolerance, as_tolerance

Shape = dict[str, Any]
# The compute roofs that are measured. With "none", only the memory roofs apply.
UNITS = ("fp32", "bf16", "int8", "none")


@dataclass(frozen=True)
class Output:
    """An output's type, shape and strides (in elements). What is left out follows the reference."""

    dtype: Any = None
    shape: Sequence[int] | None = None
    strides: Sequence[int] | None = None


@dataclass(frozen=True)
class Problem:
    """An operation, apart from any way of computing it. Its functions take what they name.

    inputs(rng, **shape): named NumPy arrays and scalars.
    reference(**inputs): the true answer, from floats widened to float64. One array is named `out`.
    flops(**shape): the operations. They are never guessed.
    bytes(**shape, **inputs): the traffic; by default the inputs plus the outputs, each once.
    outputs: a type or an `Output` for all of them, a dict of those by name, or a function of the
        shape that gives either.
    inplace: the names of inputs that variants update, and that the reference returns.
    tolerance: replaces the default one.
    magnitude(**inputs): the size of the terms behind each output, for the default tolerance.
    check(**inputs, **outputs): replaces the comparison with the reference, which it gets as
        `expected` if it names that. It fails a variant by returning False or a reason, or raising.
    observe(**inputs, **outputs): a dict of small figures, recorded with each variant's gate.
    identical: all variants must give the same bits.
    ranks: how many streams a variant that names `streams` gets.
    homes: the rank of each array that is not rank 0's. With `devices`, it lies on that one's card.
    unit: the measured compute roof that applies: "fp32", "bf16", "int8" or "none".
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
    identical: bool = False
    ranks: int = 1
    homes: Mapping[str, int] = field(default_factory=dict)
    unit: str = "fp32"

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
        require(isinstance(self.ranks, int) and self.ranks > 0, "ranks must be 1 or more.")
        housed = isinstance(self.homes, Mapping) and all(
            rank in range(self.ranks) for rank in self.homes.values()
        )
        require(housed, f"homes must be a dict of arrays' names to ranks under {self.ranks}.")
        names = (self.inplace,) if isinstance(self.inplace, str) else self.inplace or ()
        require(np.iterable(names), f"inplace must name inputs, such as ['x'], not {names!r}.")
        if self.unit not in UNITS:
            raise unknown("unit", self.unit, UNITS)
        object.__setattr__(self, "inplace", tuple(names))
        object.__setattr__(self, "tolerance", as_tolerance(self.tolerance))

    def part(self, name: str) -> str:
        """How messages name one of its functions."""
        return f"`{name}` of problem {self.name!r}"


def checked_shapes(problem: Problem, shapes: Any) -> list[Shape]:
    """The shapes as dicts of plain values, with keys in the order that `inputs` names them."""
    shapes = [shapes] if isinstance(shapes, Mapping) else shapes
    example = "such as shapes=[{'n': 4096}]"
    require(shapes is None or np.iterable(shapes), f"shapes must be a list of dicts, {example}.")
    shapes = [] if shapes is None else list(shapes)
    require(bool(shapes), f"No shapes were given for {problem.name!r}. Pass some, {example}.")
    found = calls.parameters(problem.inputs, problem.part("inputs"))
    require(bool(found), f"{problem.part('inputs')} must take a random generator first.")
    keys = [p for p in found[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    names = [key.name for key in keys]
    checked: list[Shape] = []
    for shape in shapes:
        require(isinstance(shape, Mapping), f"A shape is a dict, {example}, not {shape!r}.")
        for key in shape:
            if key not in names and not (
                found[-1].kind is found[-1].VAR_KEYWORD and key == str(key)
            ):
                raise unknown(f"shape key of {problem.name!r},", key, names)
        for key in keys:
            given = key.name in shape or key.default is not key.empty
            require(given, f"The shape {dict(shape)} of {problem.name!r} lacks {key.name!r}.")
        ordered = [name for name in names if name in shape] + [k for k in shape if k not in names]
        plain = {key: _plain(key, shape[key]) for key in ordered}
        twice = list(map(str, plain.items())) in [list(map(str, s.items())) for s in checked]
        require(not twice, f"The shape {plain} is given twice.")
        checked.append(plain)
    return checked


def with_defaults(problem: Problem, shape: Shape) -> Shape:
    """The shape as `inputs` sees it, so that the problem's other functions can name any key."""
    keys = calls.parameters(problem.inputs, problem.part("inputs"))[1:]
    defaults = {key.name: key.default for key in keys if key.default is not key.empty}
    return {**defaults, **shape}


def _plain(key: str, value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str) or (isinstance(value, numbers.Real) and math.isfinite(value)):
        return value
    raise UsageError(f"Shape key {key!r} must be a finite number or text, not {value!r}.")
