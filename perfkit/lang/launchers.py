"""Launchers: plain functions of any library's device arrays, made from launch plans."""

import functools
import inspect
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, get_args

import numpy as np

from perfkit import driver
from perfkit.driver import SIMULATED, View, Work, in_sequence, view_of
from perfkit.errors import UsageError
from perfkit.lang.kernel import Kernel, Launch

P = ParamSpec("P")
T = TypeVar("T")
Plan = Launch | Sequence[Launch]


class Launcher(Generic[P]):
    """Calling it launches what `plan` returns, on the argument `stream`.

    `plan` gets every parameter that is annotated `Array` or `View` as a `View`. Its other
    parameters are text or numbers. It never gets the stream, but it may end with the parameter
    `stream: Stream = None` so that editors show it.
    """

    __name__: str

    def __init__(self, plan: Callable[P, Plan]) -> None:
        self._plan: Callable[..., Plan] = plan
        self._parameters = dict(inspect.signature(plan).parameters)
        stream = inspect.Parameter("stream", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
        self._parameters["stream"] = stream
        self.__signature__ = inspect.Signature([*self._parameters.values()], return_annotation=None)
        named = plan.func if isinstance(plan, functools.partial) else plan
        functools.update_wrapper(self, named, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None:
        self.bind(*args, **kwargs)()

    def bind(self, *args: P.args, **kwargs: P.kwargs) -> Work:
        """Checks and packs the arguments. Each call of the result only launches."""
        arguments = self.__signature__.bind(*args, **kwargs).arguments
        launches = self.launches(**arguments)
        first = next(iter(arguments.values()), None)
        stream = driver.stream_handle(arguments.get("stream"), first)
        driver.require_current_card(arguments)
        work = in_sequence([launch.bind(stream) for launch in launches])
        return driver.ordered(work, arguments, stream)

    def launches(self, **arguments: object) -> list[Launch]:
        """The plan for these arguments. Planning needs no GPU."""
        arguments.pop("stream", None)
        checked = {name: _checked(self._parameters[name], arguments[name]) for name in arguments}
        planned = self._plan(**checked)
        return [planned] if isinstance(planned, Launch) else list(planned)

    def bind_copies(
        self, arguments_of: Callable[[int], Mapping[str, object]], count: int
    ) -> list[Work]:
        """Binds the launches for each of `count` copies of the arrays."""
        stream = driver.stream_handle(arguments_of(0).get("stream"))
        return bind_copies(lambda copy: self.launches(**arguments_of(copy)), count, stream)

    def __fingerprint__(self) -> object:
        return self._plan

    def __reduce__(self) -> str | tuple[object, ...]:
        """A launcher that another process can import is pickled by name, as a function is."""
        importable = getattr(sys.modules.get(self.__module__), self.__name__, None) is self
        if importable and self.__module__ != "__main__":
            return self.__name__
        return Launcher, (self._plan,)

    def __repr__(self) -> str:
        return f"<launcher {self.__name__}({', '.join(self._parameters)})>"


def launcher(plan: Callable[P, Plan]) -> Launcher[P]:
    """The decorator that makes a `Launcher`."""
    return Launcher(plan)


def partial_launcher(plan: Callable[Concatenate[T, P], Plan], first: T) -> Launcher[P]:
    """Makes a launcher of a plan that several operations share, with its first argument fixed."""
    fixed: Callable[..., Plan] = functools.partial(plan, first)
    return Launcher(fixed)


@dataclass(frozen=True)
class Planner:
    """Plans a launcher at a shape, without any memory. It serves as a variant's `kernels`.

    `example_arguments(**shape)` returns the launcher's arguments, with placeholders for arrays.
    """

    launcher: Launcher[...]
    example_arguments: Callable[..., Mapping[str, object]]

    def __call__(self, **shape: Any) -> list[Kernel]:
        return [launch.kernel for launch in self.launcher.launches(**self.arguments(**shape))]

    def arguments(self, **shape: Any) -> dict[str, object]:
        examples = self.example_arguments(**shape)
        taken = self.launcher.__signature__.parameters
        return {name: value for name, value in examples.items() if name in taken}

    def __fingerprint__(self) -> object:
        return self.launcher, self.example_arguments


def _checked(parameter: inspect.Parameter, value: object) -> object:
    name = parameter.name
    if value is None and parameter.default is None:
        return None
    if parameter.annotation is str:
        if not isinstance(value, str):
            raise UsageError(f"{name} must be text, not a {type(value).__name__}.")
        return value
    if View not in (parameter.annotation, *get_args(parameter.annotation)):
        if not isinstance(value, numbers.Real):
            raise UsageError(f"{name} must be a number, not a {type(value).__name__}.")
        return value
    view = view_of(value, name)
    if view.on_host and not SIMULATED:
        raise UsageError(f"{name} is in host memory; copy it to the GPU first.")
    if view.address % view.dtype.itemsize:
        raise UsageError(f"{name} does not start at a multiple of its element size.")
    return view


def bind_copies(plan: Callable[[int], Sequence[Launch]], count: int, stream: int) -> list[Work]:
    """Binds the launches of `plan(copy)` for each copy of the buffers.

    Planning costs far more than launching. So this plans the first two copies and the last. If
    those differ only in addresses, and by a constant step, it extrapolates the copies between them.
    """
    if count > 3:
        samples = [plan(copy) for copy in (0, 1, count - 1)]
        outlines = [[(each.kernel, each.outline()) for each in sample] for sample in samples]
        if samples[0] and outlines[0] == outlines[1] == outlines[2]:
            tables = [_extrapolated(same, count) for same in zip(*samples, strict=True)]
            if all(table is not None for table in tables):
                pairs = zip(samples[0], tables, strict=True)
                bound = [launch.bind_cells(np.asarray(table), stream) for launch, table in pairs]
                return [in_sequence(steps) for steps in zip(*bound, strict=True)]
    return [in_sequence([launch.bind(stream) for launch in plan(copy)]) for copy in range(count)]


def _extrapolated(samples: Sequence[Launch], count: int) -> np.ndarray | None:
    """The arguments of every copy, or None if the last sample shows that the step varies."""
    first, second, last = np.array([launch.cells() for launch in samples], np.int64)
    table = first + np.outer(np.arange(count), second - first)
    return table if (table[-1] == last).all() else None
