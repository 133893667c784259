"""Decides whether outputs are right, and says where they are not. It takes arrays or tensors."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from perfkit import arrays
from perfkit.arrays import Array, bits, cast
from perfkit.dtypes import is_float
from perfkit.errors import describe
from perfkit.harness.check.case import Case
from perfkit.harness.check.default_tolerance import usual_magnitude
from perfkit.harness.check.layout import index_text, sentinel
from perfkit.harness.check.reference import Bound
from perfkit.runs.records import GateMetrics
from perfkit.spec import Tolerance, as_tolerance, calls
from perfkit.spec.tolerance import sizes

Outputs = Mapping[str, Array]
# An error is a near miss if it is at most this many times the tolerance, or this share of a value.
NEAR_MISS = 10
NEAR_MISS_RELATIVE = 2e-6
# An error of over this share of a value is gross, however wide the tolerance.
GROSS_RELATIVE = 0.1
# Two draws' answers are similar if they differ by at most this many times the tolerance.
SIMILAR = 4


class Fault(Exception):
    """A variant is wrong. The message tells its author where to look."""

    def __init__(self, reason: str, metrics: GateMetrics | None = None) -> None:
        super().__init__(reason)
        self.metrics: GateMetrics = metrics or {}


class Errors(NamedTuple):
    """What a comparison found, in one slice of an output or in all of it.

    ratio, largest: the worst error over its tolerance, and the largest error.
    wrong: the count of elements beyond their tolerance. The other fields are about those.
    first, allowed: the first one's flat index, and its tolerance.
    finite, nonzero: whether any of them is.
    relative: their median relative error.
    hidden_terms: how many terms of a long sum could hide in the bound that admitted the output.
    """

    ratio: float
    largest: float
    wrong: int = 0
    first: int = -1
    allowed: float = 0.0
    finite: bool = False
    nonzero: bool = False
    relative: float = 0.0
    hidden_terms: float = 0.0


def judge(case: Case, outputs: Outputs, tolerance: Tolerance | None) -> GateMetrics:
    """Returns the metrics of right outputs. For wrong ones, it raises a Fault that carries them."""
    for name, got in outputs.items():
        # If the check admits several answers, a narrow integer may rightly equal its sentinel.
        exact = not (case.problem.check or (tolerance and tolerance != Tolerance()))
        sentinel_tells = exact or is_float(arrays.dtype_of(got)) or got.dtype.itemsize >= 4
        if sentinel_tells and name not in case.inplace:
            _require_written(name, got, case.expected.get(name))
    metrics: GateMetrics = {}
    reason = None
    if case.problem.check:
        reason = _own_check(case, outputs)
    elif outputs:
        found = {name: _errors(case, name, got, tolerance) for name, got in outputs.items()}
        metrics["error_ratio"] = max(errors.ratio for errors in found.values())
        metrics["max_error"] = max(errors.largest for errors in found.values())
        if hidden := int(max(errors.hidden_terms for errors in found.values())):
            metrics["hidden_terms"] = hidden
        if name := next((name for name in found if found[name].wrong), ""):
            reason = _refusal(case, name, outputs[name], found[name])
            reason += _verdict(case, outputs, metrics["error_ratio"] or 0.0)
    if observe := case.problem.observe:
        what = case.problem.part("observe")
        try:
            metrics["observed"] = calls.call(
                observe, what, {**case.inputs, **outputs}, _extra(case)
            )
        except Exception:
            if not reason:  # Wrong outputs may well break `observe`, and are the fault to report.
                raise
    if reason:
        raise Fault(reason, metrics)
    return metrics


def has_similar_answers(case: Case, other: Case) -> bool:
    """Whether two draws' true answers are nearly alike, as the means of many random values are.

    The gate then cannot tell whether a variant has read all of its inputs.
    """
    tolerance = as_tolerance(case.problem.tolerance)

    def is_similar(name: str, answer: Array) -> bool:
        others = other.expected.get(name)
        if others is None or others.shape != answer.shape or not is_float(case.outputs[name].dtype):
            return False
        bound, _ = next(case.reference.bounds(name, case.outputs[name].dtype, tolerance))

        def widened(part: slice, size: Array) -> Array:
            return SIMILAR * bound(part, size)

        differ = _compare(others, answer, widened, None, stops_early=True).wrong
        return not differ and case.reference.scale(name).peak > 0

    return not case.problem.check and all(is_similar(*each) for each in case.expected.items())


def differing(outputs: Outputs, others: Outputs) -> tuple[int, str]:
    """How many elements differ in their bits, and the first of them."""
    total = 0
    first = ""
    for name, got in outputs.items():
        count, at = arrays.differing_bits(got, others[name])
        total += count
        if count and not first:
            first = name + index_text(at, got.shape)
    return total, first


def _count(count: int, first: int, name: str, output: Array, verb: str) -> str:
    whole = f"{arrays.count(output):,} elements of {name!r}"
    return f"{count:,} of {whole} {verb}, first at {index_text(first, output.shape)}"


def _require_written(name: str, got: Array, want: Array | None) -> None:
    dtype = arrays.dtype_of(got)
    flat = bits(got).reshape(-1)

    def unwritten(part: slice) -> Array:
        expected = None if want is None else want.reshape(-1)[part]
        marks = flat[part] == sentinel(dtype, expected, like=flat)
        if expected is not None and is_float(dtype) and dtype.itemsize == 1:
            # An 8-bit type has so few NaNs that a right one may be the sentinel.
            marks &= abs(cast(expected, np.float64)) <= float(ml_dtypes.finfo(dtype).max)
        return marks

    count, first = arrays.marked(unwritten, flat)
    if count:
        raise Fault(_count(count, first, name, got, "are unwritten (or only added to)"))


def _extra(case: Case) -> dict[str, Any]:
    """What `check` and `observe` may name besides the inputs and the outputs."""
    expected = case.expected
    only_or_all = next(iter(expected.values())) if len(expected) == 1 else expected
    return {**case.keys, "expected": only_or_all}


def _own_check(case: Case, outputs: Outputs) -> str | None:
    check = case.problem.check
    assert check is not None
    offered = {**case.inputs, **outputs}
    extra = _extra(case)
    names = calls.taken(check, case.problem.part("check"), offered, extra)
    try:
        with np.errstate(all="ignore"):
            answer = check(**{name: (extra | offered)[name] for name in names})
    except Exception as error:
        return f"the problem's check raised {describe(error)}"
    if isinstance(answer, str):
        return f"the problem's check says: {answer}" if answer else None
    if answer is None:
        return None
    if (passes := arrays.to_numpy(answer)).dtype == bool:
        return None if passes.all() else "the problem's check returned False"
    return f"the problem's check returned a {type(answer).__name__}, not a bool, a reason or None"


def _errors(case: Case, name: str, got: Array, tolerance: Tolerance | None) -> Errors:
    """Tries ever wider bounds, until one admits the output or none is left."""
    native = None if tolerance else case.reference.native.get(name)
    for bound, hidden in case.reference.bounds(name, arrays.dtype_of(got), tolerance):
        errors = _compare(got, case.expected[name], bound, native, stops_early=not tolerance)
        if not errors.wrong:
            errors = errors._replace(hidden_terms=hidden)
            break
    if tolerance:
        return errors
    if errors.wrong:
        return _compare(got, case.expected[name], bound, native)
    imprecise = errors
    for bound, most in case.reference.precision_bounds(name, arrays.dtype_of(got)):
        imprecise = _compare(got, case.expected[name], bound, native)
        if imprecise.wrong <= most:
            return errors
    return imprecise


@np.errstate(all="ignore")
def _distance(got: Array, want: Array) -> Array:
    """Each element's error in float64. It is infinite where either value is NaN."""
    xp = arrays.namespace(got)
    dtype = arrays.dtype_of(got)
    wide = cast(got, np.float64)
    error = abs(wide - cast(want, np.float64))
    if not is_float(dtype):  # float64 cannot tell all 64-bit integers apart.
        return xp.where(got != want, error.clip(min=1e-300), 0.0)
    return arrays.nan_to_num(error, math.inf, infinity=math.inf)


@np.errstate(all="ignore")
def _is_nearest(got: Array, want: Array) -> Array:
    """Marks floats that are the true value rounded to their type, be that inf or NaN."""
    dtype = arrays.dtype_of(got)
    wide = cast(got, np.float64)
    nearest = cast(cast(want, dtype), np.float64)
    same = (wide == nearest) | ((wide != wide) & (nearest != nearest))
    if dtype.itemsize == 1:  # Conversions to 8 bits usually saturate.
        largest = float(ml_dtypes.finfo(dtype).max)
        same |= wide == cast(want, np.float64).clip(-largest, largest)
    return same


def _compare(
    output: Array, expected: Array, bound: Bound, native: Array | None, stops_early: bool = False
) -> Errors:
    """With `stops_early`, it skips the remaining slices once it has found a wrong element."""
    xp = arrays.namespace(output)
    floats = is_float(arrays.dtype_of(output))
    flat = output.reshape(-1)
    found_wrong = False

    @np.errstate(all="ignore")
    def in_slice(part: slice) -> Errors:
        nonlocal found_wrong
        if stops_early and found_wrong:
            return Errors(0.0, 0.0)
        got = flat[part]
        want = expected.reshape(-1)[part]
        error = _distance(got, want)
        allowed = bound(part, sizes(want))
        wrong = error > allowed
        if wrong.any():
            for right in (want, None if native is None else native.reshape(-1)[part]):
                if right is not None:
                    error[_is_nearest(got, right) if floats else got == right] = 0
            wrong = error > allowed
        ratio = float(arrays.nan_to_num(error / allowed, 0.0, infinity=math.inf).max())
        if not wrong.any():
            return Errors(ratio, float(error.max()))
        found_wrong = True
        at = arrays.first_true(wrong)
        values = cast(got, np.float64)[wrong]
        return Errors(
            ratio,
            float(error.max()),
            wrong=len(values),
            first=part.start + at,
            allowed=float(allowed[at]),
            finite=bool(xp.isfinite(values).any()),
            nonzero=bool((values != 0).any()),
            relative=float(xp.median(abs(values / cast(want, np.float64)[wrong] - 1))),
        )

    slices = arrays.map_slices(in_slice, flat) or [Errors(0.0, 0.0)]
    faulty = [each for each in slices if each.wrong] or slices
    return faulty[0]._replace(
        ratio=max(each.ratio for each in slices),
        largest=max(each.largest for each in slices),
        wrong=sum(each.wrong for each in faulty),
        finite=any(each.finite for each in faulty),
        nonzero=any(each.nonzero for each in faulty),
        relative=float(np.median([each.relative for each in faulty])),
    )


def _refusal(case: Case, name: str, got: Array, errors: Errors) -> str:
    ours, true = (_element(each, errors.first) for each in (got, case.expected[name]))
    where = _count(errors.wrong, errors.first, name, got, "are wrong")
    reason = f"{where}: {ours} for {true}, allowed ±{errors.allowed:.2g}"
    if not errors.finite:
        return f"{reason}. All the wrong ones are NaN or infinite"
    if not errors.nonzero:
        return f"{reason}. All the wrong ones are zero"
    many = errors.wrong > arrays.count(got) // 10
    if arrays.dtype_of(got) == np.float32 and many and 2e-5 < errors.relative < 8e-3:
        return f"{reason}. Errors of this size suggest float16, bfloat16 or TF32 arithmetic"
    return reason


def _element(array: Array, index: int) -> str:
    value: Any = arrays.to_numpy(array.reshape(-1)[index : index + 1])[0]
    return f"{float(value):.9g}" if is_float(value.dtype) else str(value)


def _verdict(case: Case, outputs: Outputs, ratio: float) -> str:
    """Says how far off the outputs are, and gives the smallest `tolerance` that admits them."""
    # A bare number is relative to the RMS. Where masks or outliers inflate that, it would pass
    # anything, so an absolute term stands in for it.
    scales = [case.reference.scale(name) for name in outputs]
    atol = min((usual_magnitude(s) for s in scales if usual_magnitude(s) < s.rms), default=0.0)
    unit = Tolerance(rtol=1, atol=atol) if atol else Tolerance(rtol=1, rms=1)
    passing = max(_errors(case, name, got, unit).ratio for name, got in outputs.items())
    if not math.isfinite(passing):
        return ". That is a gross error, which no tolerance would pass"
    advice = _with_margin(passing)
    if atol:
        advice = f"pk.Tolerance(rtol={advice}, atol={_with_margin(passing * atol)})"
    times = f", at {ratio:,.{int(ratio < 10)}f} times the tolerance" if ratio < 1e9 else ""
    if passing <= (GROSS_RELATIVE if ratio <= NEAR_MISS else NEAR_MISS_RELATIVE):
        return f". That is a near miss{times}: tolerance={advice} would pass"
    return f". That is a gross error{times}: only tolerance={advice} would pass"


def _with_margin(tolerance: float) -> str:
    """Another draw has other errors, so this leaves a margin, and rounds up to one digit."""
    digit = 10 ** math.floor(math.log10(max(1.5 * tolerance, 1e-300)))
    return f"{math.ceil(1.5 * tolerance / digit) * digit:.1g}"
