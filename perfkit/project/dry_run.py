"""A dry run replays a notebook as far as that measures, to check a recording or list kernels."""

import contextlib
import dataclasses
import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, cast

from perfkit import files
from perfkit.driver import Card
from perfkit.project import kernel_lists
from perfkit.project.configuration import RunConfiguration
from perfkit.project.execution import NotebookFailed, execute
from perfkit.project.notebooks import Notebook
from perfkit.project.staleness import Doubt, State, state_of

if TYPE_CHECKING:
    from perfkit.lang import Kernel


def doubts(notebook: Notebook, recording: Path) -> list[Doubt]:
    """Whatever keeps the recording from being current. It may compile kernels to find out."""
    with files.temporary_file() as file:
        configuration = RunConfiguration(
            replay_from=str(recording.resolve()), doubts_to=str(file), compiles=True
        )
        failure = []
        try:
            execute(notebook.until_finished(), {}, configuration, quiet=True)
        except NotebookFailed as error:
            last_line = str(error).strip().rpartition("\n")[2]
            # A package that this machine lacks says nothing about the code.
            lacks_package = last_line.startswith("ModuleNotFoundError")
            text = f"the notebook cannot replay it: {last_line}"
            failure = [Doubt("unknown" if lacks_package else "stale", text)]
        return Doubt.all_in(str(file)) + failure


def state(notebook: Notebook, recording: Path) -> State:
    """For a built-in notebook, a definite answer is cached until perfkit's files change."""
    if not notebook.built_in:  # Any other may import code from anywhere.
        return state_of(doubts(notebook, recording))
    digest = hashlib.sha256()
    for path in (notebook.path, recording, *sorted(files.PACKAGE.rglob("*.py"))):
        digest.update(path.read_bytes())
    cached = files.cache_folder() / "staleness" / digest.hexdigest()[:32]
    with contextlib.suppress(OSError):
        return cast(State, cached.read_text())
    found = state_of(doubts(notebook, recording))
    with contextlib.suppress(OSError):
        if found != "unknown":
            files.replace(cached, found)
    return found


def kernels(notebook: Notebook, recording: Path, card: Card) -> list["Kernel"]:
    """The built-in kernels that measuring on `card` would need. The recording may be any card's."""
    with files.temporary_file() as file:
        configuration = RunConfiguration(
            replay_from=str(recording.resolve()),
            kernels_to=str(file),
            card=dataclasses.asdict(card),
        )
        with contextlib.suppress(NotebookFailed):  # Measuring will report whatever is wrong.
            execute(notebook.until_finished(), {}, configuration, quiet=True)
        return kernel_lists.read(file)
