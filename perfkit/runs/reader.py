"""Opens run files."""

import codecs
import contextlib
import gzip
import io
import json
import os
import re
import warnings
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from perfkit.errors import RunFileError, describe
from perfkit.runs import schema
from perfkit.runs.data import RunData
from perfkit.runs.journal import as_path
from perfkit.runs.records import FORMAT, Record, RunStart

MAX_BYTES = 512 << 20
LONGEST_LINE = 32 << 20
DEEPEST = 64
MAX_ROWS = 1_000_000
GZIP_MAGIC = b"\x1f\x8b"
CONFLICT_MARKS = "<<<<<<<", "|||||||", "=======", ">>>>>>>"
# A run that was appended to a cut-off one starts in the middle of a line.
RUN_START = '{"record":"run_start"'
# This matches a JSON string, even one that was cut off before its closing quote.
TEXTS = re.compile(r'"(?:[^"\\]++|\\.)*+"?')


R = TypeVar("R", bound=RunData)


def read(path: str | os.PathLike[str], run_type: type[R]) -> R:
    name = as_path(path)
    records = list(_records(name))
    if not records:
        raise RunFileError(f"{name} is empty.")
    sweeps = (record for record in records if record["record"] == "sweep")
    if sum(len(s["shapes"]) * len(s["variants"]) * len(s["modes"]) for s in sweeps) > MAX_ROWS:
        raise RunFileError(f"{name} declares over {MAX_ROWS:,} rows, which is the limit.")
    try:
        run = run_type(records)
    except (IndexError, KeyError) as error:
        raise RunFileError(f"{name} holds a damaged record ({describe(error)}).") from None
    if not run.complete:
        warnings.warn(f"{name} was cut off; it holds only the rows finished by then.", stacklevel=2)
    return run


def start_of(path: Path) -> RunStart:
    """Reads only a file's first record."""
    with contextlib.closing(_records(path)) as records:
        for record in records:
            return cast(RunStart, record)
    raise RunFileError(f"{path} is empty.")


def _lines(path: Path) -> Iterator[str]:
    """The file may be a pipe or gzip's, so its size is also counted as it comes."""
    too_large = RunFileError(f"{path} is over {MAX_BYTES >> 20} MiB, which is the limit.")
    try:
        with path.open("rb") as opened:
            if os.fstat(opened.fileno()).st_size > MAX_BYTES:
                raise too_large
            file: Any = gzip.open(opened) if opened.peek(2)[:2] == GZIP_MAGIC else opened  # noqa: SIM115
            wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", "replace")
            seen = 0
            while line := text.readline(LONGEST_LINE + 1):
                if (seen := seen + len(line)) > MAX_BYTES:
                    raise too_large
                yield line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise RunFileError(f"{path} is a damaged gzip file: {error}.") from None
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RunFileError(f"Cannot read {path}: {cause}.") from None


def _records(path: Path) -> Generator[Record, None, None]:
    started = False
    broken = None
    for number, line in enumerate(_lines(path), 1):
        if line.isspace():
            continue
        _refuse_git_markers(path, number, line)
        if broken:  # Only the last line can be the one that was cut.
            raise RunFileError(f"{path} is damaged at line {broken}.")
        beyond = _beyond_limits(line)
        record = None if beyond else _parse(line)
        if not started:
            if not (beyond and '"run_start"' in line[:100]):  # That is refused below, for its size.
                _check_start(path, record)
            started = True
        elif record.get("record") == "run_start" if record else RUN_START in line:
            raise RunFileError(
                f"{path} holds more than one run: another starts at line {number}. "
                "Keep each run in a file of its own."
            )
        if beyond:
            raise RunFileError(f"Line {number} of {path} {beyond}, which is the limit.")
        if record is None:
            broken = number
        elif field := schema.misfit(record):
            kind = record["record"]
            raise RunFileError(
                f"{path} holds a damaged record: {field} of the {kind} at line {number}."
            )
        else:
            yield cast(Record, {"record": None} | record)


def _refuse_git_markers(path: Path, number: int, line: str) -> None:
    if line.startswith("version https://git-lfs."):
        raise RunFileError(f"{path} is only a Git LFS pointer. Fetch it with `git lfs pull`.")
    if line.startswith(CONFLICT_MARKS):
        raise RunFileError(
            f"{path} has a merge conflict at line {number}. Two runs cannot be merged, so keep one "
            "whole, with `git checkout --ours` or `--theirs`."
        )


def _beyond_limits(line: str) -> str | None:
    if len(line) > LONGEST_LINE:
        return f"is over {LONGEST_LINE >> 20} MiB long"
    if line.count("[") + line.count("{") > DEEPEST:
        signs = np.frombuffer(TEXTS.sub("", line).encode(), np.uint8) | 0x20  # This makes [] {}.
        steps = (signs == ord("{")).astype(np.int8) - (signs == ord("}"))
        if steps.cumsum(dtype=np.int32).max(initial=0) > DEEPEST:
            return f"nests over {DEEPEST} deep"
    return None


def _parse(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line, parse_constant=lambda _: None)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def _check_start(path: Path, record: dict[str, Any] | None) -> None:
    if not record or record.get("record") != "run_start" or type(record.get("format")) is not int:
        raise RunFileError(f"{path} is not a perfkit run file.")
    if record["format"] > FORMAT:
        raise RunFileError(
            f"{path} has format {record['format']}, newer than {FORMAT}. Upgrade perfkit."
        )
