"""How much memory this process may still take, in a container or a scheduler's job too."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

MEMBERSHIPS = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


class Version(NamedTuple):
    """What one version of cgroups calls its memory's limit, its use, and its idle file cache."""

    limit: str
    usage: str
    reclaimable: str


VERSION_2 = Version("memory.max", "memory.current", "inactive_file")
VERSION_1 = Version("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def host_free_bytes() -> int:
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    """Every ancestor's limit binds too. A container sees its own cgroup at the mount itself."""
    memberships = MEMBERSHIPS.read_text() if MEMBERSHIPS.exists() else ""
    for controllers, own in re.findall(r"^\d+:([^:]*):/(.*)$", memberships, re.M):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, version = (MOUNT / "memory", VERSION_1) if controllers else (MOUNT, VERSION_2)
        for group in (Path(own), *Path(own).parents):
            # A group without a limit has no such files, or has "max" in them.
            with contextlib.suppress(OSError, ValueError):
                yield _room(mount / group, version)


def _room(folder: Path, version: Version) -> int:
    limit, usage = (int((folder / name).read_text()) for name in (version.limit, version.usage))
    statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return max(limit - usage + int(statistics.get(version.reclaimable, 0)), 0)
