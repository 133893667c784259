"""Draws, checks and copies the tensors of a PyTorch problem."""

import contextlib
import numbers
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from perfkit import arrays, dtypes
from perfkit.errors import Error, UsageError, is_out_of_memory, require
from perfkit.spec import RESERVED, DeviceKind


def device_of(kind: DeviceKind) -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device()) if kind == "gpu" else torch.device(kind)
    )


def generator_states(device: torch.device) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device.type == "cuda" else [])]


def forked_generators(device: torch.device) -> AbstractContextManager[None]:
    """Leaves PyTorch's random generators as the user had them."""
    forked: AbstractContextManager[None] = torch.random.fork_rng(
        [device] if device.type == "cuda" else [], device_type="cuda"
    )
    return forked


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    with forked_generators(device), out_of_memory_as_error():
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


@contextlib.contextmanager
def out_of_memory_as_error() -> Iterator[None]:
    """Raises MemoryError, which skips a row, where PyTorch has run out of memory."""
    try:
        yield
    except (Error, RuntimeError) as error:
        cause = error.__cause__ if isinstance(error, Error) else error
        if cause and is_out_of_memory(cause):
            raise MemoryError(". ".join(str(cause).split(". ")[:2])) from None
        raise


def release() -> None:
    """Frees PyTorch's cached memory, which would hold answers and be lacking for the buffers."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def as_tensor(value: Any, device: torch.device, what: str) -> torch.Tensor:
    """`what` starts a message, and says where the value comes from."""
    if isinstance(value, np.ndarray | np.generic | numbers.Real):
        array = np.array(value, order="K")
        require(dtypes.is_supported(array.dtype), f"{what} the type {array.dtype}.")
        value = arrays.to_tensor(array)
    require(arrays.is_tensor(value), f"{what} as a {type(value).__name__}, and not as a tensor.")
    require(value.layout == torch.strided, f"{what} as a sparse tensor. Pass its parts instead.")
    with contextlib.suppress(UsageError):
        if dtypes.is_supported(arrays.dtype_of(value)):
            return value.detach().to(device).requires_grad_(value.requires_grad)
    raise UsageError(f"{what} the type {value.dtype}. Use {dtypes.SUPPORTED}.")


def checked_inputs(values: object, device: torch.device, what: str) -> dict[str, Any]:
    """Moves the arrays to the device, and passes any other value on as it is.

    If some tensors are on the card already, the others were left on the host on purpose.
    """
    if not isinstance(values, Mapping):
        raise UsageError(f"{what} must return a dict of names to tensors.")
    placed = any(arrays.is_tensor(each) and each.is_cuda for each in values.values())
    checked = {}
    for name, value in values.items():
        usable = isinstance(name, str) and name not in RESERVED
        require(usable, f"{what} gave the name {name!r}, which a variant cannot take.")
        if arrays.is_tensor(value) and value.is_cuda and device.type == "cuda":
            there = value.device.index
            where = f"{what} gave {name!r} on card {there}, but card {device.index} is measured"
            require(there == device.index, f"{where}. Pass devices=[{there}], or move it.")
        stays = placed and device.type == "cuda" and arrays.is_tensor(value) and not value.is_cuda
        moves = arrays.is_array(value) and not stays
        checked[name] = as_tensor(value, device, f"{what} gave {name!r}") if moves else value
    return checked


def copy_of(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """A copy with the same strides. A float type that is narrower than `dtype` becomes that."""
    wanted = tensor.dtype
    if dtype and tensor.is_floating_point() and tensor.itemsize < dtype.itemsize:
        wanted = dtype
    if not tensor.numel():
        return tensor.detach().to(wanted, copy=True)
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    if span > 4 * tensor.numel():  # The gaps would take most of the memory.
        copy = tensor.detach().to(wanted, copy=True)
    else:
        flat = tensor.detach().as_strided([span], [1])
        copy = flat.to(wanted, copy=True)
        copy = copy.as_strided(tensor.shape, tensor.stride()).detach()
    return copy.requires_grad_(tensor.requires_grad)


def was_changed(copy: torch.Tensor, original: torch.Tensor) -> bool:
    """An update may leave every value as it was, and a custom kernel's leaves no version."""
    if not copy.is_inference() and copy._version:  # noqa: SLF001
        return True
    return copy.dtype == original.dtype and not arrays.same(copy.detach(), original.detach())
