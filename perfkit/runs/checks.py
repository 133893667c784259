"""Checks of single values in a run file, which the records' types are annotated with."""

from typing import Any

from perfkit.spec import CLOCKS, MODES

# Times, counts and rates lie within these, so that no product or ratio of two can overflow.
SMALLEST = 1e-30
LARGEST = 1e30


def is_number(value: Any) -> bool:
    return value == 0 or SMALLEST <= value <= LARGEST


def is_error(value: Any) -> bool:
    return type(value) is float or is_number(value)


def is_seed(value: int) -> bool:
    return value >= 0


def is_clock(value: str) -> bool:
    return value in CLOCKS


def has_known_mode(modes: list[str]) -> bool:
    return any(mode in MODES for mode in modes)


def is_time(value: float) -> bool:
    return SMALLEST <= value <= LARGEST


def are_times(values: list[float]) -> bool:
    return bool(values) and all(map(is_time, values))


def is_sample(pair: tuple[int, float]) -> bool:
    return is_number(pair[0]) and is_time(pair[1])
