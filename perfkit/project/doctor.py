"""`perfkit doctor`: what is installed, what the card is, and which recordings are stale."""

import functools
import importlib.util
import platform
import sys

from perfkit import driver
from perfkit.errors import Error, UsageError, describe
from perfkit.files import project_root
from perfkit.harness.recorder import installed
from perfkit.lang.compiler import toolchain
from perfkit.lang.numba_internals import HAS_CUDA
from perfkit.project import dry_run, first_kernel, notebooks, recordings
from perfkit.project.execution import interruptible
from perfkit.project.staleness import state_of
from perfkit.threads import core_count

NEEDED = ("numpy", "numba", "scipy", "pandas", "matplotlib", "papermill", "nbconvert")
OPTIONAL = ("jupyterlab", "cupti-python", "torch", "triton", "cupy", "cuda-bench")


def doctor() -> int:
    """Returns 1 if a package is missing or broken, or a recording is stale."""
    fine = True
    _line("python", platform.python_version())
    for name in (*NEEDED, *OPTIONAL):
        version = installed(name) or ("installed" if importlib.util.find_spec(name) else None)
        _line(name, version or ("not installed (optional)" if name in OPTIONAL else "MISSING"))
        fine &= bool(version) or name in OPTIONAL
    try:
        _line("card", _card())
        _check_compiler()
    except Exception as error:
        _line("CUDA", f"BROKEN: {error if isinstance(error, Error) else describe(error)}")
        fine = False
    found = []
    for path in notebooks.own_paths(project_root()):
        try:
            found.append(notebooks.Notebook.read(path))
        except UsageError as error:
            _line("notebook", str(error))
            fine = False
    if _any_stale(found):
        print("\n`perfkit report --stale` on a GPU records what is stale.")
        fine = False
    return 0 if fine else 1


def _check_compiler() -> None:
    """Compiles a kernel afresh, and runs it if there is a GPU."""
    if not HAS_CUDA and sys.platform != "linux":
        _line("compiler", "none on this system, which can replay, and measure on the CPU")
        return
    _line("compiler", toolchain())
    _line("kernel", first_kernel.compile_and_run())


def _any_stale(found: list[notebooks.Notebook]) -> bool:
    """Prints the state of each recording of these notebooks, with the reasons for it."""
    recorded = [(each, recordings.find(project_root(), each.name, each.built_in)) for each in found]
    jobs = {
        path: functools.partial(dry_run.doubts, notebook, path)
        for notebook, paths in recorded
        for path in paths.values()
    }
    checks = dict(zip(jobs, interruptible([*jobs.values()], core_count()), strict=True))
    states = []
    for notebook, paths in recorded:
        if not paths:
            _line("recording", f"{notebook.name}: none yet")
        for card, path in paths.items():
            states.append(state_of(checks[path]))
            _line("recording", f"{card}/{notebook.name}: {states[-1].replace('stale', 'STALE')}")
            for doubt in checks[path]:
                _line("", f"  {' '.join(doubt.text.split())}")
    return "stale" in states


def _line(label: str, text: str) -> None:
    print(f"{label:11} {text}")


def _card() -> str:
    if reason := driver.why_no_gpu():
        return f"{reason}; reports come from the recordings"
    card = driver.card()
    return (
        f"{card.name} ({card.short_name}), sm_{card.arch}, {card.processors} multiprocessors, "
        f"{card.cache_bytes >> 20} MiB of L2, {card.memory_bytes >> 30} GiB, {card.driver}"
    )
