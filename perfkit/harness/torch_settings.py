"""Carries PyTorch's global settings to a child process. They choose its types and its kernels."""

import contextlib
import functools
import operator
import sys
from typing import Any

# These are attributes under `torch.backends`. An older PyTorch lacks some of them.
BACKEND_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cuda.matmul.allow_fp16_accumulation",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
)
TF32_BACKENDS = ("cuda.matmul", "cudnn")
ATTENTION_BACKENDS = ("flash", "mem_efficient", "cudnn", "math")
AUTOCAST_DEVICES = ("cpu", "cuda")
# A child stays inside these contexts until it ends.
_entered = contextlib.ExitStack()


class TorchSettings:
    """Unpickling it gives a process the settings that this thread had when it was pickled."""

    def __reduce__(self) -> tuple[object, ...]:
        torch = sys.modules["torch"]
        backends = torch.backends
        flags = {name: getattr(*_place(backends, name), None) for name in BACKEND_FLAGS}
        for name in TF32_BACKENDS:
            flags[f"{name}.allow_tf32"] = _allows_tf32(operator.attrgetter(name)(backends))
        restore = functools.partial(
            _restore,
            grad=torch.is_grad_enabled(),
            inference=torch.is_inference_mode_enabled(),
            threads=torch.get_num_threads(),
            dtype=torch.get_default_dtype(),
            device=torch.get_default_device(),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            flags={name: value for name, value in flags.items() if value is not None},
            attention={
                name: getattr(backends.cuda, f"{name}_sdp_enabled")() for name in ATTENTION_BACKENDS
            },
            autocast={
                kind: torch.get_autocast_dtype(kind)
                for kind in AUTOCAST_DEVICES
                if torch.is_autocast_enabled(kind)
            },
            autocast_cache=torch.is_autocast_cache_enabled(),
        )
        return restore, ()


def _place(backends: object, flag: str) -> tuple[object, str]:
    """The object that holds a flag, and the flag's name there."""
    holder, _, name = flag.rpartition(".")
    return operator.attrgetter(holder)(backends), name


def _allows_tf32(backend: Any) -> bool:
    try:
        return bool(backend.allow_tf32)
    except RuntimeError:  # PyTorch refuses this older name once its newer one has been set.
        return bool(getattr(backend, "conv", backend).fp32_precision == "tf32")


def _restore(
    *,
    grad: bool,
    inference: bool,
    threads: int,
    dtype: Any,
    device: Any,
    deterministic: bool,
    warn_only: bool,
    flags: dict[str, bool],
    attention: dict[str, bool],
    autocast: dict[str, Any],
    autocast_cache: bool,
) -> None:
    import torch

    if inference:
        _entered.enter_context(torch.inference_mode())
    torch.set_grad_enabled(grad)
    torch.set_num_threads(threads)
    torch.set_default_dtype(dtype)
    if device.type != "cpu":  # Any default device that is set slows every call a little.
        torch.set_default_device(device)
    if deterministic:  # Setting it imports the compiler, which takes a second.
        torch.use_deterministic_algorithms(True, warn_only=warn_only)
    for name, value in flags.items():
        setattr(*_place(torch.backends, name), value)
    for name, is_enabled in attention.items():
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_enabled)
    for kind, narrow in autocast.items():
        _entered.enter_context(torch.autocast(kind, narrow, cache_enabled=autocast_cache))
