"""Finds the user's mistakes before the long work starts."""

import math
from collections.abc import Sequence

from perfkit.device.base import Device
from perfkit.device.host_memory import host_free_bytes
from perfkit.errors import UsageError
from perfkit.harness.check.binding import argument_names
from perfkit.harness.check.case import Case
from perfkit.harness.check.inputs import edge_inputs
from perfkit.harness.devices import DEVICE_FACTS, why_skipped
from perfkit.spec import Options, Problem, Shape, Variant, calls, shape_text

# The device holds two draws, the gate's buffers and two blocks' buffers. The host holds two draws
# with their float64 references and tolerances.
DEVICE_FACTOR = 5
HOST_FACTOR = 8
# The first case, and more up to this size, are kept for the sweep rather than drawn again.
KEPT_BYTES = 2 << 30


def preflight(
    problem: Problem,
    variants: Sequence[Variant],
    shapes: list[Shape],
    options: Options,
    device: Device | None,
) -> dict[str, Case]:
    """Raises UsageError for a mistake. Gives the cases that it made and that are worth keeping."""
    on_card = problem.arrays == "torch" and options.device == "gpu"
    limit = math.inf if on_card else host_free_bytes() / HOST_FACTOR
    place = "this machine"
    if device and device.free_bytes() / DEVICE_FACTOR < limit:
        limit = device.free_bytes() / DEVICE_FACTOR
        place = device.card.name
    kept: dict[str, Case] = {}
    smallest = None
    for shape in shapes if device else shapes[:1]:
        try:
            case = Case(problem, shape, options.seed, limit=limit, kind=options.device)
            if case.input_bytes > limit:
                raise MemoryError(f"its inputs take {case.input_bytes / 1e9:,.1f} GB")
        except MemoryError as error:
            raise _too_large(
                problem, shape, error, f"{place} has room for {limit / 1e9:,.1f} GB"
            ) from None
        if smallest is None or case.input_bytes < smallest.input_bytes:
            smallest = case
        if not kept or case.input_bytes + sum(k.input_bytes for k in kept.values()) <= KEPT_BYTES:
            kept[case.text] = case
    assert smallest is not None
    try:
        _check_functions(smallest, variants)
        # Under isolation, a variant's code must not run here before it has survived elsewhere.
        for variant in () if options.isolate else variants:
            if device and variant.prepare and not why_skipped(variant, smallest.keys, device):
                _check_prepared(smallest, variant)
    except MemoryError as error:
        raise _too_large(problem, smallest.shape, error, "memory ran out") from None
    return kept


def _too_large(problem: Problem, shape: Shape, error: MemoryError, room: str) -> UsageError:
    return UsageError(
        f"The shape {shape_text(shape)} of {problem.name!r} is too large: {error}, and {room} "
        "once the gate has its copies. Use a smaller shape."
    )


def _check_functions(case: Case, variants: Sequence[Variant]) -> None:
    problem = case.problem
    _ = case.outputs, case.bytes, case.flops
    offered = [*case.inputs, *case.outputs]
    for part in ("check", "observe"):
        if fn := getattr(problem, part):
            calls.taken(fn, problem.part(part), offered, [*case.keys, "expected"])
    for name in problem.edge_cases:
        edge_inputs(problem, name, case.inputs, case.keys, case.seed, case.kind)
    for variant in variants:
        if variant.supports:
            calls.taken(variant.supports, variant.part("supports"), case.keys, DEVICE_FACTS)
        if variant.bytes:
            case.cost(variant.bytes, variant.part("bytes"))
        if variant.prepare:
            calls.taken(variant.prepare, variant.part("prepare"), case.inputs, case.keys)
        else:
            argument_names(case, variant, case.weights(variant))


def _check_prepared(case: Case, variant: Variant) -> None:
    """The arguments of a variant with a `prepare` are known only once that has run."""
    try:
        prepared = case.prepared(variant)
    except UsageError:
        raise
    except (Exception, SystemExit):  # The gate will report it as this variant's failure.
        return
    argument_names(case, variant, prepared)
