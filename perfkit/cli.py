"""The command line: arguments and exit codes.

0 is fine. 1 is a failed gate, a failed notebook, a regression or a stale recording. 2 is bad usage
or input.
"""

import argparse
import math
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from perfkit.errors import Error, UsageError

# A shell gives this exit code for SIGPIPE, which Windows lacks.
BROKEN_PIPE = 141
FORMATS = ("table", "csv", "markdown")
EXPLAIN = "also say why each variant is slow, from a trace and hardware counters"


def percent(text: str) -> float:
    if not 0 <= (value := float(text.removesuffix("%"))) < math.inf:
        raise ValueError(text)
    return value / 100


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        "perfkit", description="Is a GPU kernel right, is it faster, and how far from the limit?"
    )
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about)

    report = command("report", "run notebooks into HTML reports: on a GPU, or else from recordings")
    add = report.add_argument
    add("notebooks", nargs="*", metavar="NOTEBOOK", help="a name or a path; by default, all")
    add("-p", action="append", default=[], metavar="NAME=VALUE", help="set a parameter")
    add("-f", type=Path, metavar="PARAMETERS.yaml", help="set parameters from a file")
    add("--quick", action="store_true", help="few rounds at each problem's first shape")
    add("--explain", action="store_true", help=EXPLAIN)
    add("--out", type=Path, metavar="DIR", help="write here instead")
    add("--gpu", type=int, metavar="N", help="measure on this card, counted from 0")
    source = report.add_mutually_exclusive_group().add_argument
    source("--recorded", action="store_true", help="render the recordings even with a GPU")
    source("--stale", action="store_true", help="only notebooks whose recording is stale")

    add = command("bench", "check and time solutions of a KernelBench task").add_argument
    add("task", type=Path, metavar="TASK.py", help="has Model, get_init_inputs and get_inputs")
    add("solutions", type=Path, nargs="*", metavar="SOLUTION.py", help="has ModelNew")
    add("--device", choices=("gpu", "cpu"), default="gpu")
    add("--eval", action="store_true", help="put the modules into eval mode")
    add("--tolerance", type=float, metavar="X", help="allow this relative error instead")
    add(
        "--bytes", type=float, metavar="N", help="the true traffic, if inputs are read only in part"
    )
    add("--flops", type=float, metavar="N", help="the true count, if PyTorch's is wrong")
    add("--explain", action="store_true", help=EXPLAIN)
    add("--save", type=Path, metavar="RUN", help="also write a run file")

    add = command("show", "print a run file").add_argument
    add("run", type=Path, metavar="RUN", help="a run file")
    add("--format", choices=FORMATS, default="table")
    add("--problem", metavar="NAME", help="keep only this problem")
    add("--mode", metavar="MODE", help="keep only this mode")

    add = command("diff", "say what changed between two run files, or two folders").add_argument
    add("old", type=Path, metavar="OLD")
    add("new", type=Path, metavar="NEW")
    add("--format", choices=FORMATS, default="table")
    add("--html", type=Path, metavar="FILE", help="also write a page with a plot")
    add("--drift", type=percent, metavar="PERCENT", help="allow every row this much instead")
    add(
        "--fail-on-regression",
        action="store_true",
        help="exit 1 on one, or on a newly failing gate",
    )
    add("--fail-on-missing", action="store_true", help="exit 1 if a row has vanished or is skipped")

    add = command("new", "write NAME.ipynb, a working notebook to start from").add_argument
    add("name", metavar="NAME")
    add("--template", choices=("numba", "pytorch"), default="numba")

    command("doctor", "say what is installed, what the card is, and which recordings are stale")
    return top


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")  # The terminal may have no µ.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell(message)
            code = _run(arguments)
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # The reader has gone, as `| head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (Error, OSError) as error:
        _tell(error)
        return 2
    except KeyboardInterrupt as interrupt:
        _tell(f"interrupted. Earlier recordings and reports are untouched. {interrupt}")
        return 128 + signal.SIGINT


def _tell(message: object) -> None:
    print("perfkit:", *str(message).split(), file=sys.stderr)


def _run(given: argparse.Namespace) -> int:
    """Each command imports only what it needs."""
    if given.command == "doctor":
        from perfkit.project.doctor import doctor

        return doctor()
    if given.command == "new":
        from perfkit.project.notebooks import create

        return create(given.name, given.template)
    if given.command == "bench":
        from perfkit.frontends.task_files import bench_task

        names = "tolerance", "bytes", "flops", "save", "explain"
        settings = {name: getattr(given, name) for name in names}
        return bench_task(given.task, given.solutions, given.device, given.eval, **settings)
    if given.command == "report":
        from perfkit.project import parameters
        from perfkit.project.report import Request, report

        if given.gpu is not None and not given.recorded:
            _pick_card(given.gpu)
        names = "quick", "recorded", "stale", "out", "explain"
        flags = {name: getattr(given, name) for name in names}
        return report(Request(given.notebooks, parameters.gather(given.f, given.p), **flags))
    from perfkit.project import review

    if given.command == "show":
        return review.show(given.run, given.format, given.problem, given.mode)
    options = given.format, given.html, given.drift, given.fail_on_regression
    return review.diff(given.old, given.new, *options, given.fail_on_missing)


def _pick_card(number: int) -> None:
    """Counts as nvidia-smi does, or among the cards that a scheduler has made visible."""
    from perfkit import driver

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = None if visible is None else [card for card in visible.split(",") if card]
    if number < 0 or (cards is not None and number >= len(cards)):
        raise UsageError(f"There is no card {number}: CUDA_VISIBLE_DEVICES is {visible!r}.")
    if cards is None:
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    os.environ["CUDA_VISIBLE_DEVICES"] = str(number) if cards is None else cards[number]
    if reason := driver.why_no_gpu():
        raise UsageError(f"There is no card {number} ({reason}).")
