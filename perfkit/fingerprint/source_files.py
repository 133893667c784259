"""Finds the files that code reads, such as CUDA C++ sources and their headers, by their names."""

import os
import re
from pathlib import Path

from perfkit.fingerprint.syntax import digest

# A file with one of these endings counts wherever it is named. Any other file counts only if the
# code also reads files, since it may as well be an output.
SOURCE_TEXT = re.compile(r"\.(cuh?|c|cc|cpp|cxx|h|hpp|inl|ptx)$")
SOURCE_NAME = re.compile(rf"{SOURCE_TEXT.pattern}|\.(cubin|fatbin|ltoir|so|o|a)$")
INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"\n]+)', re.M)
TOOLKIT_HEADER = re.compile(r"cu[bdr]|cooperative_groups|mma\.h|std|math\.h|torch/|ATen/|c10/")
MAX_FILE_BYTES = 256 << 20
MAX_NAME_LENGTH = 1024


class SourceFiles:
    """Collects the strings and folders that a walk meets, and then looks for files among them.

    `readers` names the functions that open files.
    """

    def __init__(self) -> None:
        self.folders = {Path.cwd()}
        self.readers: list[str] = []
        self._names: set[str] = set()
        self._includes: set[tuple[str, str]] = set()

    def note(self, text: str) -> None:
        if "#" in text:
            self._includes.update(INCLUDE.findall(text))
        if 0 < len(text) <= MAX_NAME_LENGTH and text.isprintable():
            self._names.add(re.sub(r"^(-I|--include-path=)", "", text))

    def resolve(self) -> tuple[dict[Path, str], list[str]]:
        """Returns the digest of each file, and a sentence for whatever could not be found."""
        names = [name for name in self._names if self.readers or SOURCE_NAME.search(name)]
        if not names and not self._includes and not self.readers:
            return {}, []
        self.folders |= {path for name in self._names for path in self._matches(name, folder=True)}
        pending = [path for name in names for path in self._matches(name)]
        missing = [name for name in names if SOURCE_NAME.search(name) and not self._matches(name)]
        opaque = []
        if self.readers and (missing or not pending):
            opaque.append(f"{self.readers[0]} reads a file whose name is known only as it runs")
        found: dict[Path, str] = {}
        while pending or self._includes:
            if not pending:
                quote, header = self._includes.pop()
                pending = self._matches(header)
                if not pending and quote == '"' and not TOOLKIT_HEADER.match(header):
                    opaque.append(f"the header {header} was not found")
            elif (path := pending.pop()) not in found:
                if path.stat().st_size > MAX_FILE_BYTES or not os.access(path, os.R_OK):
                    opaque.append(f"the file {path.name} is too large, or cannot be read")
                    continue
                content = path.read_bytes().replace(b"\r\n", b"\n")
                found[path] = digest(content)
                self.folders.add(path.parent)
                self._includes.update(INCLUDE.findall(content.decode(errors="replace")))
        return found, opaque

    def _matches(self, name: str, folder: bool = False) -> list[Path]:
        exists = os.path.isdir if folder else os.path.isfile
        candidates = (base / os.path.expanduser(name) for base in self.folders)
        return [path.resolve() for path in candidates if exists(path)]
