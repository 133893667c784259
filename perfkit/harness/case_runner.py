"""Measures one case: gates each variant, checks the edge cases, and times those that passed."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence

from perfkit.device.base import Device
from perfkit.errors import UnsupportedError, UsageError, describe, is_out_of_memory
from perfkit.harness import compiling
from perfkit.harness.case_log import THE_PROBLEM, CaseLog
from perfkit.harness.check.case import Case
from perfkit.harness.check.gate import CheckedVariant, Gate, check_edge_case
from perfkit.harness.check.judge import Fault, has_similar_answers
from perfkit.harness.check.staging import Buffers, DeviceInputs
from perfkit.harness.devices import why_skipped
from perfkit.harness.exceptions import explained, lacking_resource, lacks_kernel
from perfkit.harness.timing.rounds import Rounds
from perfkit.runs.records import CaseRecord
from perfkit.spec import Adapter, Options, Variant, calls


def measure_case(
    device: Device,
    case: Case,
    variants: Sequence[Variant],
    options: Options,
    log: CaseLog,
    left_out: Collection[str] = (),
) -> None:
    """`left_out` names variants that must not run. The caller logs why."""
    passed, fewest_bytes = _gate_all(device, case, variants, log, left_out)
    for name in case.problem.edge_cases:
        passed = _check_edge_case(name, passed, log)
    Rounds(device, passed, fewest_bytes, options, log).run()


def _gate_all(
    device: Device,
    case: Case,
    variants: Sequence[Variant],
    log: CaseLog,
    left_out: Collection[str],
) -> tuple[list[CheckedVariant], int]:
    """Returns those that passed, and the fewest bytes that any moves. It frees the second draw."""
    other = case.another_draw()
    same_draws = case.has_inputs_of(other)
    if same_draws and case.has_tensors and repr(_scalars(case)) == repr(_scalars(other)):
        other = case
    _ = case.outputs, other.outputs  # This runs the reference, whose errors are no variant's.
    record = _case_record(device, case, variants, log)
    record["same_draws"] = same_draws
    if (
        case.arrays
        and not same_draws
        and not case.problem.edge_cases
        and has_similar_answers(case, other)
    ):
        record["similar_answers"] = True
    log.emit(record)

    timed = DeviceInputs(device, case)
    gate = Gate(timed, timed if other is case else DeviceInputs(device, other))
    passed = []
    for variant in (each for each in variants if each.name not in left_out):
        if reason := why_skipped(variant, case.keys, device):
            log.skipped(variant.name, reason)
            continue
        with _blaming(variant, device, log):
            checked = gate.admit(variant, functools.partial(log.announce, variant.name))
            log.passed(variant.name, checked.metrics)
            passed.append(checked)
    return passed, min([int(record["bytes"]), *map(int, record["probe_bytes"].values())])


def _case_record(
    device: Device, case: Case, variants: Sequence[Variant], log: CaseLog
) -> CaseRecord:
    record: CaseRecord = {
        "record": "case",
        **log.key,
        "bytes": case.bytes,
        "flops": case.flops,
        "probe_bytes": {v.name: case.cost(v.bytes, v.part("bytes")) for v in variants if v.bytes},
        "unit": case.unit,
    }
    if case.problem.bytes:
        record["declared_bytes"] = True
    else:
        record["bytes"] += sum(each.array.nbytes for each in case.weights(variants[0]).values())
    if case.reference.precision:
        record["precision"] = case.reference.precision
    if case.reference.unjudged_grads:
        record["unjudged_grads"] = True
    if builds := compiling.builds(case, variants, device):
        from perfkit.lang.compiler import toolchain

        record["toolchain"] = toolchain()
        record["builds"] = builds
    return record


def _check_edge_case(name: str, passed: list[CheckedVariant], log: CaseLog) -> list[CheckedVariant]:
    """Returns the variants that are right on these further inputs too, or that declare a limit."""
    chosen = [
        each
        for each in passed
        if not each.binding.is_probe and name not in each.binding.variant.limits
    ]
    if not chosen:
        return passed
    with log.running(THE_PROBLEM):
        inputs = passed[0].binding.inputs.edge_case(name)
    buffers = Buffers(inputs.device, copies=1)
    where = f"on the edge case {name!r}: "
    limit = f"If that is beyond its range, say so with pk.Variant(limits={{{name!r}: 'why'}})"
    unproven = {each.name for each in chosen}
    for checked in chosen:
        with _blaming(checked.binding.variant, inputs.device, log, where, limit):
            check_edge_case(inputs, checked, buffers)
            unproven.remove(checked.name)
    return [each for each in passed if each.name not in unproven]


def _scalars(case: Case) -> dict[str, object]:
    return {name: value for name, value in case.inputs.items() if name not in case.arrays}


@contextlib.contextmanager
def _blaming(
    variant: Variant, device: Device, log: CaseLog, where: str = "", advice: str = ""
) -> Iterator[None]:
    """Whatever goes wrong inside is logged as this variant's failure, and the others go on."""
    try:
        with log.running(variant.name):
            yield
        return
    except UnsupportedError as error:
        log.skipped(variant.name, f"{where}{error}")
    except Fault as fault:
        has_wrong_values = (fault.metrics.get("error_ratio") or 0) > 1
        hint = variant.fn.hint() if has_wrong_values and isinstance(variant.fn, Adapter) else ""
        reason = ". ".join(filter(None, [f"{where}{fault}", advice or hint]))
        log.failed(variant.name, reason, fault.metrics)
    except (Exception, SystemExit) as error:
        if lacking := lacking_resource(error):
            log.skipped(variant.name, f"{where}{lacking}")
        elif variant.role == "peer" and lacks_kernel(error):
            log.skipped(variant.name, f"{where}it cannot run on this card: {describe(error, 200)}")
        elif isinstance(error, UsageError):
            log.failed(variant.name, f"{where}{error}")
        # PyTorch shares the card with the reference's answers, so the variant may not be at fault.
        elif variant.library == "torch" and is_out_of_memory(error):
            log.skipped(variant.name, f"out of memory: {describe(error, 120)}")
        else:
            hint = "" if variant.library == "torch" else calls.torch_hint(error, "Variant")
            log.failed(variant.name, f"{where}it raised {explained(error)}{hint}")
    device.synchronize()
