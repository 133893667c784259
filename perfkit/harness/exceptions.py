"""Describes a variant's exception, with the line of the user's code that caused it."""

import linecache
import re
import traceback
from typing import Any, NamedTuple

from perfkit.errors import describe, uncoloured
from perfkit.files import PACKAGE
from perfkit.fingerprint.origins import is_library

# Numba's messages go on to list every overload that did not fit, or the passes that were running.
NUMBA_TAIL = re.compile(r'There are \d+ candidate|File ".*", line \d+:|During: ')
NUMBA_PIPELINE = re.compile(r"Failed in .* pipeline \(step: .*\)")
NUMBA_CAUSE = re.compile(r"raised a specific error:\s*(?:\w+Error: )?(?!Failed in)(.*)")
NUMBA_PLACE = re.compile(r'File "(.*)", line (\d+):')
MAX_LETTERS = 400
# Triton, the driver and ptxas say in these words that a kernel needs more than the card has.
RESOURCES = re.compile(r"OutOfResources|OUT_OF_RESOURCES|too many resources|uses too much \w+ data")
# PyTorch, cuBLAS and Triton say in these words that they have no kernel for an older card.
NO_KERNEL = re.compile(
    r"CUBLAS_STATUS_(NOT_SUPPORTED|ARCH_MISMATCH)|no kernel image|No available kernel"
    r"|requires \.target sm_|GPUTooOldForTriton|does not support bfloat16"
)
# Numba launches no kernel with more dynamic shared memory than this.
NUMBA_SHARED_BYTES = 48 << 10


class Place(NamedTuple):
    """A line of a file."""

    path: str
    line: int


def explained(error: BaseException) -> str:
    """The exception on one line, and where it arose."""
    if type(error).__module__.startswith("numba") and (place := _place_in_kernel(error)):
        code = linecache.getline(*place).strip()
        return f"{_numba_message(error)} (line {place.line}" + (f": {code})" if code else ")")
    if type(error).__module__.startswith("triton") and getattr(error, "src", None):
        return _triton_message(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if _is_users(frame.filename)]
    return describe(error) + (f" (in {own[-1].name}, line {own[-1].lineno})" if own else "")


def lacking_resource(error: BaseException) -> str | None:
    """Says so if the card cannot give a kernel what it needs. That is no fault in its answers."""
    if RESOURCES.search(describe(error, 4000)):
        return f"it does not fit the card: {describe(error)}"
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    in_numba = (
        frame for frame in frames if frame.f_globals.get("__name__", "").startswith("numba")
    )
    asked = max((frame.f_locals.get("sharedmem") or 0 for frame in in_numba), default=0)
    if "INVALID_VALUE" in str(error) and asked > NUMBA_SHARED_BYTES:
        return f"it needs {asked:,} bytes of shared memory, and Numba allows {NUMBA_SHARED_BYTES:,}"
    return None


def lacks_kernel(error: BaseException) -> bool:
    return bool(NO_KERNEL.search(describe(error, 4000)))


def _is_users(path: str) -> bool:
    return not is_library(path) and not path.endswith(".pyx") and not path.startswith(f"{PACKAGE}/")


def _triton_message(error: Any) -> str:
    """Triton's own message starts with the kernel's source, and ends with the cause."""
    while getattr(error.__cause__, "src", None):
        error = error.__cause__
    line = getattr(error.node, "lineno", 0)
    code = "".join(error.src.split("\n")[line - 1 : line]).strip()
    cause = " ".join(str(error.error_message or error.__cause__).split())[:MAX_LETTERS]
    return f"{type(error).__name__}: {cause} (at {code})"


def _numba_message(error: BaseException) -> str:
    text = uncoloured(str(error))
    head = NUMBA_TAIL.split(NUMBA_PIPELINE.sub("", text))[0].replace(">>>", "")
    cause = NUMBA_CAUSE.search(text)
    words = " ".join(head.split()) + (f": {cause[1]}" if cause else "")
    return f"{type(error).__name__}: {words[:MAX_LETTERS]}"


def _place_in_kernel(error: BaseException) -> Place | None:
    """The innermost line that Numba was compiling.

    Its CUDA target often leaves that out of the message, but its own frames still hold it.
    """
    places = [Place(path, int(line)) for path, line in NUMBA_PLACE.findall(uncoloured(str(error)))]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    held = (frame.f_locals.get(name) for frame in frames[::-1] for name in ("self", "inst"))
    for each in (error, *held):
        where = getattr(each, "__dict__", {}).get("loc")
        path, line = (getattr(where, name, None) for name in ("filename", "line"))
        if isinstance(path, str) and isinstance(line, int):
            places.append(Place(path, line))
    known = [place for place in places if linecache.getline(*place)]
    return next((place for place in known if not is_library(place.path)), None)
