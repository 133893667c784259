"""`pk.from_git`, and the CI page that shows it."""

import functools
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import yaml
from test_docs import blocks
from toys import ROOT, on_cpu

import perfkit as pk
from perfkit.harness import children, pickling

KERNELS = """
import dataclasses
import helpers
from mylib import constants

@dataclasses.dataclass
class Settings:
    factor: "float" = constants.FACTOR

def scaled(x):
    "Scales x."
    from .late import OFFSET
    import mylib.late
    return helpers.times(x, Settings().factor) + OFFSET + mylib.late.OFFSET
"""


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    done = subprocess.run(
        ["git", *identity, *arguments], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def committed(folder, files):
    write(folder, files)
    for command in (["init", "-qb", "main"], ["add", "-A"], ["commit", "-qm", "Add the kernels"]):
        git(folder, *command)


@pytest.fixture(params=["", "src"])
def repository(request, tmp_path, monkeypatch):
    """On main, `scaled` doubles. In the working tree, every module that it uses has changed."""
    root = tmp_path / "my repository"
    source = root / request.param
    old = {"mylib/__init__.py": "", "mylib/kernels.py": KERNELS, "mylib/late.py": "OFFSET = 0"}
    old |= {"mylib/constants.py": "FACTOR = 2", "helpers.py": "def times(x, f): return x * f"}
    committed(root, {f"./{request.param}/{name}": text for name, text in old.items()})
    new = {"mylib/constants.py": "FACTOR = 3", "mylib/late.py": "OFFSET = 10", "mylib/new.py": ""}
    write(source, new | {"helpers.py": "def times(x, f): return x * f * 100"})
    monkeypatch.syspath_prepend(source)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.chdir(tmp_path)
    yield root
    for name in own_modules():
        del sys.modules[name]


def own_modules():
    return {k: v for k, v in sys.modules.items() if "mylib" in k or k == "helpers"}


@pytest.mark.parametrize("is_imported", [False, True])
def test_each_version_uses_its_own_modules_and_nothing_else_changes(repository, is_imported):
    if is_imported:
        import mylib.kernels

        assert mylib.kernels.scaled(1) == 320
    before = own_modules(), list(sys.meta_path), git(repository, "status", "--porcelain")
    old = pk.from_git("main", "mylib.kernels:scaled")
    assert (old.name, old.about, old(1)) == ("scaled@main", "Scales x.", 2)
    assert (own_modules(), sys.meta_path, git(repository, "status", "--porcelain")) == before
    from mylib.kernels import scaled

    assert (scaled(1), old(1)) == (320, 2)


def test_a_child_process_gets_the_old_version_too(repository):
    from mylib.kernels import scaled

    old = pk.from_git("HEAD", "mylib.kernels:scaled", name="old")
    assert on_cpu([old, scaled], isolate=True).frame["status"].tolist() == ["ok", "failed"]


def test_a_moved_branch_is_loaded_anew_and_has_another_fingerprint(repository):
    first = pk.from_git("main", "mylib.kernels:scaled")
    git(repository, "commit", "-qam", "Change the factor")
    second = pk.from_git("main", "mylib.kernels:scaled")
    assert (first(1), second(1)) == (2, 320)
    found = [on_cpu([each]).entries[0].variants["scaled@main"] for each in (first, second)]
    assert found[0]["fingerprint"] != found[1]["fingerprint"]


CUDA = """
import functools
import perfkit as pk
from mylib import constants

SOURCE = "__global__ void fill(float* out) { out[threadIdx.x] = STEP; }"

@functools.cache
def scaled(n):
    return constants.FACTOR * n

fill = pk.cuda_kernel(SOURCE, "fill", grid=lambda n: scaled(n), block=32, defines={"STEP": 1})
"""


def send_blocks(packed, channel):
    channel.send(pickle.loads(packed).fn.grid(n=1))


def test_a_cuda_kernel_of_a_revision_is_swept_and_sent_like_any_other(repository):
    write(next(repository.glob("**/mylib")), {"cpp.py": CUDA})
    git(repository, "add", "*cpp.py")
    git(repository, "commit", "-qm", "Add a kernel of CUDA C++")
    from mylib.cpp import fill

    old = pk.from_git("main", "mylib.cpp:fill")
    swept = pk.grid(old, STEP=[2, 4])
    assert [each.kernels(n=1)[0].defines for each in swept] == [{"STEP": "2"}, {"STEP": "4"}]
    assert on_cpu([old]).frame["status"].tolist() == ["skipped"]
    task = functools.partial(send_blocks, pickling.dumps(swept[0]))
    assert (fill.fn.grid(n=1), children.run(task, 60).items) == (3, [2])


def test_torch_compile_sees_the_old_version(repository):
    torch = pytest.importorskip("torch")
    old_text = "from mylib import constants\ndef inner(x): return x * constants.FACTOR\n"
    write(next(repository.glob("**/mylib")), {"inner.py": old_text})
    outer = "import torch\nfrom mylib.inner import inner\n"
    outer += "@torch.compile(backend='eager', fullgraph=True)\ndef scaled(x): return inner(x)\n"
    write(next(repository.glob("**/mylib")), {"outer.py": outer})
    git(repository, "add", "*inner.py", "*outer.py")
    git(repository, "commit", "-qm", "Compile it")
    from mylib.outer import scaled

    old = pk.from_git("main", "mylib.outer:scaled")
    assert [each(torch.ones(1)).item() for each in (scaled, old, scaled, old)] == [3, 2, 3, 2]


@pytest.mark.parametrize(
    ("revision", "target", "words"),
    [
        ("mian", "mylib.kernels:scaled", "no revision 'mian'. In a shallow clone"),
        ("--all", "mylib.kernels:scaled", "no revision"),
        ("main", "mylib.kernels.scaled", "is not like"),
        ("main", "mylib.new:scaled", "no module mylib.new at"),
        ("main", "mylib.kernels:absent", "at main: AttributeError.*absent"),
        ("main", "mylib.kernels:Settings", "is no function"),
        ("main", "perfkit.stats:summary", "cannot load another perfkit"),
        ("main", "nowhere.kernels:scaled", "found no repository"),
    ],
)
def test_what_cannot_be_loaded_is_named(repository, revision, target, words):
    with pytest.raises(pk.UsageError, match=words):
        pk.from_git(revision, target)


def test_names_do_not_become_mentions_on_github():
    markdown = on_cpu({"@octocat fixes #12 and gh-3": lambda x: np.add(x, x)}).markdown()
    assert "\\@&#8203;octocat fixes \\#&#8203;12 and gh-&#8203;3" in markdown
    assert "@octocat" not in markdown and "#12" not in markdown


SOFTMAX = "def softmax(x):\n    return x.softmax(-1)\n"


def the_page_s_test(folder, present, change=str):
    pytest.importorskip("torch")
    committed(folder, {"mylib/__init__.py": "", "mylib/kernels.py": SOFTMAX})
    git(folder, "update-ref", "refs/remotes/origin/main", "HEAD")
    (example,) = blocks("docs/ci.md", "python")
    write(folder, {"mylib/kernels.py": present, "test_speed.py": change(example)})
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{os.environ.get('PYTHONPATH', '')}"}
    command = [sys.executable, "-m", "pytest", "test_speed.py"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_page_s_test_skips_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "1 skipped" in the_page_s_test(tmp_path, SOFTMAX).stdout


def test_the_page_s_job_posts_a_wrong_result(tmp_path):
    def on_the_cpu(example):
        example = example.replace("not torch.cuda.is_available()", "False").replace(
            '"cuda"', '"cpu"'
        )
        return example.replace('4096, "cols": 5120}]', '4, "cols": 64}], device="cpu"')

    assert "1 failed" in the_page_s_test(tmp_path, SOFTMAX.replace("-1", "0"), on_the_cpu).stdout
    (workflow,) = blocks("docs/ci.md", "yaml")
    step = yaml.safe_load(workflow)["jobs"]["speed"]["steps"][-1]["run"]
    stubs = f'perfkit() {{ "{sys.executable}" -m perfkit "$@"; }}; gh() {{ cat "$5"; }}; set -e\n'
    posted = subprocess.run(["bash", "-c", stubs + step], cwd=tmp_path, capture_output=True)
    assert b"softmax\\@&#8203;origin/main" in posted.stdout and b"failed" in posted.stdout
