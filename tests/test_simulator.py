import os
import subprocess
import sys

import pytest
from toys import ROOT

PARTS = ["softmax", "rms_norm", "row_sum or row_max", "gemv", "products", "decode or walks"]
PARTS += ["moe or all_reduce", "test_token"]
PARTS.append(f"not ({' or '.join(PARTS)})")


def use_one_core():
    """The simulator's threads share the GIL, and hand it over fastest within one core."""
    cores = sorted(os.sched_getaffinity(0))
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    os.sched_setaffinity(0, [cores[worker % len(cores)]])


@pytest.mark.parametrize("part", PARTS)
def test_kernels_in_the_simulator(part):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/simulated"]
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    done = subprocess.run(
        [*command, "-k", part],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        preexec_fn=use_one_core if sys.platform == "linux" else None,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
