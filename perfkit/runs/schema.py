"""Holds a record from a file to its type in `records`.

Unknown records and fields may hold anything, and a field that is not required may also be null.
A `Literal` admits any text, since a later release may know more modes or roles than this one.
"""

import functools
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, NotRequired, Union, get_args, get_origin, is_typeddict

from perfkit.runs.records import Record

Check = Callable[[Any], bool]


def kind_of(record_type: type) -> str:
    """The value of the field `record` in records of this type."""
    return str(get_args(record_type.__annotations__["record"])[0])


TYPES = {kind_of(each): each for each in get_args(Record)}


def misfit(record: Mapping[str, object]) -> str | None:
    """The first field that is missing or wrong, if any is."""
    kind = record.get("record")
    return _misfit(record, TYPES[kind]) if isinstance(kind, str) and kind in TYPES else None


def _misfit(fields: Mapping[str, object], typed_dict: type) -> str | None:
    for name, hint in typed_dict.__annotations__.items():
        if not _check_of(hint)(fields.get(name)):
            return name
    return None


@functools.cache
def _check_of(hint: object) -> Check:
    origin = get_origin(hint)
    arguments = get_args(hint)
    if hint is Any:
        return lambda value: True
    if origin is Literal:
        return _check_of(str)
    if origin is Annotated:
        has_type, is_valid = _check_of(arguments[0]), arguments[1]
        return lambda value: has_type(value) and is_valid(value)
    if isinstance(hint, type) and is_typeddict(hint):
        return lambda value: type(value) is dict and _misfit(value, hint) is None
    checks = [_check_of(argument) for argument in arguments]
    if origin is NotRequired:
        return lambda value: value is None or checks[0](value)
    if origin in (Union, UnionType):
        return lambda value: any(check(value) for check in checks)
    if origin is list:
        return lambda value: type(value) is list and all(map(checks[0], value))
    if origin is dict:
        return lambda value: type(value) is dict and all(map(checks[1], value.values()))
    if origin is tuple:
        return lambda value: (
            type(value) is list
            and len(value) == len(checks)
            and all(check(item) for check, item in zip(checks, value, strict=True))
        )
    types = (int, float) if hint is float else (hint,)
    return lambda value: type(value) in types
