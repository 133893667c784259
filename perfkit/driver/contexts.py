"""Finds the card, and manages the CUDA context of each thread."""

import contextlib
import functools
import itertools
import re
import threading
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from perfkit.driver.api import SIMULATED, SUCCESS, check, cu
from perfkit.errors import DeviceError, UsageError
from perfkit.spec import DeviceKind

# With no GPU, launches are planned for the architecture and the SM count of an H200.
DEFAULT_TARGET = 90, 132
OLDEST_ARCH = 75
OLDEST_CUDA = 12

_planning_target: ContextVar[tuple[int, int] | None] = ContextVar("target", default=None)
# This list holds the first context that perfkit used, once there is one.
_first: list[Any] = []
_first_lock = threading.Lock()


@dataclass(frozen=True)
class Card:
    """A GPU, or the CPU.

    arch: 90 for sm_90, and 0 for a CPU.
    processors: the streaming multiprocessors (SMs), or the CPU's cores.
    cache_bytes: the size of the last-level cache.
    """

    kind: DeviceKind
    name: str
    arch: int
    processors: int
    cache_bytes: int
    memory_bytes: int
    driver: str = ""

    @property
    def short_name(self) -> str:
        """The folder of its recordings: `h200`, `h100`, `rtx4090`."""
        if self.kind == "cpu":
            return "cpu"
        words = re.findall(r"[a-z0-9]+", self.name.lower())
        noise = r"nvidia|geforce|tesla|quadro|generation|edition|gpu|\d+gb|hbm\w*|sxm\d*"
        return "".join(word for word in words if not re.fullmatch(noise, word)) or "gpu"


@functools.cache
def why_no_gpu() -> str | None:
    """Why no GPU can be used, or None if one can. It creates no context, so it uses no memory."""
    if SIMULATED:
        return "no GPU: NUMBA_ENABLE_CUDASIM is set"
    try:
        (status,) = cu.cuInit(0)
    except ImportError:
        return "no GPU: the CUDA packages are not installed"
    except Exception:  # Which exception a missing libcuda raises depends on the bindings' version.
        return "no GPU: the NVIDIA driver is not installed"
    if status != SUCCESS:
        return f"no GPU: the driver answered {status.name}"
    if not check(cu.cuDeviceGetCount()):
        return "no GPU: the driver sees no card"
    too_old = _why_driver_is_too_old() or _why_cards_are_too_old()
    return f"no GPU: {too_old}" if too_old else None


def _why_driver_is_too_old() -> str | None:
    """A driver loads the cubins of any toolchain whose major version is at most its own."""
    version = int(check(cu.cuDriverGetVersion()))
    needed = int(cu.CUDA_VERSION) // 1000
    if version // 1000 >= needed:
        return None
    found = f"the driver is too old: it is for {_version_text(version)}"
    if version // 1000 < OLDEST_CUDA:
        return f"{found}, and perfkit needs CUDA {OLDEST_CUDA} or later"
    advice = f"Install perfkit[cu{version // 1000}] into a new environment"
    return f"{found}, and this environment has CUDA {needed}. {advice}"


def _why_cards_are_too_old() -> str | None:
    cards = [_card(number) for number in range(check(cu.cuDeviceGetCount()))]
    if any(each.arch >= OLDEST_ARCH for each in cards):
        return None
    return why_too_old(cards[0])


def why_too_old(card: Card) -> str | None:
    if card.arch >= OLDEST_ARCH:
        return None
    return f"the {card.name} is too old: it is sm_{card.arch}, and perfkit needs sm_{OLDEST_ARCH}"


def _version_text(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def _require_gpu() -> None:
    if reason := why_no_gpu():
        raise DeviceError(reason)


def context() -> int:
    """This thread's context. A thread without one gets the one that perfkit used first."""
    _require_gpu()
    current = check(cu.cuCtxGetCurrent())
    if not _first:
        with _first_lock:
            if not _first:
                _first.append(check(cu.cuDevicePrimaryCtxRetain(_device())))
    if not int(current):
        current = _first[0]
        check(cu.cuCtxSetCurrent(current))
    return int(current)


@functools.cache
def card_count() -> int:
    _require_gpu()
    return int(check(cu.cuDeviceGetCount()))


def ordinal() -> int:
    """The number of the card that this thread's launches go to."""
    return int(_device())


@functools.cache
def context_of_card(ordinal: int) -> int:
    count = card_count()
    if not 0 <= ordinal < count:
        raise UsageError(f"There is no card {ordinal}: the driver sees {count}, counted from 0.")
    return int(check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(ordinal)))))


def context_of_stream(stream: int) -> int:
    return int(check(cu.cuStreamGetCtx(stream)))


def is_on_card_of(context: int, address: int) -> bool:
    owner = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    with inside(context):
        return int(check(cu.cuPointerGetAttribute(owner, address))) == int(_device())


@contextlib.contextmanager
def inside(other: int) -> Iterator[None]:
    """Makes another context this thread's current one, until the block ends."""
    check(cu.cuCtxPushCurrent(cu.CUcontext(other)))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


def synchronize() -> None:
    """Waits for all work of the current context, on every stream."""
    check(cu.cuCtxSynchronize())


def enable_peer_access(contexts: Sequence[int]) -> bool:
    """Lets kernels in each of these contexts reach the others' memory, if the cards can."""
    devices = {}
    for each in contexts:
        with inside(each):
            devices[each] = _device()
    for own, other in itertools.permutations(devices, 2):
        if not check(cu.cuDeviceCanAccessPeer(devices[own], devices[other])):
            return False
        with inside(own):
            answer = cu.cuCtxEnablePeerAccess(cu.CUcontext(other), 0)
        if answer[0] != cu.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED:
            check(answer)
    return True


def _device() -> Any:
    if _first and not int(check(cu.cuCtxGetCurrent())):
        check(cu.cuCtxSetCurrent(_first[0]))
    status, device = cu.cuCtxGetDevice()
    return device if status == SUCCESS else check(cu.cuDeviceGet(0))


def card() -> Card:
    """The card that this thread's launches go to."""
    _require_gpu()
    return _card(int(_device()))


def attribute(name: str, number: int | None = None) -> int:
    """One of the driver's `CU_DEVICE_ATTRIBUTE_` values, of the card of that number or this one."""
    device = check(cu.cuDeviceGet(ordinal() if number is None else number))
    key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cu.cuDeviceGetAttribute(key, device)))


@functools.cache
def _card(ordinal: int) -> Card:
    device = check(cu.cuDeviceGet(ordinal))
    major, minor = (attribute(f"COMPUTE_CAPABILITY_{part}", ordinal) for part in ("MAJOR", "MINOR"))
    return Card(
        kind="gpu",
        name=check(cu.cuDeviceGetName(128, device)).split(b"\0")[0].decode().strip(),
        arch=10 * major + minor,
        processors=attribute("MULTIPROCESSOR_COUNT", ordinal),
        cache_bytes=attribute("L2_CACHE_SIZE", ordinal),
        memory_bytes=int(check(cu.cuDeviceTotalMem(device))),
        driver=_version_text(check(cu.cuDriverGetVersion())),
    )


def bus_id() -> str:
    return str(check(cu.cuDeviceGetPCIBusId(32, _device())).split(b"\0")[0].decode().strip())


@contextlib.contextmanager
def planning_for(arch: int, processors: int) -> Iterator[None]:
    """Makes launches in the block be planned for another card, such as a recording's."""
    token = _planning_target.set((arch, processors))
    try:
        yield
    finally:
        _planning_target.reset(token)


def _target() -> tuple[int, int]:
    if chosen := _planning_target.get():
        return chosen
    if why_no_gpu():
        return DEFAULT_TARGET
    current = card()
    return current.arch, current.processors


def arch() -> int:
    """The architecture that launches are planned for."""
    return _target()[0]


def processors() -> int:
    """The count of streaming multiprocessors (SMs) that launches are planned for."""
    return _target()[1]
