"""No change to the measuring code goes in without a decision on the method version."""

import shutil

import pytest
from toys import ROOT

from perfkit.device import tensor_roof, utility_kernels
from perfkit.fingerprint import syntax, trace
from perfkit.harness.method import METHOD_VERSION

ACCEPTED = "592d3bd6e6e91b20"
# Whole folders are listed, so that a new or renamed module in them cannot be missed.
MEASURING = ["dtypes.py", "spec/tolerance.py", "spec/options.py", "driver", "device", "harness"]
MEASURING += ["lang/*.py", "arrays.py", "frontends/modules.py", "frontends/positional.py"]


def method_hash(package):
    """Like a fingerprint, it ignores comments, docstrings, layout and messages."""
    digests = []
    for pattern in MEASURING:
        found = [*package.glob(pattern if pattern.endswith(".py") else f"{pattern}/**/*.py")]
        assert found, f"perfkit/{pattern} has moved. Name its new place in MEASURING."
        for path in found:
            # The compiler's text with spaces is PTX and IR, and anywhere else it is a message.
            skips_prose = path.name not in ("compiler.py", "numba_internals.py")
            summary = syntax.summarize_module(path.read_text("utf-8"), skips_prose)
            digests.append(syntax.digest(summary.text))
    return syntax.digest(" ".join(sorted(digests)))


def test_the_measuring_code_is_the_accepted_one():
    own_kernels = trace(utility_kernels.kernels(90), tensor_roof.kernels(90)).digest
    found = syntax.digest(method_hash(ROOT / "perfkit") + own_kernels)
    assert found == ACCEPTED, (
        "The measuring code has changed: raise the version, or accept the new hash. "
        "If the change can move a time or alter what the gate decides, raise METHOD_VERSION "
        f"(now {METHOD_VERSION}) in perfkit/harness/method.py, which makes every recording stale. "
        f'Either way, then set ACCEPTED = "{found}" in this file.'
    )


@pytest.fixture
def package(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(ROOT / "perfkit", tmp_path / "perfkit", ignore=ignored)


@pytest.mark.parametrize(
    ("name", "old", "new", "matters"),
    [
        ("lang/compiler.py", '"-lineinfo"', '"-lineinfo", "-O0"', True),
        ("harness/timing/rounds.py", "min(wanted, room, LAUNCHES)", "1", True),
        ("harness/check/default_tolerance.py", "EPS_OF_VALUE = 64", "EPS_OF_VALUE = 640", True),
        ("device/gpu_clocks.py", "FLUSH_FACTOR = 4", "FLUSH_FACTOR = 0", True),
        ("harness/check/judge.py", "are wrong", "are not right", False),
        ("harness/check/repeats.py", "it remembers its answers", "it keeps its answers", False),
        ("lang/compiler.py", "PTX did not assemble", "The PTX is wrong", False),
    ],
)
def test_which_edits_change_the_hash(package, name, old, new, matters):
    before = method_hash(package)
    text = (package / name).read_text()
    assert old in text
    (package / name).write_text(text.replace(old, new))
    assert (method_hash(package) != before) == matters


def test_a_module_that_has_moved_is_not_dropped_in_silence(package):
    (package / "spec/tolerance.py").rename(package / "spec/bounds.py")
    with pytest.raises(AssertionError, match=r"tolerance\.py has moved"):
        method_hash(package)
