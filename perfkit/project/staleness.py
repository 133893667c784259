"""Tells whether recorded rows still describe the present code.

A row is `current` if that is shown, `stale` if the opposite is, and otherwise `unknown`.
"""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from perfkit import driver
from perfkit.driver import Card
from perfkit.errors import describe
from perfkit.fingerprint import is_comparable
from perfkit.harness import identity
from perfkit.harness.devices import why_unsupported
from perfkit.harness.method import METHOD_VERSION
from perfkit.harness.sweep import Sweep
from perfkit.project import mock_imports
from perfkit.runs.data import RunData
from perfkit.runs.entries import Entry
from perfkit.runs.records import VariantRecord
from perfkit.spec import Variant, shape_text, with_defaults

State = Literal["current", "stale", "unknown"]
EARLIER_RELEASE = (
    "an earlier release of perfkit recorded it, by an older method and with other fingerprints"
)


class Doubt(NamedTuple):
    """A reason why something is not known to be current."""

    state: Literal["stale", "unknown"]
    text: str

    def append_to(self, path: str) -> None:
        with open(path, "a", encoding="utf-8") as file:
            print(json.dumps(self), file=file)

    @classmethod
    def all_in(cls, path: str) -> list["Doubt"]:
        lines = dict.fromkeys(Path(path).read_text("utf-8").splitlines())
        return [cls(*json.loads(line)) for line in lines]


CHANGED = Doubt("stale", "the code has changed since it was recorded")


def state_of(doubts: Iterable[Doubt]) -> State:
    states = {doubt.state for doubt in doubts}
    return "stale" if "stale" in states else "unknown" if states else "current"


def of_method(recording: RunData) -> Doubt | None:
    """What holds for every row of the recording, whatever its variant."""
    method = recording.start.get("method")
    if method is None:
        return Doubt("unknown", EARLIER_RELEASE)
    if method != METHOD_VERSION:
        change = f"from version {method} to {METHOD_VERSION}"
        return Doubt("stale", f"the measuring method has changed, {change}")
    if mock_imports.mocked:
        return Doubt("unknown", f"{' and '.join(mock_imports.mocked)} must be installed to tell")
    return None


def of_fingerprints(recorded: str, present: str, opaque: str | None) -> Doubt | None:
    """`opaque` says why a change could go unnoticed, if one could."""
    if not is_comparable(recorded, present):
        return Doubt("unknown", EARLIER_RELEASE)
    if recorded != present:
        return CHANGED
    return Doubt("unknown", opaque) if opaque else None


def of_variant(
    recording: RunData,
    entries: Sequence[Entry],
    sweep: Sweep,
    variant: Variant,
    declared: VariantRecord,
    compiles: bool,
) -> Doubt | None:
    """Compares a variant with the `entries` that hold it. `declared` is its present record."""
    if doubt := of_method(recording):
        return doubt
    doubts = []
    changed = []
    for entry in entries:
        recorded = entry.variants[variant.name]
        opaque = declared.get("unknown") or recorded.get("unknown")
        doubt = of_fingerprints(recorded["fingerprint"], declared["fingerprint"], opaque)
        if doubt == CHANGED and variant.kernels and not opaque:
            changed.append(entry)
        elif doubt:
            doubts.append(doubt)
    if changed and CHANGED not in doubts:
        try:
            doubt = _of_builds(recording, changed, sweep, variant, compiles)
        except Exception as error:  # It could be planned and compiled when it was recorded.
            doubt = Doubt("stale", f"it no longer compiles ({describe(error, 120)})")
        doubts += [doubt] if doubt else []
    return min(doubts, default=None)  # "stale" sorts before "unknown".


def _of_builds(
    recording: RunData, entries: Sequence[Entry], sweep: Sweep, variant: Variant, compiles: bool
) -> Doubt | None:
    """The variant's source has changed, but its launch plans and its machine code may not have."""
    recorded_card = dict(recording.card_record or {})
    if recorded_card.get("kind") != "gpu":
        return CHANGED
    card = Card(**{field.name: recorded_card[field.name] for field in dataclasses.fields(Card)})  # type: ignore[arg-type]
    problem = sweep.problem
    # A recording has tuples and element types only as text, so the sweep's own shapes are used.
    shapes = {shape_text(shape): shape for shape in sweep.shapes}
    needed = []
    with driver.planning_for(card.arch, card.processors):
        for entry in entries:
            keys = with_defaults(problem, shapes[entry.text])
            build = (entry.case.get("builds") or {}).get(variant.name)
            if why_unsupported(variant, keys, card, peer_access=True):
                if variant.name in entry.gates:
                    return CHANGED
            elif not build or build["plan"] != identity.plan_digest(problem, variant, keys):
                return CHANGED
            else:
                needed.append((identity.kernels_of(variant, keys), build["machine_code"]))
    if not needed:
        return None
    if reason := _why_not_comparable(entries[0].case.get("toolchain"), compiles):
        return Doubt("unknown", f"a kernel's source has changed, and {reason}")
    from perfkit.lang.cache import compile_kernels

    # One case is compiled first, because a real change nearly always shows there.
    for cases in (needed[:1], needed):
        compile_kernels([kernel for kernels, _ in cases for kernel in kernels], card.arch)
        if any(identity.machine_code_digest(kernels, card) != code for kernels, code in cases):
            return Doubt("stale", "the machine code has changed since it was recorded")
    return None


def _why_not_comparable(recorded_toolchain: str | None, compiles: bool) -> str | None:
    if not compiles:
        return "only `perfkit doctor` compares its machine code"
    from perfkit.lang.compiler import toolchain

    try:
        same = toolchain() == recorded_toolchain
    except ImportError:
        same = False
    return None if same else f"comparing its machine code needs {recorded_toolchain}"
