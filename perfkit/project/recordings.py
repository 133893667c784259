"""Where a project keeps its recordings: data/<gpu>/<study>.jsonl."""

import math
import os
from pathlib import Path

from perfkit.driver import Card
from perfkit.errors import RunFileError
from perfkit.files import BUILT_IN
from perfkit.runs import reader

# ECC and the driver's version move the memory of one kind of card by less than this share.
SAME_MEMORY = 0.1


def path_of(root: Path, gpu: str, study: str) -> Path:
    return root / "data" / gpu / f"{study}.jsonl"


def folder_of(card: Card, root: Path) -> str:
    """The card's short name, unless that holds the recordings of a card with other memory.

    It is then followed by the memory's size, as in `a100-80gb`.
    """
    folder = root / "data" / card.short_name
    taken = any(_has_other_memory(path, card) for path in folder.glob("*.jsonl"))
    return f"{card.short_name}-{round(card.memory_bytes / 2**30)}gb" if taken else card.short_name


def _has_other_memory(recording: Path, card: Card) -> bool:
    try:
        recorded = reader.start_of(recording).get("card")
    except RunFileError:
        return False
    if not recorded:
        return False
    return not math.isclose(recorded["memory_bytes"], card.memory_bytes, rel_tol=SAME_MEMORY)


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
