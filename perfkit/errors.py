"""Errors that a user can cause. Each message says what to change."""

import difflib
import importlib
import re
from collections.abc import Iterable
from typing import Any


class Error(Exception):
    """The base of every error that perfkit raises on purpose."""


class UsageError(Error, ValueError):
    """A mistake in a problem, a variant, a shape or an option."""


class UnsupportedError(Error):
    """A kernel cannot serve this shape or this card. In a sweep, its row is `skipped`."""


class DeviceError(Error):
    """There is no GPU, or its driver refused a call."""


class RunFileError(Error):
    """A run file cannot be read or written. If a finished run could not be saved, `run` is it."""

    run: Any = None


class RequirementError(Error, AssertionError):
    """`Run.require` found a requirement unmet."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(message)


def unknown(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among the `known` ones, with the nearest of them."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {kind} {name!r}.{hint} Known: {', '.join(names) or 'none'}.")


def uncoloured(text: str) -> str:
    """Removes the terminal colour codes that Numba and IPython put into their messages."""
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def describe(error: BaseException, limit: int = 400) -> str:
    """An exception on one line of bounded length."""
    text = uncoloured(f"{type(error).__name__}: {error}".removesuffix(": "))
    text = " ".join(text.split())
    return text if len(text) <= limit else text[: limit - 1] + "…"


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's error is no MemoryError, and on the CPU it has no class of its own."""
    named = type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)
    return named or isinstance(error, MemoryError)


def why_not_importable(module: str) -> str | None:
    """Why an optional library cannot be imported, or None if it can."""
    title = {"cupy": "CuPy", "torch": "PyTorch"}.get(module, module)
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        return f"{title} is not installed" if error.name == module else f"{title}: {error}"
    except Exception as error:  # A broken installation can raise anything.
        return f"{title} cannot be imported: {describe(error)}"
    return None
