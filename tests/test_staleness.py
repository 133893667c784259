"""What makes a recording stale, and what keeps the kernel cache from serving old code."""

import json
import os
import shutil
import subprocess
import sys

import nbformat
import pytest
from toys import CARD, ROOT, add, doubling, made_up, on_cpu, python

import perfkit as pk
from perfkit import catalog
from perfkit.cli import main
from perfkit.fingerprint import trace
from perfkit.harness.method import METHOD_VERSION
from perfkit.harness.sweep import Sweep
from perfkit.project.replay import replay
from perfkit.spec import Options

SWEEP = """
import sys; sys.path.insert(0, {folder!r})
import json, types
import perfkit as pk
from perfkit.driver import Card
from perfkit.harness import compiling
from perfkit.harness.check.case import Case
from perfkit.harness.sweep import Sweep
from perfkit.lang import cache, compiler
from perfkit.project.replay import replay
from perfkit.spec import Options
from toys import CARD, made_up

problem, variants = pk.builtin("silu_gate", ["per_element", "tuned"])
sweep = Sweep.checked(problem, variants, [{{"n": 4096}}], Options())
"""
# This makes the records that a GPU would, apart from the times.
RECORD = """
card = Card(**{{k: v for k, v in CARD.items() if k != "short_name"}})
device = types.SimpleNamespace(card=card, peer_access=True, why_not=lambda library: None)
cache.compile_kernels([k for v in sweep.variants for k in v.kernels(n=4096)], 90)
builds = compiling.builds(Case(problem, {{"n": 4096}}, 0), sweep.variants, device)
run = made_up({{4096: dict.fromkeys(variants, 2)}}, "silu_gate")
run.entries[0].sweep.update(sweep.declaration())
run.entries[0].case.update(builds=builds, toolchain=compiler.toolchain())
run.save({path!r})
"""
CHECK = """
for compiles in (False, True):
    sweep_record, *_ = replay(pk.load({path!r}), sweep, compiles=compiles)[0]
    for each in sweep_record["variants"]:
        print("stale" if each.get("stale") else "unknown" if "unknown" in each else "current")
"""


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "run.jsonl"
    done = python((SWEEP + RECORD).format(folder=str(ROOT), path=str(path)))
    assert done.returncode == 0, done.stderr
    return path


def states_after(folder, recording, *edits):
    """The two variants' states by a plain replay, and then by one that may compile."""
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "perfkit", folder / "perfkit", ignore=ignored)
    for name, old, new in edits:
        assert old in (package / name).read_text()
        (package / name).write_text((package / name).read_text().replace(old, new))
    done = python((SWEEP + CHECK).format(folder=str(folder), path=str(recording)))
    assert done.returncode == 0, done.stderr
    return " ".join(done.stdout.split())


REWORDINGS = [
    ("kernels/parts/operands.py", "must be contiguous.", "has to be contiguous!"),
    ("kernels/parts/variants.py", "it needs a GPU", "it runs only on a GPU"),
    ("harness/check/judge.py", "are wrong", "are not right"),
    ("lang/compiler.py", "PTX did not assemble", "The PTX is wrong"),
    ("lang/ptx/warp.py", "shfl.sync.bfly", "shfl.sync.down"),  # Neither variant uses this.
]
RENAMING = ("kernels/silu_gate.py", "return x * fast_sig", "y = x\n    return y * fast_sig")


@pytest.mark.xdist_group("staleness")
@pytest.mark.parametrize(
    ("edits", "states"),
    [
        (REWORDINGS, "current current current current"),
        ([RENAMING], "unknown unknown current current"),
        ([("lang/ptx/arithmetic.py", "rcp.approx.ftz", "rcp.rn")], "unknown unknown current stale"),
        ([("lang/compiler.py", '"-lineinfo"', '"-O0"')], "unknown unknown stale stale"),
        (
            [("kernels/parts/elementwise.py", "blocks, gate, up, out", "blocks, up, gate, out")],
            None,
        ),
        ([("kernels/silu_gate.py", "np.exp(-gate)", "np.exp(gate)")], None),
        ([("harness/method.py", "METHOD_VERSION = ", "METHOD_VERSION = 1 + ")], None),
    ],
    ids=["messages", "a name", "an instruction", "-O0", "the plan", "the reference", "the method"],
)
def test_a_built_in_kernel_is_current_while_its_machine_code_and_plan_are(
    tmp_path, recording, edits, states
):
    assert states_after(tmp_path, recording, *edits) == (states or "stale stale stale stale")


@pytest.mark.xdist_group("staleness")
def test_machine_code_from_another_toolchain_cannot_be_compared(tmp_path, recording):
    other = tmp_path / "other.jsonl"
    other.write_text(recording.read_text().replace("NVVM ", "NVVM 0"))
    assert states_after(tmp_path, other, RENAMING) == "unknown unknown unknown unknown"


def test_a_changed_variant_is_asked_about_the_shape_as_it_was_given():
    """The recording has the tuple only as the text "2x3"."""
    asked = []
    problem = pk.Problem("p", lambda rng, size: {"x": rng.random(size)}, lambda x: 2 * x)
    variant = pk.Variant(add, kernels=list, supports=lambda size: asked.append(size) or True)
    shapes = [{"size": (2, 3)}]
    run = on_cpu([variant], problem, shapes)
    run.start["card"] = CARD
    run.entries[0].variants["add"]["fingerprint"] += "0"
    asked.clear()
    replay(run, Sweep.checked(problem, [variant], shapes, Options()))
    assert asked == [(2, 3)]


def test_every_built_in_variant_can_be_followed():
    assert trace([pk.builtin(name) for name in catalog.names()]).opaque == ()


KERNEL = """
import hashlib, os, sys
from numba import float32, float64
from perfkit.lang import Floats, Kernel
from perfkit.lang.cache import compile_kernels

class Settings:
    def __reduce_ex__(self, protocol):
        raise TypeError("it cannot be pickled")

TYPE = {"32": float32, "64": float64}[sys.argv[1]]

def total(x: Floats, n: int) -> None:
    s = TYPE(0)
    for i in range(n):
        s += x[i]
    x[0] = s

if "opaque" in sys.argv:
    total.settings = Settings()
kernel = Kernel(total, 32)
compile_kernels([kernel], 90)
print(kernel.artifacts[90].machine_code, kernel.artifacts[90].cached)
"""


def test_the_kernel_cache_serves_only_code_that_it_knows_to_be_the_same(tmp_path):
    def compiled(*arguments):
        environment = os.environ | {"PERFKIT_CACHE": str(tmp_path / "cache")}
        command = [sys.executable, str(tmp_path / "k.py"), *arguments]
        return subprocess.check_output(command, env=environment, text=True).split()

    (tmp_path / "k.py").write_text(KERNEL)
    assert compiled("32", "opaque")[1] == "False" and not (tmp_path / "cache").exists()
    (single, _), (double, cached), again = compiled("32"), compiled("64"), compiled("32")
    assert single != double and cached == "False" and again == [single, "True"]


STUDY = """
problem = pk.Problem("p", lambda rng, n: {"x": rng.random(n, dtype="float32")}, lambda x: 2 * x)
study = pk.Study("s", rounds=4, warmup=0, fallback="cpu")
study.compare(problem, [mine], [{"n": 100}])
run = study.finish()
"""


@pytest.fixture
def record(tmp_path, monkeypatch, no_gpu):
    """Makes a project of one notebook, with these cells ahead of its study, and records it."""

    def recorded(*cells):
        sources = ["import perfkit as pk", *cells, STUDY]
        notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)])
        nbformat.write(notebook, "notebooks/s.ipynb")
        assert main(["report", "s", "--out", "."]) == 0

    (tmp_path / "first/notebooks/mylib").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "first")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return recorded


def doctor(capsys):
    code = main(["doctor"])
    return code, " ".join(capsys.readouterr().out.partition("cpu/s: ")[2].split())


def test_a_package_s_edit_is_stale_but_a_magic_or_a_new_folder_is_not(
    record, tmp_path, monkeypatch, capsys
):
    module = tmp_path / "first/notebooks/mylib/kernels.py"
    module.write_text("import pathlib\nHERE = pathlib.Path(__file__).parent\n")
    module.write_text(module.read_text() + "def twice(x):\n    return HERE and 2 * x\n")
    record("%matplotlib inline\nimport mylib.kernels\ndef mine(x): return mylib.kernels.twice(x)")
    sources = pk.load("data/cpu/s.jsonl").sources
    assert sources[["path", "line", "name"]].to_numpy().tolist() == [
        ["notebooks/s.ipynb", 3, "mine"],
        ["notebooks/mylib/kernels.py", 3, "twice"],
    ]
    assert sources["text"][1] == "def twice(x):\n    return HERE and 2 * x"
    monkeypatch.chdir((tmp_path / "first").rename(tmp_path / "second"))
    assert doctor(capsys) == (0, "current")
    module = tmp_path / "second/notebooks/mylib/kernels.py"
    module.write_text(module.read_text().replace("2 * x", "3 * x"))
    code, said = doctor(capsys)
    assert code == 1 and said.startswith("STALE the code has changed") and "mine" in said


def test_code_that_cannot_be_followed_is_unknown_and_is_recorded_again(record, capsys):
    record("import os\ndef mine(x): return x * float(os.environ.get('FACTOR', 2))")
    assert doctor(capsys) == (0, "unknown mine uses os.environ.get (p: mine)")
    assert main(["report", "--stale"]) == 0 and "wrote" in capsys.readouterr().out
    with open("reports/index.html") as index, open("reports/cpu/s.json") as summary:
        assert f"{json.load(summary)['origin']}: unknown" in index.read()


def test_a_recording_of_the_first_release_is_unknown(tmp_path, monkeypatch, no_gpu, capsys):
    run = on_cpu([add])
    assert run.start.pop("method") == METHOD_VERSION
    run.entries[0].variants["add"]["fingerprint"] = "cf771bb93c829b33"
    run.save(tmp_path / "data/cpu/toy.jsonl")
    monkeypatch.chdir(tmp_path)
    served = pk.Study("toy", rounds=4, warmup=0).compare(doubling, [add], [{"n": 1000}])
    assert served.frame[["status", "stale"]].to_numpy().tolist() == [["ok", False]]
    assert "is unknown: an earlier release" in capsys.readouterr().err
    assert "is unknown: an earlier release" in served.markdown()


@pytest.mark.parametrize("stale", [False, True])
def test_a_run_that_is_known_to_be_stale_is_not_also_called_unknown(stale):
    run = made_up({1: {"first": 2, "second": 1}})
    first, second = run.entries[0].sweep["variants"]
    first["unknown"], second["stale"] = "its source is missing", stale
    text = pk.Run(run.records).markdown()
    assert ("the code has changed since this" in text) == stale
    assert ("is unknown: its source is missing" in text) != stale
