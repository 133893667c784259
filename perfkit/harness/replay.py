"""Serves a sweep from a recording. It makes no inputs, compiles nothing and imports no peer."""

from collections.abc import Iterator, Sequence

from perfkit.runs.entries import Entry
from perfkit.runs.records import GPU_MODES, Record, shape_text
from perfkit.runs.run import Run

MISSING = "not in the recording"


def replay(
    recording: Run, declared: Record, changed: Sequence[str] = ()
) -> tuple[list[Record], list[str]]:
    """The records that answer a sweep's declaration, and what the reader must be told of them.

    A row that the recording does not hold is skipped. One whose code has changed is marked stale,
    unless parameters have `changed` too: they may be the cause, so such a row is not served at all.
    """
    problem, names = declared["problem"], [variant["name"] for variant in declared["variants"]]
    candidates: dict[str, list[Entry]] = {}
    for entry in recording._entries:
        if all(entry.sweep.get(key) == declared.get(key) for key in ("problem", "seed", "cards")):
            candidates.setdefault(entry.text, []).append(entry)
    # Samples pair up only within one entry, so each shape takes the one that holds the most.
    chosen = {
        text: max(reversed(candidates[text]), key=lambda entry: _fit(entry, declared))
        for text in map(shape_text, declared["shapes"])
        if text in candidates
    }
    if changed:
        chosen = {text: entry for text, entry in chosen.items() if not _differs(entry, declared)}
    notes = _gaps(declared, chosen)
    if changed and notes:
        notes.insert(0, f"the recording was made with another {' and '.join(changed)}")
    sweep = dict(declared)
    if chosen:
        recorded = next(iter(chosen.values())).sweep
        for setting in ("warmup", "rounds"):
            if recorded[setting] != declared[setting]:
                notes.append(f"{problem} was recorded with {setting}={recorded[setting]}")
        sweep |= {name: recorded[name] for name in ("warmup", "rounds", "tolerance", "unit")}
        sweep["variants"] = [_as_recorded(variant, chosen) for variant in declared["variants"]]
    if stale := [variant["name"] for variant in sweep["variants"] if variant.get("stale")]:
        notes.append(f"the code of {problem} has changed since it was recorded: {', '.join(stale)}")
    records = [sweep]
    for artifact in recording._of_kind("artifact"):
        if chosen and artifact["problem"] == problem and artifact["variant"] in names:
            records.append(artifact)
    for text in map(shape_text, declared["shapes"]):
        records += _rows(declared, text, chosen.get(text))
    return records, notes


def _differs(entry: Entry, declared: Record) -> int:
    """How many of the variants that both have were recorded from other code."""
    pairs = ((each, entry.variants.get(each["name"], each)) for each in declared["variants"])
    return sum(ours["fingerprint"] != theirs["fingerprint"] for ours, theirs in pairs)


def _fit(entry: Entry, declared: Record) -> tuple[int, ...]:
    shared = sum(variant["name"] in entry.variants for variant in declared["variants"])
    modes = len(set(declared["modes"]) & set(entry.modes))
    return shared, -_differs(entry, declared), modes, -len(entry.variants)


def _as_recorded(variant: Record, chosen: dict[str, Entry]) -> Record:
    name = variant["name"]
    held = [entry.variants[name] for entry in chosen.values() if name in entry.variants]
    if not held:
        return variant
    stale = any(each["fingerprint"] != variant["fingerprint"] for each in held)
    return {**held[0], "about": variant["about"], "stale": stale}


def _rows(declared: Record, text: str, entry: Entry | None) -> Iterator[Record]:
    skip = {"record": "skip", "problem": declared["problem"], "shape": text, "reason": MISSING}
    if entry is None:
        yield skip
        return
    names, modes = [variant["name"] for variant in declared["variants"]], list(declared["modes"])
    # Measuring adds `batched` when a variant can be timed in none of the modes asked for.
    hosted = (
        n for n in names if entry.timed(n, "batched") and not any(entry.timed(n, m) for m in modes)
    )
    if set(modes) <= set(GPU_MODES) & set(entry.modes) and any(hosted):
        modes.append("batched")
    yield from entry.subset(names, modes)
    yield from ({**skip, "variant": name} for name in names if name not in entry.variants)
    yield from ({**skip, "mode": mode} for mode in modes if mode not in entry.modes)


def _gaps(declared: Record, chosen: dict[str, Entry]) -> list[str]:
    problem, entries = declared["problem"], chosen.values()
    names = [variant["name"] for variant in declared["variants"]]
    gaps = {
        "shape": [text for text in map(shape_text, declared["shapes"]) if text not in chosen],
        "variant": [name for name in names if any(name not in e.variants for e in entries)],
        "mode": [mode for mode in declared["modes"] if any(mode not in e.modes for e in entries)],
    }
    return [
        f"the recording of {problem} with seed {declared['seed']} lacks the {kind} {item}"
        for kind, items in gaps.items()
        for item in items
    ]
