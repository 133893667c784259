"""`pk.bench`: turns PyTorch functions and modules into a problem and its variants."""

import dataclasses
import inspect
import itertools
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from perfkit import arrays
from perfkit.errors import UsageError, require
from perfkit.frontends.positional import CALL, Positional, arguments_of, named_inputs, signature_of
from perfkit.harness.compare import check_options, compare
from perfkit.report.run import Run
from perfkit.spec import Adapter, Default, Problem, Tolerance, Variant, Variants, calls
from perfkit.spec.variant import checked_variants, flattened

Shapes = Iterable[Mapping[str, object]] | None
# A shape names at most this many ready tensors.
MAX_DESCRIBED = 3
MAX_ABOUT = 300


class Benchmark(NamedTuple):
    """The first three arguments of `compare`."""

    problem: Problem
    variants: list[Variant]
    shapes: Shapes


def bench(
    variants: Variants,
    inputs: Any,
    shapes: Shapes = None,
    *,
    reference: Callable[..., Any] | None = None,
    tolerance: Tolerance | float | None = None,
    flops: Callable[..., float] | float | None = None,
    bytes: Callable[..., float] | float | None = None,
    edge_cases: Mapping[str, Callable[..., Any]] | None = None,
    name: str | None = None,
    **options: Any,
) -> Run:
    """Checks PyTorch functions or modules against the first, and times those that are right.

    variants: each takes the inputs by position, and returns a tensor, a tuple or a dict.
    inputs: a function of a shape's keys, which is seeded and called twice, or else ready tensors.
    reference: takes the first variant's place as the true answer.
    flops: a count, or a function that names shape keys or inputs. By default, PyTorch counts.
    bytes: the traffic, given in the same way. By default, it is the inputs plus the outputs.
    edge_cases: further inputs by name, which are checked and never timed. Each is a function that
        takes the inputs as a variant does, and returns others of the same shapes.
    options: those of `compare`.
    """
    check_options(options)
    settings = tolerance, flops, bytes, edge_cases, name
    return compare(*declare(variants, inputs, shapes, reference, *settings), **options)


def declare(
    variants: Variants,
    inputs: Any,
    shapes: Shapes,
    reference: Callable[..., Any] | None,
    tolerance: Tolerance | float | None,
    flops: Callable[..., float] | float | None,
    nbytes: Callable[..., float] | float | None,
    edge_cases: Mapping[str, Callable[..., Any]] | None,
    name: str | None,
) -> Benchmark:
    """Runs none of the user's code, so that a study can replay it with no GPU."""
    checked = checked_variants(_named(variants))
    first = checked[0]
    baseline = Positional(first.fn) if _is_positional(first) else None
    if reference is not None:
        require(callable(reference), f"The reference must be a function, not {reference!r}.")
        truth = Positional(reference.fn if isinstance(reference, Variant) else reference, baseline)
    elif baseline is None:
        raise UsageError(
            f"{first.name!r} does not return tensors, so it cannot be the reference. "
            "Put a PyTorch function first, or pass reference=."
        )
    else:
        truth = baseline
    adapted = [
        dataclasses.replace(each, fn=Positional(each.fn, truth), arrays="torch")
        if _is_positional(each)
        else each
        for each in checked
    ]
    if not callable(inputs):
        require(shapes is None, "Ready tensors have their shape. With shapes=, pass a function.")
        shapes = [described(inputs, truth.fn)]
    problem = Problem(
        name or first.name,
        _Inputs(inputs, truth.fn),
        truth,
        flops=None if flops is None else _Cost(flops),
        bytes=None if nbytes is None else _Cost(nbytes),
        edge_cases=_edge_cases({} if edge_cases is None else edge_cases, truth.fn),
        tolerance=tolerance,
        arrays="torch",
    )
    return Benchmark(problem, adapted, [{}] if shapes is None else shapes)


def _edge_cases(given: Any, reference: object) -> Any:
    """`Problem` refuses whatever is not a dict of functions."""

    def by_name(name: str, fn: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
        def replaced(**inputs: Any) -> dict[str, Any]:
            args, kwargs = arguments_of(inputs)
            made = named_inputs(fn(*args, **kwargs), reference)
            advice = "must return all of the arguments, in the form that `inputs` gives them"
            require(made[CALL] == inputs[CALL], f"The edge case {name!r} {advice}.")
            return made

        return replaced

    if not isinstance(given, Mapping):
        return given
    return {name: by_name(name, fn) if callable(fn) else fn for name, fn in given.items()}


def _named(variants: Variants) -> dict[str, Variant]:
    """Two modules of one class become `Net` and `Net_2`, and a compiled one `Net_compiled`."""
    named: dict[str, Variant] = {}
    for variant in flattened(variants):
        fn = variant.fn
        eager = getattr(fn, "_orig_mod", getattr(fn, "_torchdynamo_orig_callable", None))
        stem = variant.name
        if eager is not None and stem == Variant(fn).name:
            stem = f"{Variant(eager).name}_compiled"
        numbered = (f"{stem}_{number}" for number in itertools.count(2))
        name = next(each for each in itertools.chain([stem], numbered) if each not in named)
        # The docstring of one of PyTorch's own functions is its whole page of the manual.
        is_long = len(variant.about) > MAX_ABOUT and variant.about == Variant(fn).about
        about = textwrap.shorten(variant.about, MAX_ABOUT) if is_long else variant.about
        named[name] = dataclasses.replace(variant, about=about)
    return named


def _is_positional(variant: Variant) -> bool:
    """perfkit's launchers, CUDA C++ kernels and other libraries' variants take arrays by name."""
    by_name = isinstance(variant.fn, Adapter) or hasattr(variant.fn, "bind_copies")
    takes_tensors = isinstance(variant.arrays, Default) or variant.library == "torch"
    return takes_tensors and not by_name and not variant.prepare


def described(arguments: object, reference: object) -> dict[str, object]:
    """A shape that gives the sizes of the first few tensors."""
    inputs = named_inputs(arguments, reference)
    shapes = {k: "x".join(map(str, v.shape)) for k, v in inputs.items() if arrays.is_array(v)}
    return dict([(name, text) for name, text in shapes.items() if text][:MAX_DESCRIBED])


class _Inputs:
    """A problem's `inputs`. It has the parameters of the user's function, after the generator."""

    def __init__(self, given: Any, reference: object) -> None:
        self._given = given
        self._reference = reference
        if callable(given) and (signature := signature_of(given)):
            generator = inspect.Parameter("_generator", inspect.Parameter.POSITIONAL_OR_KEYWORD)
            own = calls.parameters(given, "`inputs`")
            self.__signature__ = signature.replace(parameters=[generator, *own])

    def __call__(self, generator: object, **shape: object) -> dict[str, Any]:
        made = self._given(**shape) if callable(self._given) else self._given
        require(made is not None, "`inputs` gave None. It must give the variants' arguments.")
        return named_inputs(made, self._reference)

    def __fingerprint__(self) -> object:
        return self._given


class _Cost:
    """A problem's `flops` or `bytes`, from a count or from a function that takes what it names."""

    def __init__(self, given: Callable[..., float] | float) -> None:
        self._given = given
        if callable(given):
            self.__signature__ = signature_of(given)

    def __call__(self, **named: object) -> float:
        return self._given(**named) if callable(self._given) else self._given

    def __fingerprint__(self) -> object:
        return self._given
