"""Where perfkit's files lie, and how to write into a folder that other processes share."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# This folder holds the built-in notebooks and recordings. A wheel carries a copy of the checkout's.
BUILT_IN = PACKAGE / "_studies" if (PACKAGE / "_studies").is_dir() else PACKAGE.parent


def project_root() -> Path:
    """The nearest folder with `notebooks/`, from here up to the repository's top; or else here."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        marked = any((folder / name).exists() for name in (".git", "pyproject.toml"))
        inside = folder == here or here.is_relative_to(folder / "notebooks")
        if (folder / "notebooks").is_dir() and (marked or inside):
            return folder
        if (folder / ".git").exists():
            break
    return here


def cache_folder() -> Path:
    if chosen := os.environ.get("PERFKIT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "perfkit"


def replace(path: Path, content: str | bytes) -> None:
    """Writes a file atomically, so that no reader ever sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:6]}.partial")
    try:
        with draft.open("wb") as file:
            file.write(content.encode("utf-8", "replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Admits one process at a time. On a file system without locks, it admits all of them."""
    from filelock import FileLock

    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(folder / ".lock"))
        yield


@contextlib.contextmanager
def temporary_file() -> Iterator[Path]:
    """An empty file that another process may open, which on Windows an open one is not."""
    with tempfile.TemporaryDirectory(prefix="perfkit-") as folder:
        path = Path(folder) / "file"
        path.touch()
        yield path


def shown(path: Path) -> Path:
    """The path as a message should print it: relative, if it lies under the working folder."""
    whole = path.resolve()
    return whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else path
