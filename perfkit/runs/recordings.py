"""Where a project keeps its notebooks and its recorded runs, data/<gpu>/<study>.jsonl."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# The built-in studies. A wheel carries a copy of the checkout's.
BUILT_IN = PACKAGE / "_studies" if (PACKAGE / "_studies").is_dir() else PACKAGE.parent


def project_root() -> Path:
    """The nearest folder with `notebooks/`, from here up to the repository's top; or else here."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        marked = any((folder / name).exists() for name in (".git", "pyproject.toml"))
        if (folder / "notebooks").is_dir() and (
            marked or folder == here or here.is_relative_to(folder / "notebooks")
        ):
            return folder
        if (folder / ".git").exists():
            break
    return here


def path_of(root: Path, gpu: str, study: str) -> Path:
    return root / "data" / gpu / f"{study}.jsonl"


def find(root: Path, study: str, built_in: bool = True) -> dict[str, Path]:
    """A study's recordings by card, in falling order of name, which puts h200 before h100.

    The project's own stand before those that came with perfkit.
    """
    paths = {
        folder.name: path
        for home in [*[BUILT_IN] * built_in, root]
        for folder in (home / "data").glob("*")
        if os.path.isfile(path := path_of(home, folder.name, study))
    }
    return dict(sorted(paths.items(), reverse=True))
