"""Chooses the device to measure on, and says which variants can run there."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from perfkit import driver
from perfkit.device import cpu
from perfkit.device.base import Device
from perfkit.driver import Card
from perfkit.spec import Adapter, DeviceKind, Problem, Shape, Variant, calls

# A variant's `supports` may name these besides the shape's keys.
DEVICE_FACTS = ("card", "peer_access")


def find_device(kind: DeviceKind, cards: Sequence[int] = ()) -> Device | str:
    """The device, or why there is none."""
    if kind == "cpu":
        return cpu.current()
    if reason := driver.why_no_gpu():
        return reason
    if not cards and (reason := driver.why_too_old(driver.card())):
        return f"no GPU: {reason}; choose another with CUDA_VISIBLE_DEVICES"
    from perfkit.device import gpu, multi_gpu  # These load Numba, which the CPU does not need.

    return multi_gpu.of(cards) if cards else gpu.current()


@contextlib.contextmanager
def working_on(device: Device, problem: Problem) -> Iterator[None]:
    """A PyTorch problem's functions then run on the timed stream, in order with the launches."""
    with device.active():
        device.synchronize()
        with device.using(problem.library), _generators_restored(device, problem):
            yield


def _generators_restored(device: Device, problem: Problem) -> AbstractContextManager[None]:
    if problem.arrays != "torch":
        return contextlib.nullcontext()
    from perfkit.harness.check import tensors

    return tensors.forked_generators(tensors.device_of(device.card.kind))


def why_skipped(variant: Variant, keys: Shape, device: Device) -> str | None:
    if isinstance(variant.fn, Adapter) and variant.fn.needs_gpu and device.card.kind != "gpu":
        return "it needs a GPU"
    missing = device.why_not(variant.library)
    return missing or why_unsupported(variant, keys, device.card, device.peer_access)


def why_unsupported(variant: Variant, keys: Shape, card: Card, peer_access: bool) -> str | None:
    if variant.supports is None:
        return None
    facts = dict(zip(DEVICE_FACTS, (card, peer_access), strict=True))
    answer = calls.call(variant.supports, variant.part("supports"), keys, facts)
    if isinstance(answer, str):
        return answer or None
    return None if answer is None or answer else "it does not support this shape or card"
