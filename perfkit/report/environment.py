"""What a run was measured on, and what it compiled."""

from perfkit.report import verdicts
from perfkit.report.markup import Block, number, say, table
from perfkit.runs.data import RunData

LAUNCH_FACTS = ("blocks", "threads", "registers", "local_bytes")


def registers(run: RunData) -> Block:
    artifacts = run.artifacts
    named = artifacts.drop(columns=["cubin_bytes", "cached"])
    named.columns = [name.replace("_", " ") for name in named.columns]
    known = set(zip(artifacts["problem"], artifacts["variant"], strict=True))
    others = [
        {"problem": entry.problem, "shape": entry.text, "variant": name}
        | {fact.replace("_", " "): kernel.get(fact) for fact in LAUNCH_FACTS}
        for entry in run.entries
        for name, gate in entry.gates.items()
        if (entry.problem, name) not in known
        for kernel in gate.get("launched") or ()
    ]
    found = table(named, group=2)
    if others:
        found += say("Kernels that perfkit did not compile, as the driver saw them:") + table(
            others, 3
        )
    return found if found.html else say("No GPU kernel was recorded.")


def facts(run: RunData) -> Block:
    info = run.info
    entries = run.entries
    card = info.get("card") or {}
    found = {"device": run.card}
    if card:
        found["size"] = (
            f"{card['processors']} processors, {card['cache_bytes'] / 2**20:g} MiB of cache, "
            f"{card['memory_bytes'] / 2**30:.0f} GiB of memory"
        )
        found["driver"] = card["driver"]
    found["ranks"] = verdicts.caveat(run)
    if clocks := [mhz for entry in entries if (mhz := entry.conditions.get("sm_mhz"))]:
        found["clock"] = f"{min(clocks)} to {max(clocks)} MHz"
    found["packages"] = ", ".join(f"{k} {v}" for k, v in (info.get("versions") or {}).items())
    roofs = run.roofs.iterrows()
    found["roofs, measured up to ten minutes before"] = "; ".join(
        f"{name} {number(r['value'])} {r['unit']}" for name, r in roofs
    )
    for setting in ("rounds", "warmup", "seed"):
        found[setting] = ", ".join(dict.fromkeys(str(e.sweep[setting]) for e in entries))
    found["method version"] = str(info.get("method") or "")
    found["command"] = (info.get("parameters") or {}).get("command", "")
    return table({"fact": name, "value": value} for name, value in found.items() if value)
