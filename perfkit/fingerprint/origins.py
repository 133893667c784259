"""Tells the user's own code, which fingerprints follow, from libraries, which count by name."""

import functools
import importlib.util
import itertools
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from perfkit.files import PACKAGE

# These parts of perfkit make up variants, so they are followed like the user's code. The rest of
# perfkit does the measuring, which the method version covers.
FOLLOWED = (
    *("kernels", "ops", "peers", "selftest", "frontends"),
    *("lang/ptx", "lang/reductions.py", "lang/vectors.py"),
)
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


@functools.cache
def in_perfkit(filename: str) -> bool:
    return not filename.startswith("<") and Path(filename).resolve().is_relative_to(PACKAGE)


@functools.cache
def is_library(filename: str) -> bool:
    """A package that pip installed from a folder or a repository counts as the user's own."""
    if filename.startswith("<"):
        return filename.startswith("<frozen")
    path = Path(filename).resolve()
    if in_perfkit(filename):
        return not any(path.is_relative_to(PACKAGE / part) for part in FOLLOWED)
    for folder in path.parents:
        if _holds_installed_packages(folder):
            top = path.relative_to(folder).parts[0].partition(".")[0]
            return top not in _installed_from_source(folder)
    return path.is_relative_to(STANDARD_LIBRARY)


@functools.cache
def _holds_installed_packages(folder: Path) -> bool:
    """`pip install --target` makes such a folder under any name, and it is never a project."""
    if folder.name in ("site-packages", "dist-packages"):
        return True
    project = any((folder / name).exists() for name in (".git", "pyproject.toml", "notebooks"))
    return not project and any(folder.glob("*.dist-info"))


@functools.cache
def _installed_from_source(folder: Path) -> frozenset[str]:
    """The top-level names of packages whose `direct_url.json` names a folder or a repository."""
    names: set[str] = set()
    for record in folder.glob("*.dist-info/direct_url.json"):
        origin = record.read_text("utf-8")
        installer, listing = record.with_name("INSTALLER"), record.with_name("RECORD")
        if not (installer.exists() and listing.exists()) or "conda" in installer.read_text():
            continue  # conda builds every package from a folder.
        if '"dir_info"' in origin or '"vcs_info"' in origin:
            paths = listing.read_text("utf-8").splitlines()
            names |= {path.partition("/")[0].partition(".")[0] for path in paths}
    return frozenset(names)


def public_module(module: str | None) -> str:
    """What tells a library's function from another of its name, such as `scipy.sparse.linalg`.

    Private modules are left out, and so are perfkit's, because code moves between them.
    """
    top, *rest = (module or "").split(".")
    public = itertools.takewhile(lambda part: not part.startswith("_"), rest)
    return top if top == "perfkit" else ".".join([top, *public])


def module_files(dotted: str) -> Iterator[tuple[str, str]]:
    """The name and file of a module and of each package above it, found without importing them."""
    top, *rest = dotted.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return
    while spec:
        if spec.has_location and spec.origin:
            yield spec.name, spec.origin
        if not rest or not spec.submodule_search_locations:
            return
        name = f"{spec.name}.{rest.pop(0)}"
        # The finder is given the last part alone, since it would look a package up in sys.modules.
        spec = PathFinder.find_spec(name.rpartition(".")[2], [*spec.submodule_search_locations])
        if spec:
            spec.name = name
