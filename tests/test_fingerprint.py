import importlib.util
import itertools
import shutil

import pytest
from toys import ROOT, python

from perfkit.fingerprint import fingerprint

SOURCE = '''
from types import SimpleNamespace
from numba import njit
import numpy as np

WIDTH = 4
UNUSED = 1
class Limits:
    most = 5
config = SimpleNamespace(depth=6)
bent = np.vectorize(lambda x: x - 7)
_cache = {}

@njit
def helper(x):
    return x * WIDTH

def make(step):
    def variant(x, extra=1):
        """Says what it does."""
        step2 = Limits.most + config.depth + bent(x)
        _cache[x] = f"{x:>{WIDTH}}"
        return np.abs(helper(x)) + step + extra + first(x)  # a remark
    return variant

first, second = lambda x: x + 1, lambda x: x + 2
variant = make(3)
'''
numbers = itertools.count()


def mark(folder, source):
    path = folder / f"module{next(numbers)}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return fingerprint(module.variant)


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("a remark", "another", False),
        ("Says what it does", "Says more", False),
        ("x * WIDTH", "(\n        x*WIDTH\n    )", False),
        ("UNUSED = 1", "UNUSED = 2", False),
        ("_cache = {}", "_cache = {1: 2}", False),
        ("x + 2", "x + 5", False),
        ("x + 1", "x + 5", True),
        ("WIDTH = 4", "WIDTH = 8", True),
        ("x * WIDTH", "x + WIDTH", True),
        ("most = 5", "most = 6", True),
        ("depth=6", "depth=7", True),
        ("x - 7", "x - 8", True),
        ("make(3)", "make(4)", True),
        ("extra=1", "extra=2", True),
        ("np.abs", "np.exp", True),
        ("@njit", "@njit(fastmath=True)", True),
    ],
)
def test_what_changes_a_fingerprint(tmp_path, old, new, matters):
    assert (mark(tmp_path, SOURCE) != mark(tmp_path, SOURCE.replace(old, new))) == matters


def test_a_fingerprint_is_the_same_on_every_python(tmp_path):
    assert mark(tmp_path, SOURCE) == "cf771bb93c829b33"


def test_built_in_variants_follow_their_primitives_and_the_method_but_not_their_folder(tmp_path):
    def marks(folder):
        done = python(
            f"import sys; sys.path.insert(0, {str(folder)!r}); import perfkit as pk\n"
            "from perfkit.harness.sweep import Options, Sweep\n"
            "sweep = Sweep.checked(*pk.builtin('silu_gate'), [{'n': 4}], Options())\n"
            "print(*(each['fingerprint'] for each in sweep.declaration()['variants']))"
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    def edit(name, old, new):
        path = tmp_path / "perfkit" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
        return [a != b for a, b in zip(marks(tmp_path), original, strict=True)]

    shutil.copytree(
        ROOT / "perfkit", tmp_path / "perfkit", ignore=shutil.ignore_patterns("__pycache__")
    )
    original = marks(ROOT)
    assert edit("device/ptx.py", "shfl.sync.bfly", "shfl.sync.down") == [False] * 7
    assert edit("device/ptx.py", "rcp.approx.ftz", "rcp.rn") == [True] * 4 + [False] * 3
    assert edit("harness/timing.py", "BLOCKS = 8", "BLOCKS = 16") == [True] * 7
