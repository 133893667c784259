"""Collects a run's records, and writes each to its journal as it comes."""

import contextlib
import datetime
import functools
import importlib.metadata
import os
import platform
import subprocess
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from perfkit.device.base import Device, Roof
from perfkit.runs.journal import Journal
from perfkit.runs.records import FORMAT, Record, plain
from perfkit.runs.run import Run

PACKAGES = (
    "perfkit",
    "numpy",
    "numba",
    "numba-cuda",
    "cuda-bindings",
    "nvidia-nvjitlink",
    "torch",
    "triton",
    "cupy",
    "cuda-bench",
)
# Sweeps that follow each other share their roofs for this long.
ROOFS_LAST_S = 600
COOLING_S = 1
_roofs: dict[Device, tuple[float, list[Roof]]] = {}


class Recorder:
    """Without a `journal`, records stay in memory."""

    def __init__(
        self, device: Device | None, parameters: Mapping[str, Any], journal: Journal | None = None
    ) -> None:
        self.device, self.journal = device, journal
        self.records: list[Record] = []
        self.began = time.monotonic()
        self.has_roofs = False
        self.emit(
            "run_start",
            format=FORMAT,
            started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            card=_card(device) if device else None,
            versions=_versions(),
            commit=_commit(),
            parameters=parameters,
        )

    def emit(self, kind: str, /, **fields: Any) -> None:
        record = plain({"record": kind, **fields})
        self.records.append(record)
        if self.journal:
            self.journal.write(record)

    def measure_roofs(self) -> None:
        if self.has_roofs or self.device is None:
            return
        if self.device not in _roofs or time.monotonic() - _roofs[self.device][0] > ROOFS_LAST_S:
            _roofs[self.device] = time.monotonic(), self.device.roofs()
            # The tensor roofs may meet the power cap, which would slow the first shape.
            deadline = time.monotonic() + COOLING_S
            while self.device.conditions().get("throttled") and time.monotonic() < deadline:
                time.sleep(0.02)
        for roof in _roofs[self.device][1]:
            self.emit("roof", name=roof.name, work=roof.work, us=[round(us, 4) for us in roof.us])
        self.has_roofs = True

    def finish(self) -> Run:
        self.emit("run_end", seconds=round(time.monotonic() - self.began, 1))
        return Run(self.records)


def installed(package: str) -> str | None:
    """A package's version, found without importing it."""
    for name in (package, f"{package}-cuda13x", f"{package}-cuda12x"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return None


@functools.cache
def _versions() -> dict[str, str]:
    found = {name: version for name in PACKAGES if (version := installed(name))}
    return {"python": platform.python_version(), **found}


def _card(device: Device) -> dict[str, Any]:
    card = asdict(device.card) | {"short_name": device.card.short_name}
    if device.card.kind == "gpu":
        from perfkit.device import driver, monitor

        with device.active():
            version = monitor.driver_version(driver.bus_id())
        if version:
            card["driver"] = f"{version} ({card['driver']})"
    return card


def _commit() -> str | None:
    """The working folder's commit, with "-dirty" if more than its runs and reports has changed."""

    def git(*arguments: str) -> str:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=10, check=True)
        return done.stdout.decode(errors="replace").strip()

    if given := os.environ.get("PERFKIT_COMMIT"):
        return given
    try:
        changed = git("status", "--porcelain", "-uno", "--", ":/", ":/!data", ":/!reports")
        return git("rev-parse", "--short=12", "HEAD") + ("-dirty" if changed else "")
    except (OSError, subprocess.SubprocessError):
        return None
