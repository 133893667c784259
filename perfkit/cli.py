"""The command line: arguments and exit codes.

0 is fine. 1 is a failed gate, a failed notebook or a stale recording. 2 is bad usage or input.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from perfkit.errors import Error


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        "perfkit", description="Is a GPU kernel right, is it faster, and how far from the limit?"
    )
    commands = top.add_subparsers(dest="command", required=True)
    about = "run notebooks into HTML reports: measured on a GPU, else from the recordings"
    report = commands.add_parser("report", help=about, description=about)
    add = report.add_argument
    add("notebooks", nargs="*", metavar="NOTEBOOK", help="a name or a path; by default, all")
    add("-p", action="append", default=[], metavar="NAME=VALUE", help="set a parameter")
    add("-f", type=Path, metavar="PARAMETERS.yaml", help="set parameters from a file")
    add("--quick", action="store_true", help="few rounds at each problem's first shape")
    add("--out", type=Path, metavar="DIR", help="write here instead")
    source = report.add_mutually_exclusive_group().add_argument
    source("--recorded", action="store_true", help="render the recordings even with a GPU")
    source("--stale", action="store_true", help="only notebooks whose recording is stale")
    about = "say what is installed, what the card is, and which recordings are stale"
    commands.add_parser("doctor", help=about, description=about)
    return top


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        if arguments.command == "doctor":
            from perfkit.doctor import doctor

            return doctor()
        from perfkit.project import parameters
        from perfkit.project.report import Request, report

        given = parameters.gather(arguments.f, arguments.p)
        flags = {name: getattr(arguments, name) for name in ("quick", "recorded", "stale", "out")}
        return report(Request(arguments.notebooks, given, **flags))
    except (Error, OSError) as error:
        print(f"perfkit: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(
            "perfkit: interrupted. Earlier recordings and reports are untouched.", file=sys.stderr
        )
        return 130
