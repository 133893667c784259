"""Measures one case: gates each variant, and then times those that passed."""

import traceback
from collections.abc import Callable, Sequence

import numpy as np

from perfkit.device.base import Device
from perfkit.errors import UnsupportedError, UsageError, describe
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
from perfkit.spec import Options, Variant


def measure_case(
    device: Device,
    case: Case,
    variants: Sequence[Variant],
    options: Options,
    log: CaseLog,
    may_run: Callable[[Variant], bool] = lambda variant: True,
) -> None:
    """`may_run` is asked just before a variant's first launch. If it says no, it must log why."""
    other = case.another_draw()
    probe_bytes = {v.name: case.cost(v.bytes, v.part("bytes")) for v in variants if v.bytes}
    _ = case.outputs, other.outputs  # This runs the reference, whose errors are no variant's.
    pairs = [(array, other.arrays.get(name, ())) for name, array in case.arrays.items()]
    record: CaseRecord = {
        "record": "case",
        **log.key,
        "bytes": case.bytes,
        "flops": case.flops,
        "probe_bytes": dict(probe_bytes),
        "same_draws": bool(pairs) and all(np.array_equal(*pair) for pair in pairs),
    }
    if builds := compiling.builds(case, variants, device):
        from perfkit.lang.compiler import toolchain

        record["toolchain"] = toolchain()
        record["builds"] = builds
    log.emit(record)

    gate = Gate(DeviceInputs(device, case), DeviceInputs(device, other))
    passed = []
    for variant in variants:
        if reason := why_skipped(variant, case.keys, device):
            log.skipped(variant.name, reason)
        elif may_run(variant) and (checked := _admit(gate, variant, log)):
            passed.append(checked)
    Rounds(device, passed, min([case.bytes, *probe_bytes.values()]), options, log).run()


def _admit(gate: Gate, variant: Variant, log: CaseLog) -> CheckedVariant | None:
    try:
        checked = gate.admit(variant)
    except UnsupportedError as error:
        log.skipped(variant.name, str(error))
    except Fault as fault:
        log.failed(variant.name, str(fault), fault.metrics)
    except UsageError as error:
        log.failed(variant.name, str(error))
    except (Exception, SystemExit) as error:
        log.failed(variant.name, f"it raised {describe(error)}{_origin(error)}")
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
