"""`pk.Run`: a run that displays itself. Every table and plot is a pure function of its records."""

import os
from dataclasses import dataclass, field

import pandas as pd

from perfkit.profile import findings, tables
from perfkit.report import sections, tuning, why
from perfkit.report.markup import Block, comment
from perfkit.report.plots import Plots
from perfkit.runs import reader
from perfkit.runs.data import Names, RunData
from perfkit.runs.versus import Versus
from perfkit.spec import Mode


@dataclass(frozen=True, repr=False)
class DisplayedVersus(Versus):
    """In a notebook, it shows as a table. `run` is the run that it came from."""

    run: RunData = field(kw_only=True)

    def _repr_html_(self) -> str:
        return sections.versus(self, self.run)._repr_html_()


class Run(RunData):
    """What was measured. `compare`, `Study` and `load` make one."""

    @property
    def plot(self) -> Plots:
        return Plots(self)

    @property
    def section(self) -> sections.Sections:
        return sections.Sections(self)

    @property
    def kernels(self) -> pd.DataFrame:
        """With `explain=True`: a row for each kernel, copy or fill that a variant launches."""
        return tables.kernels(self.entries)

    @property
    def counters(self) -> pd.DataFrame:
        """With `explain=True` and Nsight Compute: a row of hardware counters for each kernel."""
        return tables.counters(self.entries)

    @property
    def findings(self) -> pd.DataFrame:
        """With `explain=True`: up to three flaws of each variant and shape, the costliest first."""
        return findings.findings(self)

    def versus(self, variant: Names, other: Names, mode: Mode | None = None) -> DisplayedVersus:
        return DisplayedVersus(**vars(super().versus(variant, other, mode)), run=self)

    def markdown(self) -> str:
        """The verdict and the table, cut to fit a pull request's comment."""
        return comment(sections.summary_up_to(self))

    def _displayed(self) -> Block:
        found = self.section.summary() + why.details(self)
        if tuning.is_search(self):
            return found + self.plot.parameters().block()
        return found if self.frame["speedup"].isna().all() else found + self.plot.speedup().block()

    def __repr__(self) -> str:
        return self.section.summary().text

    def _repr_html_(self) -> str:
        return self._displayed().html

    def _repr_mimebundle_(self, **_: object) -> dict[str, object]:
        block = self._displayed()
        return {"text/html": block.html, **block._repr_mimebundle_()}


def load(path: str | os.PathLike[str]) -> Run:
    """The run in a file. One that was cut off gives what is whole, with `complete` false."""
    return reader.read(path, Run)
