"""The README's and the docs' examples run, and what they say of the code is so."""

import importlib.util
import inspect
import os
import re
import shutil
import subprocess
import sys

import pytest
import results_page
from metrics import metrics
from toys import ROOT

import perfkit as pk
from perfkit import driver, report, stats

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/your-kernel.md",
        "docs/pytorch.md",
        "docs/cuda-cpp.md",
        "docs/reports.md",
        "docs/why.md",
        "docs/tuning.md",
        "docs/fast-kernel.md",
    ],
)
def test_the_comparisons_run(page):
    """On the GPU, where there is one."""
    scope, seen = {}, set()
    for block in blocks(page, "python"):
        if "import torch" in block and not importlib.util.find_spec("torch"):
            if page == "README.md":
                continue
            pytest.skip("PyTorch is not installed")
        exec(block, scope)
        if "run" in scope:
            seen |= set(scope["run"].frame["status"])
    assert seen
    needs_gpu = page in ("README.md", "docs/cuda-cpp.md", "docs/why.md", "docs/fast-kernel.md")
    assert seen - {"skipped"} == (set() if needs_gpu and driver.why_no_gpu() else {"ok"})


@pytest.mark.gpu
def test_the_operators_can_be_called_as_shown():
    pytest.importorskip("torch")
    scope = {}
    exec(blocks("docs/ops.md", "python")[0], scope)
    assert scope["out"].shape == (1, 4, 128) and not scope["out"].any()


@pytest.mark.gpu
def test_the_kernels_can_be_called_as_shown():
    if driver.card().arch != 90:
        pytest.skip("the tuned GEMM needs sm_90")
    scope = {}
    for block in blocks("docs/kernels.md", "python"):
        exec(block, scope)
    assert scope["x0"].copy_to_host()[0] == 3


def in_a_shell(block, folder, **variables):
    shutil.copytree(ROOT / "data", folder / "data")
    start = 'perfkit() { "$PYTHON" -m perfkit "$@"; }; set -e\n'
    given = {"PYTHON": sys.executable, "PYTHONPATH": f"{ROOT}:{os.environ.get('PYTHONPATH', '')}"}
    environment = os.environ | given | variables
    return subprocess.run(
        ["bash", "-c", start + block], cwd=folder, env=environment, capture_output=True, text=True
    )


*COMMANDS, CI_STEP = blocks("docs/cli.md", "sh")


@pytest.mark.parametrize("block", COMMANDS, ids=lambda block: block.split()[1])
def test_the_commands_run(block, tmp_path):
    """The README's run from a wheel, in test_installed.py."""
    done = in_a_shell(block, tmp_path, CUDA_VISIBLE_DEVICES="", SLURM_ARRAY_TASK_ID="0")
    assert done.returncode == 0, done.stderr
    assert "wrote" in done.stdout or "| softmax |" in done.stdout


def test_the_ci_step_does_not_pass_without_a_gpu(tmp_path):
    assert in_a_shell(CI_STEP, tmp_path, CUDA_VISIBLE_DEVICES="").returncode == 2


@pytest.mark.gpu
def test_the_ci_step_compares_with_the_recording(tmp_path):
    """Other tests share the card meanwhile, so either verdict will do."""
    done = in_a_shell(CI_STEP, tmp_path)
    assert done.returncode in (0, 1) and (tmp_path / "build/diff.html").exists(), done.stderr
    assert "The new times are" in (tmp_path / "build/comment.md").read_text()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "reports/README.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", prose):
        target = page.parent / (path or page.name)
        assert target.exists()
        if section:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert section in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_results_page_and_the_readme_agree_with_the_data():
    for path, filled in results_page.PAGES.items():
        assert path.read_text() == filled(path.read_text())
    labels = results_page.labels((ROOT / "docs/results.md").read_text())
    assert sorted(labels) == sorted(metrics("h200"))


def test_the_readme_s_figures_are_filled_by_name():
    page = "<!--a loss of 5% found-->?<!----> of 7 <!--honest cases passed-->1.5<!---->"
    found = metrics("h200")
    filled = re.sub("<!--.*?-->", "", results_page.readme(page))
    assert filled == f"{found['a loss of 5% found']} of 7 {found['honest cases passed']}"


def test_the_api_page_has_every_public_name_and_column():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    columns = pk.load(ROOT / "tests/formats/1.jsonl").frame
    assert {*pk.__all__, *report.__all__, *columns} - words == set()
    functions = [name for name, value in vars(stats).items() if inspect.isfunction(value)]
    assert {name for name in functions if name[0] != "_"} - words == {"NamedTuple"}
    assert all(getattr(pk, name) for name in pk.__all__)


def test_a_file_of_format_1_opens_whole():
    run = pk.load(ROOT / "tests/formats/1.jsonl")
    assert run.complete and run.card == "NVIDIA H200"
    assert run.frame["status"].tolist() == ["failed", "ok", "ok", "ok", "ok"]
    assert run.frame["verdict"].tolist()[1:] == ["baseline", "improved"] * 2
    assert len(run.samples) == 160 and run.roofs.loc["dram_read", "value"] > 4000
