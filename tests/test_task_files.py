"""`perfkit bench`, on tasks in KernelBench's convention."""

import re
import sys
from pathlib import Path

import pytest
from torch_checks import torch

import perfkit as pk
from perfkit.cli import main

TASK = """
import torch
import torch.nn as nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        {init}

    def forward(self, x):
        {forward}

def get_inputs():
    return [torch.randn({shape})]

def get_init_inputs():
    return [32]
"""
TASKS = {
    "relu": ("pass", "return torch.relu(x)", "16, 1000"),
    "argmax": ("pass", "return x.argmax(1)", "16, 100"),
    "loss": ("pass", "return nn.functional.cross_entropy(x, x.abs().argmax(1))", "64, 10"),
    "convolution": (
        "self.net = nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(True))",
        "return self.net(x).mean((2, 3))",
        "4, 3, 12, 12",
    ),
    "lstm": (
        "self.lstm = nn.LSTM(8, width, 2, batch_first=True); self.fc = nn.Linear(width, 4)",
        "h = torch.zeros(2, len(x), 32, device=x.device); return self.fc(self.lstm(x, (h, h))[0])",
        "3, 20, 8",
    ),
    "transformer": (
        "self.block = nn.TransformerEncoderLayer(width, 4, 64, dropout=0.0, batch_first=True)",
        "return self.block(x)",
        "2, 16, 32",
    ),
    "dropout": ("self.drop = nn.Dropout(0.5)", "return self.drop(x)", "99"),
}


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, request):
    """Compiling takes most of the time, so only one test does it."""
    monkeypatch.chdir(tmp_path)
    stance = "default" if "compiled" in request.node.name else "force_eager"
    with torch.compiler.set_stance(stance):
        yield


def write(name, task="relu", old="", new=""):
    init, forward, shape = TASKS[task]
    text = TASK.format(init=init, forward=forward, shape=shape)
    text = text if "task" in name else text.replace("class Model", "class ModelNew")
    with open(name, "w") as file:
        file.write(text.replace(old, new))
    return name


def statuses():
    frame = pk.load("run.jsonl").frame.query("headline")
    return dict(zip(frame["variant"], frame["status"], strict=True))


@pytest.mark.parametrize("task", sorted(TASKS.keys() - {"dropout"}))
def test_a_task_passes_as_its_own_solution_and_a_wrong_one_does_not(device, task):
    files = write("1_task.py", task), write("same.py", task)
    wrong = write("wrong.py", task, "x):\n", "x):\n        x = x.flip(0)\n        x[0] = 1\n")
    assert main(["bench", *files, wrong, "--device", device, "--save", "run.jsonl"]) == 1
    assert statuses() == {"Model": "ok", "torch_compile": "ok", "same": "ok", "wrong": "failed"}


def test_the_compiled_peer_is_in_the_table(device, capsys):
    assert main(["bench", write("task.py"), write("mine.py"), "--device", device]) == 0
    table = capsys.readouterr().out
    assert re.search(r"x=16x1000 +Model .*baseline\n +torch_compile .*×.*\n +mine .*×", table)


def test_a_solution_that_does_not_load_is_wrong_and_the_others_are_judged(capsys):
    broken = write("broken.py", old="import torch\n", new="import no_such_module\n")
    flags = ["--device", "cpu", "--save", "run.jsonl"]
    assert main(["bench", write("task.py"), broken, write("Model.py"), *flags]) == 1
    assert (statuses()["broken"], statuses()["Model.py"]) == ("failed", "ok")
    assert "loading it raised ModuleNotFoundError" in capsys.readouterr().out


@pytest.fixture
def with_helper(monkeypatch):
    """It writes a solution whose forward calls `apply` of a module in the solution's folder."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def solution(folder, body, module="its_kernel", within="", imports_late=False):
        path = Path(folder, within, *module.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True)
        path.write_text(f"def apply(x): return {body}")
        name = write(f"{folder}/solution.py", old="torch.relu(x)", new=f"{module}.apply(x)")
        place, indent = ("        return ", " " * 8) if imports_late else ("class ", "")
        text = Path(name).read_text().replace(place, f"{indent}import {module}\n{place}", 1)
        added = f"import sys; sys.path.insert(0, {str(path.parent.resolve())!r})" if within else ""
        Path(name).write_text(added + text)
        return name

    yield solution
    for name in [name for name in sys.modules if name.startswith("its_")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "layout", [{}, {"module": "its_package.ops.relu"}, {"within": "src"}, {"imports_late": True}]
)
def test_no_solution_passes_by_another_s_module(with_helper, layout, capsys):
    solutions = with_helper("a", "x.relu()", **layout), with_helper("b", "x.abs()", **layout)
    assert main(["bench", write("task.py"), *solutions, "--device", "cpu"]) == 2
    assert re.search(r" a/\S+ and b/\S+ are both the module its_", capsys.readouterr().err)


@pytest.mark.parametrize(("body", "code"), [("x.relu()", 0), ("__file__ and x.relu()", 2)])
def test_copies_of_a_module_are_shared_unless_they_know_their_place(with_helper, body, code):
    solutions = [with_helper(folder, body) for folder in ("a", "b")]
    assert main(["bench", write("task.py"), *solutions, "--device", "cpu"]) == code


def test_modules_that_differ_in_name_or_are_not_imported_do_not_clash(with_helper):
    right, wrong = with_helper("a", "x.relu()"), with_helper("b", "x.abs()", "its_other")
    for folder in ("a", "b"):
        Path(folder, "its_notes.py").write_text(f"# This is {folder}.")
    flags = ["--device", "cpu", "--save", "run.jsonl"]
    assert main(["bench", write("task.py"), right, wrong, *flags]) == 1
    assert (statuses()[right], statuses()[wrong]) == ("ok", "failed")


def test_no_solution_passes_by_another_s_operator(capsys):
    def solution(name, body):
        operator = "@torch.library.custom_op('its::apply', mutates_args=())\n"
        operator += f"def apply(x: torch.Tensor) -> torch.Tensor: return {body}\n"
        path = Path(write(name, old="torch.relu(x)", new="torch.ops.its.apply(x)"))
        path.write_text(path.read_text() + operator)
        return name

    wrong, right = solution("wrong.py", "x.abs()"), solution("right.py", "x.relu()")
    assert main(["bench", write("task.py"), wrong, right, "--device", "cpu"]) == 2
    assert "wrong.py and right.py both define the operator its::apply" in capsys.readouterr().err
    assert main(["bench", "task.py", wrong, "--device", "cpu"]) == 1


def test_a_random_task_needs_eval_mode(capsys):
    command = ["bench", write("task.py", "dropout"), "--device", "cpu"]
    assert main(command) == 2 and "Try --eval" in capsys.readouterr().err
    assert main([*command, "--eval"]) == 0


def test_mistakes_exit_2(capsys, no_gpu):
    for arguments, message in [
        (["gone.py"], "There is no file gone.py"),
        ([write("mine.py"), "--device", "cpu"], "does not define Model"),
        ([write("task.py"), "task.py", "--device", "cpu"], "does not define ModelNew"),
        (["task.py"], "Try --device cpu"),
    ]:
        assert main(["bench", *arguments]) == 2 and message in capsys.readouterr().err
