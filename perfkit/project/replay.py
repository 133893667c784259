"""Serves a sweep from a recording. It makes no inputs, launches nothing and imports no peer."""

from collections.abc import Iterator, Mapping, Sequence

from perfkit.harness.sweep import Sweep
from perfkit.project import staleness
from perfkit.project.staleness import Doubt
from perfkit.report.verdicts import listed
from perfkit.runs.data import RunData
from perfkit.runs.entries import MISSING, Entry
from perfkit.runs.records import Record, SkipRecord, SweepRecord, VariantRecord
from perfkit.spec import GPU_MODES, shape_text


def replay(
    recording: RunData, sweep: Sweep, changed: Sequence[str] = (), compiles: bool = False
) -> tuple[list[Record], list[Doubt]]:
    """Returns the records that answer a sweep, and what the reader must be told of them.

    A row that the recording lacks is skipped, and one whose code has changed is marked stale. If
    the parameters named in `changed` may be the cause of that change, the row is not served at all.
    """
    declared = sweep.declaration()
    problem = declared["problem"]
    chosen = _choose_entries(recording, declared)
    if changed:
        chosen = {text: entry for text, entry in chosen.items() if not _differing(entry, declared)}
    gaps = _gaps(declared, chosen)
    if changed and gaps:
        gaps.insert(0, f"the recording was made with another {' and '.join(changed)}")
    served = declared.copy()
    if gaps:
        served["recorded"] = _contents(recording, problem)
        gaps.append(served["recorded"].removesuffix("."))
    records: list[Record] = [served]
    affected: dict[Doubt, list[str]] = {}
    if chosen:
        recorded = next(iter(chosen.values())).sweep
        for setting in ("warmup", "rounds"):
            if recorded[setting] != declared[setting]:
                gaps.append(f"{problem} was recorded with {setting}={recorded[setting]}")
        could_explain = "method" in recording.start  # The first release could not.
        if could_explain and declared.get("explained") and not recorded.get("explained"):
            gaps.append(f"{problem} was recorded without explain=True")
        if "space" in recorded:
            served["space"] = recorded["space"]
        served["warmup"] = recorded["warmup"]
        served["rounds"] = recorded["rounds"]
        served["tolerance"] = recorded["tolerance"]
        served["edge_cases"] = recorded.get("edge_cases") or []
        served["unit"] = recorded["unit"]
        served["variants"] = []
        for variant, present in zip(sweep.variants, declared["variants"], strict=True):
            entries = [entry for entry in chosen.values() if variant.name in entry.variants]
            if not entries:
                served["variants"].append(present)
                continue
            doubt = staleness.of_variant(recording, entries, sweep, variant, present, compiles)
            served["variants"].append(_marked(entries[0].variants[variant.name], present, doubt))
            if doubt:
                affected.setdefault(doubt, []).append(variant.name)
        records += recording.about_variants({problem}, {each.name for each in sweep.variants})
    for text in map(shape_text, declared["shapes"]):
        records += _rows(declared, text, chosen.get(text))
    doubts = [Doubt("stale", gap) for gap in gaps]
    for doubt, names in affected.items():
        whose = "" if staleness.of_method(recording) else f" ({problem}: {', '.join(names)})"
        doubts.append(doubt._replace(text=doubt.text + whose))
    return records, doubts


def _contents(recording: RunData, problem: str) -> str:
    """Says what can be asked of the recording."""
    entries = [entry for entry in recording.entries if entry.problem == problem]
    if not entries:
        return f"It has only the problems {listed(recording.checked_names('problem', None), 12)}."
    shapes = list(dict.fromkeys(f"({entry.text})" for entry in entries))
    names = list(dict.fromkeys(name for entry in entries for name in entry.variants))
    modes = list(dict.fromkeys(str(mode) for entry in entries for mode in entry.modes))
    return (
        f"For {problem}, the recording has the shapes {listed(shapes, 12)}; "
        f"the variants {listed(names, 12)}; and the modes {listed(modes)}."
    )


def _choose_entries(recording: RunData, declared: SweepRecord) -> dict[str, Entry]:
    """Samples pair up only within one entry, so each shape takes the one entry that fits best."""
    candidates: dict[str, list[Entry]] = {}
    for entry in recording.entries:
        if all(entry.sweep.get(key) == declared.get(key) for key in ("problem", "seed", "cards")):
            candidates.setdefault(entry.text, []).append(entry)

    def fit(entry: Entry) -> tuple[int, ...]:
        shared = sum(variant["name"] in entry.variants for variant in declared["variants"])
        modes = len(set(declared["modes"]) & set(entry.modes))
        alike = sum(entry.sweep.get(key) == declared.get(key) for key in ("explained", "space"))
        return shared, -_differing(entry, declared), modes, alike, -len(entry.variants)

    texts = [text for text in map(shape_text, declared["shapes"]) if text in candidates]
    return {text: max(reversed(candidates[text]), key=fit) for text in texts}


def _differing(entry: Entry, declared: SweepRecord) -> int:
    """How many of the variants that both have were recorded from other source code."""
    pairs = ((entry.variants.get(each["name"], each), each) for each in declared["variants"])
    found = (staleness.of_fingerprints(a["fingerprint"], b["fingerprint"], None) for a, b in pairs)
    return sum(doubt == staleness.CHANGED for doubt in found)


def _marked(recorded: VariantRecord, present: VariantRecord, doubt: Doubt | None) -> VariantRecord:
    marked = recorded.copy()
    marked["about"] = present["about"]
    if doubt and doubt.state == "stale":
        marked["stale"] = True
    elif doubt:
        marked["unknown"] = doubt.text
    return marked


def _rows(declared: SweepRecord, text: str, entry: Entry | None) -> Iterator[Record]:
    skip = SkipRecord(record="skip", problem=declared["problem"], shape=text, reason=MISSING)
    if entry is None:
        yield skip
        return
    names = [variant["name"] for variant in declared["variants"]]
    modes = list(declared["modes"])
    # Measuring adds `batched` when a variant can be timed in none of the modes asked for.
    host_only = (
        entry.timed(name, "batched") and not any(entry.timed(name, mode) for mode in modes)
        for name in names
    )
    if set(modes) <= set(GPU_MODES) & set(entry.modes) and any(host_only):
        modes.append("batched")
    yield from entry.subset(names, modes)
    for name in names:
        if name not in entry.variants:
            yield SkipRecord({**skip, "variant": name})
    for mode in modes:
        if mode not in entry.modes:
            yield SkipRecord({**skip, "mode": mode})


def _gaps(declared: SweepRecord, chosen: Mapping[str, Entry]) -> list[str]:
    entries = chosen.values()
    names = [variant["name"] for variant in declared["variants"]]
    gaps: dict[str, Sequence[str]] = {
        "shape": [text for text in map(shape_text, declared["shapes"]) if text not in chosen],
        "variant": [name for name in names if any(name not in e.variants for e in entries)],
        "mode": [mode for mode in declared["modes"] if any(mode not in e.modes for e in entries)],
    }
    whose = f"the recording of {declared['problem']} with seed {declared['seed']}"
    return [f"{whose} lacks the {kind} {item}" for kind, items in gaps.items() for item in items]
