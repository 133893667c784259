"""The package's imports follow docs/architecture.md, and its types catch mistakes."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest
from toys import ROOT, python

PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "perfkit").rglob("*.py"))
}
HIDE_CUDA = """
import sys
class Hidden:
    def find_spec(self, name, path=None, target=None):
        if name.split(".")[0] in ("cuda", "numba_cuda", "pynvml") or name.startswith("numba.cuda"):
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Hidden())
for name in [name for name in sys.modules if name.split(".")[0] in ("cuda", "numba_cuda")]:
    del sys.modules[name]
"""


def imported(module):
    """Every module that it imports: at the top, in a function, or only for its types."""
    found = set()
    for node in ast.walk(ast.parse(PATHS[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in PATHS else node.module for name in names}
    return found


def ours(module):
    return {name for name in imported(module) if name.split(".")[0] == "perfkit"}


def test_there_is_no_import_circle():
    graph = {module: ours(module) for module in PATHS}
    assert set().union(*graph.values()) <= set(PATHS), "the package must not use its own aliases"
    graphlib.TopologicalSorter(graph).prepare()


def test_each_layer_imports_only_from_those_above_it():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    layers = {place: at for at, row in enumerate(rows) for place in re.findall(r"`(\w+)", row)}
    for module in PATHS.keys() - {"perfkit", "perfkit.__main__"}:
        own = layers[module.split(".")[1]]
        assert all(layers[name.split(".")[1]] <= own for name in ours(module)), module


def test_numba_s_private_api_is_imported_in_one_file():
    private = ("llvmlite", "numba.cuda.", "numba.core")
    users = [module for module in PATHS if any(n.startswith(private) for n in imported(module))]
    assert users == ["perfkit.lang.numba_internals"]


def test_every_folder_and_class_has_a_docstring():
    bare = []
    for module, path in PATHS.items():
        tree = ast.parse(path.read_text())
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
        if path.name != "__main__.py" and not ast.get_docstring(tree):
            bare.append(module)
        if module != "perfkit.runs.records":  # docs/run-format.md describes those.
            bare += [f"{module}.{each.name}" for each in classes if not ast.get_docstring(each)]
    assert bare == []


def test_everything_imports_plans_and_replays_without_the_cuda_packages():
    # A few modules import PyTorch or Triton at the top, and are loaded only for code that uses it.
    optional = re.compile(r"^import (torch|triton)$", re.M)
    modules = [name for name, path in PATHS.items() if not optional.search(path.read_text())]
    story = f"""
import importlib, os
import perfkit as pk
from perfkit.fingerprint import trace
from toys import ROOT, double, on_cpu
for module in {modules}:
    importlib.import_module(module)
os.chdir(ROOT)
problem, variants = pk.builtin("softmax")
run = pk.Study("nn_kernels").compare(problem, variants, [{{"rows": 32, "cols": 1024}}])
print(set(run.frame["status"]), set(on_cpu([double]).frame["status"]), trace(variants).digest)
print(pk.compare(problem, variants, [{{"rows": 1, "cols": 8}}]).frame["reason"][0])
"""
    hidden = python(HIDE_CUDA + story)
    usual = python("import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''" + story)
    replayed, reason = hidden.stdout.splitlines() or pytest.fail(hidden.stderr)
    assert replayed.startswith("{'ok'} {'ok'}") and replayed == usual.stdout.splitlines()[0]
    assert reason == "no GPU: the CUDA packages are not installed"


MISTAKES = """
import perfkit as pk
from perfkit.kernels import moe, row_sum, silu_gate, softmax

run = pk.load("run.jsonl")
run.entries[0].sweep["rounds"]
run.entries[0].sweep["round"]  # wrong
run.entries[0].gates["a"]["max_eror"]  # wrong
run.versus("a", "b", "cold")
run.versus("a", "b", "clod")  # wrong
pk.Variant(print, role="pier")  # wrong
softmax.tuned(1, 2, stream=3)
softmax.tuned.bind(1, 2, 3)
softmax.tuned(1)  # wrong
row_sum.tuned(x=1, out=2)
row_sum.tuned(x=1, y=2)  # wrong
silu_gate.tuned(1, 2)  # wrong
moe.layer.tuned(1, 2)  # wrong
"""


def test_mypy_sees_a_mistyped_key_mode_or_argument(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(MISTAKES)
    command = [sys.executable, "-m", "mypy", "perfkit", str(tmp_path / "user.py")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    flagged = {int(line) for line in re.findall(r"user\.py:(\d+): error", done.stdout)}
    lines = enumerate(MISTAKES.splitlines(), 1)
    assert flagged == {number for number, line in lines if line.endswith("# wrong")}, done.stdout
