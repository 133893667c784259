import os
import shutil
import subprocess
import sys

import pytest
from toys import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.full]
FILES = [path.name for path in sorted(ROOT.glob("tests/gpu/test_*.py"))]
FILES = [name for name in FILES if "edge_shapes(" in (ROOT / "tests/gpu" / name).read_text()]
FILES.remove(os.path.basename(__file__))


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer(tool, file):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not on the PATH")
    options = ["--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
    tests = ["-q", "-p", "no:cacheprovider", f"tests/gpu/{file}", "-k", "edge_shapes"]
    command = [sanitizer, *options, sys.executable, "-m", "pytest", *tests]
    environment = {key: value for key, value in os.environ.items() if "XDIST" not in key}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-4000:]
