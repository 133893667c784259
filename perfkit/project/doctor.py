"""`perfkit doctor`: what is installed, what the card is, and which recordings are stale."""

import importlib.util
import platform
from concurrent.futures import ThreadPoolExecutor

from perfkit import driver
from perfkit.errors import UsageError, describe
from perfkit.files import project_root
from perfkit.harness.recorder import installed
from perfkit.lang.compiler import toolchain
from perfkit.project import dry_run, notebooks, recordings
from perfkit.project.staleness import state_of
from perfkit.threads import core_count

NEEDED = ("numpy", "numba", "numba-cuda", "scipy", "pandas", "matplotlib", "papermill", "nbconvert")
OPTIONAL = ("jupyterlab", "torch", "triton", "cupy", "cuda-bench")


def doctor() -> int:
    """Returns 1 if a needed package is missing or a recording is stale. It needs no GPU."""
    fine = True
    _line("python", platform.python_version())
    for name in (*NEEDED, *OPTIONAL):
        version = installed(name) or ("installed" if importlib.util.find_spec(name) else None)
        _line(name, version or ("not installed (optional)" if name in OPTIONAL else "MISSING"))
        fine &= bool(version) or name in OPTIONAL
    try:
        _line("compiler", toolchain())
        _line("card", _card())
    except Exception as error:
        _line("CUDA", f"BROKEN: {describe(error)}")
        fine = False
    found = []
    for path in notebooks.paths(project_root()):
        try:
            found.append(notebooks.Notebook.read(path))
        except UsageError as error:
            _line("notebook", str(error))
            fine = False
    if _any_stale(found):
        print("\n`perfkit report --stale` on a GPU records what is stale.")
        fine = False
    return 0 if fine else 1


def _any_stale(found: list[notebooks.Notebook]) -> bool:
    """Prints the state of each recording of these notebooks, with the reasons for it."""
    recorded = [(each, recordings.find(project_root(), each.name, each.built_in)) for each in found]
    states = []
    with ThreadPoolExecutor(core_count()) as pool:  # Each dry run has a process of its own.
        checks = {
            path: pool.submit(dry_run.findings, notebook, path)
            for notebook, paths in recorded
            for path in paths.values()
        }
        for notebook, paths in recorded:
            if not paths:
                _line("recording", f"{notebook.name}: none yet")
            for card, path in paths.items():
                findings = checks[path].result()
                states.append(state_of(findings))
                _line(
                    "recording", f"{card}/{notebook.name}: {states[-1].replace('stale', 'STALE')}"
                )
                for finding in findings:
                    _line("", f"  {' '.join(finding.text.split())}")
    return "stale" in states


def _line(label: str, text: str) -> None:
    print(f"{label:12}{text}")


def _card() -> str:
    if reason := driver.why_no_gpu():
        return f"{reason}; reports come from the recordings"
    card = driver.card()
    return (
        f"{card.name} ({card.short_name}), sm_{card.arch}, {card.processors} multiprocessors, "
        f"{card.cache_bytes >> 20} MiB of L2, {card.memory_bytes >> 30} GiB, {card.driver}"
    )
