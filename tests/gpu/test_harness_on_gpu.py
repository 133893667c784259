import ml_dtypes
import numpy as np
import pytest
from numba import cuda
from toys import doubling, normal, python, row

import perfkit as pk
from perfkit import driver
from perfkit.kernels import scale
from perfkit.selftest import faults, sums

pytestmark = pytest.mark.gpu
MODES = ["solo", "batched", "warm", "cold"]


def on_gpu(variants, problem=doubling, shapes=({"n": 4096},), **options):
    return pk.compare(problem, variants, shapes, **{"rounds": 4, "warmup": 0} | options)


def all_ok(run):
    rows = run.frame[run.frame["headline"]]
    assert set(rows["status"]) == {"ok"}, rows["reason"].tolist()
    return dict(zip(rows["variant"], rows["clock"], strict=True))


@cuda.jit
def double_kernel(x, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[i] + x[i]


def double(x, out, stream):
    double_kernel[-(-x.size // 256), 256, stream](x, out)


@pytest.mark.alone
def test_four_modes_and_what_is_recorded():
    problem, variants = pk.builtin("scale")
    run = on_gpu(variants, problem, [{"n": 2560}, {"n": 2**23}], modes=MODES)
    assert set(run.frame["status"]) == {"ok"} and not run.frame["above_roof"].any()
    rows = run.frame.query("variant == 'prebound'")
    assert rows["clock"].tolist() == ["host", "host", "graph", "graph"] * 2
    assert rows["copies"].tolist()[:4] == [1, 1, 1, 64]
    assert rows["copies"].iloc[-1] == -(-4 * driver.card().cache_bytes // 2**26)
    artifact = run.artifacts.iloc[0]
    assert min(artifact[["registers", "ptx_bytes", "compile_s", "load_s"]]) > 0
    assert "did not compile" in run.section.appendix().text


@pytest.mark.alone
def test_every_wrong_kernel_is_caught_for_its_own_reason():
    run = on_gpu(faults.wrong(), faults.problem, [{"rows": 64, "cols": 1027, "size": 1e-12}])
    words = {
        "partial_write": "1 of 65,728 elements of 'out' are unwritten",
        "one_wrong": "1 of 65,728 elements of 'out' are wrong",
        "one_nan": "NaN",
        "one_inf": "infinite",
        "wrong_shape": "has the shape",
        "wrong_type": "has the type",
        "zeros": "are zero",
        "drops_small": "are zero",
        "half_precision": "float16",
        "past_the_end": "1 past its end",
        "before_the_start": "1 before its start",
        "into_padding": "padding",
        "into_input": "into input",
        "remembers": "repeats its last answer",
        "rests": "still in its outputs",
        "tires": "while it was timed",
        "other_stream": "holds no work",
        "half_elsewhere": "another stream",
        "never_joins": "never joins",
        "idle_in_capture": "holds no work",
        "raises": "IndexError",
    }
    found = dict(zip(run.frame["variant"], run.frame["reason"], strict=True))
    assert found.pop("plain") == "" and set(found) == set(words)
    assert {name: reason for name, reason in found.items() if words[name] not in reason} == {}
    assert set(run.samples["variant"]) == {"plain"}


@pytest.mark.alone
def test_honest_kernels_pass_and_each_gets_its_best_clock():
    run = on_gpu(faults.honest(), faults.problem, [{"rows": 64, "cols": 1027, "size": 1e30}])
    clocks = all_ok(run)
    assert [clocks[k] for k in ("forks_and_joins", "default_stream", "waits")] == [
        "graph",
        "held",
        "host",
    ]
    assert run.frame[run.frame["headline"]]["speedup"].notna().all()
    all_ok(on_gpu(sums.variants, sums.problem, [{"rows": 4, "cols": 10**5, "terms": "cancelling"}]))


def test_repacked_weights_scratch_and_a_probe():
    def repack(x):
        return {"half": x / 2, "work": pk.Scratch(x.shape)}

    def twice(half, work, out, stream):
        double(half, work, stream)
        double(work, out, stream)

    probe = pk.Variant(
        lambda x, out, stream: double(x[:8], out[:8], stream), role="probe", bytes=lambda: 64
    )
    run = on_gpu([double, pk.Variant(twice, prepare=repack), probe], modes=MODES)
    assert set(all_ok(run).values()) == {"graph"} and row(run).bytes == 64


def test_two_ranks_in_place():
    def inputs(rng, n):
        return {name: rng.random(n, dtype="f4") for name in "ab"}

    def both(a, b, streams):
        double(a, a, streams[0])
        double(b, b, streams[1])

    problem = pk.Problem(
        "ranks", inputs, lambda a, b: {"a": 2 * a, "b": 2 * b}, inplace=["a", "b"], ranks=2
    )
    run = on_gpu(
        {"both": both, "one": lambda a, b, stream: double(a, a, stream)}, problem, modes=MODES
    )
    assert run.frame["status"].tolist() == ["ok"] * 4 + ["failed"] * 4, run.frame["reason"].tolist()
    assert row(run, "both").clock == "graph"


@pytest.mark.alone
def test_pytorch_variants():
    torch = pytest.importorskip("torch")

    def on_our_stream(x, out, stream):
        assert torch.cuda.current_stream() == stream != torch.cuda.default_stream()
        torch.add(x, x, out=out)

    side = torch.cuda.Stream()

    def own_stream(x):
        with torch.cuda.stream(side):
            return x + x

    functions = {
        "given": on_our_stream,
        "returned": lambda x: x + x,
        "waits": lambda x: x + x + 0 * x[0].item(),
    }
    variants = [pk.Variant(fn, name=name, arrays="torch") for name, fn in functions.items()]
    run = on_gpu(
        [double, *variants, pk.Variant(variants[1].fn, name="after", arrays="torch")], modes=MODES
    )
    assert list(all_ok(run).values()) == ["graph", "graph", "graph", "host", "graph"]
    assert "another stream" in row(on_gpu([pk.Variant(own_stream, arrays="torch")])).reason
    awaited = pk.Variant(lambda x: (own_stream(x), side.synchronize())[0], arrays="torch")
    assert set(all_ok(on_gpu([awaited])).values()) == {"host"}


def test_results_that_a_variant_allocates_rotate_when_cold():
    torch, seen = pytest.importorskip("torch"), set()

    def allocates(x):
        out = x + x
        seen.add(out.data_ptr())
        return out

    all_ok(on_gpu([pk.Variant(allocates, arrays="torch")], rounds=1))
    assert len(seen) >= 64 and torch.cuda.memory_allocated() < 2**26


def test_torch_compile_stays_static_and_compiled_over_many_shapes():
    torch = pytest.importorskip("torch")

    def compiled_double(x):
        return x + x if torch.compiler.is_compiling() else x

    with torch._dynamo.config.patch(recompile_limit=1):
        all_ok(
            on_gpu([pk.torch_compile(compiled_double)], shapes=[{"n": 64}, {"n": 128}], rounds=1)
        )


def test_triton_variant():
    pytest.importorskip("triton")
    from triton_double import double_by_triton

    run = on_gpu(pk.grid(pk.Variant(double_by_triton, arrays="triton"), block=[256, 1024]))
    assert set(all_ok(run).values()) == {"graph"}


@pytest.mark.alone
def test_cupy_variants():
    cupy = pytest.importorskip("cupy")

    def given(x, out, stream):
        assert cupy.cuda.get_current_stream().ptr == stream.ptr != 0
        cupy.add(x, x, out=out)

    functions = {
        "given": given,
        "returned": lambda x: (x + 0) * 2,
        "waits": lambda x: cupy.array(2 * x.get()),
    }
    run = on_gpu(
        [pk.Variant(fn, name=k, arrays="cupy") for k, fn in functions.items()], modes=MODES
    )
    assert list(all_ok(run).values()) == ["graph", "graph", "host"]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "f2", "f8", "i1", "u1", "i4", "i8"])
@pytest.mark.parametrize("arrays", ["numba", "torch", "cupy"])
def test_types(dtype, arrays):
    pytest.importorskip(arrays)
    problem = pk.Problem(
        "typed", lambda rng, n: {"x": rng.integers(0, 60, n).astype(dtype)}, lambda x: x + x
    )
    variant = double if arrays == "numba" else pk.Variant(lambda x: x + x, arrays=arrays)
    all_ok(on_gpu([variant], problem, [{"n": 1001}], rounds=1))


def test_launch_once():
    outputs = pk.launch_once(scale.problem, scale.prebound, {"n": 5})
    assert (outputs["out"] == np.random.default_rng(0).random(5, "f4") * np.float32(1.7)).all()


def test_isolation_on_the_gpu():
    run = on_gpu({"double": double, "idle": lambda x, out: None}, isolate=True)
    assert run.frame["status"].tolist() == ["ok", "failed"] and "unwritten" in row(run).reason


def test_a_shape_too_large_for_the_card():
    with pytest.raises(pk.Error, match="too large"):
        on_gpu([double], shapes=[{"n": 4}, {"n": driver.card().memory_bytes}])


def test_numba_compiles_once_perfkit_is_imported():
    code = "from numba import cuda\nimport perfkit\ncuda.jit(lambda: None)[1, 1]()"
    assert python(code).returncode == 0


@pytest.mark.alone
def test_a_hundred_calls_leak_no_memory():
    variants = [
        double,
        pk.Variant(lambda x: x + x, arrays="torch"),
        {"wrong": lambda x, out: 1 / 0},
    ]
    problem, free = pk.Problem("leak", normal, lambda x: 2 * x), []
    for call in range(103):
        on_gpu(variants, problem, [{"n": 2**18}], rounds=1, seed=call)
        free.append(driver.free_bytes())
    assert free[2] - free[-1] < 8 << 20  # One lost array a call would be over 100 MiB.
