"""Small problems and runs that many tests share."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import perfkit as pk
from perfkit.harness.method import METHOD_VERSION

ROOT = Path(__file__).parents[1]
CARD = {"kind": "gpu", "name": "Test Card", "short_name": "test", "arch": 90, "processors": 4}
CARD |= {"cache_bytes": 10**6, "memory_bytes": 10**10, "driver": "none"}


def normal(rng, n):
    return {"x": rng.standard_normal(n, dtype="float32")}


doubling = pk.Problem("doubling", normal, lambda x: 2 * x, flops=lambda n: n)


def double(x, out):
    """Multiplies by two."""
    np.multiply(x, 2, out=out)


def add(x):
    return x + x


def on_cpu(variants, problem=doubling, shapes=({"n": 1000},), **options):
    return pk.compare(
        problem, variants, shapes, **{"device": "cpu", "rounds": 4, "warmup": 0} | options
    )


def row(run, variant=None):
    rows = run.frame[run.frame["headline"]]
    return rows.iloc[-1] if variant is None else rows[rows["variant"] == variant].iloc[0]


def python(code, **options):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT / "tests", **options)


def made_up(times, problem="p", nbytes=4_000_000, roles=None, extra=(), seed=0):
    """A Run with known times: {shape size: {variant: µs, or {(mode, clock): µs}}}.

    Its roofs are 1000 GB/s from DRAM, 4000 from L2, 10,000 GFLOP/s, and 1 µs for a launch.
    """
    rng, roles = np.random.default_rng(seed), roles or {}
    names = list(dict.fromkeys(name for shape in times.values() for name in shape))
    start = {
        "record": "run_start",
        "format": 1,
        "method": METHOD_VERSION,
        "started": "2030-01-02T03:04:05+00:00",
        "card": CARD,
    }
    records = [start]
    for name, work in {
        "dram_read": 1e6,
        "dram_copy": 9e5,
        "l2": 4e6,
        "fp32": 1e7,
        "launch_graph": 0,
    }.items():
        records.append({"record": "roof", "name": name, "work": work, "us": [1.0]})
    declared = [
        {
            "name": name,
            "role": roles.get(name, "kernel"),
            "pdl": name.endswith("_pdl"),
            "faulty": False,
        }
        | {"about": f"About {name}", "tolerance": None, "prepared": False, "fingerprint": "0"}
        for name in names
    ]
    sweep = {
        "record": "sweep",
        "problem": problem,
        "unit": "fp32",
        "tolerance": "default",
        "seed": 0,
    }
    sweep |= {"modes": ["cold"], "warmup": 0.02, "rounds": 40, "variants": declared}
    records.append(sweep | {"shapes": [{"n": n} for n in times]})
    for n, variants in times.items():
        here = {"problem": problem, "shape": f"n={n}"}
        records.append({"record": "case", **here, "bytes": nbytes, "flops": nbytes // 4})
        for name, own in variants.items():
            status = (
                {"status": "failed", "reason": own} if isinstance(own, str) else {"status": "ok"}
            )
            records.append({"record": "gate", **here, "variant": name, **status})
            series = (
                {}
                if isinstance(own, str)
                else own
                if isinstance(own, dict)
                else {("cold", "graph"): own}
            )
            for (mode, clock), us in series.items():
                for block in range(8):
                    head = {"variant": name, "clock": clock, "launches": 64, "copies": 1}
                    samples = [[0, us * (1 + 0.001 * rng.standard_normal())] for _ in range(5)]
                    timing = {"mode": mode, "block": block, "series": [head], "samples": samples}
                    records.append({"record": "timing", **here, **timing})
    return pk.Run([*records, *extra, {"record": "run_end"}])
