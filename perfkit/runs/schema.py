"""What the fields of a run file's records must hold. Unknown records and fields may hold anything.

A form is a type, a test, a list of one form, or a dict of forms by field. A field whose name ends
in `?` may be absent or null, and `*` stands for every field.
"""

from typing import Any

from perfkit.runs.records import CLOCKS, MODES, Record

# Times, counts and rates lie within these, so that no product or ratio of two can overflow.
SMALLEST, LARGEST = 1e-30, 1e30


def _number(value: Any) -> bool:
    return type(value) in (int, float) and (value == 0 or SMALLEST <= value <= LARGEST)


def _error(value: Any) -> bool:
    return type(value) is float or _number(value)


def _time(value: Any) -> bool:
    return _number(value) and value > 0


def _count(value: Any) -> bool:
    return type(value) is int and _number(value)


def _seed(value: Any) -> bool:
    return type(value) is int and value >= 0


def _modes(value: Any) -> bool:
    return _fits(value, [str]) and any(mode in MODES for mode in value)


def _variants(value: Any) -> bool:
    return _fits(value, [VARIANT]) and bool(value)


def _times(value: Any) -> bool:
    return _fits(value, [_time]) and bool(value)


def _sample(value: Any) -> bool:
    return type(value) is list and len(value) == 2 and _count(value[0]) and _time(value[1])


CASE = {"problem": str, "shape": str}
SIZES = ("registers", "spill_bytes", "stack_bytes", "shared_bytes", "ptx_bytes", "cubin_bytes")
VARIANT = {
    **dict.fromkeys(["name", "role", "about", "fingerprint"], str),
    **dict.fromkeys(["pdl", "faulty", "prepared"], bool),
    "tolerance?": str,
}
CARD = {
    **dict.fromkeys(["kind", "name", "short_name", "driver"], str),
    **dict.fromkeys(["processors", "cache_bytes", "memory_bytes"], _count),
}
SERIES = {
    "variant": str,
    "clock": lambda clock: clock in CLOCKS,
    "launches": _count,
    "copies": _count,
}
FORMS: dict[str, dict[str, Any]] = {
    "run_start": {
        "started?": str,
        "card?": CARD,
        "versions?": dict,
        "commit?": str,
        "parameters?": dict,
    },
    "sweep": {
        **dict.fromkeys(["problem", "unit", "tolerance"], str),
        "modes": _modes,
        "warmup": _number,
        "rounds": _count,
        "seed": _seed,
        "shapes": [dict],
        "variants": _variants,
        "ranks?": _count,
        "cards?": _count,
    },
    "artifact": {
        **dict.fromkeys(["problem", "variant", "kernel"], str),
        **{f"{name}?": _number for name in (*SIZES, "compile_s", "load_s")},
    },
    "roof": {"name": str, "work": _number, "us": _times},
    "case": {**CASE, "bytes?": _number, "flops?": _number, "probe_bytes?": {"*": _number}},
    "gate": {
        **CASE,
        "variant": str,
        "status": str,
        "reason?": str,
        "differing?": _count,
        "error_ratio?": _error,
        "max_error?": _error,
        "launched?": [dict],
    },
    "skip": {**CASE, "reason": str, "variant?": str, "mode?": str, "clock?": str},
    "timing": {**CASE, "mode": str, "block": _count, "series": [SERIES], "samples": [_sample]},
    "conditions": {**CASE, "throttled?": [str], "others?": _count, "sm_mhz?": _count},
    "observation": {"name": str, "fingerprint": str},
}


def _fits(value: Any, form: Any) -> bool:
    if isinstance(form, dict):
        return isinstance(value, dict) and _misfit(value, form) is None
    if isinstance(form, list):
        return isinstance(value, list) and all(_fits(item, form[0]) for item in value)
    return isinstance(value, form) if isinstance(form, type) else bool(form(value))


def _misfit(fields: Record, forms: dict[str, Any]) -> str | None:
    for key, form in forms.items():
        for name in list(fields) if key == "*" else [key.removesuffix("?")]:
            if key.endswith("?") and fields.get(name) is None:
                continue
            if not _fits(fields.get(name), form):
                return name
    return None


def misfit(record: Record) -> str | None:
    """The first field that is missing or wrong, if any is."""
    kind = record.get("record")
    return _misfit(record, FORMS.get(kind, {})) if isinstance(kind, str) else None
