"""What `compare` offers: kinds of problems and variants, modes, and errors for mistakes."""

import functools
import time

import numpy as np
import pytest
from numba import njit
from toys import add, double, doubling, normal, on_cpu, python, row

import perfkit as pk


def sleeping(seconds):
    def sleep(x, out):
        time.sleep(seconds)
        double(x, out)

    return sleep


def test_frame_has_the_documented_columns_and_consistent_figures():
    run = on_cpu(
        [double, add], shapes=[{"n": 10}, {"n": 2000}], modes=["solo", "batched"], rounds=8
    )
    wanted = """problem variant mode shape role pdl status reason median_us ci_low_us ci_high_us
    min_us mean_us p95_us max_us bytes flops gb_s gflop_s floor_us speedup speedup_low speedup_high
    verdict"""
    assert set(wanted.split()) <= set(run.frame) and len(run.frame) == 8
    last = row(run)
    assert (last["shape"], last["mode"], last.bytes, last.flops) == (
        "n=2000",
        "batched",
        16000,
        2000,
    )
    assert last.gb_s == pytest.approx(16 / last.median_us)
    own = run.samples.query("variant == 'add' and shape == 'n=2000' and mode == 'batched'")
    assert len(own) == 8 and own["us"].median() == pytest.approx(last.median_us)
    assert run.complete and {"dram_read", "dram_copy", "l2", "fp32"} <= set(run.roofs.index)


def test_the_clock_sees_the_work():
    assert row(on_cpu([sleeping(0.003)])).min_us >= 3000


def test_rounds_are_shuffled_by_the_seed_and_buffers_are_shared_and_renewed():
    def order(seed):
        seen = []
        variants = {
            k: lambda x, out, k=k: (seen.append((k, x.ctypes.data)), double(x, out)) for k in "abc"
        }
        return on_cpu(variants, rounds=16, seed=seed).samples["variant"].tolist(), seen

    (first, seen), (again, _), (other, _) = order(1), order(1), order(2)
    assert first == again != other
    assert all(sorted(first[at : at + 3]) == list("abc") for at in range(0, 48, 3))
    assert len({tuple(first[at : at + 3]) for at in range(0, 48, 3)}) > 1
    addresses = [{address for name, address in seen if name == k} for k in "abc"]
    assert addresses[0] == addresses[1] == addresses[2] and len(addresses[0]) > 2


def test_kinds_of_callable():
    @njit
    def compiled(x, out):
        out[:] = 2 * x

    def times(x, out, factor):
        out[:] = factor * x

    def by_key(n, stream, **arrays):
        assert stream is None and set(arrays) == {"x", "out"}
        arrays["out"][:n] = 2 * arrays["x"]

    run = on_cpu([compiled, functools.partial(times, factor=2), by_key])
    assert run.frame["variant"].tolist() == ["compiled", "times", "by_key"]
    assert set(run.frame["status"]) == {"ok"}


def test_several_outputs():
    problem = pk.Problem("top", normal, lambda x: {"top": x.max(), "where": x.argmax()})

    def given(x, top, where):
        top[0], where[0] = x.max(), x.argmax()

    variants = {
        "given": given,
        "tuple": lambda x: (x.max(), x.argmax()),
        "dict": lambda x: {"where": int(x.argmax()), "top": float(x.max())},
        "wrong": lambda x: (x.max(), x.argmin()),
    }
    run = on_cpu(variants, problem)
    assert run.frame["status"].tolist() == ["ok", "ok", "ok", "failed"]
    assert "'where'" in row(run).reason


def test_in_place_inputs_are_restored_before_every_sample():
    largest = []

    def grow(x):
        x *= 2
        largest.append(abs(x).max())

    problem = pk.Problem("grow", normal, lambda x: 2 * x, inplace="x")
    run = on_cpu({"grow": grow, "idle": lambda x: None}, problem, modes=["solo", "batched"])
    assert run.frame["status"].tolist() == ["ok", "ok", "failed", "failed"]
    assert 2.0**63 < max(largest) < 2.0**68 and row(run).bytes == 8000


def test_prepare_repacks_untimed_and_scratch_is_guarded():
    prepared = []

    def repack(x):
        prepared.append(x[0])
        return {"backwards": x[::-1].copy(), "work": pk.Scratch(len(x))}

    def unpack(backwards, work, out):
        work[:] = backwards[::-1]
        out[:] = 2 * work

    def overrun(backwards, work, out):
        unpack(backwards, work, out)
        np.lib.stride_tricks.as_strided(work, (1001,))[-1] = 1

    run = on_cpu([double, *(pk.Variant(fn, prepare=repack) for fn in (unpack, overrun))])
    assert len(prepared) == len(set(prepared)) == 2  # Once for each draw, and shared.
    assert row(run, "unpack").status == "ok" and row(run, "unpack").bytes == 8000
    assert "outside scratch 'work'" in row(run, "overrun").reason


def test_a_failing_prepare_fails_only_its_variant():
    run = on_cpu([double, pk.Variant(add, prepare=lambda x: x.fill(0))])
    assert run.frame["status"].tolist() == ["ok", "failed"] and "read-only" in row(run).reason


def test_a_probe_gets_only_the_guards_and_never_wins():
    reads = pk.Variant(lambda x: x[0], name="reads", role="probe", bytes=lambda n: 4 * n)
    writes = pk.Variant(lambda x: x.fill(0), name="writes", role="probe")
    run = on_cpu([sleeping(1e-3), reads, writes], rounds=8)
    probe = row(run, "reads")
    assert (probe.status, probe.bytes, probe.verdict) == ("ok", 4000, "") and np.isnan(probe.flops)
    assert row(run, "writes").status == "failed" and "fastest" not in run.markdown()


def test_two_ranks():
    def inputs(rng, n):
        return {"a": rng.random(n), "b": rng.random(n)}

    def reduce(a, b, streams):
        assert len(streams) == 2
        a += b
        b[:] = a

    problem = pk.Problem(
        "sum", inputs, lambda a, b: {"a": a + b, "b": a + b}, inplace=["a", "b"], ranks=2
    )
    assert row(on_cpu([reduce], problem)).status == "ok"


def test_inputs_keep_their_strides_and_misalignment():
    def inputs(rng, n):
        return {"x": rng.random((n, n + 1), dtype="f4")[:, 1:]}

    def looks(x):
        assert x.strides == (24, 4) and x.ctypes.data % 16 == 4
        return 2 * x

    assert (
        row(on_cpu([looks], pk.Problem("view", inputs, lambda x: 2 * x), [{"n": 5}])).status == "ok"
    )


def test_grid():
    def chunks(x, out, size, factor):
        for at in range(0, len(x), size):
            out[at : at + size] = factor * x[at : at + size]

    base = pk.Variant(chunks, supports=lambda n, size: size <= n or "too wide")
    run = on_cpu([double, pk.grid(base, size=[100, 5000], factor=[2, 3])])
    assert run.frame["variant"][1] == "chunks(size=100, factor=2)"
    assert run.frame["status"].tolist() == ["ok", "ok", "failed", "skipped", "skipped"]
    assert row(run).reason == "too wide"


def test_a_grid_s_value_wins_over_a_shape_key_but_not_over_what_prepare_makes_of_it():
    def scaled(x, n):
        return n * x

    def statuses(variant):
        return on_cpu(pk.grid(variant, n=[2, 3, 4])).frame["status"].tolist()

    assert statuses(scaled) == ["ok", "failed", "failed"]
    assert statuses(pk.grid(scaled, n=[9])[0]) == ["ok", "failed", "failed"]
    assert statuses(pk.Variant(scaled, supports=lambda n: n < 4)) == ["ok", "failed", "skipped"]
    halved = pk.Variant(scaled, prepare=lambda n: {"n": n // 2})
    assert statuses(halved) == ["failed", "failed", "ok"]


def test_a_variant_joins_a_built_in_problem():
    problem, variants = pk.builtin("row_sum")
    run = on_cpu({"mine": lambda x: x.sum(axis=1), **variants}, problem, [{"cols": 9, "rows": 3}])
    assert (row(run, "mine").status, row(run, "mine")["shape"]) == ("ok", "rows=3 cols=9")


def test_a_missing_library_skips_its_rows(monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, "torch", None)
    run = on_cpu([double, pk.Variant(add, arrays="torch"), pk.torch_compile(add)])
    assert run.frame["reason"].tolist() == ["", *["PyTorch is not installed"] * 2]


def test_with_no_gpu_rows_are_skipped(no_gpu):
    run = pk.compare(doubling, [double, add], [{"n": 4}, {"n": 8}])
    assert run.frame["status"].tolist() == ["skipped"] * 4 and "no GPU" in row(run).reason
    assert "no GPU" in run._repr_html_()


def test_launch_once():
    calls = []
    outputs = pk.launch_once(
        doubling, lambda x: calls.append(x.copy()) or 2 * x, {"n": 5}, device="cpu"
    )
    assert len(calls) == 1 and (outputs["out"] == 2 * calls[0]).all()


def test_import_needs_no_cuda():
    code = "import sys, perfkit; print([m for m in ('numba', 'cuda', 'torch') if m in sys.modules])"
    assert python(code).stdout == "[]\n"


def never(x, out):
    raise KeyboardInterrupt("the long work began")


def changed(**parts):
    return lambda: on_cpu(
        [never], pk.Problem(**{"name": "p", "inputs": normal, "reference": add} | parts)
    )


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: on_cpu([never, lambda x, outt: 0]), "'outt'. Did you mean 'out'"),
        (lambda: on_cpu([never, pk.Variant(lambda y: 0, prepare=lambda x: {"z": x})]), "'y'"),
        (lambda: on_cpu([never, pk.Variant(add, prepare=lambda w: {})]), "`prepare`.*'w'"),
        (lambda: on_cpu([never, pk.Variant(add, supports=lambda m: 1)]), "`supports`.*'m'"),
        (lambda: on_cpu([never, np.sum, np.sum]), "Two variants are named 'sum'"),
        (lambda: on_cpu([never, len]), "by name"),
        (lambda: on_cpu([never, 3]), "must be a function"),
        (lambda: on_cpu([]), "No variants"),
        (lambda: on_cpu([pk.Variant(add, role="probe"), never]), "is a probe"),
        (lambda: on_cpu([never], shapes=[]), "No shapes"),
        (lambda: pk.compare(doubling, [never]), "No shapes"),
        (lambda: on_cpu([never], shapes=[{"n": 4}, {"nn": 4}]), "'nn'. Did you mean 'n'"),
        (lambda: on_cpu([never], shapes=[{}]), "lacks 'n'"),
        (lambda: on_cpu([never], shapes=[4]), "A shape is a dict"),
        (lambda: on_cpu([never], shapes=[{"n": 4}, {"n": 4}]), "twice"),
        (lambda: on_cpu([never], shapes=[{"n": 4}, {"n": -1}]), "at n=-1 raised"),
        (lambda: on_cpu([never], shapes=[{"n": 0}]), "no elements"),
        (lambda: on_cpu([never], shapes=[{"n": 4}, {"n": 10**12}]), "n=1000000000000 .* too large"),
        (lambda: on_cpu([never], modes=["cool"]), "Did you mean 'cold'"),
        (lambda: on_cpu([never], rounds=0), "rounds"),
        (lambda: on_cpu([never], warmup=float("nan")), "warmup"),
        (lambda: on_cpu([never], device="cuda"), "device"),
        (lambda: on_cpu([never], save="/dev/null/run.jsonl"), "Cannot write"),
        (lambda: on_cpu([never], problem=add), "must be a Problem"),
        (changed(reference=lambda y: y), "`reference`.*'y'"),
        (changed(reference=lambda x: None), "must return an array"),
        (changed(reference=lambda x: {"x": x}), "inplace"),
        (changed(reference=lambda x: {"out": x, "more": x}), "must take 'more' too"),
        (changed(inputs=lambda rng, n: rng.random(n)), "must return a dict"),
        (changed(inputs=lambda rng, n: {"x": [1.0]}), "as a list"),
        (changed(inputs=lambda rng, n: {"x": np.ones(n, complex)}), "complex128"),
        (changed(flops=lambda m: m), "`flops`.*'m'"),
        (changed(flops=lambda n: -1), "must give a count"),
        (changed(inplace=["y"]), "in-place input 'y'"),
        (changed(outputs={"result": "f4"}), "'result'"),
        (changed(outputs=pk.Output(strides=[0])), "strides"),
        (changed(check=lambda result: True), "`check`.*'result'"),
        (changed(inplace=True), "inplace must name"),
        (changed(unit="fp23"), "Did you mean 'fp32'"),
        (changed(outputs=pk.Output(shape="n")), "whole numbers"),
        (changed(reference=lambda x: [x, x[1:]]), "must return an array"),
        (lambda: on_cpu([never], save=3), "needs a path"),
        (lambda: pk.load(None), "needs a path"),
        (lambda: on_cpu([add]).require("add", faster_by="2"), "must be a number"),
        (lambda: on_cpu([add]).versus("add", "add", ["solo"]), "Unknown mode"),
        (changed(tolerance=-1), "tolerance"),
        (changed(reference=None), "needs a reference"),
        (lambda: pk.Variant(add, arrays="pytorch"), "Did you mean 'torch'"),
        (lambda: pk.Variant(add, bytes=lambda n: 1), "Only a probe"),
        (lambda: pk.grid(add, size=[1]), "'size'"),
        (lambda: pk.builtin("sofmax"), "Did you mean 'softmax'"),
    ],
)
def test_mistakes_are_named_before_any_work(mistake, words):
    with pytest.raises(pk.Error, match=words):
        mistake()
