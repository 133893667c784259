"""A function as it was at a git revision, as a variant beside the working tree's."""

import dataclasses
import functools
import importlib.util
import inspect
import io
import os
import subprocess
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from perfkit import files, snapshots
from perfkit.errors import UsageError, describe, require
from perfkit.spec import Adapter, Variant


def from_git(revision: str, target: str, /, **settings: Any) -> Variant:
    """Loads `target`, such as "mylib.kernels:softmax", as it was at a branch, tag or commit.

    Its package comes from that revision too, and so do the modules beside the package. The checkout
    and `sys.modules` stay as they are. `settings` go to `Variant`; the name is `softmax@main`.
    """
    module, _, attribute = str(target).partition(":")
    names = [*module.split("."), *attribute.split(".")]
    require(all(map(str.isidentifier, names)), f"{target!r} is not like 'mylib.kernels:softmax'.")
    require(
        names[0] not in snapshots.NEVER_REPLACED, f"pk.from_git cannot load another {names[0]}."
    )
    present = _folder_in_working_tree(names[0])
    repository = _repository(present, Path.cwd())
    commit = _commit(repository, revision)
    folder = _exported(repository, commit, _source_paths(repository, commit, module, present))
    try:
        found = snapshots.load(folder, module, attribute)
    except Exception as error:
        raise UsageError(f"Cannot load {target} at {revision}: {describe(error)}") from error
    is_function = callable(found) and not isinstance(found, type)
    require(is_function, f"{target} is no function at {revision}, but {found!r:.80}.")
    own = found if isinstance(found, Variant) else Variant(found)
    # The harness must see an adapter itself, which says how to call it and to sweep it.
    fn = own.fn if isinstance(own.fn, Adapter) else _pinned(folder, module, attribute)
    return dataclasses.replace(own, fn=fn, **{"name": f"{names[-1]}@{revision}", **settings})


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["git", "-C", folder, *arguments], capture_output=True, check=False)
    except FileNotFoundError:
        raise UsageError("pk.from_git needs git, which is not installed.") from None


def _folder_in_working_tree(top: str) -> Path | None:
    """The folder from which Python would import this package or module today."""
    spec = importlib.util.find_spec(top)
    places = spec and (spec.submodule_search_locations or [str(spec.origin)])
    return Path(next(iter(places))).resolve().parent if places else None


def _repository(*folders: Path | None) -> Path:
    for folder in filter(None, folders):
        if not (done := _git(folder, "rev-parse", "--show-toplevel")).returncode:
            return Path(os.fsdecode(done.stdout.rstrip(b"\r\n"))).resolve()
    raise UsageError(f"pk.from_git found no repository: {done.stderr.decode(errors='replace')}")


def _commit(repository: Path, revision: str) -> str:
    done = _git(repository, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    advice = "In a shallow clone, as CI makes, fetch it first, and name a branch as origin/NAME."
    require(not done.returncode, f"{repository} has no revision {revision!r}. {advice}")
    return done.stdout.decode().strip()


def _source_paths(repository: Path, commit: str, module: str, present: Path | None) -> list[str]:
    """The module's package and its neighbours at that commit, which all lie in one folder."""
    listed = _git(repository, "ls-tree", "-r", "-z", "--name-only", commit).stdout
    paths = [PurePosixPath(os.fsdecode(each)) for each in listed.split(b"\0") if each]
    stem = PurePosixPath(*module.split("."))
    endings = stem.with_suffix(".py").parts, (*stem.parts, "__init__.py")
    roots = [
        PurePosixPath(*path.parts[: -len(ending)])
        for path in paths
        for ending in endings
        if path.parts[-len(ending) :] == ending
    ]
    require(bool(roots), f"{repository} has no module {module} at {commit[:12]}.")
    roots = [root for root in roots if repository / root == present] or roots
    places = ", ".join(map(str, roots))
    require(len(roots) == 1, f"At {commit[:12]}, {module} lies in several folders: {places}.")
    inside = [path.relative_to(roots[0]) for path in paths if path.is_relative_to(roots[0])]
    tops = {
        path.parts[0]
        for path in inside
        if path.parts[0] == stem.parts[0]
        or path.parts[1:] == ("__init__.py",)
        or (len(path.parts) == 1 and path.suffix == ".py")
    }
    return [str(roots[0] / top) for top in sorted(tops)]


def _exported(repository: Path, commit: str, paths: list[str]) -> Path:
    """Returns a folder of the cache that holds those paths. Compilers need the source as files."""
    root = PurePosixPath(paths[0]).parent
    home = files.cache_folder().resolve() / "revisions" / commit
    missing = [path for path in paths if not (home / path).exists()]
    if missing:
        done = _git(repository, "--literal-pathspecs", "archive", commit, "--", *missing)
        require(not done.returncode, f"git archive failed: {done.stderr.decode(errors='replace')}")
        with files.locked(home), tempfile.TemporaryDirectory(dir=home) as draft:
            with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
                archive.extractall(draft, filter="data")
            (home / root).mkdir(parents=True, exist_ok=True)
            for path in missing:
                if (Path(draft) / path).exists() and not (home / path).exists():
                    (Path(draft) / path).rename(home / path)
    return home / root


class _Pinned(functools.partial[Any]):
    """A child process loads it again. By its name, it would get the working tree's function."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _pinned, vars(self)["origin"]


def _pinned(folder: Path, module: str, attribute: str) -> _Pinned:
    found = snapshots.load(folder, module, attribute)
    fn = found.fn if isinstance(found, Variant) else found
    pinned = _Pinned(fn)
    vars(pinned)["origin"] = folder, module, attribute
    for name in ("bind", "bind_copies"):
        if inspect.getattr_static(fn, name, None):
            vars(pinned)[name] = getattr(fn, name)
    return pinned
