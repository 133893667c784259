"""Reasons not to take a run's numbers at their word. Each says what to do, where it can."""

from collections.abc import Iterator

import pandas as pd

from perfkit.report.markup import number
from perfkit.report.verdicts import cases, listed, precisions, unexpected
from perfkit.runs.data import RunData
from perfkit.runs.entries import MISSING


def doubts(run: RunData) -> Iterator[str]:
    """What disturbed the measuring."""
    yield from _disturbances(run)
    yield from _noise(run.frame)
    yield from _throttling(run)


def leading(run: RunData) -> Iterator[str]:
    """The warnings that change the answer, and so come before it."""
    frame = run.frame
    yield from _disturbances(run)
    yield from _noise(frame[frame["headline"]])
    if found := unexpected(run):
        yield f"{listed(found)}."
    yield from _suspect(run)
    if frame["stale"].any():
        names = listed(list(frame[frame["stale"]]["variant"].unique()))
        yield f"the code has changed since this was recorded, for {names}."
    absent = frame[frame["reason"] == MISSING]
    if len(absent):
        problems = set(absent["problem"])
        sweeps = (e.sweep for e in run.entries if e.problem in problems)
        has = list(dict.fromkeys(each["recorded"] for each in sweeps if "recorded" in each))
        lacks = f"the recording lacks {len(absent)} of the rows asked for: {listed(cases(absent))}."
        yield " ".join([lacks, *has[:3]])


def following(run: RunData) -> Iterator[str]:
    """The warnings that qualify the answer."""
    yield from _noise(run.frame[~run.frame["headline"]])
    yield from _throttling(run)
    yield from _unseen_users(run)
    yield from _roofs(run)
    yield from _kept(run)
    yield from _weak_checks(run)


def warnings(run: RunData) -> Iterator[str]:
    """Every reason not to take the numbers at their word."""
    yield from leading(run)
    yield from following(run)


def _disturbances(run: RunData) -> Iterator[str]:
    if not run.complete:
        yield "this run is incomplete: it was cut off."
    if others := max((entry.conditions.get("others") or 0 for entry in run.entries), default=0):
        yield f"{others} other process{'es were' if others > 1 else ' was'} using the card."


def _unseen_users(run: RunData) -> Iterator[str]:
    for reason in dict.fromkeys(entry.conditions.get("unseen") for entry in run.entries):
        if reason:
            yield f"other users of the card would have gone unnoticed, since {reason}."


def _throttling(run: RunData) -> Iterator[str]:
    """It slows all variants of a round alike, so it moves times more than it moves speedups."""
    throttled = [entry for entry in run.entries if entry.conditions.get("throttled")]
    if throttled:
        reasons = sorted({why for entry in throttled for why in entry.conditions["throttled"]})
        where = listed([entry.title for entry in throttled])
        yield f"the card was throttled ({', '.join(reasons)}) during {where}."


def _noise(rows: pd.DataFrame) -> Iterator[str]:
    if len(noisy := rows[rows["noisy"]]):
        yield (
            f"the {' and '.join(noisy['mode'].unique())} times of {listed(cases(noisy))} are too "
            "noisy to be read. Measure again on a quieter machine, or with more rounds."
        )


def _suspect(run: RunData) -> Iterator[str]:
    frame = run.frame
    if len(suspect := frame[frame["suspect"]]):
        yield (
            f"a rate above the measured roof, for {listed(cases(suspect))}. DRAM cannot deliver "
            "that, so no such row counts as a win. Either work is skipped, or data stayed in a "
            "cache, or the operation needs fewer bytes than its inputs and outputs hold, as a "
            "gather does. In that last case, declare the true count with bytes=."
        )


def _roofs(run: RunData) -> Iterator[str]:
    frame = run.frame
    lower_bounds = run.roofs.index[run.roofs["lower_bound"]]
    if len(bounded := frame[frame["headline"] & frame["roof"].isin(lower_bounds)]):
        yield (
            f"on this card the {listed(list(bounded['roof'].unique()))} roof is only a lower "
            "bound, since it is measured with mma.sync. Shares of it may be too high, and can "
            "pass 100%."
        )
    if len(others := frame[frame["above_roof"] & ~frame["suspect"]]):
        yield (
            f"a rate above the measured roof, for {listed(cases(others))}. Either the cost model "
            "overcounts, or data stayed in a cache, or work is skipped. Declare the true cost with "
            "bytes= or flops=, or another compute roof with unit=."
        )


def _kept(run: RunData) -> Iterator[str]:
    kept = {name: record for entry in run.entries for name, record in entry.kept.items()}
    if kept and (run.frame["clock"] == "flushed").any():
        arrays = [
            f"{name} ({number(record['bytes'] / 1e6, ' MB')}, such as {record['name']})"
            for name, record in kept.items()
        ]
        yield (
            f"arrays that a variant keeps on the card cannot rotate, and would stay in L2: "
            f"{listed(arrays)}. So the cold mode timed single launches, each after a flush. Those "
            "times include a few µs of overhead, which brings speedups closer to 1. To avoid it, "
            "pass the arrays as inputs, return them from prepare(), or give pk.bench the module."
        )


def _flagged(run: RunData, flag: str) -> str:
    """Lists the problems that have this flag in a case's record."""
    return listed(list(dict.fromkeys(e.problem for e in run.entries if e.case.get(flag))))


def _weak_checks(run: RunData) -> Iterator[str]:
    hidden = {
        f"{name} at {entry.title}": terms
        for entry in run.entries
        for name, gate in entry.gates.items()
        if gate["status"] == "ok" and (terms := gate.get("hidden_terms"))
    }
    if hidden:
        yield (
            f"the check is weak for {listed(list(hidden))}. Only the default tolerance's allowance "
            "for adding a long sum term by term let it pass, and that would also pass with some "
            f"{max(hidden.values()):,} terms left out, or far more of a mean's. If the sum is "
            "taken in a tree or in blocks, set tolerance=1e-5 (in float64, 1e-13)."
        )
    if similar := _flagged(run, "similar_answers"):
        yield (
            f"the check of {similar} is weak: two draws of the inputs "
            "give nearly the same answer, so a variant could skip a part of them. Set a tighter "
            "tolerance=, or add edge_cases= whose values vary with their place, as a ramp's do."
        )
    if fixed := _flagged(run, "same_draws"):
        yield (
            f"the inputs of {fixed} are a single draw: they are ready "
            "tensors, or do not depend on rng. So the gate cannot see a remembered answer, or a "
            "fault that only other values show."
        )
    if captured := _flagged(run, "unjudged_grads"):
        yield (
            f"the reference of {captured} leaves gradients in weights "
            "that it captures. Those are not checked, so a variant could skip them. Return them, "
            "or make the step a method of the module."
        )
    for precision, problems in precisions(run).items():
        if "," in precision:
            yield f"the reference of {listed(problems)} ran in {precision.rstrip('.')}."
