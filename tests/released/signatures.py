"""Describes what a name of perfkit accepts, so that two releases can be compared."""

import importlib
import inspect

import perfkit as pk


def find(name):
    """`module:attribute.path`, or `builtin:problem.variant.attribute`."""
    module, _, path = name.partition(":")
    attributes = path.split(".")
    if module == "builtin":
        problem, variants = pk.builtin(attributes.pop(0))
        first = attributes.pop(0)
        found = problem if first == "problem" else variants[first]
    else:
        found = importlib.import_module(module)
    for attribute in attributes:
        found = getattr(found, attribute)
    return found


def describe(value):
    """A callable's parameters as [name, kind, default], and None for anything else."""
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return None
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:
        return None
    return [[p.name, p.kind.name, _default(p.default)] for p in parameters]


def _default(value):
    if value is inspect.Parameter.empty:
        return "required"
    return repr(value) if isinstance(value, int | float | str | tuple | None) else "optional"


def incompatibility(released, present):
    """Why a call that fitted `released` may fail or mean something else now, if it may."""
    if released is None:
        return None
    if present is None:
        return "it is no longer callable"
    by_name = {name: (kind, default) for name, kind, default in present}
    for position, (name, kind, default) in enumerate(released):
        if kind.startswith("VAR_"):
            if kind not in [each for _, each, _ in present]:
                return f"it no longer takes {name}"
        elif name not in by_name:
            return f"{name} is gone"
        elif kind != "KEYWORD_ONLY" and present[position][:2] != [name, kind]:
            return f"{name} has moved"
        elif default not in ("required", by_name[name][1]):
            return f"the default of {name} has changed"
    known = {name for name, _, _ in released}
    for name, kind, default in present:
        if name not in known and default == "required" and not kind.startswith("VAR_"):
            return f"{name} is new, and required"
    return None
