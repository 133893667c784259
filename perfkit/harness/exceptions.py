"""Describes a variant's exception, with the line of the user's code that caused it."""

import linecache
import re
import traceback
from typing import NamedTuple

from perfkit.errors import describe, uncoloured
from perfkit.files import PACKAGE
from perfkit.fingerprint.origins import is_library

# Numba's messages go on to list every overload that did not fit, or the passes that were running.
NUMBA_TAIL = re.compile(r'There are \d+ candidate|File ".*", line \d+:|During: ')
NUMBA_PIPELINE = re.compile(r"Failed in .* pipeline \(step: .*\)")
NUMBA_CAUSE = re.compile(r"raised a specific error:\s*(?:\w+Error: )?(?!Failed in)(.*)")
NUMBA_PLACE = re.compile(r'File "(.*)", line (\d+):')
MOST_LETTERS = 400


class Place(NamedTuple):
    """A line of a file."""

    path: str
    line: int


def explained(error: BaseException) -> str:
    """The exception on one line, and where it arose."""
    if type(error).__module__.startswith("numba") and (place := _place_in_kernel(error)):
        code = linecache.getline(*place).strip()
        return f"{_numba_message(error)} (line {place.line}" + (f": {code})" if code else ")")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if _is_users(frame.filename)]
    return describe(error) + (f" (in {own[-1].name}, line {own[-1].lineno})" if own else "")


def _is_users(path: str) -> bool:
    return not is_library(path) and not path.startswith(f"{PACKAGE}/")


def _numba_message(error: BaseException) -> str:
    text = uncoloured(str(error))
    head = NUMBA_TAIL.split(NUMBA_PIPELINE.sub("", text))[0].replace(">>>", "")
    cause = NUMBA_CAUSE.search(text)
    words = " ".join(head.split()) + (f": {cause[1]}" if cause else "")
    return f"{type(error).__name__}: {words[:MOST_LETTERS]}"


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
