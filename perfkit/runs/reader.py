"""Opens run files."""

import codecs
import io
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from perfkit.errors import RunFileError, describe
from perfkit.runs import schema
from perfkit.runs.data import RunData
from perfkit.runs.journal import as_path
from perfkit.runs.records import FORMAT, Record

MOST_BYTES = 512 << 20
LONGEST_LINE = 32 << 20
DEEPEST = 64
MOST_ROWS = 1_000_000
# This matches a JSON string, even one that was cut off before its closing quote.
TEXTS = re.compile(r'"(?:[^"\\]++|\\.)*+"?')


R = TypeVar("R", bound=RunData)


def read(path: str | os.PathLike[str], run_type: type[R]) -> R:
    name = as_path(path)
    try:
        records = list(_records(name))
    except (OSError, UnicodeError) as error:
        raise RunFileError(
            f"Cannot read {name}: {getattr(error, 'strerror', 0) or error}."
        ) from None
    if not records:
        raise RunFileError(f"{name} is empty.")
    sweeps = (record for record in records if record["record"] == "sweep")
    if sum(len(s["shapes"]) * len(s["variants"]) * len(s["modes"]) for s in sweeps) > MOST_ROWS:
        raise RunFileError(f"{name} declares over {MOST_ROWS:,} rows, which is the limit.")
    try:
        run = run_type(records)
    except (IndexError, KeyError) as error:
        raise RunFileError(f"{name} holds a damaged record ({describe(error)}).") from None
    if not run.complete:
        warnings.warn(f"{name} was cut off; it holds only the rows finished by then.", stacklevel=2)
    return run


def _lines(path: Path) -> Iterator[str]:
    """The file may be a pipe, so its size is also counted as it comes."""
    too_large = RunFileError(f"{path} is over {MOST_BYTES >> 20} MiB, which is the limit.")
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size > MOST_BYTES:
            raise too_large
        wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", "replace")
        seen = 0
        while line := text.readline(LONGEST_LINE + 1):
            if (seen := seen + len(line)) > MOST_BYTES:
                raise too_large
            yield line


def _records(path: Path) -> Iterator[Record]:
    started = False
    broken = None
    for number, line in enumerate(_lines(path), 1):
        if line.isspace():
            continue
        if broken:  # Only the last line can be the one that was cut.
            raise RunFileError(f"{path} is damaged at line {broken}.")
        beyond = _beyond_limits(line)
        record = None if beyond else _parse(line)
        if not started:
            _check_start(path, record, beyond if '"run_start"' in line[:100] else None)
            started = True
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


def _check_start(path: Path, record: dict[str, Any] | None, beyond: str | None) -> None:
    if beyond:
        return
    if not record or record.get("record") != "run_start" or type(record.get("format")) is not int:
        raise RunFileError(f"{path} is not a perfkit run file.")
    if record["format"] > FORMAT:
        raise RunFileError(
            f"{path} has format {record['format']}, newer than {FORMAT}. Upgrade perfkit."
        )
