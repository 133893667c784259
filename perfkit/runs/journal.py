"""Writes run files so that nothing is lost: line by line, beside the file to be replaced."""

import contextlib
import json
import os
import uuid
import warnings
from pathlib import Path

from perfkit.errors import RunFileError
from perfkit.runs.records import Record


def as_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise RunFileError(f"A run file needs a path, not {value!r}.")
    return Path(value)


class Journal:
    """Records go to `<target>.<id>.partial`, which becomes `target` at `commit`.

    A write that fails, as on a full disk, ends the journal but not the run, which goes on in
    memory. A journal that is not `wanted` is only a safeguard: it is deleted at `commit`.
    """

    def __init__(self, target: Path, wanted: bool = True) -> None:
        self.target = target
        self.wanted = wanted
        self.path = target.with_name(f"{target.name or 'run'}.{uuid.uuid4().hex[:6]}.partial")
        self.failure: OSError | None = None
        self.descriptor: int | None = None
        try:
            if target.is_dir():
                raise IsADirectoryError("it is a folder")
            target.parent.mkdir(parents=True, exist_ok=True)
            self.descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except OSError as error:
            if wanted:
                raise self._error(error) from None

    def write(self, record: Record) -> None:
        if self.descriptor is None:
            return
        line = (json.dumps(record, separators=(",", ":"), allow_nan=False) + "\n").encode()
        try:
            while line:
                line = line[os.write(self.descriptor, line) :]
        except OSError as error:
            self.failure = error
            self._close()
            warnings.warn(f"{self._error(error)} The run goes on in memory.", stacklevel=2)

    def commit(self) -> None:
        if not self.wanted:
            self.discard()
            return
        try:
            if self.descriptor is None:
                raise self.failure or OSError("it was closed")
            os.fsync(self.descriptor)
            self._close()
            self.path.replace(self.target)
        except OSError as error:
            self._close()
            raise self._error(error) from None

    def abandon(self) -> str | None:
        """Leaves the target as it was, and gives the file that holds what was written."""
        self._close()
        return str(self.path) if self.path.exists() else None

    def discard(self) -> None:
        self._close()
        with contextlib.suppress(OSError):
            self.path.unlink()

    def _close(self) -> None:
        if self.descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self.descriptor)
            self.descriptor = None

    def _error(self, error: OSError) -> RunFileError:
        return RunFileError(f"Cannot write {self.target}: {error.strerror or error}.")
