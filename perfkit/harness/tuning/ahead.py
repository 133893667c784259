"""Compiles many configurations' Numba and Triton kernels at once.

Both compile a kernel when it is first launched. So each configuration is launched until it meets
a kernel that is not yet compiled, and stopped there. This only saves time: whatever fails here is
compiled again, and reported, when its configuration is timed.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from perfkit import driver
from perfkit.device.base import Device
from perfkit.threads import core_count, thread_map

# A configuration's later kernels are compiled one by one.
MAX_KERNELS = 4
# Each of Numba's workers takes seconds to start, and holds a CUDA context.
MIN_KERNELS_FOR_WORKERS = 12
MAX_WORKERS = 12


class _TritonLaunch(BaseException):
    """Holds a call that compiles the kernel that was about to be launched."""


def compile_ahead(device: Device, launches: Sequence[Callable[[], object]]) -> None:
    from perfkit.lang.numba_internals import Uncompiled, deferred_compiling

    for compiled in range(MAX_KERNELS):
        stopped: list[tuple[Callable[[], object], BaseException]] = []
        with deferred_compiling():
            for launch in launches:
                try:
                    with _stopping_triton(compiled):
                        launch()
                except (Uncompiled, _TritonLaunch) as stop:
                    stopped.append((launch, stop))
        launches = [launch for launch, _ in stopped]
        triton = [stop.args[0] for _, stop in stopped if isinstance(stop, _TritonLaunch)]
        thread_map(functools.partial(_attempt_on, device), triton)
        numba = (stop for _, stop in stopped if isinstance(stop, Uncompiled))
        _compile_numba(list({(id(x.dispatcher), x.argument_types): x for x in numba}.values()))
        if not launches:
            return


@contextlib.contextmanager
def _stopping_triton(allowed: int) -> Iterator[None]:
    """Lets this many of Triton's launches through, and stops at the next."""
    if "triton" not in sys.modules:
        yield
        return
    kernel_type = sys.modules["triton"].JITFunction
    run = kernel_type.run
    count = iter(range(allowed))

    def stopping(kernel: object, *args: object, **kwargs: object) -> object:
        if next(count, None) is None:
            raise _TritonLaunch(functools.partial(run, kernel, *args, **kwargs | {"warmup": True}))
        return run(kernel, *args, **kwargs)

    with mock.patch.object(kernel_type, "run", stopping):
        yield


def _attempt_on(device: Device, job: Callable[[], object]) -> None:
    with device.active(), contextlib.suppress(Exception):
        job()


def _compile_numba(kernels: Sequence[Any]) -> None:
    """Numba holds a lock while it compiles, so this takes processes, which end afterwards."""
    if len(kernels) < MIN_KERNELS_FOR_WORKERS or core_count() < 2:
        for kernel in kernels:
            with contextlib.suppress(Exception):
                kernel.dispatcher.compile(kernel.argument_types)
        return
    from joblib.externals import loky

    with loky.ProcessPoolExecutor(min(core_count(), MAX_WORKERS)) as pool:
        futures = [pool.submit(_on_card, driver.ordinal(), kernel.job()) for kernel in kernels]
        try:
            for kernel, future in zip(kernels, futures, strict=True):
                with contextlib.suppress(Exception):
                    kernel.adopt(future.result())
        except KeyboardInterrupt:
            pool.shutdown(kill_workers=True)
            raise


def _on_card(number: int, job: Callable[[], object]) -> object:
    from numba import cuda

    cuda.select_device(number)
    return job()
