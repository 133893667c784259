"""Opens run files."""

import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from perfkit.errors import RunFileError, describe
from perfkit.runs.journal import as_path
from perfkit.runs.records import FORMAT, Record
from perfkit.runs.run import Run


def load(path: str | os.PathLike[str]) -> Run:
    """The run in a file. One that was cut off gives what is whole, with `complete` false."""
    name = as_path(path)
    try:
        records = list(_records(name))
    except OSError as error:
        raise RunFileError(f"Cannot read {name}: {error.strerror or error}.") from None
    if not records:
        raise RunFileError(f"{name} is empty.")
    try:
        run = Run(records)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise RunFileError(f"{name} holds a damaged record ({describe(error)}).") from None
    if not run.complete:
        warnings.warn(f"{name} was cut off; it holds only the rows finished by then.", stacklevel=2)
    return run


def _records(path: Path) -> Iterator[Record]:
    started, broken = False, None
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            if broken:  # Only the last line can be the one that was cut.
                raise RunFileError(f"{path} is damaged at line {broken}.")
            record = _parse(line)
            if not started:
                _check_start(path, record)
                started = True
            if record is None:
                broken = number
            else:
                yield record


def _parse(line: str) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _check_start(path: Path, record: Record | None) -> None:
    if (
        not record
        or record.get("record") != "run_start"
        or not isinstance(record.get("format"), int)
    ):
        raise RunFileError(f"{path} is not a perfkit run file.")
    if record["format"] > FORMAT:
        raise RunFileError(
            f"{path} has format {record['format']}, newer than {FORMAT}. Upgrade perfkit."
        )
