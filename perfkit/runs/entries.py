"""A run's records, sorted into one entry for each sweep and shape."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from perfkit import stats
from perfkit.runs.records import CLOCKS, HEADLINE_MODES, MODES, Record, shape_text

CUT_OFF = "the run was cut off before this row was timed"


@dataclass
class Samples:
    """One variant's times in one mode and by one clock, by block and then by round."""

    clock: str
    launches: int
    copies: int
    blocks: dict[int, list[float]] = field(default_factory=dict)


@dataclass
class Entry:
    """All that one sweep recorded at one shape. Its variants were timed in the same rounds."""

    sweep: Record
    shape: Record

    def __post_init__(self) -> None:
        self.problem: str = self.sweep["problem"]
        self.text = shape_text(self.shape)
        self.variants: dict[str, Record] = {each["name"]: each for each in self.sweep["variants"]}
        self.baseline = next(iter(self.variants))
        self.seed = int(self.sweep["seed"])
        self.records: list[Record] = []
        self.cost: Record = {}
        self.conditions: Record = {}
        self.gates: dict[str, Record] = {}
        self.skips: dict[tuple[str | None, str | None], str] = {}
        self.samples: dict[tuple[str, str, str], Samples] = {}

    def add(self, record: Record) -> None:
        self.records.append(record)
        match record.get("record"):
            case "case":
                self.cost = record
            case "conditions":
                self.conditions = record
            case "gate" if record["variant"] in self.variants:
                self.gates[record["variant"]] = {**record, "status": record["status"]}
            case "skip" if record.get("clock"):
                self.samples.pop((record["variant"], record["mode"], record["clock"]), None)
                self.skips[record["variant"], record["mode"]] = record["reason"]
            case "skip":
                self.skips[record.get("variant"), record.get("mode")] = record["reason"]
            case "timing":
                self._add_timing(record)

    def _add_timing(self, record: Record) -> None:
        for index, us in record["samples"]:
            series = record["series"][index]
            key = series["variant"], record["mode"], series["clock"]
            if key not in self.samples:
                self.samples[key] = Samples(series["clock"], series["launches"], series["copies"])
            self.samples[key].blocks.setdefault(record["block"], []).append(us)

    @property
    def emulated(self) -> bool:
        """Whether ranks had to share a card."""
        return bool((self.sweep.get("cards") or 1) < (self.sweep.get("ranks") or 1))

    @property
    def modes(self) -> list[str]:
        timed = {mode for _, mode, _ in self.samples}
        return [mode for mode in MODES if mode in timed or mode in self.sweep["modes"]]

    def timed(self, variant: str, mode: str, clocks: Sequence[str] = CLOCKS) -> Samples | None:
        """The samples by the best clock. Only a variant that passed its gate has any."""
        if self.gates.get(variant, {}).get("status") != "ok":
            return None
        keys = [(variant, mode, clock) for clock in clocks]
        return next((self.samples[key] for key in keys if key in self.samples), None)

    def status(self, variant: str, mode: str) -> tuple[str, str]:
        gate = self.gates.get(variant, {})
        if gate.get("status") == "failed":
            return "failed", gate.get("reason") or ""
        if self.timed(variant, mode):
            return "ok", ""
        keys = [(variant, mode), (variant, None), (None, mode), (None, None)]
        return "skipped", next((self.skips[key] for key in keys if key in self.skips), CUT_OFF)

    def ratio(self, variant: str, other: str, mode: str) -> stats.Ratio | None:
        """How many times faster `variant` is than `other`, by the best clock that both have."""
        for clock in CLOCKS:
            ours, theirs = self.timed(variant, mode, [clock]), self.timed(other, mode, [clock])
            if ours and theirs and (shared := [b for b in ours.blocks if b in theirs.blocks]):
                rounds = {b: min(len(ours.blocks[b]), len(theirs.blocks[b])) for b in shared}
                baseline = [theirs.blocks[b][:count] for b, count in rounds.items()]
                candidate = [ours.blocks[b][:count] for b, count in rounds.items()]
                return stats.speedup(baseline, candidate, self.seed)
        return None

    def headline_mode(self, variant: str) -> str:
        """The first mode that it shares with the baseline, or else that it has at all."""
        modes = [mode for mode in HEADLINE_MODES if mode in self.modes]
        own = [mode for mode in modes if self.timed(variant, mode)]
        return [*(mode for mode in own if self.timed(self.baseline, mode)), *own, *modes][0]

    def subset(self, variants: Collection[str], modes: Collection[str]) -> Iterator[Record]:
        """Its records, less those of other variants and modes."""
        for record in self.records:
            kind = record.get("record")
            if (
                kind in ("gate", "skip")
                and record.get("variant")
                and record["variant"] not in variants
            ):
                continue
            if kind in ("timing", "skip") and record.get("mode") and record["mode"] not in modes:
                continue
            if kind == "timing":
                chosen = (
                    i for i, each in enumerate(record["series"]) if each["variant"] in variants
                )
                kept = {i: at for at, i in enumerate(chosen)}
                series = [record["series"][i] for i in kept]
                samples = [[kept[i], us] for i, us in record["samples"] if i in kept]
                record = {**record, "series": series, "samples": samples}
            yield record


def entries_of(records: Iterable[Record]) -> list[Entry]:
    """A record that names a problem and a shape belongs to the latest sweep that has them."""
    entries: list[Entry] = []
    latest: dict[tuple[str, str], Entry] = {}
    for record in records:
        if record.get("record") == "sweep":
            fresh = [Entry(record, shape) for shape in record["shapes"]]
            entries += fresh
            latest |= {(entry.problem, entry.text): entry for entry in fresh}
        elif entry := latest.get((str(record.get("problem")), str(record.get("shape")))):
            entry.add(record)
    return entries
