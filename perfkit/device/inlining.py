"""Makes Numba's inliner take linear time.

For each basic block of a device function, it twice copies that function's table of variables. That
is half of the time that a large kernel takes to compile. The function's code was made for this one
call and nothing else holds it, so the table can be shared. The kernel comes out the same.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def quick_inlining() -> Iterator[None]:
    from numba.cuda.core import ir
    from numba.cuda.core.compiler_lock import global_compiler_lock
    from numba.cuda.core.inline_closurecall import InlineWorker

    def shared(cls: type) -> Any:
        return mock.patch.object(cls, "__deepcopy__", lambda self, memo: self, create=True)

    def inline_function(*args: Any, **kwargs: Any) -> Any:
        with shared(ir.Scope), shared(ir.Loc):
            return original(*args, **kwargs)

    with global_compiler_lock:
        original = InlineWorker.inline_function
        with mock.patch.object(InlineWorker, "inline_function", inline_function):
            yield
