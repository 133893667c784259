"""Tracing, counters and tuning on a card. Counters need the card to themselves."""

import functools
import os
import threading

import numpy as np
import pytest
from numba import cuda, float32
from toys import row

import perfkit as pk
from perfkit.profile import ncu

pytestmark = pytest.mark.gpu
QUICK = {"rounds": 4, "warmup": 0}
SHAPE = [{"n": 2**22}]
doubling = pk.Problem("doubling", lambda rng, n: {"x": rng.random(n, "float32")}, lambda x: 2 * x)
SOURCE = """
__global__ void plain(const float* x, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = 2 * x[i];
}
__global__ void conflicted(const float* x, float* out, int n) {
    __shared__ volatile float tile[256 * 32];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    tile[threadIdx.x * 32] = x[i];
    float sum = 0;
    for (int step = 0; step < 2; step++) sum += tile[threadIdx.x * 32];
    out[i] = sum;
}
__global__ void in_double(const float* x, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    double value = x[i];
    for (int step = 0; step < 4; step++) value = log(exp(value));
    out[i] = 2 * value;
}
__global__ void indexed(const float* x, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float held[32], value = x[i];
    for (int step = 0; step < 32; step++) held[(step + n) % 32] = step * value;
    out[i] = held[(n + 2) % 32];
}
"""


def cpp(entry, **settings):
    settings = {"block": 256, "grid": lambda n: n // 256} | settings
    return pk.cuda_kernel(SOURCE, entry, **settings)


@functools.cache
def numba_kernel(per_thread):
    @cuda.jit
    def double(x, out):
        for step in range(per_thread):
            at = (cuda.blockIdx.x * per_thread + step) * cuda.blockDim.x + cuda.threadIdx.x
            if at < len(x):
                out[at] = float32(2) * x[at]

    return double


def by_numba(x, out, stream, per_thread=1, shared=0):
    numba_kernel(per_thread)[-(-len(x) // (256 * per_thread)), 256, stream, shared](x, out)


@pytest.mark.alone
def test_counters_find_flaws_in_cuda_cpp_and_take_further_metrics(tmp_path):
    if ncu.find() is None:
        pytest.skip("ncu is not installed")
    variants = [cpp(name) for name in ("plain", "conflicted", "in_double", "indexed")]
    why = pk.Explain(
        metrics=["lts__t_sector_hit_rate.pct", "no_such_metric"], keep=tmp_path / "a %b"
    )
    run = pk.compare(doubling, variants, SHAPE, explain=why, save=tmp_path / "run", **QUICK)
    if ncu.PERMIT in run.section.why().text:
        pytest.skip("counters are forbidden")
    first = pk.load(tmp_path / "run").findings.query("rank == 1").set_index("variant")
    wanted = {"conflicted": "bank_conflicts", "in_double": "float64", "indexed": "spills"}
    assert first["kind"].to_dict() == wanted, run.section.why().text
    assert "log(exp(value))" in first["code"]["in_double"] and first["line"]["in_double"] == 17
    counters = run.counters.set_index("variant")
    assert (
        counters["sector_ratio"]["plain"] == 1 and counters["wavefront_ratio"]["conflicted"] == 32
    )
    assert counters["lts__t_sector_hit_rate.pct"].between(0, 101).all()
    assert "no metric no_such_metric" in run.section.why().text
    assert [path.name for path in (tmp_path / "a %b").iterdir()] == ["doubling-1.ncu-rep"]


@pytest.mark.alone
def test_numba_kernels_get_counters_and_lines_however_often_they_are_launched():
    if ncu.find() is None:
        pytest.skip("ncu is not installed")

    def often(x, out, stream):
        for _ in range(13):
            by_numba(x, out, stream)

    run = pk.compare(doubling, [by_numba, often], SHAPE, explain=True, **QUICK)
    assert run.counters["variant"].tolist() == ["by_numba", "often"], run.section.why().text
    assert run.counters["load_sectors"].tolist() == pytest.approx([2**19, 13 * 2**19], 0.1)
    assert "test_explain_on_gpu.py, line " in run.section.why().text


@pytest.mark.alone
def test_a_variant_of_many_launches_has_counters_for_its_costliest_kernels():
    torch = pytest.importorskip("torch")
    if ncu.find() is None:
        pytest.skip("ncu is not installed")

    def chain(x):
        for _ in range(7):
            x = (x + 1).neg()
        return x.clone()

    run = pk.bench([chain], lambda n: torch.randn(n, device="cuda"), SHAPE, explain=True, **QUICK)
    kernels = run.kernels.set_index("kernel")
    assert kernels["launches"].tolist() == [7, 7, 1] and kernels.index[-1] == "memcpy"
    assert any("neg" in name for name in kernels.index) and kernels["share"].sum() == pytest.approx(
        1
    )
    assert len(run.counters) == 2 and run.findings["kind"][0] == "extra_traffic"


def test_without_ncu_the_trace_still_gives_kernels_and_findings(monkeypatch):
    monkeypatch.setattr(ncu, "find", lambda: None)
    lock = threading.Lock()

    def locked(x, out, stream):
        with lock:
            by_numba(x, out, stream)

    greedy = cpp("plain", name="greedy", block=64, grid=lambda n: n // 64, shared_bytes=100_000)
    run = pk.compare(doubling, [by_numba, greedy, locked], SHAPE, explain=True, **QUICK)
    kernels = run.kernels.set_index("variant")
    assert kernels["kernel"].to_dict() == {"by_numba": "double", "greedy": "plain"}
    assert kernels.loc["greedy", ["block", "shared_bytes", "limited_by"]].tolist() == [
        (64, 1, 1),
        100_000,
        "shared memory",
    ]
    assert run.counters.empty and "occupancy" in set(run.findings["kind"])
    assert (
        ncu.INSTALL in (text := run.section.why().text) and "For locked, it cannot be sent" in text
    )


def test_a_variant_that_ends_the_tracing_child_costs_no_other():
    parent = os.getpid()

    def exits(x, out, stream):
        if os.getpid() != parent:
            os._exit(3)
        by_numba(x, out, stream)

    why = pk.Explain(counters=False)
    run = pk.compare(doubling, [exits, cpp("plain")], SHAPE, explain=why, **QUICK)
    assert run.kernels["variant"].tolist() == ["plain"]
    assert "stopped at exits: its process exited with code 3" in run.section.why().text


def test_ranks_that_wait_for_each_other_are_traced_and_never_replayed():
    problem, variants = pk.builtin("all_reduce", "one_shot")
    run = pk.compare(problem, variants, [{"n": 4096}], modes="warm", explain=True, **QUICK)
    assert run.kernels["launches"].sum() == 2 and run.counters.empty


def test_a_kernel_that_lacks_shared_memory_is_skipped():
    variants = [cpp("plain", shared_bytes=1 << 20), *pk.grid(by_numba, shared=[1 << 20])]
    frame = pk.compare(doubling, variants, SHAPE, **QUICK).frame
    assert set(frame["status"]) == {"skipped"} and frame["reason"].str.contains("shared mem").all()


def test_tune_compiles_numba_kernels_in_other_processes():
    space = {"per_thread": [4096, *range(1, 14)], "shared": [0, 1 << 20]}
    run = pk.tune(doubling, by_numba, space, SHAPE, **QUICK)
    assert (
        run.best()["per_thread"][0] < 14
        and row(run, "by_numba(per_thread=4096, shared=0)").speedup == 1
    )
    assert set(run.wide().query("shared > 0")["status"]) == {"skipped"}


@pytest.mark.parametrize("isolate", [False, True])
def test_tune_takes_triton_and_lets_no_wrong_configuration_win(isolate):
    pytest.importorskip("triton")
    from triton_double import kernel

    def launch(x, out, BLOCK, part):
        kernel[(len(x) // BLOCK // part,)](x, out, len(x), BLOCK)

    space = {"BLOCK": [1000, 1024], "part": [1, 8]}
    run = pk.tune(
        doubling, pk.Variant(launch, arrays="triton"), space, SHAPE, isolate=isolate, **QUICK
    )
    assert run.best()["variant"].tolist() == ["launch(BLOCK=1024, part=1)"]
    assert row(run, "launch(BLOCK=1024, part=8)").status == "failed"
    odd = row(run, "launch(BLOCK=1000, part=1)")
    assert odd.status == "skipped" and "power of 2" in odd.reason and "tl.arange" in odd.reason


def test_tune_skips_cuda_cpp_that_does_not_compile_and_explains_its_winner():
    source = SOURCE.replace("out[i] = 2 * x[i];", "out[i] = FACTOR * x[i];")
    variant = pk.cuda_kernel(
        source, "plain", grid=lambda n, THREADS: n // THREADS, block=lambda THREADS: THREADS
    )
    space = {"FACTOR": ["oops", 2], "THREADS": [32, 512]}
    run = pk.tune(doubling, variant, space, SHAPE, explain=pk.Explain(counters=False), **QUICK)
    assert run.kernels["variant"].tolist() == run.best()["variant"].tolist()
    assert np.prod(run.kernels["block"][0]) == run.best()["THREADS"][0]
    assert "does not compile" in row(run, "plain(FACTOR=oops, THREADS=32)").reason


def test_isolation_blames_only_the_configuration_that_faults():
    @cuda.jit
    def stray(x, out, offset):
        at = cuda.grid(1)
        out[at + offset] = float32(2) * x[at]

    def launch(x, out, stream, offset, threads):
        stray[len(x) // threads, threads, stream](x, out, offset)

    space = {"offset": [0, 2**40], "threads": [256]}
    run = pk.tune(doubling, launch, space, SHAPE, isolate=True, **QUICK)
    assert run.frame["status"].tolist() == ["ok", "failed"]


def test_a_typing_error_in_a_launched_kernel_names_its_line():
    @cuda.jit
    def mistyped(x, out):
        out[0] = x[0] + "a"

    run = pk.compare(doubling, {"bad": lambda x, out: mistyped[1, 1](x, out)}, SHAPE, **QUICK)
    assert row(run).reason.endswith('out[0] = x[0] + "a")')
