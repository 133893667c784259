"""A Run: what was measured. Every table, verdict and plot is a pure function of it."""

import functools
import itertools
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from perfkit.errors import RequirementError, RunFileError, UsageError, unknown
from perfkit.runs import frame as frames
from perfkit.runs.entries import entries_of
from perfkit.runs.journal import Journal, as_path
from perfkit.runs.records import MODES, Record, shape_text
from perfkit.runs.versus import Versus, versus

if TYPE_CHECKING:
    from perfkit.report.plots import Plots
    from perfkit.report.sections import Sections

Names = str | Iterable[str]


class Run:
    """Made by `compare`, `Study` and `load`."""

    def __init__(self, records: Iterable[Record], whole: "Run | None" = None) -> None:
        self._records = list(records)
        self._entries = entries_of(self._records)
        # A selection keeps the colours of the run that it came from.
        self._whole: Run = whole or self
        self.roofs = frames.roofs_frame(self._records)

    def _of_kind(self, kind: str) -> list[Record]:
        return [record for record in self._records if record.get("record") == kind]

    @property
    def info(self) -> dict[str, Any]:
        """The card, date, versions, commit and parameters."""
        return {key: value for key, value in self._records[0].items() if key != "record"}

    @property
    def card(self) -> str:
        return str((self.info.get("card") or {}).get("name", "no GPU"))

    @property
    def complete(self) -> bool:
        return bool(self._of_kind("run_end"))

    @functools.cached_property
    def frame(self) -> pd.DataFrame:
        """A row for each problem, shape, variant and mode."""
        cache_bytes = (self.info.get("card") or {}).get("cache_bytes", 0)
        return frames.rows_frame(self._entries, self.roofs["value"].to_dict(), cache_bytes)

    @functools.cached_property
    def samples(self) -> pd.DataFrame:
        """Every sample of the rows that are `ok`, in the order they were taken."""
        return frames.samples_frame(self._entries)

    @property
    def artifacts(self) -> pd.DataFrame:
        """A row for each perfkit kernel that a variant compiled."""
        columns = ["problem", "variant", "kernel", "registers", "spill_bytes", "stack_bytes"]
        columns += ["shared_bytes", "ptx_bytes", "cubin_bytes", "compile_s", "load_s", "cached"]
        found = pd.DataFrame(self._of_kind("artifact"), columns=columns)
        return found.drop_duplicates(columns[:3], keep="last", ignore_index=True)

    @property
    def observed(self) -> dict[tuple[str, str, str], dict[str, Any]]:
        """What each problem's `observe` saw, by problem, shape and variant."""
        return {
            (entry.problem, entry.text, variant): gate["observed"]
            for entry in self._entries
            for variant, gate in entry.gates.items()
            if "observed" in gate
        }

    @property
    def plot(self) -> "Plots":
        from perfkit.report.plots import Plots

        return Plots(self)

    @property
    def section(self) -> "Sections":
        from perfkit.report.sections import Sections

        return Sections(self)

    def variants(self, role: str | None = None, pdl: bool | None = None) -> list[str]:
        """The variants' names, or those with this role and this use of PDL."""
        return list(
            dict.fromkeys(
                name
                for entry in self._entries
                for name, each in entry.variants.items()
                if role in (None, each["role"]) and pdl in (None, each["pdl"])
            )
        )

    def _names(self, kind: str, given: Names | None) -> list[str]:
        known = {
            "problem": list(dict.fromkeys(entry.problem for entry in self._entries)),
            "shape": list(dict.fromkeys(entry.text for entry in self._entries)),
            "variant": self.variants(),
            "mode": list(MODES),
        }[kind]
        names = known if given is None else [given] if isinstance(given, str) else list(given)
        held = set(known)
        for name in (name for name in names if not isinstance(name, str) or name not in held):
            raise unknown(kind, name, known)
        return names

    def select(
        self,
        problem: Names | None = None,
        *,
        variants: Names | None = None,
        shapes: Sequence[str | Mapping[str, Any]] | None = None,
        modes: Names | None = None,
    ) -> "Run":
        """A part of this run. If `variants` are named, the first of them becomes the baseline."""
        given = [shapes] if isinstance(shapes, str | Mapping) else shapes
        texts = None if given is None else [self._shape_text(shape) for shape in given]
        problems, names = set(self._names("problem", problem)), self._names("variant", variants)
        kept_shapes, kept_modes = set(self._names("shape", texts)), self._names("mode", modes)
        records = [self._records[0], *self._of_kind("roof"), *self._of_kind("observation")]
        chosen = set(names)
        wanted = [e for e in self._entries if e.problem in problems and e.text in kept_shapes]
        for _, group in itertools.groupby(wanted, key=lambda entry: id(entry.sweep)):
            entries = list(group)
            first = entries[0]
            order = first.variants if variants is None else names
            declared = [first.variants[name] for name in order if name in first.variants]
            had = [mode for mode in kept_modes if any(mode in entry.modes for entry in entries)]
            if declared and had:
                asked = [mode for mode in had if mode in first.sweep["modes"]] or had
                changes = {
                    "shapes": [e.shape for e in entries],
                    "variants": declared,
                    "modes": asked,
                }
                records.append(first.sweep | changes)
                records += [r for entry in entries for r in entry.subset(chosen, had)]
        artifacts = self._of_kind("artifact")
        records += [r for r in artifacts if r["problem"] in problems and r["variant"] in chosen]
        return Run(records + self._of_kind("run_end"), self._whole)

    def _shape_text(self, shape: str | Mapping[str, Any]) -> str:
        if isinstance(shape, str):
            return shape
        return next((e.text for e in self._entries if e.shape == shape), shape_text(shape))

    def pivot(self, column: str = "median_us", mode: str | None = None) -> pd.DataFrame:
        """A column of `frame`, with a row for each shape by its keys, and one column a variant.

        Without a `mode`, rows use their headline mode. With several problems, the name leads.
        """
        self._names("mode", None if mode is None else [mode])
        if column not in self.frame:
            raise unknown("column", column, self.frame)
        frame = self.frame[self.frame["mode"] == mode if mode else self.frame["headline"]]
        values = dict(zip(frame.set_index(frames.KEY[:3]).index, frame[column], strict=True))
        cases = {(e.problem, e.text): e.shape for e in self._entries}
        several, names = len({problem for problem, _ in cases}) > 1, self.variants()
        keys = pd.DataFrame(
            [{"problem": p} | s if several or not s else s for (p, _), s in cases.items()],
            dtype=object,
        )
        rows = [[values.get((*case, name), math.nan) for name in names] for case in cases]
        index = keys.set_index(list(keys)).index if cases else None
        return pd.DataFrame(rows, index, pd.Index(names, name="variant"))

    def versus(self, variant: Names, other: Names, mode: str | None = None) -> Versus:
        """How many times faster `variant` is than `other`. Of a list, each shape's fastest counts.

        By default each shape uses the first of cold, warm, batched and solo that both sides have.
        """
        self._names("mode", None if mode is None else [mode])
        ours, theirs = self._names("variant", variant), self._names("variant", other)
        return versus(self._entries, ours, theirs, mode)

    def require(
        self,
        variant: str,
        faster_by: float | None = None,
        *,
        than: str | None = None,
        mode: str | None = None,
    ) -> None:
        """Raises RequirementError unless `variant` was right, and timed, at every shape.

        With `faster_by`, the whole interval of its speedup over `than` (by default the baseline)
        must reach that at every shape too.
        """
        self._names("variant", [variant, than or variant])
        self._names("mode", None if mode is None else [mode])
        if not isinstance(faster_by, numbers.Real | None):
            raise UsageError(f"faster_by must be a number, such as 1.05, not {faster_by!r}.")
        unmet = [] if self.complete else ["the run is incomplete"]
        for entry in (entry for entry in self._entries if variant in entry.variants):
            where, other = f"{entry.problem} {entry.text}", than or entry.baseline
            status, reason = entry.status(variant, mode or entry.headline_mode(variant))
            if status != "ok":
                unmet.append(f"{status} at {where}: {reason}")
            elif faster_by is not None:
                row = versus([entry], [variant], [other], mode).worst
                if entry.variants[variant]["role"] == "probe" or pd.isna(row["speedup"]):
                    unmet.append(f"it has no speedup over {other!r} at {where}")
                elif not row["speedup_low"] >= faster_by:
                    interval = f"{row['speedup_low']:.3f} to {row['speedup_high']:.3f}"
                    unmet.append(
                        f"{interval} times as fast as {other!r} at {where}, not {faster_by:g}"
                    )
        if unmet:
            raise RequirementError(
                f"{variant!r} does not meet the requirement: " + "; ".join(unmet)
            )

    def markdown(self) -> str:
        """The verdict and the table, cut to fit a pull request's comment."""
        from perfkit.report.markup import comment

        return comment(lambda most: self.section.summary(most=most))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a run file. An earlier file there is replaced only once this one is whole."""
        journal = Journal(as_path(path))
        try:
            for record in self._records:
                journal.write(record)
            journal.commit()
        except (RunFileError, KeyboardInterrupt):
            journal.discard()
            raise

    def __repr__(self) -> str:
        return self.section.summary().text

    def _repr_html_(self) -> str:
        plot = self.plot.speedup()._repr_html_() if self.frame["speedup"].notna().any() else ""
        return self.section.summary().html + plot
