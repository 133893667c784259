"""`perfkit report` compiles the kernels of several studies before it measures any."""

import subprocess
import sys

import pytest
from toys import ROOT

import perfkit as pk
from perfkit import driver
from perfkit.driver import Card
from perfkit.project import dry_run, notebooks, recordings, report
from perfkit.project.tasks import Task

H200 = Card("gpu", "NVIDIA H200", 90, 132, 60 << 20, 140 << 30)
FROM_THE_CACHE = """
import perfkit as pk
from perfkit.lang.cache import compile_kernels

variant = pk.builtin("all_reduce")[1]["low_latency"]
kernels = list(variant.kernels())
compile_kernels(kernels, 90)
print([kernel.artifacts[90].cached for kernel in kernels])
"""


def notebook(name):
    return notebooks.Notebook.read(ROOT / "notebooks" / f"{name}.ipynb")


@pytest.fixture
def compile_together(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PERFKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(driver, "card", lambda: H200)

    def run(**parameters_by_study):
        given = parameters_by_study.items()
        tasks = [Task(notebook(name), own, "h200", tmp_path, tmp_path) for name, own in given]
        report._compile_together(tasks, ROOT)
        return capsys.readouterr().out

    return run


@pytest.mark.full
def test_a_study_then_finds_its_kernels_in_the_cache(compile_together, monkeypatch):
    # An earlier test may have compiled them in this process, which `perfkit report` has not.
    for kernel in pk.builtin("all_reduce")[1]["low_latency"].kernels():
        monkeypatch.setattr(kernel, "artifacts", {})
    assert compile_together(device={}, all_reduce={}).startswith("6 kernels were ready")
    found = subprocess.check_output([sys.executable, "-c", FROM_THE_CACHE], text=True)
    assert found.strip() == "[True]"


def test_one_study_or_changed_parameters_compile_as_they_go(compile_together, tmp_path):
    assert compile_together(device={}) == ""
    assert compile_together(device={}, all_reduce={"rounds": 8}) == ""
    assert not list(tmp_path.iterdir())


def test_a_dry_run_lists_only_the_kernels_that_the_card_can_run():
    turing = Card("gpu", "Tesla T4", 75, 40, 4 << 20, 15 << 30)
    recording = recordings.find(ROOT, "nn_kernels")["h200"]
    kernels = dry_run.kernels(notebook("nn_kernels"), recording, turing)
    assert {"rms_norm", "gelu_gate"} <= {kernel.symbol for kernel in kernels}
    assert [kernel.name for kernel in kernels if kernel.why_not(75)] == []
