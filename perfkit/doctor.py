"""`perfkit doctor`: what is installed, what the card is, and which recordings are stale."""

import importlib.util
import platform
from concurrent.futures import ThreadPoolExecutor

from perfkit import cores
from perfkit.errors import UsageError, describe
from perfkit.harness.recorder import installed
from perfkit.project import notebooks, rehearsal
from perfkit.runs import recordings

NEEDED = ("numpy", "numba", "numba-cuda", "scipy", "pandas", "matplotlib", "papermill", "nbconvert")
OPTIONAL = ("jupyterlab", "torch", "triton", "cupy", "cuda-bench")


def doctor() -> int:
    """Gives 1 if something needed is missing or a recording is stale. No GPU is no fault."""
    fine = True
    _line("python", platform.python_version())
    for name in (*NEEDED, *OPTIONAL):
        version = installed(name) or ("installed" if importlib.util.find_spec(name) else None)
        _line(name, version or ("not installed (optional)" if name in OPTIONAL else "MISSING"))
        fine &= bool(version) or name in OPTIONAL
    try:
        _line("compiler", _compiler())
        _line("card", _card())
    except Exception as error:
        _line("CUDA", f"BROKEN: {describe(error)}")
        fine = False
    root = recordings.project_root()
    found = []
    for path in notebooks.paths(root):
        try:
            found.append(notebooks.Notebook.read(path))
        except UsageError as error:
            _line("notebook", str(error))
            fine = False
    held = [(each, recordings.find(root, each.name, each.built_in)) for each in found]
    with ThreadPoolExecutor(cores.count()) as pool:  # Each check is a process.
        checks = {
            path: pool.submit(rehearsal.staleness, notebook, path)
            for notebook, paths in held
            for path in paths.values()
        }
        for notebook, paths in held:
            if not paths:
                _line("recording", f"{notebook.name}: none yet")
            for card, path in paths.items():
                reasons = checks[path].result()
                _line("recording", f"{card}/{notebook.name}: {'STALE' if reasons else 'current'}")
                for reason in reasons:
                    _line("", f"  {reason}")
                fine &= not reasons
    if not fine:
        print("\n`perfkit report --stale` on a GPU records what is stale.")
    return 0 if fine else 1


def _line(label: str, text: str) -> None:
    print(f"{label:12}{text}")


def _compiler() -> str:
    from cuda.bindings import nvjitlink, nvvm

    return "NVVM {}.{}, nvJitLink {}.{}".format(*nvvm.version(), *nvjitlink.version())


def _card() -> str:
    from perfkit.device import driver

    if reason := driver.why_no_gpu():
        return f"{reason}; reports come from the recordings"
    card = driver.card()
    return (
        f"{card.name} ({card.short_name}), sm_{card.arch}, {card.processors} multiprocessors, "
        f"{card.cache_bytes >> 20} MiB of L2, {card.memory_bytes >> 30} GiB, {card.driver}"
    )
