"""`perfkit report` and `perfkit doctor`, on a small project of their own and on the real one."""

import html
import os
import re
import shutil
import socket
import subprocess
import sys

import nbformat
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jupyter_client import connect
from metrics import metrics
from toys import ROOT

import perfkit as pk
from perfkit.cli import main
from perfkit.project import notebooks, parameters, recordings
from perfkit.project.configuration import RunConfiguration
from perfkit.project.execution import child_environment

NAMES = [path.stem for path in sorted((ROOT / "notebooks").glob("*.ipynb"))]
MEASURE = """
import perfkit as pk

def twice(x):
    return factor * x  # a remark

problem = pk.Problem("toy", lambda rng, n: {"x": rng.random(n)}, lambda x: factor * x)
study = pk.Study("toy", rounds=rounds, warmup=0, fallback="cpu")
study.compare(problem, [twice], [{"n": n} for n in sizes])
run = study.finish()
"""


def write_notebook(root, measure=MEASURE, last="run", name="toy", budget=120):
    code = nbformat.v4.new_code_cell
    cells = [nbformat.v4.new_markdown_cell("# Is <i>it</i> twice?")]
    cells += [
        code(
            "sizes = [8, 16]\nfactor = 2.0\nrounds = 4\nmodes = ['solo']",
            metadata={"tags": ["parameters"]},
        )
    ]
    (root / "notebooks").mkdir(parents=True, exist_ok=True)
    notebook = nbformat.v4.new_notebook(cells=[*cells, code(measure), code(last)])
    notebook.metadata["perfkit"] = {"budget_s": budget}
    nbformat.write(notebook, root / "notebooks" / f"{name}.ipynb")


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    root = tmp_path_factory.mktemp("a $project {here}")
    write_notebook(root)
    command = [sys.executable, "-m", "perfkit", "report", "toy", "--out", "."]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | child_environment(RunConfiguration())
    subprocess.run(command, cwd=root, env=environment, check=True)
    return root


@pytest.fixture
def project(measured, tmp_path, monkeypatch, no_gpu):
    monkeypatch.chdir(shutil.copytree(measured, tmp_path / "copy"))
    return tmp_path / "copy"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_bars_reach_only_a_terminal(terminal, project, monkeypatch, capsys):
    slow = "import time\n" + MEASURE.replace("    return f", "    time.sleep(0.2)\n    return f")
    write_notebook(project, slow)
    shutil.rmtree(project / "data")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    assert main(["report", "toy"]) == 0
    assert ("\r" in capsys.readouterr().err) == terminal


def test_a_replay_gives_the_bytes_of_the_live_report(project, capsys):
    before = contents(project / "data") | contents(project / "reports")
    shutil.rmtree(project / "reports")
    assert main(["report"]) == 0 and "Nothing was measured" in capsys.readouterr().out
    assert contents(project / "data") | contents(project / "reports") == before
    assert 'href="cpu/toy.html"' in (project / "reports/index.html").read_text()
    assert pk.load(project / "data/cpu/toy.jsonl").info["parameters"]["sizes"] == [8, 16]


def test_a_study_that_finds_a_recording_of_other_code_is_not_called_current(project, capfd):
    replays = MEASURE.replace('"toy", rounds', '"all_reduce", rounds').replace(
        ', fallback="cpu"', ""
    )
    write_notebook(project, replays, name="all_reduce")
    main(["report", "all_reduce"])
    index = (project / "build/reports/README.md").read_text()
    assert "stale" in index and "current" not in index


@pytest.mark.parametrize(("change", "times"), [("sizes=16,32", 1), ("factor=3", 0)])
def test_parameters_that_the_recording_lacks(project, capfd, change, times):
    before = contents(project / "reports")
    assert main(["report", "-p", change]) == 0 and "lacks the shape" in capfd.readouterr().err
    page = (project / "build/reports/cpu/toy.html").read_text()
    assert page.count(">baseline<") == times and "not in the recording" in page
    assert "the recording has the shapes (n=8), (n=16); the variants twice" in page
    assert contents(project / "reports") == before


def test_doctor_tells_a_change_of_code_from_a_change_of_comment(project, capsys):
    write_notebook(project, MEASURE.replace("a remark", "another"), last="run.frame")
    assert main(["doctor"]) == 0 and "cpu/toy: current" in capsys.readouterr().out
    assert main(["report", "--stale"]) == 0 and "No recording is stale" in capsys.readouterr().out
    write_notebook(project, MEASURE.replace("return factor * x", "return x * factor"))
    (project / "notebooks/bad.ipynb").write_text("{")
    assert main(["doctor"]) == 1
    assert re.search("Cannot read.*bad.*\n.*STALE\n.*changed.*twice", capsys.readouterr().out)


def test_doctor_runs_nothing_behind_the_end_of_the_study(project):
    write_notebook(project, f"open('before', 'w').close()\n{MEASURE}open('behind', 'w').close()")
    assert main(["doctor"]) == 0
    assert {path.name for path in project.glob("notebooks/be*")} == {"before"}


@pytest.mark.parametrize(
    ("measure", "last", "code", "words"),
    [
        (MEASURE, "1 / 0", 1, "ZeroDivisionError"),
        (MEASURE.replace("run = study.finish()", ""), "", 1, "call study.finish()"),
        (MEASURE.replace("rounds=rounds", "rounds=0"), "", 2, "rounds must be"),
    ],
    ids=["raises", "unfinished", "bad input"],
)
def test_a_failing_notebook_replaces_nothing(project, capsys, measure, last, code, words):
    write_notebook(project / "elsewhere", measure, last, "mine")
    shutil.copy(project / "data/cpu/toy.jsonl", project / "earlier.jsonl")
    (project / "out/data/cpu").mkdir(parents=True)
    earlier = (project / "earlier.jsonl").rename(project / "out/data/cpu/mine.jsonl")
    before = earlier.read_bytes()
    assert main(["report", "elsewhere/notebooks/mine.ipynb", "--out", "out"]) == code
    assert words in capsys.readouterr().err
    assert earlier.read_bytes() == before and not (project / "out/reports").exists()


@pytest.mark.parametrize(
    ("variant", "code"),
    [
        ("{'wrong': lambda x: x}", 1),
        ("pk.Variant(lambda x: x, faulty=True)", 0),
        ("pk.Variant(twice, faulty=True)", 1),
    ],
)
def test_exit_code_follows_the_gates_and_quick_runs_stay_in_build(project, variant, code):
    write_notebook(project, MEASURE.replace("[twice]", f"[{variant}]"), name="new")
    assert main(["report", "new", "--quick"]) == code
    assert pk.load(project / "build/data/cpu/new.jsonl").frame["shape"].tolist() == ["n=8"]
    assert not (project / "data/cpu/new.jsonl").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["tooy.ipynb"], "Did you mean 'toy'"),
        (["-p", "size=3"], "Did you mean 'sizes'"),
        (["-p", "rounds=many"], "rounds takes a value like 4"),
        (["-p", "rounds"], "NAME=VALUE"),
        (["-f", "absent.yaml"], "Cannot read"),
        (["-p", "sizes=" + "[" * 9999], "sizes takes"),
    ],
)
def test_bad_usage(project, capsys, arguments, words):
    assert main(["report", *arguments]) == 2 and words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("default", "text", "value"),
    [
        (0.1, "1e-3", 0.001),
        (True, "false", False),
        (5, "1e3", 1000),
        ("a", "1", "1"),
        ([0], "[1,2]", [1, 2]),
        ([0], "1,2", [1, 2]),
        ([[1, 2]], "[[3,4]]", [[3, 4]]),
        (["cold"], "warm", ["warm"]),
        (["a"], "no,1.10", ["no", "1.10"]),
        ([], "tuned,1e-3", ["tuned", 0.001]),
        ({"a": 1.0}, "{a: 1e-3}", {"a": 0.001}),
    ],
)
def test_parameters_follow_the_type_of_their_default(default, text, value):
    found = parameters.changed({"p": text}, {"p": default})["p"]
    assert (found, type(found)) == (value, type(value))


@given(
    st.sampled_from([1, 0.5, True, [1], [[1]], {"a": 1}]), st.text("[]{}:,-.1ae &*!%", max_size=8)
)
def test_any_parameter_text_is_read_or_refused(default, text):
    try:
        found = parameters.changed({"p": text}, {"p": default})
    except pk.Error as error:
        assert "p takes" in str(error)
    else:
        assert type(found.get("p", default)) is type(default)


def test_failures_and_time_limits_stop_no_other_notebook(project, capsys):
    (project / "notebooks/garbled.ipynb").write_text("{")
    for name, last, budget in [
        ("raises", "1 / 0", 9),
        ("sleeps", "import time; time.sleep(99)", 0.1),
    ]:
        write_notebook(project, "", last, name, budget)
        shutil.copy(project / "data/cpu/toy.jsonl", project / f"data/cpu/{name}.jsonl")
        (project / f"reports/cpu/{name}.html").write_text("earlier")
    (project / "reports/cpu/toy.html").unlink()
    assert main(["report"]) == 1
    errors = capsys.readouterr().err
    for wanted in ("garbled: Cannot", "sleeps: .*limit of 2 s.*sleep", "raises: .*1 / 0.*ZeroDiv"):
        assert re.search(wanted, errors, re.S)
    assert [path.read_text()[:7] for path in sorted(project.glob("reports/cpu/*.html"))] == [
        "earlier"
    ] * 2 + ["<!DOCTY"]


def test_reports_at_once_leave_whole_files_and_a_whole_index(project):
    write_notebook(project, name="other")
    command = [sys.executable, "-m", "perfkit", "report", "--out", "shared"]
    shutil.rmtree(project / "data")
    environment = os.environ | child_environment(RunConfiguration())
    running = [
        subprocess.Popen([*command, name], env=environment) for name in ("toy", "toy", "other")
    ]
    assert [process.wait() for process in running] == [0] * 3
    assert [pk.load(path).complete for path in project.glob("shared/data/*/*")] == [True] * 2
    index = (project / "shared/reports/index.html").read_text()
    assert (
        "cpu/toy.html" in index and "cpu/other.html" in index and not [*project.rglob("*.partial")]
    )


@pytest.mark.skipif(sys.platform != "linux", reason="other systems use TCP ports")
def test_a_notebook_starts_although_a_port_is_taken_meanwhile(project, monkeypatch):
    write, written = connect.write_connection_file, []

    def write_and_take_a_port(*arguments, **settings):
        path, connection = write(*arguments, **settings)
        written.append(path)
        if connection["transport"] == "tcp":
            rival.bind((connection["ip"], connection["iopub_port"]))
        return path, connection

    monkeypatch.setattr(connect, "write_connection_file", write_and_take_a_port)
    with socket.socket() as rival:
        assert main(["report", "toy", "--recorded"]) == 0
    assert written and not [*project.rglob("@*")]


def test_the_index_has_headlines_cards_dates_and_staleness(project, capsys):
    (project / "data/h9").mkdir()
    shutil.copy(project / "data/cpu/toy.jsonl", project / "data/h9/toy.jsonl")
    last = "from perfkit.report import say\ndisplay(say('<b>|ok. More.', 'answer'), run)"
    write_notebook(project, last=last)
    assert main(["report", "toy"]) == 0
    assert capsys.readouterr().out.endswith("Open reports/h9/toy.html\n")
    index = (project / "reports/index.html").read_text()
    assert "<p>&lt;b&gt;|ok.</p>" in index and "More" not in index and "Tutorials" not in index
    assert len(re.findall(r"\d{4}-\d\d-\d\d: current", index)) == 2
    assert index.count('src="data:image/svg+xml') == 1
    readme = (project / "reports/README.md").read_text()
    assert r"\<b\>\|ok" in readme and readme.count("(h9/toy.svg)") == 1
    assert (project / "reports/h9/toy.svg").read_text().startswith("<svg xmlns")
    assert 'href="../cpu/toy.html"' in (project / "reports/h9/toy.html").read_text()
    write_notebook(project, MEASURE.replace("return factor * x", "return x * factor"))
    (project / "reports/README.md").write_text("mine")
    assert main(["report", "device"]) == 0 and (project / "reports/README.md").read_text() == "mine"
    index = (project / "reports/index.html").read_text()
    assert len(re.findall(r'toy.html">[^<]*: stale', index)) == 2 and "h200/device.html" in index


def test_a_markdown_cell_s_picture_is_found_beside_the_notebook(project):
    notebook = nbformat.read(path := project / "notebooks/toy.ipynb", 4)
    notebook.cells[0].source += "\n\n![tiles](tiles.svg)"
    nbformat.write(notebook, path)
    path.with_name("tiles.svg").write_text("<svg/>")
    assert main(["report"]) == 0
    assert "base64,PHN2Zy8+" in (project / "reports/cpu/toy.html").read_text()


def test_explain_reaches_every_sweep_and_ends_the_report(project):
    shutil.rmtree(project / "data")
    assert main(["report", "toy", "--explain"]) == 0
    assert "For twice, only a GPU" in (project / "build/reports/cpu/toy.html").read_text()


def test_new_never_overwrites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["new", 'a b/my "中"']) == 0
    (path,) = tmp_path.glob("a b/*.ipynb")
    cells = [cell.source for cell in notebooks.Notebook.read(path).code_cells]
    assert any(r'"my \"中\""' in cell and compile(cell, "", "exec") for cell in cells)
    path.write_text("edited")
    assert [main(["new", name]) for name in (str(path), "", "..")] == [2] * 3
    assert path.read_text() == "edited"


@pytest.mark.parametrize(
    ("visible", "number", "chosen"), [(None, 3, "3"), ("4,6", 1, "6"), ("4", 1, "4")]
)
def test_gpu_picks_among_the_visible_cards_and_never_falls_back(
    visible, number, chosen, no_gpu, monkeypatch
):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert main(["report", "device", "--gpu", str(number)]) == 2
    assert os.environ["CUDA_VISIBLE_DEVICES"] == chosen


def test_a_parameter_file_from_windows(tmp_path):
    (tmp_path / "p.yaml").write_bytes(b"\xef\xbb\xbf# mine\r\nrounds: 8\r\nseed: 1\r\n")
    assert parameters.gather(tmp_path / "p.yaml", ["seed=2"]) == {"rounds": "8", "seed": "2"}


def test_committed_notebooks_are_clean_and_fit_their_time():
    found = [notebooks.Notebook.read(path) for path in notebooks.paths(ROOT)]
    for notebook in found:
        assert not any(cell.outputs or cell.execution_count for cell in notebook.code_cells)
        assert {"modes", "warmup", "rounds", "seed"} <= set(notebook.defaults())
    assert sum(notebook.budget_s for notebook in found) <= 15 * 60
    assert max(notebook.budget_s for notebook in found) <= 3 * 60


@pytest.mark.parametrize("name", NAMES)
def test_committed_notebook_renders_with_no_gpu(name, tmp_path, monkeypatch, no_gpu):
    if not recordings.find(ROOT, name):
        pytest.skip(f"{name} has no recording to replay")
    monkeypatch.chdir(ROOT)
    assert main(["report", name, "--out", str(tmp_path)]) == 0
    pages = list(tmp_path.glob(f"reports/*/{name}.html"))
    assert any(page.parent.name != "cpu" for page in pages)
    assert any(page.parent.name == "cpu" for page in pages) == (name == "your_kernel")
    for page in pages:
        text = page.read_text()
        assert page.stat().st_size < 2e6 and re.search(r"Recorded on .*, \d{4}-\d\d-\d\d", text)
        assert not re.search(r'<script|<link|@import|url\((?!#)|src="(?!data:)', text)
        # A walk's operations depend on its random numbers, and flops are never guessed.
        assert 'aria-label="Roofline' in text or name in ("walk_on_spheres", "why_slow")
        assert re.search('aria-label="[^"]*peedup', text) and "for lack of data" not in text
        described = re.findall(r'<svg[^>]* aria-label="([^"]{20,})', text)
        assert text.count("<svg") == len(described)
        assert 'class="linenos"' in text or page.parent.name == "h100"
        links = re.findall(r'<li><a href="#([^"]*)', text)
        assert len(links) > 3 and [*map(html.unescape, links)] == re.findall(
            r'<h2 id="([^"]*)', text
        )
        if name == "quant_gemv":  # The notebook reshapes its frame, where `metrics` goes by rows.
            found = metrics(page.parent.name)
            assert f"{found['over llama.cpp, 29 cases']} as fast" in text
            assert f"{found['over llama.cpp, worst case']} at worst" in text
        if name == "all_reduce":
            assert all("emulation" in alt for alt in described)
            assert "one_shot is slower than push_fold" in text


@pytest.mark.parametrize(
    "name",
    [
        n
        if n in ("device", "gguf_model", "all_reduce")
        else pytest.param(n, marks=pytest.mark.full)
        for n in NAMES
    ],
)
def test_committed_notebook_survives_quick(name, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert main(["report", name, "--recorded", "--quick", "--out", str(tmp_path)]) == 0


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("nn_kernels", ["problems=softmax", "row_shapes=[[3,5]]", "variants=tuned", "products="]),
        ("walk_on_spheres", ["walks=1000", "walk_seeds=3,4"]),
        ("decode_step", ["hidden=512", "unary_ops=neg", "modes=cold"]),
        ("quant_gemv", ["formats=q8_0", "layers=[[64,512]]", "variants=tuned"]),
        ("device", ["modes=cold", "sizes=2560,77"]),
        ("any_shape", ["seed=12345", "problems=softmax,silu_gate", "gemm_shapes="]),
        ("moe", ["tokens=5", "routings=skewed", "production_tokens=2"]),
        ("all_reduce", ["devices=0,1"]),
        ("gguf_model", ["seed=1"]),
        ("harness_check", ["seed=1"]),
        ("pytorch_kernel", ["cols=7"]),
        ("your_kernel", ["rows=7"]),
        ("why_slow", ["seed=1"]),
        ("best_configuration", ["seed=1"]),
    ],
)
def test_committed_notebook_survives_rows_that_were_never_recorded(
    name, changes, tmp_path, monkeypatch
):
    monkeypatch.chdir(ROOT)
    flags = [word for change in changes for word in ("-p", change)]
    assert main(["report", name, "--recorded", "--out", str(tmp_path), *flags]) == 0
    for page in tmp_path.glob("reports/*/*.html"):
        assert "recording lacks" in page.read_text() and not sentences_without_data(page)


def sentences_without_data(page):
    sentences = re.findall(r"<(?:p|li)\b[^>]*>(.*?)</", page.read_text())
    return [each for each in sentences if re.search(r"\bnan\b|(^| )–|(?<!-)\binf\b", each)]


def test_a_study_of_fewer_variants_says_only_what_it_has_data_for(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    command = ["report", "nn_kernels", "--recorded", "--out", str(tmp_path), "-p"]
    assert main([*command, "variants=tuned,torch_compile"]) == 0
    page = tmp_path / "reports/h200/nn_kernels.html"
    assert not sentences_without_data(page) and "<p>A kernel that only" not in page.read_text()
    assert main([*command, "variants=tunde"]) == 2 and "mean 'tuned'" in capsys.readouterr().err


def test_the_tutorial_measures_a_variant_as_it_was_last_edited(monkeypatch, no_gpu, tmp_path):
    monkeypatch.chdir(tmp_path)
    cells = [
        cell.source
        for cell in notebooks.Notebook.read(ROOT / "notebooks/your_kernel.ipynb").code_cells
    ]
    compare = next(cell for cell in cells if "run = study.compare" in cell)
    edited = next(cell for cell in cells if "def vectorised" in cell)
    edited = edited.replace("relaxed(x, out, x.shape[1])", "out[:] = 0")
    scope = {}
    for cell in [cells[0], "rows = 8", *cells[1 : cells.index(compare) + 1], edited, compare]:
        exec(cell, scope)
    assert set(scope["run"].frame.query("variant == 'vectorised'")["status"]) == {"failed"}
