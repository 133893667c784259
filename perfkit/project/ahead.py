"""Compiles several notebooks' kernels together, which would else be compiled a sweep at a time.

It only fills caches. Whatever fails here is left for the notebook itself to do, and to report.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from perfkit import cores
from perfkit.harness.study import Orders
from perfkit.project import rehearsal
from perfkit.project.execution import child_environment
from perfkit.project.tasks import Task

CHILD = "import sys; from perfkit.project.ahead import fill_caches; fill_caches(*sys.argv[1:])"


def needs(tasks: Sequence[Task]) -> dict[Task, bytes]:
    """For each, a line for every kernel and library that it is going to need."""

    def of(task: Task) -> bytes:
        return rehearsal.in_child(task.notebook, Orders(plans=True, parameters=task.parameters))[0]

    return dict(zip(tasks, cores.each(of, tasks), strict=True))


@contextmanager
def compiling(lines: bytes, arch: int, quietly: bool) -> Iterator[None]:
    """In a child, which the block's end waits for. `quietly`, it keeps to half of the cores."""
    with tempfile.NamedTemporaryFile(prefix="perfkit-") as file:
        file.write(lines)
        file.flush()
        command = [sys.executable, "-c", CHILD, file.name, str(arch), "quietly" * quietly]
        environment = os.environ | child_environment(Orders())
        with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL):
            yield


def fill_caches(path: str, arch: str, quietly: str) -> None:
    from perfkit.device import compiler, gpu

    if quietly:
        own = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, own[len(own) // 2 :])
        os.nice(19)
    with open(path) as lines:
        needed = [pickle.loads(bytes.fromhex(line)) for line in dict.fromkeys(lines)]
    # A first import also reads a library from disk and compiles its Python, which takes long.
    libraries = [each for each in needed if isinstance(each, str) and quietly]
    importing = [subprocess.Popen([sys.executable, "-c", f"import {name}"]) for name in libraries]
    kernels = [each for each in needed if not isinstance(each, str) and not each.why_not(int(arch))]
    compiler.compile_kernels([*gpu.own_kernels(int(arch)), *kernels], int(arch))
    for process in importing:
        process.wait()
