"""`perfkit show` and `perfkit diff`: run files for a terminal, a sheet or a pull request."""

from pathlib import Path

from perfkit import files
from perfkit.errors import UsageError, unknown
from perfkit.report import markup, pages
from perfkit.report.diff import Diff
from perfkit.report.run import load
from perfkit.runs.diff import Pair


def show(path: Path, form: str, problem: str | None, mode: str | None) -> int:
    run = load(path)
    if mode and mode not in (modes := list(run.select(problem).frame["mode"].unique())):
        raise unknown(f"mode of {path.name},", mode, modes)
    run = run.select(problem, modes=mode) if problem or mode else run
    if form == "csv":
        print(markup.csv(run.frame), end="")
    else:
        print(run.markdown() if form == "markdown" else run.section.summary(every_mode=True).text)
    return 0


def diff(
    old: Path,
    new: Path,
    form: str,
    page: Path | None,
    drift: float | None,
    fails: bool,
    fails_on_missing: bool = False,
) -> int:
    paths = _paired(old, new)
    if page and page.exists() and not pages.is_ours(page):
        raise UsageError(f"{page} exists, and is no page of perfkit's. Choose another name.")
    found = Diff(
        [Pair(name, *(load(p) if p else None for p in both)) for name, both in paths.items()], drift
    )
    if page:
        content = found.answer() + found.plot().block() + found.details()
        files.replace(page, pages.page("diff.html.j2", title="What changed?", content=content))
    if form == "csv":
        print(markup.csv(found.frame), end="")
    else:
        print(markup.comment(found.summary) if form == "markdown" else found.summary().text)
    if fails_on_missing and (found.frame["change"] == "missing").any():
        return 1
    if fails and not found.alarming:  # A check must not pass because it saw nothing.
        if found.frame["ratio"].isna().all():
            raise UsageError("No row has a time in both runs, so nothing was checked.")
        if cut := [pair.study for pair in found.pairs if pair.new and not pair.new.complete]:
            raise UsageError(f"The new run of {cut[0]} was cut off, so it was not wholly checked.")
    return int(fails and found.alarming)


def _paired(old: Path, new: Path) -> dict[str, tuple[Path | None, Path | None]]:
    """Files pair by their place in the folder, or else by their name if that leaves no doubt."""
    if not old.is_dir() and not new.is_dir():
        return {new.stem: (old, new)}
    olds, news = _run_files(old), _run_files(new)
    lone = [
        [name for name in own if name not in other] for own, other in ((olds, news), (news, olds))
    ]
    for name in lone[0]:
        before, after = (
            [each for each in side if Path(each).name == Path(name).name] for side in lone
        )
        if len(before) == len(after) == 1:
            olds[after[0]] = olds.pop(name)
    return {name: (olds.get(name), news.get(name)) for name in sorted(olds | news)}


def _run_files(folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        what = "is a file" if folder.exists() else "does not exist"
        raise UsageError(f"Give two run files or two folders: {folder} {what}.")
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if not (paths := [*folder.rglob("*.jsonl.gz"), *folder.rglob("*.jsonl")]):
        raise UsageError(f"There is no run file (*.jsonl) in {folder}.")
    return {path.relative_to(folder).as_posix().rpartition(".jsonl")[0]: path for path in paths}
