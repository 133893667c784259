"""Checks the form of what a variant returns, where it allocates its own results."""

import numbers
from collections.abc import Collection, Mapping

import numpy as np

from perfkit.driver import View, view_of
from perfkit.dtypes import is_float
from perfkit.errors import UsageError
from perfkit.harness.check.judge import Fault
from perfkit.harness.check.layout import Layout
from perfkit.spec import named_results


def result_views(
    result: object, layouts: Mapping[str, Layout], inputs: Collection[str]
) -> dict[str, View]:
    """Returns the results by output name. It raises a Fault for a wrong count, shape or type."""
    names = list(layouts)
    if not names:
        return {}
    if result is None:
        raise Fault(f"it takes no output and returned nothing; take or return {names}")
    found = named_results(result, inputs)
    if not isinstance(result, Mapping):
        if len(found) != len(names):
            raise Fault(f"it returned {len(found)} results for the outputs {names}")
        found = dict(zip(names, found.values(), strict=True))
    if set(found) != set(names):
        raise Fault(f"it returned {list(found)} for the outputs {names}")
    return {name: _result_view(name, found[name], layouts[name]) for name in names}


def _result_view(name: str, value: object, layout: Layout) -> View:
    if isinstance(value, np.generic):
        value = np.asarray(value)
    elif isinstance(value, numbers.Real):
        # A Python number has no width to get wrong, only a kind.
        value = wide = np.asarray(value)
        if is_float(layout.dtype) or (wide.dtype.kind == "i" and layout.dtype.kind in "iu"):
            narrowed = wide.astype(layout.dtype)
            value = narrowed if is_float(layout.dtype) or narrowed == wide else wide
    try:
        view = view_of(value, f"its result {name!r}")
    except UsageError as error:
        raise Fault(str(error).rstrip(".")) from None
    if (view.shape or (1,)) != layout.shape:
        raise Fault(f"its result {name!r} has the shape {view.shape}, not {layout.shape}")
    if view.dtype != layout.dtype:
        raise Fault(f"its result {name!r} has the type {view.dtype}, not {layout.dtype}")
    return view
