"""What a run measured, and the questions that can be asked of it."""

import functools
import itertools
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar, cast

import pandas as pd

from perfkit.errors import RequirementError, RunFileError, UsageError, unknown
from perfkit.runs import frame as frames
from perfkit.runs.best import best
from perfkit.runs.entries import SUSPECT, entries_of
from perfkit.runs.journal import Journal, as_path
from perfkit.runs.records import (
    ArtifactRecord,
    CardRecord,
    ObservationRecord,
    Record,
    RoofRecord,
    RunEnd,
    RunStart,
    SourceRecord,
)
from perfkit.runs.schema import kind_of
from perfkit.runs.versus import Versus, versus
from perfkit.runs.wide import wide
from perfkit.spec import MODES, Mode, Role, shape_text
from perfkit.stats import FEWEST_BLOCKS

Names = str | Iterable[str]
R = TypeVar("R", bound=Record)


def as_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class RunData:
    """The records of a run, and the tables that follow from them. `pk.Run` adds their display.

    whole: the run that this one was selected from, whose colours it keeps.
    """

    def __init__(self, records: Iterable[Record], whole: "RunData | None" = None) -> None:
        self.records = list(records)
        self.start = cast(RunStart, self.records[0])
        self._cache_bytes = self.card_record["cache_bytes"] if self.card_record else 0
        self.entries = entries_of(self.records, self._cache_bytes)
        self.whole: RunData = whole or self
        arch = (self.card_record.get("arch") or 0) if self.card_record else 0
        self.roofs = frames.roofs_frame(self.of_kind(RoofRecord), arch)

    def of_kind(self, record_type: type[R]) -> list[R]:
        kind = kind_of(record_type)
        return [cast(R, record) for record in self.records if record.get("record") == kind]

    @property
    def info(self) -> dict[str, Any]:
        """The card, date, method version, package versions, commit and parameters."""
        return {key: value for key, value in self.start.items() if key != "record"}

    @property
    def card_record(self) -> CardRecord | None:
        return self.start.get("card")

    @property
    def card(self) -> str:
        return self.card_record["name"] if self.card_record else "no GPU"

    @property
    def date(self) -> str:
        return (self.start.get("started") or "an unknown date").partition("T")[0]

    @property
    def complete(self) -> bool:
        return bool(self.of_kind(RunEnd))

    @functools.cached_property
    def frame(self) -> pd.DataFrame:
        """A row for each problem, shape, variant and mode."""
        return frames.rows_frame(self.entries, self.roofs, self._cache_bytes)

    def wide(self) -> pd.DataFrame:
        """`frame`, with a column for each shape key and for each parameter that `grid` set."""
        return wide(self.frame, self.entries)

    def best(self) -> pd.DataFrame:
        """Each problem's and shape's fastest variant that is right, its parameters and its ties."""
        return best(self.wide(), self.entries)

    @functools.cached_property
    def samples(self) -> pd.DataFrame:
        """Every sample of the rows that are `ok`, in the order they were taken."""
        return frames.samples_frame(self.entries)

    @property
    def artifacts(self) -> pd.DataFrame:
        """A row for each perfkit kernel that a variant compiled."""
        columns = ["problem", "variant", "kernel", "registers", "spill_bytes", "stack_bytes"]
        columns += ["shared_bytes", "ptx_bytes", "cubin_bytes", "compile_s", "load_s", "cached"]
        found = pd.DataFrame(self.of_kind(ArtifactRecord), columns=columns)
        return found.drop_duplicates(columns[:3], keep="last", ignore_index=True)

    @property
    def sources(self) -> pd.DataFrame:
        """A row for each function or file of a variant's source, with its path in the project."""
        columns = ["problem", "variant", "path", "line", "name", "text"]
        rows = [
            {**record, "variant": variant}
            for record in self.of_kind(SourceRecord)
            for variant in record["variants"]
        ]
        found = pd.DataFrame(rows, columns=columns)
        return found.drop_duplicates(columns[:5], keep="last", ignore_index=True)

    @property
    def observed(self) -> dict[tuple[str, str, str], dict[str, Any]]:
        """What each problem's `observe` saw, by problem, shape and variant."""
        return {
            (entry.problem, entry.text, variant): gate["observed"]
            for entry in self.entries
            for variant, gate in entry.gates.items()
            if "observed" in gate
        }

    def variants(
        self, role: Role | None = None, pdl: bool | None = None, among: Names | None = None
    ) -> list[str]:
        """The variants' names, or those with this role and this use of PDL, or `among` these."""
        names = (
            name
            for entry in self.entries
            for name, each in entry.variants.items()
            if role in (None, each["role"]) and pdl in (None, each["pdl"])
        )
        found = dict.fromkeys(names)
        wanted = found if among is None else as_list(among)
        return [name for name in wanted if name in found]

    def checked_names(
        self, kind: Literal["problem", "shape", "variant", "mode"], given: Names | None
    ) -> list[str]:
        """The given names, or all of that kind. It raises UsageError for one that is unknown."""
        known: list[str] = {
            "problem": list(dict.fromkeys(entry.problem for entry in self.entries)),
            "shape": list(dict.fromkeys(entry.text for entry in self.entries)),
            "variant": self.variants(),
            "mode": list(map(str, MODES)),
        }[kind]
        if given is None:
            return known
        names = as_list(given)
        known_set = set(known)
        for name in names:
            if not isinstance(name, str) or name not in known_set:
                raise unknown(kind, name, known)
        return names

    def check_mode(self, mode: Mode | None) -> None:
        if mode is not None:
            self.checked_names("mode", [mode])

    def select(
        self,
        problem: Names | None = None,
        *,
        variants: Names | None = None,
        shapes: Sequence[str | Mapping[str, object]] | None = None,
        modes: Names | None = None,
    ) -> Self:
        """A part of this run. If `variants` are named, the first of them becomes the baseline."""
        given = [shapes] if isinstance(shapes, str | Mapping) else shapes
        texts = None if given is None else [self._shape_text(shape) for shape in given]
        problems = set(self.checked_names("problem", problem))
        names = self.checked_names("variant", variants)
        kept_shapes = set(self.checked_names("shape", texts))
        kept_modes = cast(list[Mode], self.checked_names("mode", modes))
        chosen = set(names)
        records: list[Record] = [self.start, *self.of_kind(RoofRecord)]
        records += self.of_kind(ObservationRecord)
        wanted = [e for e in self.entries if e.problem in problems and e.text in kept_shapes]
        for _, group in itertools.groupby(wanted, key=lambda entry: id(entry.sweep)):
            entries = list(group)
            first = entries[0]
            order = first.variants if variants is None else names
            declared = [first.variants[name] for name in order if name in first.variants]
            timed = [mode for mode in kept_modes if any(mode in entry.modes for entry in entries)]
            if declared and timed:
                sweep = first.sweep.copy()
                sweep["shapes"] = [entry.shape for entry in entries]
                sweep["variants"] = declared
                sweep["modes"] = [mode for mode in timed if mode in first.sweep["modes"]] or timed
                records.append(sweep)
                records += [record for entry in entries for record in entry.subset(chosen, timed)]
        records += self.about_variants(problems, chosen)
        return type(self)([*records, *self.of_kind(RunEnd)], self.whole)

    def about_variants(self, problems: set[str], variants: set[str]) -> list[Record]:
        """The artifacts and the sources of these variants of these problems."""
        found: list[Record] = [
            artifact
            for artifact in self.of_kind(ArtifactRecord)
            if artifact["problem"] in problems and artifact["variant"] in variants
        ]
        for source in self.of_kind(SourceRecord):
            users = [name for name in source["variants"] if name in variants]
            if source["problem"] in problems and users:
                found.append(SourceRecord({**source, "variants": users}))
        return found

    def _shape_text(self, shape: str | Mapping[str, object]) -> str:
        if isinstance(shape, str):
            return shape
        return next((e.text for e in self.entries if e.shape == shape), shape_text(shape))

    def pivot(
        self, column: str = "median_us", mode: Mode | None = None, variants: Names | None = None
    ) -> pd.DataFrame:
        """A column of `frame`, with a row for each shape by its keys, and one column a variant.

        Without a `mode`, rows use their headline mode. With several problems, the name leads.
        `variants` picks the columns. One that this run lacks is empty.
        """
        self.check_mode(mode)
        if column not in self.frame:
            raise unknown("column", column, self.frame)
        frame = self.frame[self.frame["mode"] == mode if mode else self.frame["headline"]]
        values = dict(zip(frame.set_index(frames.KEY[:3]).index, frame[column], strict=True))
        cases = {(e.problem, e.text): e.shape for e in self.entries}
        several = len({problem for problem, _ in cases}) > 1
        names = as_list(variants or self.variants())
        keys = pd.DataFrame(
            [{"problem": p} | s if several or not s else s for (p, _), s in cases.items()],
            dtype=object,
        )
        rows = [[values.get((*case, name), math.nan) for name in names] for case in cases]
        index = keys.set_index(list(keys)).index if cases else None
        return pd.DataFrame(rows, index, pd.Index(names, name="variant"))

    def versus(self, variant: Names, other: Names, mode: Mode | None = None) -> Versus:
        """How many times faster `variant` is than `other`. Of a list, each shape's fastest counts.

        By default each shape uses the first of cold, warm, batched and solo that both sides have.
        """
        self.check_mode(mode)
        ours = self.checked_names("variant", variant)
        theirs = self.checked_names("variant", other)
        return versus(self.entries, ours, theirs, mode)

    def require(
        self,
        variant: str,
        faster_by: float | None = None,
        *,
        than: str | None = None,
        mode: Mode | None = None,
    ) -> None:
        """Raises RequirementError unless `variant` was right, and timed, at every shape.

        With `faster_by`, the whole interval of its speedup over `than` (by default the baseline)
        must reach that at every shape too. A variant with a suspect row meets no requirement.
        """
        self.checked_names("variant", [variant, than or variant])
        self.check_mode(mode)
        if not isinstance(faster_by, numbers.Real | None):
            raise UsageError(f"faster_by must be a number, such as 1.05, not {faster_by!r}.")
        unmet = [] if self.complete else ["the run is incomplete"]
        for entry in (entry for entry in self.entries if variant in entry.variants):
            where = entry.title
            other = than or entry.baseline
            status, reason = entry.status(variant, mode or entry.headline_mode(variant))
            if status != "ok":
                unmet.append(f"{status} at {where}: {reason}")
            elif entry.is_suspect(variant, "cold"):
                unmet.append(f"at {where}, {SUSPECT}")
            elif faster_by is not None:
                row = versus([entry], [variant], [other], mode).worst
                if entry.variants[variant]["role"] == "probe" or pd.isna(row["speedup"]):
                    unmet.append(f"it has no speedup over {other!r} at {where}")
                elif entry.shared_blocks(variant, other, row["mode"]) < FEWEST_BLOCKS:
                    unmet.append(f"a speedup at {where} needs at least {FEWEST_BLOCKS} rounds")
                elif not row["speedup_low"] >= faster_by:
                    interval = f"{row['speedup_low']:.3f} to {row['speedup_high']:.3f}"
                    unmet.append(
                        f"{interval} times as fast as {other!r} at {where}, not {faster_by:g}"
                    )
        if unmet:
            raise RequirementError(
                f"{variant!r} does not meet the requirement: " + "; ".join(unmet)
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a run file. An earlier file there is replaced only once this one is whole."""
        journal = Journal(as_path(path))
        try:
            for record in self.records:
                journal.write(record)
            journal.commit()
        except (RunFileError, KeyboardInterrupt):
            journal.discard()
            raise
