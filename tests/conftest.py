import gc
import importlib.util
import os

import pytest
from hypothesis import HealthCheck, settings

from perfkit import driver
from perfkit.driver import SIMULATED

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# With PyTorch and Numba loaded, a full garbage collection is slow, so collections are made rarer.
gc.set_threshold(50_000)

# The simulator is chosen before Numba is imported, so test_simulator.py runs these in a child.
collect_ignore = [] if SIMULATED else ["simulated"]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("full") and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="needs --full"))
        if item.get_closest_marker("gpu"):
            # A file's kernels are compiled together, by the one worker that then runs them.
            if "sanitizer" not in item.path.name:
                item.add_marker(pytest.mark.xdist_group(item.path.stem))
            if reason := driver.why_no_gpu():
                item.add_marker(pytest.mark.skip(reason=reason))


def pytest_terminal_summary(terminalreporter):
    if importlib.util.find_spec("torch") is None:
        terminalreporter.line(
            "PyTorch is not installed, so its tests were skipped: see `make torch`."
        )


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests compile afresh, unless PERFKIT_CACHE names a cache to use."""
    os.environ.setdefault("PERFKIT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(driver, "why_no_gpu", lambda: "no GPU: hidden by the test")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
