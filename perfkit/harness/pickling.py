"""Sends a user's problem and variants to a child process, with what they need around them."""

import functools
import importlib.machinery
import importlib.util
import io
import linecache
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle

CACHED = type(functools.cache(print))
JIT_SETTINGS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Also takes Triton's kernels, which hold locks, and a script's own cached functions."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CACHED and (
            value.__module__ == "__main__" or "<locals>" in value.__qualname__
        ):
            return _cached, (value.__wrapped__, value.cache_parameters())
        jit = sys.modules.get("triton.runtime.jit")
        if type(value) is not getattr(jit, "JITFunction", None):
            return super().reducer_override(value)
        settings = {name: vars(value)[name] for name in JIT_SETTINGS if name in vars(value)}
        return _triton_kernel, (
            value.fn,
            linecache.getlines(value.fn.__code__.co_filename),
            settings,
        )


def _cached(fn: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(fn)


def _triton_kernel(fn: Callable[..., Any], lines: list[str], settings: dict[str, Any]) -> object:
    import triton

    path = fn.__code__.co_filename  # A notebook's cell is no file, so its lines travel too.
    linecache.cache[path] = (sum(map(len, lines)), None, lines, path)
    return triton.jit(fn, **settings)


@dataclass(frozen=True)
class ModuleFiles:
    """Each top-level module's file. A child could not find those that were loaded by their path."""

    files: dict[str, str]

    @classmethod
    def of_this_process(cls) -> "ModuleFiles":
        modules = [(name, each) for name, each in list(sys.modules.items()) if "." not in name]
        paths = {name: getattr(each, "__dict__", {}).get("__file__") for name, each in modules}
        return cls({name: path for name, path in paths.items() if isinstance(path, str)})

    def enter(self) -> None:
        sys.meta_path.append(self)  # type: ignore[arg-type]

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        """As the last of the finders, it gets only the modules that no other has found."""
        if name not in self.files:
            return None
        path = self.files[name]
        loader = None if path.endswith(".so") else importlib.machinery.SourceFileLoader(name, path)
        return importlib.util.spec_from_file_location(name, path, loader=loader)


class TorchSettings:
    """Unpickling it gives a process this one's settings of PyTorch, which choose its kernels."""

    def __reduce__(self) -> tuple[object, ...]:
        torch = sys.modules["torch"]
        backends = torch.backends
        tf32 = _allows_tf32(backends.cuda.matmul), _allows_tf32(backends.cudnn)
        return _set_torch, (torch.is_grad_enabled(), backends.cudnn.benchmark, *tf32)


def _allows_tf32(backend: Any) -> bool:
    try:
        return bool(backend.allow_tf32)
    except RuntimeError:  # PyTorch refuses this older name once its newer one has been set.
        return bool(getattr(backend, "conv", backend).fp32_precision == "tf32")


def _set_torch(grad: bool, benchmark: bool, matmul_tf32: bool, cudnn_tf32: bool) -> None:
    import torch

    torch.set_grad_enabled(grad)
    torch.backends.cudnn.benchmark = benchmark
    torch.backends.cuda.matmul.allow_tf32 = matmul_tf32
    torch.backends.cudnn.allow_tf32 = cudnn_tf32
