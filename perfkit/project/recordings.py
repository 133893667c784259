"""Where a project keeps its recordings: data/<gpu>/<study>.jsonl."""

import os
from pathlib import Path

from perfkit.files import BUILT_IN


def path_of(root: Path, gpu: str, study: str) -> Path:
    return root / "data" / gpu / f"{study}.jsonl"


def find(root: Path, study: str, built_in: bool = True) -> dict[str, Path]:
    """A study's recordings by card, in falling order of name, which puts h200 before h100.

    Where the project has its own recording of a card, that replaces the built-in one.
    """
    homes = [BUILT_IN, root] if built_in else [root]
    paths = {
        folder.name: path
        for home in homes
        for folder in (home / "data").glob("*")
        if os.path.isfile(path := path_of(home, folder.name, study))
    }
    return dict(sorted(paths.items(), reverse=True))
