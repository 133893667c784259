"""A run's records, sorted into one entry for each sweep and shape."""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

from perfkit import stats
from perfkit.runs.records import (
    CaseRecord,
    CountersRecord,
    EntryRecord,
    GateRecord,
    KeptRecord,
    Record,
    SweepRecord,
    TimingRecord,
    TraceRecord,
)
from perfkit.spec import (
    CLOCKS,
    HEADLINE_MODES,
    MODES,
    Clock,
    Conditions,
    Mode,
    Shape,
    Status,
    Unit,
    shape_text,
)

CUT_OFF = "the run was cut off before this row was timed"
MISSING = "not in the recording"
DROPPED = "it was dropped early, as others were faster"
UNREACHED = "it was not reached, within the budget or before an interrupt"
UNJUDGED = "it seemed as fast as the winner or faster, but time ran out before its gate"
DRAM_ROOFS = ("dram_read", "dram_copy")
# A roof is a measurement too, so a rate must pass it by this much to be flagged.
ROOF_MARGIN = 1.02
SUSPECT = (
    "it passes the DRAM roof, so it skips work, or reads from a cache, or needs fewer bytes than "
    "its inputs and outputs hold. If it needs fewer, declare them with bytes="
)


@dataclass
class Samples:
    """One variant's times in one mode and by one clock, by block and then by round."""

    clock: Clock
    launches: int
    copies: int
    blocks: dict[int, list[float]] = field(default_factory=dict)

    @property
    def median_us(self) -> float:
        return statistics.median(us for block in self.blocks.values() for us in block)


class Entry:
    """All that one sweep recorded at one shape. Its variants were timed in the same rounds.

    dram_roof: the run's higher DRAM rate, in bytes a microsecond.
    cache_bytes: the size of the card's L2.
    """

    def __init__(
        self, sweep: SweepRecord, shape: Shape, dram_roof: float, cache_bytes: int
    ) -> None:
        self._cache_bytes = cache_bytes
        self._dram_roof = dram_roof
        self.sweep = sweep
        self.shape = shape
        self.problem = sweep["problem"]
        self.text = shape_text(shape)
        self.title = f"{self.problem} {self.text}"
        self.variants = {each["name"]: each for each in sweep["variants"]}
        self.baseline = next(iter(self.variants))
        self.seed = int(sweep["seed"])
        self.records: list[EntryRecord] = []
        self.case = CaseRecord(record="case", problem=self.problem, shape=self.text)
        self.conditions: Conditions = {}
        self.gates: dict[str, GateRecord] = {}
        self.kept: dict[str, KeptRecord] = {}
        self.traces: dict[str, TraceRecord] = {}
        self.counters: dict[str, list[CountersRecord]] = {}
        self.unexplained: dict[str, list[str]] = {}
        self.screening: dict[str, float] = {}
        # A skip's key is its variant and its mode. None stands for all of them.
        self.skips: dict[tuple[str | None, Mode | None], str] = {}
        self.samples: dict[tuple[str, Mode, Clock], Samples] = {}
        # Every row asks for `modes`, so the keys of `samples` are counted as they come and go.
        self._series_by_mode: Counter[Mode] = Counter()

    def add(self, record: EntryRecord) -> None:
        self.records.append(record)
        if record["record"] == "case":
            self.case = record
        elif record["record"] == "conditions":
            self.conditions = record
        elif record["record"] == "gate" and record["variant"] in self.variants:
            self.gates[record["variant"]] = record
        elif record["record"] == "kept":
            self.kept[record["variant"]] = record
        elif record["record"] == "skip":
            self.skips[record.get("variant"), record.get("mode")] = record["reason"]
            clock = record.get("clock")
            if clock and self.samples.pop((record["variant"], record["mode"], clock), None):
                self._series_by_mode[record["mode"]] -= 1
        elif record["record"] == "trace":
            self.traces[record["variant"]] = record
        elif record["record"] == "counters":
            self.counters.setdefault(record["variant"], []).append(record)
        elif record["record"] == "unexplained":
            self.unexplained.setdefault(record["variant"], []).append(record["reason"])
        elif record["record"] == "screening":
            self.screening = {k: us for k, us in record["us"].items() if k in self.variants}
        elif record["record"] == "timing":
            self._add_timing(record)

    def _add_timing(self, record: TimingRecord) -> None:
        for index, us in record["samples"]:
            series = record["series"][index]
            key = series["variant"], record["mode"], series["clock"]
            if key not in self.samples:
                self.samples[key] = Samples(series["clock"], series["launches"], series["copies"])
                self._series_by_mode[record["mode"]] += 1
            self.samples[key].blocks.setdefault(record["block"], []).append(us)

    @property
    def emulated(self) -> bool:
        """Whether ranks had to share a card."""
        return (self.sweep.get("cards") or 1) < (self.sweep.get("ranks") or 1)

    @property
    def modes(self) -> list[Mode]:
        return [mode for mode in MODES if self._series_by_mode[mode] or mode in self.sweep["modes"]]

    def unit(self, variant: str) -> Unit:
        """The compute roof that applies: the variant's own, the case's, or else the problem's."""
        return self.variants[variant].get("unit") or self.case.get("unit") or self.sweep["unit"]

    def bytes_of(self, variant: str) -> float | None:
        """The traffic that a variant is charged with: a probe's own, or else the case's."""
        return (self.case.get("probe_bytes") or {}).get(variant, self.case.get("bytes"))

    def timed(self, variant: str, mode: Mode, clocks: Sequence[Clock] = CLOCKS) -> Samples | None:
        """The samples by the best clock. Only a variant that passed its gate has any."""
        if variant not in self.gates or self.gates[variant]["status"] != "ok":
            return None
        keys = [(variant, mode, clock) for clock in clocks]
        return next((self.samples[key] for key in keys if key in self.samples), None)

    def status(self, variant: str, mode: Mode) -> tuple[Status, str]:
        """The row's status, and the reason if that is not "ok"."""
        gate = self.gates.get(variant)
        if gate and gate["status"] == "failed":
            return "failed", gate.get("reason") or ""
        if self.timed(variant, mode):
            return "ok", ""
        keys = [(variant, mode), (variant, None), (None, mode), (None, None)]
        return "skipped", next((self.skips[key] for key in keys if key in self.skips), CUT_OFF)

    def is_suspect(self, variant: str, mode: Mode) -> bool:
        """Whether it is faster in `cold` than DRAM can move the default count of bytes."""
        timed = self.timed(variant, mode)
        if not timed or mode != "cold" or self.case.get("declared_bytes"):
            return False
        # A sample may end with L2 full of writes that DRAM has not yet taken.
        unwritten = self._cache_bytes / max(timed.launches, 1)
        rate = ((self.case.get("bytes") or 0) - unwritten) / timed.median_us
        return self.variants[variant]["role"] != "probe" and rate > ROOF_MARGIN * self._dram_roof

    def paired(self, variant: str, other: str, mode: Mode) -> tuple[Samples, Samples] | None:
        """The samples of two variants by the best clock that both have."""
        for clock in CLOCKS:
            ours = self.timed(variant, mode, [clock])
            theirs = self.timed(other, mode, [clock])
            if ours and theirs and ours.blocks.keys() & theirs.blocks.keys():
                return ours, theirs
        return None

    def shared_blocks(self, variant: str, other: str, mode: Mode) -> int:
        """The number of blocks in which both were timed."""
        pair = self.paired(variant, other, mode)
        return len(pair[0].blocks.keys() & pair[1].blocks.keys()) if pair else 0

    def ratio(self, variant: str, other: str, mode: Mode) -> stats.Ratio | None:
        """How many times faster `variant` is than `other`.

        A suspect time may be too short, so it supports no verdict except that it is the slower.
        """
        if not (pair := self.paired(variant, other, mode)):
            return None
        ours, theirs = (each.blocks for each in pair)
        rounds = {b: min(len(ours[b]), len(theirs[b])) for b in ours if b in theirs}
        baseline = [theirs[b][:count] for b, count in rounds.items()]
        candidate = [ours[b][:count] for b, count in rounds.items()]
        ratio = stats.speedup(baseline, candidate, self.seed)
        if self.is_suspect(variant, mode):
            holds = ratio.verdict == "regressed"
        else:
            holds = not self.is_suspect(other, mode)
        return ratio if holds else ratio._replace(verdict="inconclusive")

    def headline_mode(self, variant: str) -> Mode:
        """The first mode that it shares with the baseline, or else that it has at all."""
        modes = [mode for mode in HEADLINE_MODES if mode in self.modes]
        own = [mode for mode in modes if self.timed(variant, mode)]
        return [*(mode for mode in own if self.timed(self.baseline, mode)), *own, *modes][0]

    def subset(self, variants: Collection[str], modes: Collection[Mode]) -> Iterator[EntryRecord]:
        """Its records, less those of other variants and modes."""
        for record in self.records:
            variant = record.get("variant")
            mode = record.get("mode")
            if (variant and variant not in variants) or (mode and mode not in modes):
                continue
            yield _only(record, variants) if record["record"] == "timing" else record


def _only(timing: TimingRecord, variants: Collection[str]) -> TimingRecord:
    chosen = (i for i, each in enumerate(timing["series"]) if each["variant"] in variants)
    renumbered = {old: new for new, old in enumerate(chosen)}
    series = [timing["series"][i] for i in renumbered]
    samples = [(renumbered[i], us) for i, us in timing["samples"] if i in renumbered]
    return {**timing, "series": series, "samples": samples}


def by_row(entries: Iterable[Entry]) -> dict[tuple[str, str, str], Entry]:
    """The latest entry of each problem, shape and variant."""
    return {(each.problem, each.text, name): each for each in entries for name in each.variants}


def entries_of(records: Sequence[Record], cache_bytes: int) -> list[Entry]:
    rates = {
        each["name"]: each["work"] / statistics.median(each["us"])
        for each in records
        if each["record"] == "roof" and each["name"] in DRAM_ROOFS
    }
    dram_roof = max(rates.values(), default=0) or math.inf
    entries: list[Entry] = []
    latest: dict[tuple[str, str], Entry] = {}
    for record in records:
        if record["record"] == "sweep":
            fresh = [Entry(record, shape, dram_roof, cache_bytes) for shape in record["shapes"]]
            entries += fresh
            latest |= {(entry.problem, entry.text): entry for entry in fresh}
        elif entry := latest.get((str(record.get("problem")), str(record.get("shape")))):
            entry.add(cast(EntryRecord, record))
    return entries
