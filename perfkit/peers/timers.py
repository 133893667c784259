"""What other tools say a kernel takes: CUPTI (through PyTorch), Triton's do_bench, and nvbench.

Each runs in a process of its own. A profiler stays attached and slows later launches, and nvbench
keeps its benchmarks in a global registry.
"""

import json
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from perfkit.errors import describe
from perfkit.selftest.calibration import spin

LAUNCHES = 50
Times = dict[str, list[float]]


def spin_times(cycles: Sequence[int]) -> dict[str, Any]:
    """Times a kernel that spins for each count of cycles, with each tool.

    Returns the microseconds by timer, and the reason for each tool that failed.
    """
    times: Times = {}
    missing = {}
    for name, tool in (("PyTorch and Triton", _pytorch), ("nvbench", _nvbench)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            try:
                times |= child.submit(tool, list(cycles)).result()
            except Exception as error:
                missing[name] = {"reason": describe(error)}
    return {"cycles": list(cycles), "us": times, "missing": missing}


def _pytorch(cycles: list[int]) -> Times:
    import torch
    from triton.testing import do_bench

    torch.cuda.synchronize()
    launches = [spin.bind(count, stream=torch.cuda.current_stream()) for count in cycles]
    benched = [1e3 * do_bench(launch, return_mode="median") for launch in launches]
    return {"do_bench": benched, "CUPTI": [_cupti(launch) for launch in launches]}


def _cupti(launch: Callable[[], object]) -> float:
    import torch

    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        for _ in range(LAUNCHES):
            launch()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if "spinner" in event.name]
    return float(statistics.median(event.device_time for event in kernels))


def _nvbench(cycles: list[int]) -> Times:
    from cuda import bench

    def spinning(state: Any) -> None:
        launch = spin.bind(state.get_int64("cycles"), stream=state.get_stream().addressof())
        state.exec(lambda _: launch())

    bench.register(spinning).add_int64_axis("cycles", cycles)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "result.json"
        options = ["--quiet", "--devices", "0", "--timeout", "1", "--json", str(path)]
        bench.run_all_benchmarks(["nvbench", *options])
        states = json.loads(path.read_text())["benchmarks"][0]["states"]

    def mean_us(state: dict[str, Any], kind: str) -> float:
        summary = next(s for s in state["summaries"] if s["tag"] == f"nv/{kind}/time/gpu/mean")
        return 1e6 * float(
            next(item["value"] for item in summary["data"] if item["name"] == "value")
        )

    return {
        f"nvbench {kind}": [mean_us(state, kind) for state in states] for kind in ("cold", "batch")
    }
