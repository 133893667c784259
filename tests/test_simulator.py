import os
import subprocess
import sys

import pytest
from toys import ROOT

PARTS = ["softmax", "rms_norm", "row_sum or row_max", "gemv", "products", "decode or walks"]
PARTS += ["moe or all_reduce", "test_token"]
PARTS.append(f"not ({' or '.join(PARTS)})")


@pytest.mark.parametrize("part", PARTS)
def test_kernels_in_the_simulator(part):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/simulated"]
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    done = subprocess.run(
        [*command, "-k", part], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
