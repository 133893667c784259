"""What a launch owes other libraries' arrays: the right card, and order with their streams."""

import functools
from collections.abc import Mapping

from perfkit.arrays import is_tensor
from perfkit.driver.api import SIMULATED, SUCCESS, check, cu
from perfkit.driver.contexts import card_count, inside, ordinal
from perfkit.driver.streams import Event, Work, is_capturing
from perfkit.driver.views import view_of
from perfkit.errors import UsageError

# The CUDA array interface names the default stream, whose handle is otherwise 0, by this number.
LEGACY_STREAM = 1


def card_of(address: int) -> int | None:
    """The card that holds this memory. Any card can reach pinned or managed memory: it has None."""
    is_managed = _attribute("IS_MANAGED", address)
    if is_managed or _attribute("MEMORY_TYPE", address) != cu.CUmemorytype.CU_MEMORYTYPE_DEVICE:
        return None
    return _attribute("DEVICE_ORDINAL", address)


def _attribute(name: str, address: int) -> int | None:
    key = getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    status, value = cu.cuPointerGetAttribute(key, address)
    return int(value) if status == SUCCESS else None


def require_current_card(arguments: Mapping[str, object]) -> None:
    if SIMULATED or card_count() == 1:
        return
    for name, value in arguments.items():
        if is_tensor(value) or hasattr(value, "__cuda_array_interface__"):
            card = card_of(view_of(value, name).address)
            if card not in (None, ordinal()):
                raise UsageError(
                    f"{name} lies on card {card}, but the current card is {ordinal()}. Make its "
                    f"card the current one first, as `with torch.cuda.device({card}):` does."
                )


def is_in_closed_pool(address: int, context: int) -> bool:
    """Whether it is in a `cudaMallocAsync` pool that the card of `context` may not write.

    Peer access does not cover such pools: each has access rights of its own.
    """
    if not (pool := _attribute("MEMPOOL_HANDLE", address)):
        return False
    location = cu.CUmemLocation()
    location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    with inside(context):
        location.id = ordinal()
    rights = check(cu.cuMemPoolGetAccess(cu.CUmemoryPool(pool), location))
    return bool(rights != cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE)


def _other_streams(arguments: Mapping[str, object], stream: int) -> list[int]:
    """The streams that the arrays' interfaces name. A tensor's never names one.

    While a graph is captured there are none, because it cannot wait for work outside it.
    """
    arrays = (value for value in arguments.values() if not is_tensor(value))
    named = {getattr(each, "__cuda_array_interface__", {}).get("stream") or 0 for each in arrays}
    others = [] if SIMULATED else sorted(named - {0, stream or LEGACY_STREAM})
    return [] if others and is_capturing(stream) else others


def wait_for_producers(arguments: Mapping[str, object], stream: int) -> None:
    """Makes `stream` wait for the work that is queued on the streams of these arrays."""
    for other in _other_streams(arguments, stream):
        _follow(stream, Event(other))


def _follow(follower: int, leader: Event) -> None:
    leader.record()
    leader.make_wait(follower)


def ordered(work: Work, arguments: Mapping[str, object], stream: int) -> Work:
    """Orders `work`, which launches on `stream`, with the streams that its arrays name.

    A caller who gave a `stream` among the `arguments` orders all that follows, so it waits just
    once. Otherwise each call waits for those streams, and they then wait for it.
    """
    if arguments.get("stream") is not None:
        wait_for_producers(arguments, stream)
        return work
    if not (producers := [Event(other) for other in _other_streams(arguments, stream)]):
        return work
    return functools.partial(_between, work, producers, Event(stream))


def _between(work: Work, producers: list[Event], own: Event) -> None:
    for producer in producers:
        _follow(own.stream, producer)
    work()
    for producer in producers:
        _follow(producer.stream, own)
