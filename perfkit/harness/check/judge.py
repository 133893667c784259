"""Decides whether outputs, already on the host, are right, and says where they are not."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from perfkit.dtypes import bits, is_float
from perfkit.errors import describe
from perfkit.harness.check.case import Case
from perfkit.harness.check.layout import index_text, sentinel
from perfkit.runs.records import GateMetrics
from perfkit.spec import Tolerance, calls
from perfkit.threads import map_slices

Outputs = Mapping[str, np.ndarray]


class Fault(Exception):
    """A variant is wrong. The message tells its author where to look."""

    def __init__(self, reason: str, metrics: GateMetrics | None = None) -> None:
        super().__init__(reason)
        self.metrics: GateMetrics = metrics or {}


def judge(case: Case, outputs: Outputs, tolerance: Tolerance | None) -> GateMetrics:
    """Returns the metrics of right outputs. For wrong ones, it raises a Fault that carries them."""
    for name, got in outputs.items():
        # If the check admits several answers, a narrow integer may rightly equal its sentinel.
        exact = not (case.problem.check or (tolerance and tolerance != Tolerance()))
        sentinel_tells = exact or is_float(got.dtype) or got.dtype.itemsize >= 4
        if sentinel_tells and name not in case.problem.inplace:
            _require_written(name, got, case.expected.get(name))
    metrics: GateMetrics = {}
    reason = None
    if case.problem.check:
        reason = _own_check(case, outputs)
    else:
        for name, got in outputs.items():
            found, ratio, error = _compare(case, name, got, tolerance, conditioned=False)
            if found and tolerance is None and is_float(got.dtype):
                found, ratio, error = _compare(case, name, got, None, conditioned=True)
            metrics["error_ratio"] = max(ratio, metrics.get("error_ratio") or 0.0)
            metrics["max_error"] = max(error, metrics.get("max_error") or 0.0)
            reason = reason or found
    if observe := case.problem.observe:
        what = case.problem.part("observe")
        try:
            metrics["observed"] = calls.call(observe, what, {**case.inputs, **outputs}, case.keys)
        except Exception:
            if not reason:  # Wrong outputs may well break `observe`, and are the fault to report.
                raise
    if reason:
        raise Fault(reason, metrics)
    return metrics


def differing(outputs: Outputs, others: Outputs) -> tuple[int, str]:
    """How many elements differ in their bits, and the first of them."""
    count = 0
    first = ""
    for name, got in outputs.items():
        differs = bits(got) != bits(others[name])
        count += int(np.count_nonzero(differs))
        if count and not first:
            first = name + index_text(int(differs.argmax()), got.shape)
    return count, first


def _count(wrong: np.ndarray, name: str, shape: tuple[int, ...], verb: str) -> str:
    first = index_text(int(wrong.argmax()), shape)
    count = np.count_nonzero(wrong)
    return f"{count:,} of {wrong.size:,} elements of {name!r} {verb}, first at {first}"


def _require_written(name: str, got: np.ndarray, want: np.ndarray | None) -> None:
    if (unwritten := bits(got) == sentinel(got.dtype, want)).any():
        raise Fault(_count(unwritten, name, got.shape, "are unwritten (or only added to)"))


def _own_check(case: Case, outputs: Outputs) -> str | None:
    check = case.problem.check
    expected = case.expected
    assert check is not None
    offered = {**case.inputs, **outputs}
    extra = {
        **case.keys,
        "expected": next(iter(expected.values())) if len(expected) == 1 else expected,
    }
    names = calls.taken(check, case.problem.part("check"), offered, extra)
    try:
        with np.errstate(all="ignore"):
            answer = check(**{name: (extra | offered)[name] for name in names})
    except Exception as error:
        return f"the problem's check raised {describe(error)}"
    if isinstance(answer, str):
        return f"the problem's check says: {answer}" if answer else None
    if answer is None or np.asarray(answer).dtype == bool:
        return None if answer is None or np.all(answer) else "the problem's check returned False"
    return f"the problem's check returned a {type(answer).__name__}, not a bool, a reason or None"


def _compare(
    case: Case, name: str, got: np.ndarray, tolerance: Tolerance | None, conditioned: bool
) -> tuple[str | None, float, float]:
    """Why an output is wrong, if it is; its worst error over tolerance; and its largest error."""
    shape = got.shape
    got = got.reshape(-1)
    want = case.expected[name].reshape(-1)
    exact = not is_float(got.dtype) and (tolerance is None or tolerance == Tolerance())
    allowed = np.zeros(got.size) if exact else case.allowed(name, tolerance, conditioned).ravel()
    wrong = np.zeros(got.size, bool)

    @np.errstate(all="ignore")
    def worst_of(part: slice) -> tuple[float, float]:
        error = np.abs(got[part].astype(np.float64) - want[part])
        # This asks "not within" rather than "beyond", so that NaN is wrong.
        beyond = got[part] != want[part] if exact else ~(error <= allowed[part])
        if is_float(got.dtype) and beyond.any():
            # No value of this type is nearer than the rounded truth, be that inf or NaN.
            nearest = want[part].astype(got.dtype)
            same = (got[part] == nearest) | (np.isnan(got[part]) & np.isnan(nearest))
            error = np.where(same, 0, error)
            beyond &= ~same
        wrong[part] = beyond
        error[np.isnan(error)] = np.inf
        return np.fmax.reduce(error / allowed[part], initial=0), error.max()

    worst, largest = np.max([(0, 0), *map_slices(worst_of, got.size)], axis=0).tolist()
    if not wrong.any():
        return None, worst, largest
    at = int(wrong.argmax())
    values = f"{_number(got[at])} for {_number(want[at])}, allowed ±{allowed[at]:.2g}"
    hint = _hint(got[wrong], want[wrong], got.size)
    return f"{_count(wrong, name, shape, 'are wrong')}: {values}{hint}", worst, largest


def _number(value: Any) -> str:
    return f"{float(value):.9g}" if is_float(value.dtype) else str(value)


def _hint(got: np.ndarray, want: np.ndarray, total: int) -> str:
    """What the wrong elements have in common."""
    wide = got.astype(np.float64)
    many = len(got) > total // 10
    if not np.isfinite(wide).any():
        return ". All the wrong ones are NaN or infinite"
    if not wide.any():
        return ". All the wrong ones are zero"
    with np.errstate(all="ignore"):
        relative = np.median(np.abs(wide / want - 1))
    if got.dtype == np.float32 and many and 2e-5 < relative < 8e-3:
        return ". Errors of this size suggest float16, bfloat16 or TF32 arithmetic"
    return ""
