"""Plots, tables and pages. Notebooks use the names here for their own prose and figures."""

from perfkit.report.figures import figure
from perfkit.report.markup import fold, number, say, table, targets

__all__ = ["figure", "fold", "number", "say", "table", "targets"]
