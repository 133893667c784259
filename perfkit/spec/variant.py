"""One way of computing a problem."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, cast, get_args

from numpy.typing import DTypeLike

from perfkit.dtypes import Unit
from perfkit.errors import require, unknown
from perfkit.spec import calls
from perfkit.spec.adapter import Adapter
from perfkit.spec.terms import UNITS, Default, Library, Role
from perfkit.spec.tolerance import Tolerance, as_tolerance

Arrays = Literal["numba", "numpy", "cupy", "torch", "triton"]
LIBRARIES: dict[Arrays, Library] = {
    "numba": "numba",
    "numpy": "numba",
    "cupy": "cupy",
    "torch": "torch",
    "triton": "torch",
}
ROLES = get_args(Role)
ARRAYS_OF_THE_PROBLEM = cast(Arrays, Default("numba"))


@dataclass(frozen=True)
class Scratch:
    """Working memory that `prepare` asks for. It starts as zeros, and is the variant's own."""

    shape: int | Sequence[int]
    dtype: DTypeLike = "float32"


@dataclass(frozen=True)
class Variant:
    """A function that computes a problem, with settings that say how to call it and report it.

    fn takes inputs and outputs by name, and `stream` or shape keys if it names them. If it names
        no output, it returns its result. If it has an attribute `bind`, the harness calls that with
        the same arguments, untimed, and times the callable that it returns.
    arrays: whose arrays and streams it takes: "numba" (NumPy's on the CPU), "cupy", or "torch",
        which "triton" also means. For a PyTorch problem, the default is "torch".
    role: "kernel", "peer" (another library), or "probe" (does part of the work, and never wins).
    pdl: its launches may overlap through programmatic dependent launch.
    prepare(**inputs): untimed. Gives a dict of NumPy arrays, scalars and `Scratch` that join the
        inputs or replace them. Variants with the same `prepare` share its arrays.
    kernels(**shape): the perfkit kernels that it needs, so that they compile ahead.
    supports(**shape): False or a reason where it cannot run. It gets `card`, and whether the
        ranks' cards have `peer_access`, if it names those.
    tolerance: its own, which every report shows.
    limits: the problem's edge cases that lie beyond its range, each with the reason. It is not
        checked on those, and every report says so.
    unit: its own compute roof, such as "tf32" for a float32 product on the tensor cores.
    bytes(**shape, **inputs): what a probe moves.
    faulty: it is an example of a fault, so passing the gate is the error.
    about: what reports say of it; by default the function's docstring.
    grid: the values that `pk.grid` chose for it, which the run records.
    """

    fn: Callable[..., Any]
    _: KW_ONLY
    name: str = field(default="", metadata={"fingerprint": False})
    arrays: Arrays = ARRAYS_OF_THE_PROBLEM
    role: Role = "kernel"
    pdl: bool = False
    prepare: Callable[..., Mapping[str, Any]] | None = None
    kernels: Callable[..., Iterable[Any]] | None = None
    supports: Callable[..., bool | str | None] | None = None
    tolerance: Tolerance | float | None = None
    limits: Mapping[str, str] = field(default_factory=dict, hash=False)
    unit: Unit | None = None
    bytes: Callable[..., float] | None = None
    faulty: bool = False
    about: str = field(default="", metadata={"fingerprint": False})
    grid: Mapping[str, object] = field(
        default_factory=dict, hash=False, metadata={"fingerprint": False}
    )

    def __post_init__(self) -> None:
        require(callable(self.fn), f"A variant must be a function, not {self.fn!r}.")
        inner = self.fn.func if isinstance(self.fn, functools.partial) else self.fn
        name = self.name or getattr(inner, "__name__", type(inner).__name__)
        require(isinstance(name, str), f"A variant's name must be text, not {name!r}.")
        bare_kernel = hasattr(self.fn, "forall") or hasattr(self.fn, "arg_names")
        require(not bare_kernel, f"{name!r} is a kernel. Pass a function that launches it.")
        if self.arrays not in LIBRARIES:
            raise unknown("kind of arrays", self.arrays, LIBRARIES)
        if self.role not in ROLES:
            raise unknown("role", self.role, ROLES)
        if self.unit and self.unit not in UNITS:
            raise unknown("unit", self.unit, UNITS)
        for part in ("prepare", "kernels", "supports", "bytes"):
            value = getattr(self, part)
            require(value is None or callable(value), f"`{part}` of {name!r} must be a function.")
        explained = isinstance(self.limits, Mapping) and all(
            isinstance(text, str) and text for pair in self.limits.items() for text in pair
        )
        require(explained, f"`limits` of {name!r} must be a dict of edge cases' names to reasons.")
        charged_alike = self.bytes is None or self.role == "probe"
        require(charged_alike, f"Only a probe has bytes of its own; {name!r} is a {self.role}.")
        about = self.about or (inspect.getdoc(inner) if hasattr(inner, "__name__") else "") or ""
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "about", " ".join(about.split()))
        object.__setattr__(self, "tolerance", as_tolerance(self.tolerance))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    @property
    def library(self) -> Library:
        return LIBRARIES[self.arrays]

    def part(self, name: str = "") -> str:
        """How messages name it, or one of its functions."""
        return f"`{name}` of variant {self.name!r}" if name else f"variant {self.name!r}"


# Variants come as one function, a dict by name, or a list, in which lists and dicts may nest.
Variants = Callable[..., object] | Mapping[str, Callable[..., object]] | Iterable["Variants"]


def as_variant(value: Any, name: str = "") -> Variant:
    if not isinstance(value, Variant):
        return Variant(value, name=name)
    return dataclasses.replace(value, name=name) if name else value


def flattened(value: object) -> list[Variant]:
    if isinstance(value, Mapping):
        for name in value:
            require(isinstance(name, str) and bool(name), f"{name!r} is no name for a variant.")
        return [as_variant(each, name) for name, each in value.items()]
    if isinstance(value, Iterable) and not callable(value) and not isinstance(value, str):
        return [variant for each in value for variant in flattened(each)]
    return [as_variant(value)]


def checked_variants(variants: object) -> list[Variant]:
    found = flattened(variants)
    require(bool(found), "No variants were given.")
    names = [variant.name for variant in found]
    for name in names:
        hint = "Pass a dict of names to functions, or Variant(fn, name=...)."
        require(names.count(name) == 1, f"Two variants are named {name!r}. {hint}")
    probe_first = found[0].role == "probe" and any(each.role != "probe" for each in found)
    require(not probe_first, f"The first variant is the baseline, and {names[0]!r} is a probe.")
    return found


def grid(variant: Variant | Callable[..., Any], **axes: Iterable[object]) -> list[Variant]:
    """A variant for each combination of values: `grid(scale, threads=[128, 256], rows=[1, 2])`.

    The values go to the function by name, and to its `prepare`, `kernels`, `supports` and `bytes`
    where those name them. They take the place of shape keys of the same names.
    """
    base = as_variant(variant)
    require(bool(axes), "grid needs at least one parameter, such as threads=[128, 256].")
    values = {axis: checked_choices(axis, choices) for axis, choices in axes.items()}
    combinations = itertools.product(*values.values())
    return [configured(base, dict(zip(values, each, strict=True))) for each in combinations]


def checked_choices(parameter: str, given: object) -> list[object]:
    """The values that a grid or a tuning is to try for one parameter."""
    choices = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    require(bool(choices), f"{parameter} must be a list of values, not {given!r}.")
    return choices


def configured(base: Variant, chosen: Mapping[str, object]) -> Variant:
    """One variant of a grid."""
    named = [parameter.name for parameter in calls.parameters(base.fn, base.part())]
    takes = calls.taken(base.fn, base.part(), [*named, *chosen])
    for axis in chosen:
        if axis not in takes and axis not in base.grid:
            raise unknown(f"parameter of {base.name!r},", axis, named)

    def fix(fn: Any) -> Any:
        own = {parameter.name for parameter in calls.parameters(fn, base.part())}
        wanted = chosen if fn is base.fn else {k: v for k, v in chosen.items() if k in own}
        return calls.fixed(fn, wanted) if wanted else fn

    parts = {p: getattr(base, p) for p in ("fn", "prepare", "kernels", "supports", "bytes")}
    changes = {part: fix(fn) for part, fn in parts.items() if fn is not None}
    if isinstance(base.fn, Adapter):
        changes |= base.fn.settings_for(chosen) or {}
    label = ", ".join(f"{axis}={value}" for axis, value in chosen.items())
    changes["grid"] = {**base.grid, **chosen}
    return dataclasses.replace(base, name=f"{base.name}({label})", **changes)
