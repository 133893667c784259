"""Measures one case: gates each variant, and then times those that passed."""

import traceback
from collections.abc import Callable, Sequence

from perfkit.device.base import Device
from perfkit.errors import UnsupportedError, UsageError, describe, is_out_of_memory
from perfkit.files import PACKAGE
from perfkit.fingerprint.origins import is_library
from perfkit.harness import compiling
from perfkit.harness.case_log import CaseLog
from perfkit.harness.check.case import Case
from perfkit.harness.check.gate import CheckedVariant, Gate
from perfkit.harness.check.judge import Fault
from perfkit.harness.check.staging import DeviceInputs
from perfkit.harness.devices import why_skipped
from perfkit.harness.timing.rounds import Rounds
from perfkit.runs.records import CaseRecord
from perfkit.spec import Adapter, Options, Variant, calls


def measure_case(
    device: Device,
    case: Case,
    variants: Sequence[Variant],
    options: Options,
    log: CaseLog,
    may_run: Callable[[Variant], bool] = lambda variant: True,
) -> None:
    """`may_run` is asked just before a variant's first launch. If it says no, it must log why."""
    passed, fewest_bytes = _gate_all(device, case, variants, log, may_run)
    Rounds(device, passed, fewest_bytes, options, log).run()


def _gate_all(
    device: Device,
    case: Case,
    variants: Sequence[Variant],
    log: CaseLog,
    may_run: Callable[[Variant], bool],
) -> tuple[list[CheckedVariant], int]:
    """Returns those that passed, and the fewest bytes that any moves. It frees the second draw."""
    other = case.another_draw()
    same_draws = case.has_inputs_of(other)
    if same_draws and case.has_tensors and repr(_scalars(case)) == repr(_scalars(other)):
        other = case
    probe_bytes = {v.name: case.cost(v.bytes, v.part("bytes")) for v in variants if v.bytes}
    _ = case.outputs, other.outputs  # This runs the reference, whose errors are no variant's.
    nbytes = case.bytes
    if not case.problem.bytes:
        nbytes += sum(weight.array.nbytes for weight in case.weights(variants[0]).values())
    record: CaseRecord = {
        "record": "case",
        **log.key,
        "bytes": nbytes,
        "flops": case.flops,
        "probe_bytes": dict(probe_bytes),
        "same_draws": same_draws,
        "unit": case.unit,
    }
    if case.reference.precision:
        record["precision"] = case.reference.precision
    if case.reference.unjudged_grads:
        record["unjudged_grads"] = True
    if builds := compiling.builds(case, variants, device):
        from perfkit.lang.compiler import toolchain

        record["toolchain"] = toolchain()
        record["builds"] = builds
    log.emit(record)

    timed = DeviceInputs(device, case)
    gate = Gate(timed, timed if other is case else DeviceInputs(device, other))
    passed = []
    for variant in variants:
        if reason := why_skipped(variant, case.keys, device):
            log.skipped(variant.name, reason)
        elif may_run(variant) and (checked := _admit(gate, variant, log)):
            passed.append(checked)
    return passed, min([nbytes, *probe_bytes.values()])


def _scalars(case: Case) -> dict[str, object]:
    return {name: value for name, value in case.inputs.items() if name not in case.arrays}


def _admit(gate: Gate, variant: Variant, log: CaseLog) -> CheckedVariant | None:
    try:
        checked = gate.admit(variant)
    except UnsupportedError as error:
        log.skipped(variant.name, str(error))
    except Fault as fault:
        has_wrong_values = (fault.metrics.get("error_ratio") or 0) > 1
        hint = variant.fn.hint() if has_wrong_values and isinstance(variant.fn, Adapter) else ""
        log.failed(variant.name, f"{fault}. {hint}" if hint else str(fault), fault.metrics)
    except UsageError as error:
        log.failed(variant.name, str(error))
    except (Exception, SystemExit) as error:
        # PyTorch shares the card with the reference's answers, so the variant may not be at fault.
        if variant.library == "torch" and is_out_of_memory(error):
            log.skipped(variant.name, f"out of memory: {describe(error, 120)}")
        else:
            hint = "" if variant.library == "torch" else calls.torch_hint(error, "Variant")
            log.failed(variant.name, f"it raised {describe(error)}{_origin(error)}{hint}")
    else:
        log.passed(variant.name, checked.metrics)
        return checked
    gate.device.synchronize()
    return None


def _origin(error: BaseException) -> str:
    """Names the deepest line of the user's own code that the exception passed through."""
    own = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not is_library(frame.filename) and not frame.filename.startswith(f"{PACKAGE}/")
    ]
    return f" (in {own[-1].name}, line {own[-1].lineno})" if own else ""
