"""perfkit as a wheel's files, used from an empty folder."""

import os
import re
import subprocess
import sys
import zipfile

import pytest
from test_docs import blocks
from toys import ROOT, python

import perfkit as pk

pytestmark = pytest.mark.xdist_group("installed")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    wheel = pytest.importorskip("hatchling.builders.wheel")
    folder = tmp_path_factory.mktemp("a place") / "site-packages"
    (built,) = wheel.WheelBuilder(str(ROOT)).build(
        directory=str(folder.parent), versions=["standard"]
    )
    zipfile.ZipFile(built).extractall(folder)
    return folder


def test_the_wheel_has_types_and_the_repository_s_own_studies(site):
    assert (site / "perfkit/py.typed").exists()
    for path in [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("data/*/*.jsonl")]:
        assert (
            site / "perfkit/_studies" / path.relative_to(ROOT)
        ).read_bytes() == path.read_bytes()


def installed(site, folder, block, **variables):
    script = f'perfkit() {{ "$PYTHON" -m perfkit "$@"; }}; set -e\n{block}'
    script += '"$PYTHON" -c "import perfkit; print(perfkit.__file__)"'
    given = {"PYTHON": sys.executable, "PYTHONPATH": f"{site}:{os.environ.get('PYTHONPATH', '')}"}
    environment = os.environ | given | variables | {"PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(
        ["bash", "-c", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and str(site) in done.stdout, done.stderr
    return done.stdout


@pytest.mark.gpu
def test_a_built_in_study_measures_from_an_empty_folder(site, tmp_path):
    told = installed(site, tmp_path, "perfkit report walk_on_spheres --quick\n")
    (recording,) = tmp_path.glob("build/data/*/walk_on_spheres.jsonl")
    assert "Nothing was measured" not in told and pk.load(recording).complete


def test_the_readme_s_commands_in_an_empty_folder(site, tmp_path):
    before, (block,) = set(site.rglob("*")), blocks("README.md", "sh")
    installed(site, tmp_path, block, CUDA_VISIBLE_DEVICES="")
    assert "Recorded on NVIDIA H200" in (tmp_path / "reports/h200/nn_kernels.html").read_text()
    assert re.search(
        "vectorised is .* as fast|No variant is shown",
        (tmp_path / "build/reports/README.md").read_text(),
    )
    assert (tmp_path / "build/data/cpu/mine.jsonl").exists() and set(site.rglob("*")) == before


def test_importing_loads_nothing_slow():
    slow = "{'pandas', 'numba', 'matplotlib', 'scipy', 'cuda'}"
    done = python(f"import sys, perfkit; print({slow} & set(sys.modules))")
    assert done.stdout == "set()\n", done.stderr
