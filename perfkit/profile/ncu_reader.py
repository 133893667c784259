"""Prints the launches of an ncu report as JSON. It runs as a script, and imports no perfkit.

python ncu_reader.py FOLDER_OF_NCU_REPORT REPORT [METRIC ...]
"""

import collections
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

PEAK = "pct_of_peak_sustained_elapsed"
# A metric in percent becomes a share of 1.
METRICS = {
    "ns": "gpu__time_duration.sum",
    "cycles": "sm__cycles_elapsed.avg",
    "active_cycles": "sm__cycles_active.avg",
    "dram_read_bytes": "dram__bytes_read.sum",
    "dram_write_bytes": "dram__bytes_write.sum",
    "achieved_occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "busy_dram": f"dram__throughput.avg.{PEAK}",
    "busy_l2": f"lts__throughput.avg.{PEAK}",
    "busy_l1": f"l1tex__throughput.avg.{PEAK}",
    "busy_issue": f"sm__issue_active.avg.{PEAK}",
    "busy_alu": f"sm__pipe_alu_cycles_active.avg.{PEAK}",
    "busy_fma": f"sm__pipe_fma_cycles_active.avg.{PEAK}",
    "busy_fp64": f"sm__pipe_fp64_cycles_active.avg.{PEAK}",
    "busy_tensor": f"sm__pipe_tensor_cycles_active.avg.{PEAK}",
    "busy_xu": f"sm__inst_executed_pipe_xu.avg.{PEAK}",
    "busy_lsu": f"sm__inst_executed_pipe_lsu.avg.{PEAK}",
    "busy_atomic": f"lts__d_atomic_input_cycles_active.max.{PEAK}",
}
# These have a value for each instruction.
BY_INSTRUCTION = {
    "instructions": "inst_executed",
    "threads": "thread_inst_executed",
    "true_threads": "thread_inst_executed_true",
    "sectors": "memory_l2_theoretical_sectors_global",
    "ideal_sectors": "memory_l2_theoretical_sectors_global_ideal",
    "local_sectors": "memory_l2_theoretical_sectors_local",
    "wavefronts": "memory_l1_wavefronts_shared",
    "ideal_wavefronts": "memory_l1_wavefronts_shared_ideal",
    "samples": "smsp__pcsamp_sample_count",
}
STALL = "smsp__pcsamp_warps_issue_stalled_"
FLOAT64 = re.compile(r"D(ADD|MUL|FMA|SETP|MNMX)|(F2F|F2I|I2F|FRND).*\.F64|MUFU\.\w+64H")
ATOMIC = re.compile(r"ATOM|REDG?(\.|$)")
# A branch that is not taken has a false predicate, and yet its threads are not idle.
CONTROL = re.compile(r"BRA|EXIT|BREAK|CALL|RET")
LIBRARY = re.compile(r"-packages/(?!perfkit/)|/include/|/perfkit/lang/|^<(?!ipython)|^cuda_\w+\.h")
# `lines` has the source line with the most of each of these.
LOCATED = ["excess_load_sectors", "excess_store_sectors", "excess_wavefronts", "idle_threads"]
LOCATED += ["local_sectors", "float64_instructions", "atomic_instructions", "samples"]
COUNTS = ["instructions", "idle_threads", "samples", "local_sectors", "local_instructions"]
COUNTS += ["load_sectors", "ideal_load_sectors", "store_sectors", "ideal_store_sectors"]
COUNTS += ["wavefronts", "ideal_wavefronts", "float64_instructions", "atomic_instructions"]
COUNTS += ["atomic_sectors", "atomic_samples"]


def launch_of(action: Any, extra: list[str]) -> dict[str, Any]:
    metrics = {}
    for name, metric in METRICS.items():
        metrics[name] = _value(action, metric, 0.01 if ".pct" in metric else 1)
    by_line: dict[tuple[str, int] | None, collections.Counter[str]] = {}
    for place, counts in _instructions(action):
        by_line.setdefault(place, collections.Counter()).update(counts)
    totals = sum(by_line.values(), collections.Counter[str]())
    metrics |= {name: totals[name] for name in COUNTS}
    for name in action.metric_names():
        if name.startswith(STALL) and not name.endswith("_not_issued") and action[name].value():
            metrics[f"stall_{name.removeprefix(STALL)}"] = action[name].value() / totals["samples"]
        # A name without its suffix, such as `lts__t_bytes`, stands for all that it has.
        if any(name == each or name.startswith(f"{each}.") for each in extra):
            metrics[name] = _value(action, name, 1)
    lines = {}
    for name in LOCATED:
        worst = max(by_line, key=lambda place: by_line[place][name], default=None)
        if worst and by_line[worst][name] > 0:
            lines[name] = {"file": worst[0], "line": worst[1]}
    return {"symbol": action.name(action.NameBase_MANGLED), "metrics": metrics, "lines": lines}


def _value(action: Any, name: str, scale: float) -> float | None:
    metric = action.metric_by_name(name)
    value = metric.value() if metric else None
    return value * scale if isinstance(value, int | float) else None


def _instructions(action: Any) -> Iterator[tuple[tuple[str, int] | None, dict[str, int]]]:
    """Each one's line and counts. Code from a library counts for the user's last line before it."""
    by_address: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name, full_name in BY_INSTRUCTION.items():
        metric = action.metric_by_name(full_name)
        if metric and metric.has_correlation_ids():
            addresses = metric.correlation_ids()
            for at in range(metric.num_instances()):
                by_address[addresses.as_uint64(at)][name] = metric.as_uint64(at)
    place = None
    for address, counts in sorted(by_address.items()):
        source = action.source_info(address)
        if source and source.line() and not LIBRARY.search(source.file_name()):
            place = source.file_name(), source.line()
        words = [word for word in (action.sass_by_pc(address) or "").split() if word[0] != "@"]
        yield place, _classified(words[0] if words else "", counts)


def _classified(opcode: str, counts: collections.Counter[str]) -> dict[str, int]:
    executed = counts["instructions"]
    active = counts["threads" if CONTROL.match(opcode) else "true_threads"]
    # An instruction that no thread takes is skipped work, and no divergence.
    found = {**counts, "idle_threads": 32 * executed - active if active else 0}
    if ATOMIC.match(opcode):
        found["atomic_instructions"] = executed
        found["atomic_sectors"] = counts["sectors"]
        found["atomic_samples"] = counts["samples"]
        return found | {"wavefronts": 0, "ideal_wavefronts": 0}
    kind = "store" if opcode.startswith("ST") else "load"
    found[f"{kind}_sectors"] = counts["sectors"]
    found[f"ideal_{kind}_sectors"] = counts["ideal_sectors"]
    found[f"excess_{kind}_sectors"] = counts["sectors"] - counts["ideal_sectors"]
    found["excess_wavefronts"] = counts["wavefronts"] - counts["ideal_wavefronts"]
    found["local_instructions"] = executed if counts["local_sectors"] else 0
    found["float64_instructions"] = executed if FLOAT64.match(opcode) else 0
    return found


if __name__ == "__main__":
    folder, path, *asked = sys.argv[1:]
    sys.path.insert(0, folder)
    import ncu_report

    report = ncu_report.load_report(path)
    json.dump([launch_of(action, asked) for part in report for action in part], sys.stdout)
