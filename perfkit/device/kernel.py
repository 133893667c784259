"""Kernels, and launches whose arguments are packed once.

@specialized
def add_one(threads: int) -> Kernel:
    def kernel(x: Floats, n: int) -> None: ...
    return Kernel(kernel, threads)

@launcher
def plain(x: View) -> Launch:
    return add_one(256).over(blocks(x.size, 256), x, x.size)

plain(my_array)                   # packs the arguments and launches
again = plain.bind(my_array)      # packs them; each again() only launches
"""

import functools
import inspect
import numbers
import time
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ParamSpec

import numpy as np
from cuda.bindings import driver as cu

from perfkit.device import driver
from perfkit.device.base import Work
from perfkit.device.compiler import Artifact, compile_kernels
from perfkit.device.launch import Launch, bind_copies, in_turn
from perfkit.device.views import SIMULATED, Boxes, View, view_of
from perfkit.errors import UnsupportedError, UsageError

# A kernel's parameters are these pointers, `Boxes`, `int` (64 bits) or `float` (32 bits).
Floats = Annotated[Any, np.dtype(np.float32)]
Bytes = Annotated[Any, np.dtype(np.int8)]
Words = Annotated[Any, np.dtype(np.int32)]
Longs = Annotated[Any, np.dtype(np.int64)]
BY_VALUE: dict[type, tuple[np.dtype, str]] = {
    int: (np.dtype(np.int64), "scalar"),
    float: (np.dtype(np.float32), "scalar"),
    Boxes: (np.dtype(np.int64), "boxes"),
}
MOST_BLOCKS, MOST_GRID_ROWS = 2**31 - 1, 2**16 - 1

P = ParamSpec("P")


def blocks(items: int, per_block: int) -> int:
    return -(-items // per_block)


class Kernel:
    """A Python function that runs as blocks of `threads`.

    `since` is the oldest architecture that has its instructions, and with `only` the newest too.
    `resident` asks the compiler to leave registers for that many blocks on a multiprocessor.
    `shared_bytes` is the size of `cuda.shared.array(0, ...)`. A `pdl` kernel may start before the
    one ahead of it has ended, so it must call `ptx.wait_for_previous` before it touches memory.
    Each run of `cluster` blocks starts together, and they can reach each other's shared memory.
    """

    def __init__(
        self,
        fn: Callable[..., None],
        threads: int,
        *,
        since: int = 75,
        only: bool = False,
        resident: int | None = None,
        shared_bytes: int = 0,
        pdl: bool = False,
        cluster: int = 1,
    ) -> None:
        self.fn, self.threads, self.pdl, self.cluster = fn, threads, pdl, cluster
        self.since, self.only = max(since, 90) if pdl or cluster > 1 else since, only
        self.shared_bytes = shared_bytes
        self.bounds = (threads, resident) if resident else (threads,)
        self.name = fn.__name__
        self.recipe: tuple[Callable[..., Kernel], tuple[Any, ...]] | None = None
        hints = [p.annotation for p in inspect.signature(fn, eval_str=True).parameters.values()]
        self.parameters: list[tuple[np.dtype, str]] = [
            BY_VALUE.get(hint) or (typing.get_args(hint)[1], "pointer") for hint in hints
        ]
        self.artifacts: dict[int, Artifact] = {}
        self.load_s: float | None = None
        self._functions: dict[int, Any] = {}

    def __fingerprint__(self) -> tuple[Any, ...]:
        launch = self.pdl, self.cluster, self.shared_bytes
        return self.fn, self.parameters, self.bounds, self.only, *launch

    def __reduce__(self) -> Any:
        """Another process builds the kernel again, because primitives cannot be pickled."""
        if self.recipe is None:
            raise TypeError(f"{self.name} must come from a @specialized function to be pickled")
        return self.recipe

    def why_not(self, arch: int) -> str | None:
        if self.only and arch != self.since:
            return f"needs sm_{self.since}, not sm_{arch}"
        return f"needs sm_{self.since} or later, not sm_{arch}" if arch < self.since else None

    def over(self, grid: int | tuple[int, int], *arguments: Any) -> Launch:
        """A launch of `grid` blocks. Nothing runs until it is bound and called."""
        x, y = (grid, 1) if isinstance(grid, int) else grid
        for count, most in ((x, MOST_BLOCKS), (y, MOST_GRID_ROWS)):
            if count > most:
                raise UnsupportedError(f"needs {count:,} blocks, and a grid holds {most:,}")
        return Launch(self, (x, y), arguments)

    def load(self) -> Any:
        """The driver's handle in this thread's context, compiled and loaded if need be."""
        context = driver.context()
        if context not in self._functions:
            arch = driver.card().arch
            if reason := self.why_not(arch):
                raise UnsupportedError(f"{self.name} {reason}")
            compile_kernels([self], arch)
            artifact = self.artifacts[arch]
            start = time.perf_counter()
            module = driver.check(cu.cuModuleLoadData(artifact.cubin))
            function = driver.check(cu.cuModuleGetFunction(module, artifact.entry.encode()))
            if self.shared_bytes:
                limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.check(cu.cuFuncSetAttribute(function, limit, self.shared_bytes))
            self.load_s = time.perf_counter() - start
            self._functions[context] = function
        return self._functions[context]


def specialized(make: Callable[P, Kernel]) -> Callable[P, Kernel]:
    """For a module-level function that builds a kernel from constants: one kernel for each set."""
    signature = inspect.signature(make)
    _made: dict[tuple[Any, ...], Kernel] = {}

    @functools.wraps(make)
    def cached(*args: P.args, **kwargs: P.kwargs) -> Kernel:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.args not in _made:
            kernel = make(*bound.args, **bound.kwargs)
            kernel.name = f"{make.__name__}({', '.join(map(str, bound.args))})"
            kernel.recipe = cached, bound.args
            _made.setdefault(bound.args, kernel)
        return _made[bound.args]

    return cached


def launcher(plan: Callable[..., Launch | Sequence[Launch]]) -> Any:
    """Makes a plain function, for any library's device arrays, of one that plans launches.

    The function takes the plan's arguments and a `stream`. Its `bind` takes the same and gives a
    callable that only launches. Its `launches` gives the plan as a list, and needs no GPU.
    The plan's parameters are annotated `View`, `View | None`, `str` or as numbers.
    """
    planned = inspect.signature(plan)
    stream = inspect.Parameter("stream", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
    signature = planned.replace(
        parameters=[*planned.parameters.values(), stream], return_annotation=None
    )

    def launches(**arguments: Any) -> list[Launch]:
        found = plan(**{k: _operand(planned.parameters[k], v) for k, v in arguments.items()})
        return [found] if isinstance(found, Launch) else list(found)

    def bind(*args: Any, **kwargs: Any) -> Work:
        arguments = signature.bind(*args, **kwargs).arguments
        chosen = arguments.pop("stream", None)
        planned_launches = launches(**arguments)
        handle = driver.stream_handle(chosen, next(iter(arguments.values()), None))
        return in_turn([launch.bind(handle) for launch in planned_launches])

    def copies(arguments_of: Callable[[int], Mapping[str, Any]], count: int) -> list[Work]:
        def planned_for(copy: int) -> list[Launch]:
            return launches(**{k: v for k, v in arguments_of(copy).items() if k != "stream"})

        return bind_copies(planned_for, count, driver.stream_handle(arguments_of(0).get("stream")))

    @functools.wraps(plan)
    def function(*args: Any, **kwargs: Any) -> None:
        bind(*args, **kwargs)()

    vars(function).update(bind=bind, bind_copies=copies, launches=launches, __signature__=signature)
    return function


def _operand(parameter: inspect.Parameter, value: Any) -> Any:
    name = parameter.name
    if value is None and parameter.default is None:
        return None
    if parameter.annotation is str:
        if not isinstance(value, str):
            raise UsageError(f"{name} must be text, not a {type(value).__name__}.")
        return value
    if View not in (parameter.annotation, *typing.get_args(parameter.annotation)):
        if not isinstance(value, numbers.Real):
            raise UsageError(f"{name} must be a number, not a {type(value).__name__}.")
        return value
    view = view_of(value, name)
    if view.on_host and not SIMULATED:
        raise UsageError(f"{name} is in host memory; copy it to the GPU first.")
    if view.address % view.dtype.itemsize:
        raise UsageError(f"{name} does not start at a multiple of its element size.")
    return view
