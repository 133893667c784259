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
from typing import cast

from perfkit import driver
from perfkit.device.base import Device, Roof
from perfkit.driver import nvml
from perfkit.harness.method import METHOD_VERSION
from perfkit.report.run import Run
from perfkit.runs.journal import Journal
from perfkit.runs.records import FORMAT, CardRecord, Record, RoofRecord, RunEnd, RunStart, plain

PACKAGES = (
    "perfkit",
    "numpy",
    "numba",
    "numba-cuda",
    "cuda-bindings",
    "nvidia-nvjitlink",
    "nvidia-nvjitlink-cu12",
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
    """Collects one run. Without a `journal`, its records stay in memory.

    notebook: the path in the project of the notebook that is running, if that is known.
    """

    def __init__(
        self,
        device: Device | None,
        parameters: Mapping[str, object],
        journal: Journal | None = None,
        notebook: str = "",
    ) -> None:
        self.device = device
        self.journal = journal
        self.notebook = notebook
        self.records: list[Record] = []
        self._began = time.monotonic()
        self._has_roofs = False
        self.emit(
            RunStart(
                record="run_start",
                format=FORMAT,
                method=METHOD_VERSION,
                multi_stream=bool(device and device.card.kind == "gpu"),
                started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
                card=_card(device) if device else None,
                versions=_versions(),
                commit=_commit(),
                parameters=dict(parameters),
            )
        )

    def emit(self, record: Record) -> None:
        record = plain(record)
        self.records.append(record)
        if self.journal:
            self.journal.write(record)

    def last_sweep(self) -> list[Record]:
        starts = [at for at, each in enumerate(self.records) if each["record"] == "sweep"]
        return self.records[starts[-1] :]

    def measure_roofs(self) -> None:
        if self._has_roofs or self.device is None:
            return
        if self.device not in _roofs or time.monotonic() - _roofs[self.device][0] > ROOFS_LAST_S:
            _roofs[self.device] = time.monotonic(), self.device.roofs()
            # The tensor roofs may meet the power cap, which would slow the first shape.
            deadline = time.monotonic() + COOLING_S
            while self.device.conditions().get("throttled") and time.monotonic() < deadline:
                time.sleep(0.02)
        for roof in _roofs[self.device][1]:
            times = [round(us, 4) for us in roof.us]
            self.emit(RoofRecord(record="roof", name=roof.name, work=roof.work, us=times))
        self._has_roofs = True

    def finish(self) -> Run:
        self.emit(RunEnd(record="run_end", seconds=round(time.monotonic() - self._began, 1)))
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


def _card(device: Device) -> CardRecord:
    card = cast(CardRecord, asdict(device.card) | {"short_name": device.card.short_name})
    if device.card.kind == "gpu":
        with device.active():
            version = nvml.driver_version(driver.bus_id())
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
