"""A kernel, and one launch of it."""

import functools
import inspect
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec

import numpy as np

from perfkit import driver
from perfkit.driver import (
    SIMULATED,
    Function,
    LaunchConfig,
    TensorMap,
    Work,
    bind_launches,
    load_function,
)
from perfkit.errors import UnsupportedError
from perfkit.lang import simulator
from perfkit.lang.cache import compile_kernels
from perfkit.lang.compiler import Artifact, compile_kernel
from perfkit.lang.types import Parameter

MAX_GRID = 2**31 - 1, 2**16 - 1

P = ParamSpec("P")


def ceil_div(items: int, per_block: int) -> int:
    return -(-items // per_block)


class Kernel:
    """A Python function that runs as blocks of `threads`. It is compiled when first needed.

    min_arch: the oldest architecture that has its instructions, such as 80 for sm_80.
    arch_specific: it runs on `min_arch` alone, as code for sm_90a does.
    min_blocks_per_sm: caps its registers, so that this many blocks fit on an SM.
    shared_bytes: its dynamic shared memory, which is `cuda.shared.array(0, ...)`.
    pdl: it may start before the previous launch has ended (programmatic dependent launch). It must
        then call `ptx.griddepcontrol_wait` before it touches memory that an earlier launch uses.
        Overlap chains: until then, every launch back to the last one without PDL may be running.
    cluster: the blocks in a cluster, which start together and can reach each other's shared memory.

    `since`, `only` and `resident` are other names for the first three.
    """

    def __init__(
        self,
        fn: Callable[..., None],
        threads: int,
        *,
        min_arch: int = 75,
        arch_specific: bool = False,
        min_blocks_per_sm: int | None = None,
        shared_bytes: int = 0,
        pdl: bool = False,
        cluster: int = 1,
        since: int = 75,
        only: bool = False,
        resident: int | None = None,
    ) -> None:
        self.fn = fn
        self.threads = threads
        self.min_arch = self.since = max(min_arch, since, 90 if pdl or cluster > 1 else 0)
        self.arch_specific = self.only = arch_specific or only
        min_blocks = min_blocks_per_sm or resident
        self.bounds: tuple[int, ...] = (threads, min_blocks) if min_blocks else (threads,)
        self.shared_bytes = shared_bytes
        self.pdl = pdl
        self.cluster = cluster
        declared = inspect.signature(fn, eval_str=True).parameters.values()
        self.parameters = [Parameter.of(parameter.annotation) for parameter in declared]
        # `specialized` sets this to the function that built the kernel, and its arguments.
        self.recipe: tuple[Callable[..., Kernel], tuple[object, ...]] | None = None
        self.artifacts: dict[int, Artifact] = {}
        self.load_s: float | None = None
        self._functions: dict[int, Function] = {}

    @property
    def name(self) -> str:
        """What reports call it: the call that built it."""
        if self.recipe is None:
            return self.fn.__name__
        make, arguments = self.recipe
        return f"{make.__name__}({', '.join(map(str, arguments))})"

    @property
    def symbol(self) -> str:
        """What profilers call it: its module and its function, such as `softmax_in_registers`."""
        function = self.recipe[0] if self.recipe else self.fn
        module = (function.__module__ or "").rpartition(".")[2].strip("_")
        name = function.__name__
        whole = name if module in name or module == "main" else f"{module}_{name}"
        return re.sub(r"^(?=\d)|\W", "_", whole, flags=re.ASCII)

    def __fingerprint__(self) -> tuple[object, ...]:
        settings = self.bounds, self.arch_specific, self.pdl, self.cluster, self.shared_bytes
        return self.fn, [tuple(parameter) for parameter in self.parameters], settings

    def __reduce__(self) -> tuple[Callable[..., "Kernel"], tuple[object, ...]]:
        """Another process builds the kernel again, because PTX primitives cannot be pickled."""
        if self.recipe is None:
            raise TypeError(f"{self.name} must come from a @specialized function to be pickled")
        return self.recipe

    def cache_key(self) -> tuple[tuple[object, ...], list[str]]:
        return (self, self.symbol), ["perfkit", (self.fn.__module__ or "").partition(".")[0]]

    def compile(self, arch: int) -> Artifact:
        return compile_kernel(self, arch)

    def why_not(self, arch: int) -> str | None:
        """Why this architecture cannot run it, or None if it can."""
        if self.arch_specific and arch != self.min_arch:
            return f"needs sm_{self.min_arch}, not sm_{arch}"
        if arch < self.min_arch:
            return f"needs sm_{self.min_arch} or later, not sm_{arch}"
        return None

    def over(self, grid: int | tuple[int, int], *arguments: object) -> "Launch":
        """Describes a launch of `grid` blocks. Nothing runs until that is bound and called."""
        sizes = (grid, 1) if isinstance(grid, int) else grid
        for count, most in zip(sizes, MAX_GRID, strict=True):
            if count > most:
                raise UnsupportedError(f"needs {count:,} blocks, and a grid holds {most:,}")
        return Launch(self, (sizes[0], sizes[1]), arguments)

    def load(self) -> Function:
        """Returns the driver's handle in this thread's context. The first call compiles it."""
        context = driver.context()
        if context not in self._functions:
            arch = driver.card().arch
            if reason := self.why_not(arch):
                raise UnsupportedError(f"{self.name} {reason}")
            compile_kernels([self], arch)
            compiled = self.artifacts[arch]
            start = time.perf_counter()
            function = load_function(
                compiled.cubin, compiled.entry, self.shared_bytes, self.cluster
            )
            self.load_s = time.perf_counter() - start
            self._functions[context] = function
        return self._functions[context]


@dataclass(frozen=True)
class Launch:
    """A kernel with its grid and its arguments."""

    kernel: Kernel
    grid: tuple[int, int]
    arguments: tuple[Any, ...]

    @property
    def config(self) -> LaunchConfig:
        kernel = self.kernel
        return LaunchConfig(
            self.grid, kernel.threads, kernel.shared_bytes, kernel.pdl, kernel.cluster
        )

    def bind(self, stream: int = 0) -> Work:
        """Packs the arguments. Each call of the result is one call into the driver."""
        if not SIMULATED:
            return self.bind_cells(np.array([self.cells()], np.int64), stream)[0]
        pairs = zip(self.arguments, self.kernel.parameters, strict=True)
        values = [simulator.argument(value, parameter) for value, parameter in pairs]
        return lambda: simulator.launch(self.kernel.fn, self.config, values)

    def bind_on_any_card(self, stream: int) -> Work:
        """Like `bind`, for a stream that may belong to another card than this thread's."""
        if SIMULATED or (context := driver.context_of_stream(stream)) == driver.context():
            return self.bind(stream)
        with driver.inside(context):
            return driver.inside(context)(self.bind(stream))

    def cells(self) -> list[int]:
        """Each argument as 64 bits: a scalar's own bits, or the address of an array."""
        return [
            _bits(dtype.type(value)) if kind == "scalar" else value.address
            for value, (dtype, kind) in zip(self.arguments, self.kernel.parameters, strict=True)
        ]

    def outline(self) -> tuple[object, ...]:
        """All that defines the launch, apart from the kernel's code and `cells`."""
        maps = self._tensor_maps().values()
        return tuple(self.config), [(each.matrix.shape, each.pitch, each.rows) for each in maps]

    def bind_cells(self, cells: np.ndarray, stream: int) -> list[Work]:
        """Binds a launch like this one for each row of `cells`."""
        if 0 in self.grid:
            return [lambda: None] * len(cells)
        function = self.kernel.load()
        return bind_launches(function, self.config, stream, cells, self._tensor_maps(), self)

    def _tensor_maps(self) -> dict[int, TensorMap]:
        return {at: each for at, each in enumerate(self.arguments) if isinstance(each, TensorMap)}


def _bits(scalar: np.generic) -> int:
    return int(scalar.view(f"i{scalar.itemsize}"))


def specialized(make: Callable[P, Kernel]) -> Callable[P, Kernel]:
    """Decorates a module-level function that builds a kernel from compile-time constants.

    Each set of constants is built once, and its kernel can be sent to a compiling process.
    """
    signature = inspect.signature(make)
    made: dict[tuple[object, ...], Kernel] = {}

    @functools.wraps(make)
    def cached(*args: P.args, **kwargs: P.kwargs) -> Kernel:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.args not in made:
            kernel = make(*bound.args, **bound.kwargs)
            kernel.recipe = cached, bound.args
            made.setdefault(bound.args, kernel)
        return made[bound.args]

    vars(cached)["__fingerprint__"] = lambda: make
    return cached
