"""`run.section`: the parts of a report, in the order that a report has them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd

from perfkit.report import environment, source, tuning, verdicts, warnings, why
from perfkit.report.losses import losses
from perfkit.report.markup import NOTHING, Block, bullets, fold, joined, number, say, table
from perfkit.report.plots import Plots
from perfkit.report.verdicts import grouped, percent, ratio_text
from perfkit.runs.data import Names, RunData
from perfkit.runs.entries import DROPPED, UNJUDGED, UNREACHED
from perfkit.runs.frame import KEY, Row
from perfkit.runs.versus import WORDS, Versus
from perfkit.spec import GPU_MODES, Mode

MAX_ANSWERED = 3
MODE_MEANINGS = {
    "cold": "Cold times are the GPU's own, with the data in DRAM.",
    "warm": "Warm times are the GPU's own, with the data in its cache where they fit.",
    "batched": "Batched times are the host's, for launches in a loop.",
    "solo": "Solo times are the host's, for one call and its wait.",
}


def _mode(row: Row) -> str:
    return f"{row['mode']} ({row['clock']})" if row["clock"] in ("held", "flushed") else row["mode"]


def _share(row: Row) -> str:
    return percent(row["roof_share"]) + (" (above the roof!)" if row["above_roof"] else "")


def _warnings(texts: Iterable[str]) -> Block:
    return joined(say(text, "warning") for text in texts)


def versus(found: Versus, run: RunData) -> Block:
    shares = run.frame.set_index(KEY)["roof_share"].to_dict()
    rows = (
        {
            **{name: row[name] for name in ("problem", "shape", "variant")},
            "µs": row["median_us"],
            "of roof": percent(shares.get(tuple(row[name] for name in KEY))),
            "against": row["other"],
            "its µs": row["other_us"],
            "speedup": ratio_text(row),
            "verdict": WORDS[row["verdict"]] or NOTHING,
        }
        for row in found.frame.to_dict("records")
    )
    return say(f"Speedup: {found}.") + table(rows, group=1)


class Sections:
    """Each method gives a block that displays itself, and has `.markdown` and `.text`."""

    def __init__(self, run: RunData) -> None:
        self._run = run
        self._frame = run.frame[~run.frame["reason"].isin([DROPPED, UNJUDGED, UNREACHED])]
        self._headlines = self._frame[self._frame["headline"]]

    def summary(self, every_mode: bool = False, most: int | None = None) -> Block:
        return summary_up_to(self._run, every_mode)(most)

    def answer(self, text: str = "", /, **values: object) -> Block:
        """A report's opening, after any warning that changes it. The arguments are as for `say`.

        Without `text`, it says in a sentence for each problem what is fastest.
        """
        if not text:
            problems = [rows for _, rows in self._headlines.groupby("problem", sort=False)]
            text = " ".join(map(verdicts.plain_answer, problems[:MAX_ANSWERED]))
            values = {}  # That text is no template.
        said = say(text or "Nothing was measured.", "answer", **values)
        return _warnings(warnings.leading(self._run)) + said + self.caveat()

    def caveat(self) -> Block:
        """Nothing, unless ranks shared a card. Then it belongs under every table."""
        return say(text, "note") if (text := verdicts.caveat(self._run)) else Block()

    def provenance(self) -> Block:
        """Where and when it was recorded, what its modes mean, and every reason for doubt."""
        used = set(self._headlines["mode"])
        meanings = [text for mode, text in MODE_MEANINGS.items() if mode in used]
        origin = say(" ".join([_origin(self._run), *meanings]), "note")
        return origin + _warnings(warnings.warnings(self._run))

    def verdict(self) -> Block:
        """For each problem: the fastest variant, its worst shape, and its share of the roof."""
        problems = self._headlines.groupby("problem", sort=False)
        found = [verdicts.verdict(problem, rows) for problem, rows in problems]
        at = next((at for at, text in enumerate(found) if "With PDL" in text), None)
        if at is not None:
            found[at] = found[at].replace("With PDL", f"{verdicts.PDL} With PDL", 1)
        return bullets(found, "verdict")

    def best(self) -> Block:
        """Each shape's winner and its ties, and the one that is best over all shapes."""
        return tuning.winners_up_to(self._run)(None)

    def why(self) -> Block:
        """With `explain=True`: each row's findings. Its kernels and counters are folded below."""
        return why.why(self._run) + why.details(self._run)

    def counters(self, variant: str, other: str) -> Block:
        """With `explain=True`: the counters that differ between two variants, side by side."""
        return why.side_by_side(self._run, variant, other)

    def times(self, mode: Mode | None = None) -> Block:
        """A row for each case and a column for each variant: its µs, and its share of the roof."""
        self._run.check_mode(mode)
        chosen = self._frame[self._frame["mode"] == mode] if mode else self._headlines
        cases: dict[tuple[str, str], dict[str, str]] = {}
        names = dict.fromkeys(chosen["variant"], NOTHING)
        for row in chosen.to_dict("records"):
            share = f" ({percent(row['roof_share'])})" if pd.notna(row["roof_share"]) else ""
            cells = cases.setdefault((row["problem"], row["shape"]), names.copy())
            cells[row["variant"]] = number(row["median_us"]) + share
        rows = [[*case, *cells.values()] for case, cells in cases.items()]
        note = say(f"µs ({verdicts.modes_of(chosen)}), and the share of the roof.", "note")
        return (
            note
            + table(pd.DataFrame(rows, columns=["problem", "shape", *names]), 1)
            + self.caveat()
        )

    def table(self, every_mode: bool = False, most: int | None = None) -> Block:
        """The headline rows, or all rows, with the reasons for those that have no time."""
        frame = self._frame if every_mode else self._headlines
        rows = (
            {
                **{name: row[name] for name in ("problem", "shape", "variant")},
                "mode": _mode(row),
                "µs": row["median_us"],
                "of roof": _share(row),
                "GB/s": row["gb_s"],
                "speedup": ratio_text(row),
                "verdict": row["status"]
                if row["status"] != "ok"
                else WORDS[row["verdict"]] or _why_none(row),
            }
            for row in frame[:most].to_dict("records")
        )
        own = self._frame[self._frame["variant"].isin(self._own_tolerances())]
        notes = dict.fromkeys(own["variant"] + " has a tolerance of its own: " + own["tolerance"])
        left = len(frame) - len(frame[:most])
        more = [f"{left:,} more rows are left out."] if left else []
        remarks = [*more, *self._reasons(frame)[:most], *notes, *self._limits()]
        return table(rows, 2) + self.caveat() + bullets(remarks)

    def _limits(self) -> list[str]:
        """The edge cases that variants say are beyond their range."""
        found = grouped(
            (limit, f"{name} of {entry.problem}")
            for entry in self._run.entries
            for name, each in entry.variants.items()
            for limit in (each.get("limits") or {}).items()
        )
        return [
            f"Not checked on the edge case {edge!r}: {', '.join(names)}. "
            f"The stated limit: {reason.rstrip('.')}."
            for (edge, reason), names in found.items()
        ]

    def _own_tolerances(self) -> set[str]:
        declared = (each for entry in self._run.entries for each in entry.variants.values())
        return {each["name"] for each in declared if each.get("tolerance")}

    @staticmethod
    def _reasons(frame: pd.DataFrame) -> list[str]:
        untimed = frame[frame["status"] != "ok"].groupby(["status", "reason"], sort=False)
        return [
            f"{verdicts.listed(verdicts.cases(rows), 2)} {status}: {reason}."
            for (status, reason), rows in untimed
        ]

    def variants(self) -> Block:
        """What each variant's docstring says of it. In HTML, its source is folded under that."""
        return source.under_variants(self._run) + self.caveat()

    def source(self, variants: Names | None = None, *, problem: Names | None = None) -> Block:
        """Each variant's recorded source, highlighted, with its path in the project."""
        names = self._run.checked_names("variant", variants)
        problems = self._run.checked_names("problem", problem)
        listings = source.Listings(self._run.sources)
        rows = self._frame[self._frame["problem"].isin(problems)]
        present = [name for name in names if name in set(rows["variant"])]
        folds = (fold(f"The source of {name}", listings.of(name, problems)) for name in present)
        return joined(folds)

    def correctness(self) -> Block:
        """Each variant's gates, with its worst error over its tolerance."""
        rows = []
        for (problem, name), own in self._headlines.groupby(["problem", "variant"], sort=False):
            counts = own["status"].replace("ok", "passed").value_counts(sort=False)
            rows.append(
                {
                    "problem": problem,
                    "variant": name,
                    "shapes": ", ".join(f"{count} {status}" for status, count in counts.items()),
                    "tolerance": own["tolerance"].iloc[0],
                    "worst error / tolerance": own["error_ratio"].max(),
                    "largest error": own["max_error"].max(),
                }
            )
        failed = self._headlines[self._headlines["status"] == "failed"]
        precisions = [
            f"The reference of {verdicts.listed(problems)} ran in {precision.rstrip('.')}."
            for precision, problems in verdicts.precisions(self._run).items()
        ]
        remarks = [*self._reasons(failed), *precisions, *self._edge_cases(), *self._limits()]
        return table(rows, group=1) + self.caveat() + bullets(remarks)

    def _edge_cases(self) -> list[str]:
        problems = grouped(
            (", ".join(names), entry.problem)
            for entry in self._run.entries
            if (names := entry.sweep.get("edge_cases"))
        )
        return [
            f"Edge cases of {', '.join(own)}, checked at every shape: {names}."
            for names, own in problems.items()
        ]

    def modes(self) -> Block:
        """Times in every mode side by side, marked where they lie under the dispatch floor."""
        timed = self._frame[self._frame["status"] == "ok"]
        floor = timed[timed["mode"] == "solo"]["median_us"].median()
        modes = [mode for mode in ("batched", "solo", "warm", "cold") if mode in set(timed["mode"])]
        rows = []
        for key, own in timed.groupby(["problem", "shape", "variant"], sort=False):
            by_mode = own.set_index("mode").reindex(modes)
            row: dict[str, Any] = dict(zip(("problem", "shape", "variant"), key, strict=True))
            for mode, us in by_mode["median_us"].items():
                row[f"{mode} µs"] = number(us, " †" if mode in GPU_MODES and us < floor else "")
            for mode in (each for each in modes if each in GPU_MODES):
                row[f"{mode}, of roof"] = percent(by_mode["roof_share"][mode])
            rows.append(row | {f"{mode} GB/s": rate for mode, rate in by_mode["gb_s"].items()})
        if pd.isna(floor):
            note = "The dispatch floor needs the solo mode, which was not timed."
            return say(note) + table(rows, group=2) + self.caveat()
        note = (
            f"The dispatch floor, the median of all solo times here, is {number(floor, ' µs')}. "
            "A † marks a time on the GPU that lies under it: a host's clock around that kernel "
            "sees mostly dispatch."
        )
        return say(note) + table(rows, group=2) + self.caveat()

    def losses(self) -> Block:
        """Where kernels are behind the baseline or a peer, in any mode, and what has no time."""
        rows = self._headlines
        items = [*losses(self._run), *self._reasons(rows[~rows["faulty"]])]
        baselines = {entry.baseline for entry in self._run.entries}
        rivals = baselines.pop() if len(baselines) == 1 else "its baseline"
        rivals += " or a peer" if self._run.variants("peer") else ""
        none = say(f"No kernel lost to {rivals}, and none went untimed.")
        return (bullets(items) if items else none) + self.caveat()

    def appendix(self) -> Block:
        """Folded: noise, the full table, registers and spills, the environment and the command."""
        return (
            fold("Noise", Plots(self._run).noise())
            + fold("Every row", self.table(every_mode=True))
            + fold("Registers and spills", self.registers())
            + fold("Environment", self.environment())
        )

    def registers(self) -> Block:
        """Registers, spills, sizes, and the times to compile and to load."""
        return environment.registers(self._run) + self.caveat()

    def environment(self) -> Block:
        """The card, the versions, the roofs and the settings."""
        return environment.facts(self._run)


def summary_up_to(run: RunData, every_mode: bool = False) -> Callable[[int | None], Block]:
    """The summary for any `most`. The parts that do not depend on it are made only once."""
    section = Sections(run)
    opening = _warnings(warnings.leading(run))
    if tuning.is_search(run):
        rows = tuning.winners_up_to(run)
    else:
        opening += section.verdict()
        rows = functools.partial(section.table, every_mode)
    explained = any(entry.traces or entry.unexplained for entry in run.entries)
    closing = _warnings(warnings.following(run)) + say(_origin(run), "note")
    return lambda most: joined(
        [opening, rows(most), why.why(run, most) if explained else Block(), closing]
    )


def _origin(run: RunData) -> str:
    info = run.info
    started = str(info.get("started") or "an unknown date")
    when = started.replace("T", " at ").replace("+00:00", " UTC")
    commit = f", commit {info['commit']}" if info.get("commit") else ""
    where = f"Recorded on {run.card}" if info.get("card") else "Nothing was measured"
    return f"{where}, {when}{commit}. {verdicts.unknown_staleness(run)}"


def _why_none(row: Row) -> str:
    return "probe" if row["role"] == "probe" else "no baseline"
