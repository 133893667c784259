"""Tables, plots, pages, and the run that displays itself.

Notebooks use the names here for their own prose and figures.
"""

from perfkit.report.charts import heat_maps, stacked_bars
from perfkit.report.figures import figure
from perfkit.report.markup import fold, number, say, table, targets

__all__ = ["figure", "fold", "heat_maps", "number", "say", "stacked_bars", "table", "targets"]
