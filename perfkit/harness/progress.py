"""Where and when progress bars show."""

import os
import sys
from typing import TextIO

from perfkit.spec.options import CONFIGURATION_VARIABLE


def is_watched() -> bool:
    return "ipykernel" in sys.modules or sys.stderr.isatty()


def screen() -> TextIO:
    """JupyterLab paints stderr red, and a report keeps what goes to stdout."""
    in_lab = "ipykernel" in sys.modules and CONFIGURATION_VARIABLE not in os.environ
    return sys.stdout if in_lab else sys.stderr
