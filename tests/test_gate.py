"""Wrong variants fail with a reason that says where to look, and honest ones pass."""

import itertools
import sys
import threading
import time

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from toys import double, doubling, normal, on_cpu, row

import perfkit as pk
from perfkit.harness.check.float64_copies import float64_copy, reusing_memory
from perfkit.harness.timing.rounds import Rounds
from perfkit.kernels import softmax
from perfkit.selftest import sums


def reason(fn, *args, **options):
    run = on_cpu({"it": fn}, *args, **options)
    found = row(run)
    assert found.status == "failed"
    assert np.isnan(found.median_us) and run.samples.empty
    return found.reason


def passes(fn, *args, **options):
    found = row(on_cpu({"it": fn}, *args, **options))
    assert found.status == "ok", found.reason
    return found


def spoiling(value, at=7):
    def spoil(x, out):
        double(x, out)
        out[at] = value(out[at])

    return spoil


def test_one_unwritten_element_even_after_a_right_variant():
    def partial(x, out):
        out[:500], out[501:] = 2 * x[:500], 2 * x[501:]

    run = on_cpu([double, partial, pk.Variant(double, name="after")])
    assert run.frame["status"].tolist() == ["ok", "failed", "ok"]
    assert "1 of 1,000" in row(run, "partial").reason and "[500]" in row(run, "partial").reason


def test_one_wrong_element_among_millions():
    found = reason(spoiling(lambda v: v + 1e-3, 2_345_678), shapes=[{"n": 3_000_000}])
    assert "1 of 3,000,000" in found and "[2345678]" in found


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity(value):
    assert "NaN or infinite" in reason(spoiling(lambda _: value))


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: 2 * x[1:], "shape (999,)"),
        (lambda x: 2 * x[None], "shape (1, 1000)"),
        (lambda x: 2 * x.astype("f8"), "type float64"),
        (lambda x: None, "returned nothing"),
        (lambda x: "done", "not an array"),
        (lambda x: (2 * x, x), "2 results"),
        (lambda x: {"y": 2 * x}, "['y']"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: sys.exit(3), "SystemExit"),
        (lambda x, out: np.add(out, 2 * x, out=out), "unwritten"),
        (lambda x: (2 * x.astype("f2")).astype("f4"), "float16"),
    ],
)
def test_wrong_results(fn, words):
    assert words in reason(fn)


def test_zeros_where_the_truth_is_tiny():
    tiny = pk.Problem("tiny", normal, lambda x: 1e-20 * x)
    assert "are zero" in reason(lambda x: np.zeros_like(x), tiny)


@pytest.mark.parametrize(("spread", "cutoff"), [(1, 1e-5), (3, 1e-8), (12, 1e-9)])
def test_dropped_small_values(spread, cutoff):
    def inputs(rng, rows, cols):
        return {"x": spread * rng.standard_normal((rows, cols), dtype="f4")}

    def drops(x):
        out = softmax.reference(x)
        return np.where(out < cutoff, 0, out)

    problem, shapes = pk.Problem("softmax", inputs, softmax.reference), [{"rows": 8, "cols": 4096}]
    passes(softmax.reference, problem, shapes)
    assert "are zero" in reason(drops, problem, shapes)


def test_one_huge_output_does_not_hide_the_others():
    def masked(x):
        return np.where(np.arange(len(x)) == 0, x.dtype.type(-1e30), x)

    problem = pk.Problem("masked", normal, masked)
    passes(masked, problem)
    assert "first at [1]" in reason(lambda x: masked(0 * x), problem)


def test_float16_in_a_matrix_product():
    def inputs(rng, n):
        return {name: rng.standard_normal((n, n), dtype="f4") for name in "ab"}

    problem, shapes = (
        pk.Problem("mm", inputs, lambda a, b: a @ b, flops=lambda n: 2 * n**3),
        [{"n": 256}],
    )
    passes(lambda a, b: a @ b, problem, shapes)
    assert "float16" in reason(lambda a, b: a.astype("f2").astype("f4") @ b, problem, shapes)


@pytest.mark.parametrize(
    ("target", "at", "words"),
    [
        ("out", 1000, "outside output 'out', 1 past its end"),
        ("out", -3, "outside output 'out', 3 before its start"),
        ("x", 12, "into input 'x', first at [12]"),
        ("x", 1001, "outside input 'x', 2 past its end"),
    ],
)
def test_stray_writes(target, at, words):
    def stray(x, out):
        double(x, out)
        step = 4 if at >= 0 else -4
        as_strided({"x": x, "out": out}[target], (abs(at) + 1,), (step,))[-1] = 1.5

    run = on_cpu([stray, double])
    assert words in row(run, "stray").reason
    assert row(run, "double").status == "ok"


def test_write_into_padding():
    problem = pk.Problem(
        "padded",
        lambda rng, n: {"x": rng.random((3, n), dtype="f4")},
        lambda x: 2 * x,
        outputs=lambda n: pk.Output(strides=(n + 3, 1)),
    )

    def sloppy(x, out):
        as_strided(out, (2, 6), out.strides)[1, 5] = 0
        double(x, out)

    passes(double, problem, [{"n": 5}])
    assert "padding of output 'out', after [1, 4]" in reason(sloppy, problem, [{"n": 5}])


@pytest.mark.parametrize("key", [lambda x: None, lambda x: x.ctypes.data])
def test_remembered_answer(key):
    memory = {}
    assert "repeats its last answer" in reason(lambda x: memory.setdefault(key(x), 2 * x))


@pytest.mark.parametrize("lapse", ["skips", "errs", "raises", "scribbles"])
def test_right_at_the_gate_and_wrong_while_timed(lapse):
    calls = itertools.count()

    def tires(x, out):
        late = next(calls) > 20
        if not (late and lapse == "skips"):
            out[:] = 2 * x + (late and lapse == "errs")
        if late and lapse == "scribbles":
            x[0] = 9
        assert not (late and lapse == "raises")

    run = on_cpu([double, tires], rounds=16)
    assert "while it was timed" in row(run, "tires").reason
    assert set(run.samples["variant"]) == {"double"} and row(run, "double").samples == 16


def test_an_exception_while_it_is_timed_names_its_line(monkeypatch):
    timing = []
    monkeypatch.setattr(Rounds, "run", lambda self, run=Rounds.run: timing.append(1) or run(self))

    def late(x):
        assert not timing
        return x + x

    assert f"(in late, line {late.__code__.co_firstlineno + 1})" in row(on_cpu([late])).reason


def test_work_left_running():
    def background(x, out):
        threading.Thread(target=lambda: (time.sleep(0.2), double(x, out))).start()

    assert "still running" in reason(background)


def test_a_failed_baseline_leaves_times_and_no_speedup():
    run = on_cpu([spoiling(lambda v: v + 1), double])
    assert row(run).median_us > 0 and np.isnan(row(run).speedup) and row(run).verdict == ""
    assert "no speedups" in run.markdown()


@pytest.mark.parametrize("terms", sums.KINDS)
@pytest.mark.parametrize("rows", [1, 3])
def test_a_million_terms_in_any_order(terms, rows):
    variants = {
        "pairwise": lambda x: x.sum(axis=1),
        "forwards": lambda x: np.cumsum(x, axis=1)[:, -1],
        "backwards": lambda x: np.cumsum(x[:, ::-1], axis=1)[:, -1],
        "most": lambda x: x[:, 1000:].sum(axis=1),
    }
    run = on_cpu(variants, sums.problem, [{"rows": rows, "cols": 10**6, "terms": terms}], rounds=1)
    assert run.frame["status"].tolist() == ["ok", "ok", "ok", "failed"]


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_extreme_sizes_with_a_fast_exp(size):
    problem = pk.Problem("exp", normal, lambda x: size * np.exp(3 * x))
    passes(lambda x: np.float32(size) * np.exp2(x * np.float32(3 * np.log2(np.e))), problem)
    assert "wrong" in reason(lambda x: np.float32(size * 1.001) * np.exp(3 * x), problem)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_and_minus_infinity_must_be_where_the_reference_has_them():
    problem = pk.Problem(
        "log", lambda rng, n: {"x": rng.integers(-2, 9, n).astype("f4")}, lambda x: np.log(x)
    )
    passes(lambda x: np.log(x), problem)
    assert "wrong" in reason(lambda x: np.nan_to_num(np.log(x), nan=np.nan), problem)
    assert "wrong" in reason(lambda x: np.log(np.abs(x)), problem)
    assert "unwritten" in reason(lambda x, out: np.log(x, out=out, where=x >= 0), problem)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "f2", "f4", "f8"])
def test_float_types(dtype):
    problem = pk.Problem(
        "t", lambda rng, n: {"x": rng.standard_normal(n).astype(dtype)}, lambda x: x * x + x
    )
    assert passes(lambda x: x * x + x, problem).bytes == 2000 * np.dtype(dtype).itemsize
    off = 1 + 200 * float(ml_dtypes.finfo(dtype).eps)
    assert "wrong" in reason(lambda x, out: np.copyto(out, (x * x + x) * off, "unsafe"), problem)


@given(
    st.sampled_from(["i1", "u1", "i2", "i4", "u4", "i8", "u8"]),
    st.integers(0, 255),
    st.integers(0, 9),
)
def test_an_unwritten_integer_is_found_whatever_the_answer(dtype, byte, at):
    def inputs(rng, n):
        return {"x": np.full(n * np.dtype(dtype).itemsize, byte, "u1").view(dtype)}

    problem, shapes = pk.Problem("same", inputs, lambda x: x), [{"n": 10}]
    passes(lambda x, out: np.copyto(out, x), problem, shapes, rounds=1)
    skip = np.arange(10) != at
    assert f"[{at}]" in reason(lambda x, out: np.copyto(out, x, where=skip), problem, shapes)


def test_large_integers_are_compared_exactly():
    problem = pk.Problem(
        "big", lambda rng, n: {"x": rng.integers(2**62, 2**63 - 9, n)}, lambda x: x
    )
    assert "1,000 of" in reason(lambda x: x + 1, problem)


def test_own_tolerances_are_used_and_shown():
    rough = spoiling(lambda v: v * 1.01)
    assert "wrong" in reason(rough)
    passes(rough, pk.Problem("loose", normal, doubling.reference, tolerance=0.02))
    run = on_cpu([double, pk.Variant(rough, tolerance=pk.Tolerance(rtol=0.02))])
    assert row(run).status == "ok" and "tolerance of its own: 0.02" in run.markdown()


@pytest.mark.parametrize(
    "check",
    [
        lambda out, expected: np.allclose(out, expected),
        lambda x, out: None if (out == 2 * x).all() else "not twice",
        lambda x, out: np.testing.assert_array_equal(out, 2 * x),
    ],
)
def test_own_check(check):
    problem = pk.Problem("checked", normal, doubling.reference, check=check)
    passes(double, problem)
    assert "the problem's check" in reason(spoiling(lambda v: v + 1), problem)


def test_a_check_needs_no_reference_and_observations_are_kept_on_failure():
    problem = pk.Problem(
        "positive",
        normal,
        outputs=lambda n: pk.Output("f4", [n]),
        check=lambda out: (out >= 0).all(),
        observe=lambda out: {"negative": (out < 0).sum()},
    )
    run = on_cpu({"good": lambda x: abs(x), "bad": lambda x: -abs(x)}, problem)
    assert run.frame["status"].tolist() == ["ok", "failed"]
    assert [each["negative"] for each in run.observed.values()] == [0, 1000]


def test_bit_identical_variants():
    variants = [double, spoiling(lambda v: np.nextafter(v, 9))]
    assert row(on_cpu(variants)).differing == 1
    strict = pk.Problem("strict", normal, doubling.reference, identical=True)
    assert "bits from 'double', first at out[7]" in row(on_cpu(variants, strict)).reason


def test_bits_may_vary_between_launches_unless_the_problem_forbids_it():
    def wobbling():
        calls = itertools.count()
        return spoiling(lambda v: np.nextafter(v, 9) if next(calls) > 20 else v)

    passes(wobbling(), rounds=16)
    strict = pk.Problem("strict", normal, doubling.reference, identical=True)
    assert "from launch to launch" in reason(wobbling(), strict, rounds=16)


def test_an_answer_looked_up_by_its_inputs():
    memory, problem = {}, pk.Problem("slow", normal, lambda x: 2 * x)

    def looks_up(x, out):
        if x[0] not in memory:
            time.sleep(0.02)
            memory[x[0]] = 2 * x
        out[:] = memory[x[0]]

    assert "remembers its answers" in reason(looks_up, problem)


def test_resting_on_an_answer_that_is_already_there():
    assert "still in its outputs" in reason(lambda x, out: np.isnan(out[0]) and double(x, out))


def test_inputs_that_ignore_the_generator_are_reported():
    fixed = pk.Problem("fixed", lambda rng, n: {"x": np.ones(n, "f4")}, doubling.reference)
    assert "do not depend on rng" in str(on_cpu([double], fixed))


def test_a_python_number_must_be_of_the_right_kind():
    problem = pk.Problem("any", normal, lambda x: (x > 0).any())
    passes(lambda x: bool((x > 0).any()), problem)
    assert "type" in reason(lambda x: 7, problem)


def layer_norm(x):
    centred = x - x.mean(axis=1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=1, keepdims=True) + 1e-5)


def matrix_problem(reference, rows, cols, spread=1, mean=0, dtype="f4"):
    def inputs(rng):
        return {"x": (mean + spread * rng.standard_normal((rows, cols))).astype(dtype)}

    return pk.Problem("matrix", inputs, reference), [{}]


@pytest.mark.parametrize(
    ("fn", "setting"),
    [
        (lambda x: x.cumsum(axis=1), (64, 4096)),
        (lambda x: x.cumsum(axis=1), (1, 10**6)),
        (lambda x: np.einsum("ik,kj->ij", x, np.ascontiguousarray(x.T)), (128, 4096)),
        (layer_norm, (64, 4096, 1, 100)),
        (layer_norm, (4096, 2)),
        (lambda x: x[0] * x[0] - x[1] * x[1], (2, 10**5, 1e-3, 1)),
        (lambda x: np.sin(3 * x), (1, 10**5, 100)),
        (lambda x: x / 2 * (1 + np.tanh(0.8 * (x + 0.045 * x**3))), (1, 10**5, 10)),
        (lambda x: np.exp(x) / np.exp(x).cumsum(axis=1)[:, -1:], (4, 50_000)),
    ],
)
def test_rounding_that_the_problem_amplifies_passes_and_float16_does_not(fn, setting):
    passes(fn, *matrix_problem(fn, *setting), rounds=1)
    assert "wrong" in reason(
        lambda x: fn(x.astype("f2").astype("f4")), *matrix_problem(fn, *setting)
    )


def test_zeros_fail_however_ill_conditioned_the_problem():
    assert "are zero" in reason(lambda x: 0 * x, *matrix_problem(lambda x: np.sin(x), 1, 1000, 1e7))


def test_a_mask_does_not_hide_what_it_leaves():
    def masked(x):
        return np.where(np.tri(256, k=-1) > 0, x, x.dtype.type(-1e9))

    passes(masked, *matrix_problem(masked, 256, 256))
    assert "are zero" in reason(lambda x: masked(0 * x), *matrix_problem(masked, 256, 256))


def test_a_maximum_gets_no_allowance_for_its_many_terms():
    setting = matrix_problem(lambda x: x.max(axis=1), 4, 2**18)
    assert "wrong" in reason(lambda x: x.max(axis=1).astype("f2").astype("f4"), *setting)


def test_bfloat16_is_held_to_its_own_precision():
    bfloat16 = ml_dtypes.bfloat16
    setting = matrix_problem(softmax.reference, 16, 4096, 3, dtype=bfloat16)

    def dropping(cutoff):
        def run(x):
            out = softmax.reference(x.astype("f4"))
            return np.where(out < cutoff, 0, out).astype(bfloat16)

        return run

    passes(dropping(0), *setting)
    assert "are zero" in reason(dropping(2e-5), *setting)
    twice = matrix_problem(lambda x: 2 * x, 1, 1000, dtype=bfloat16)
    assert "wrong" in reason(lambda x: (2.05 * x.astype("f4")).astype(bfloat16), *twice)


def test_a_very_long_sum_may_not_drop_a_block():
    shapes = [{"rows": 1, "cols": 2**24, "terms": "positive"}]
    assert "wrong" in reason(lambda x: x[:, :-8192].sum(axis=1), sums.problem, shapes)


def test_ill_conditioning_excuses_only_a_little_in_bfloat16():
    def off_by(factor):
        return lambda x: (factor * layer_norm(x.astype("f4"))).astype(x.dtype)

    setting = matrix_problem(layer_norm, 8, 512, 1, 100, ml_dtypes.bfloat16)
    passes(off_by(1), *setting)
    assert "wrong" in reason(off_by(0.85), *setting)


def test_small_absolute_errors_in_a_bfloat16_product_cost_one_more_reference_a_draw(monkeypatch):
    """Tensor cores truncate as they add, so they err by the same amount on the smallest results."""
    # On a busy machine, a doubt about the times would add a draw.
    monkeypatch.setattr("perfkit.harness.check.repeats.seems_to_remember", lambda *_: False)
    runs = []

    def product(x):
        runs.append(None)
        return x @ x.T

    def truncating(x):
        wide = x.astype("f4")
        return (wide @ wide.T - 2e-4).astype(x.dtype)

    passes(truncating, *matrix_problem(product, 1024, 64, dtype=ml_dtypes.bfloat16))
    assert len(runs) == 4


def test_wrong_elements_are_counted_in_every_slice():
    assert "3,000,000 of 3,000,000" in reason(lambda x: 2 * x + 1, shapes=[{"n": 3_000_000}])


def test_a_float64_copy_s_memory_is_reused_only_once_no_view_of_it_is_left():
    ones = np.ones((2048, 2048), "f4")
    with reusing_memory():
        view = float64_copy(ones)[0].T[:5]
        address = view.ctypes.data
        other = float64_copy(2 * ones)
        assert view.tolist() == [1] * 5 and other.ctypes.data != address
        del view
        bystander = np.empty(ones.shape)  # It would get that memory, had it been freed.
        assert float64_copy(ones).ctypes.data == address != bystander.ctypes.data
