"""Where a project keeps its recorded runs: data/<gpu>/<study>.jsonl."""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def project_root() -> Path:
    """The nearest folder from here up that has `notebooks/`, or else perfkit's own checkout."""
    here = Path.cwd()
    folders = [here, *here.parents, CHECKOUT]
    return next((folder for folder in folders if (folder / "notebooks").is_dir()), here)


def path_of(root: Path, gpu: str, study: str) -> Path:
    return root / "data" / gpu / f"{study}.jsonl"


def find(root: Path, study: str) -> dict[str, Path]:
    """A study's recordings by card, in falling order of name, which puts h200 before h100."""
    cards = sorted((folder.name for folder in (root / "data").glob("*")), reverse=True)
    paths = {card: path_of(root, card, study) for card in cards}
    return {card: path for card, path in paths.items() if path.is_file()}
