"""Finds Nsight Compute, says how to call it, and reads the report that it leaves."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perfkit.errors import Error
from perfkit.profile import ncu_reader

INSTALL = "ncu is not installed. Install Nsight Compute, and put its ncu on the PATH"
PERMIT = (
    "this user may not read them. Run as root (in a container, with --cap-add SYS_ADMIN), or load "
    "the nvidia module with NVreg_RestrictProfilingToAdminUsers=0"
)
READING_S = 120
METRICS = list(ncu_reader.METRICS.values())


def find() -> Path | None:
    """The ncu on the PATH, or else the one of the CUDA toolkit."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    found = shutil.which("ncu") or shutil.which("ncu", path=toolkit)
    return Path(found) if found else None


def command(
    ncu: Path,
    report: Path,
    metrics: Sequence[str],
    cold: bool,
    symbols: Sequence[str] = (),
    most: int = 0,
) -> list[str]:
    """What goes before a program. With `symbols`, it profiles just their first `most` launches."""
    words = [str(ncu), "--export", str(report).replace("%", "%%"), "--force-overwrite"]
    words += ["--config-file", "off", "--clock-control", "none", "--profile-from-start", "off"]
    words += ["--target-processes", "application-only", "--apply-rules", "no"]
    words += ["--cache-control", "all" if cold else "none", "--section", "SourceCounters"]
    words += ["--metrics", ",".join(metrics)]
    if symbols:
        pattern = "|".join(re.sub(r"[^\w*]", ".", symbol).replace("*", ".*") for symbol in symbols)
        words += ["--kernel-name-base", "mangled", "--kernel-name", f"regex:^({pattern})$"]
        words += ["--launch-count", str(most)]
    return words


def why_failed(log: str) -> str:
    """One line, from what ncu printed."""
    if "ERR_NVGPUCTRPERM" in log:
        return PERMIT
    errors = re.findall(r"^==ERROR== (.*)", log, re.M)
    return f"ncu failed: {errors[0].rstrip('. ')[:300]}" if errors else ""


def unknown_metric(log: str) -> str | None:
    """The metric that ncu has refused, if that is why it failed."""
    found = re.search(
        r"Failed to find metric (?:regex:\^)?([\w.\\]+?)(?:\\\.\(|\$?\s*$)", log, re.M
    )
    return found[1].replace("\\", "") if found else None


def read(ncu: Path, report: Path, metrics: Sequence[str]) -> list[dict[str, Any]]:
    """Each profiled launch. ncu's reader runs in its own process, as it can crash beside CUPTI."""
    # A toolkit's bin/ncu is a script, which starts the one in a folder beside bin.
    home = ncu.resolve().parent
    homes = [home, *sorted(home.parent.glob("nsight-compute*"), reverse=True)]
    homes += sorted(Path("/opt/nvidia/nsight-compute").glob("*"), reverse=True)
    folders = [each / "extras/python" for each in homes if (each / "extras/python").is_dir()]
    if not folders:
        raise Error("this Nsight Compute lacks its folder extras/python, which reads its reports")
    words = [sys.executable, "-I", ncu_reader.__file__, str(folders[0]), str(report), *metrics]
    done = subprocess.run(words, capture_output=True, text=True, timeout=READING_S)
    if done.returncode:
        raise Error(f"ncu's report cannot be read: {done.stderr.strip().rpartition(chr(10))[2]}")
    return list(json.loads(done.stdout))
