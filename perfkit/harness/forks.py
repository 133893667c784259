"""Keeps a process that a user's function forks from carrying on with the sweep."""

import contextlib
import os
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """A child that is forked inside the block ends as it leaves the block, with its exit code.

    It runs no cleanup, because the run file, the buffers and the CUDA context are its parent's.
    """
    owner = os.getpid()
    code = 0
    try:
        yield
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        raise
    except BaseException:
        code = 1
        if os.getpid() != owner:
            traceback.print_exc()
        raise
    finally:
        if os.getpid() != owner:
            os._exit(code)
