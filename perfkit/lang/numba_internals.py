"""Every use of numba-cuda's private and extension API, so that a port touches one file.

numba-cuda is imported inside the functions, because perfkit must import without it.
"""

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

from perfkit.driver import View
from perfkit.lang.types import Parameter

try:
    import numba_cuda  # noqa: F401  Without it, `numba.cuda` is an older target that cannot serve.
    from numba import cuda

    HAS_CUDA = True
except ImportError:
    # Kernels can still be defined and their launches planned, but they cannot be compiled.
    cuda = ModuleType("numba.cuda")
    HAS_CUDA = False

# This is NVVM's number for the address space of shared memory.
SHARED = 3


def compile_ptx(
    fn: Callable[..., None],
    parameters: Sequence[Parameter],
    launch_bounds: tuple[int, ...],
    arch: int,
    arch_suffix: str,
) -> str:
    from numba.cuda import types
    from numba.cuda.core.compiler_lock import global_compiler_lock

    def numba_type(parameter: Parameter) -> object:
        element = getattr(types, parameter.dtype.name)
        return types.CPointer(element) if parameter.kind == "pointer" else element

    signature = types.void(*map(numba_type, parameters))
    cc = (*divmod(arch, 10), *arch_suffix)
    # The lock keeps other threads from compiling while Numba is patched.
    with global_compiler_lock, linear_time_inlining(), exact_line_table():
        ptx, _ = cuda.compile_ptx(fn, signature, lineinfo=True, cc=cc, launch_bounds=launch_bounds)
    return str(ptx)


@contextlib.contextmanager
def linear_time_inlining() -> Iterator[None]:
    """Stops Numba's inliner from taking quadratic time, which is half of a large compile.

    For each basic block of a device function, the inliner twice copies that function's table of
    variables. Nothing else holds the table, so it can be shared. The kernel comes out the same.
    """
    from numba.cuda.core import ir
    from numba.cuda.core.inline_closurecall import InlineWorker

    original = InlineWorker.inline_function

    def never_copied(cls: type) -> contextlib.AbstractContextManager[object]:
        return mock.patch.object(cls, "__deepcopy__", lambda self, memo: self, create=True)

    def inline_function(*args: object, **kwargs: object) -> object:
        with never_copied(ir.Scope), never_copied(ir.Loc):
            return original(*args, **kwargs)

    with mock.patch.object(InlineWorker, "inline_function", inline_function):
        yield


@contextlib.contextmanager
def exact_line_table() -> Iterator[None]:
    """Makes the line table name the file and the line of an inlined device function.

    Numba would attribute them all to the kernel's file, and to no line above the kernel's own.
    This also leaves out the descriptions of variables, some of which make NVVM 13.0 fail.
    """
    from numba.cuda.debuginfo import CUDADIBuilder
    from numba.cuda.lowering import Lower

    lower_instruction = Lower.lower_inst
    lowered: dict[object, tuple[str, int]] = {}

    def lower_inst(lowering: Any, instruction: Any) -> None:
        lowered[lowering.debuginfo] = os.path.abspath(lowering.loc.filename), lowering.loc.line
        lower_instruction(lowering, instruction)

    def location(builder: Any, line: int) -> object:
        add = builder.module.add_debug_info
        scope = builder.subprograms[-1]
        path, line = lowered.get(builder, (builder.filepath, line))
        if path != builder.filepath:
            directory, filename = os.path.split(path)
            file = add("DIFile", {"directory": directory, "filename": filename})
            scope = add("DILexicalBlockFile", {"scope": scope, "file": file, "discriminator": 0})
        return add("DILocation", {"line": line, "column": 1, "scope": scope})

    def ignore(*args: object, **kwargs: object) -> None:
        pass

    with (
        mock.patch.object(Lower, "lower_inst", lower_inst),
        mock.patch.multiple(
            CUDADIBuilder, _di_location=location, mark_variable=ignore, update_variable=ignore
        ),
    ):
        yield


def nvvm_release() -> str:
    """NVVM's release, such as 13.0.88. Only the header of the PTX that it writes tells that."""
    from numba.cuda.cudadrv import nvvm

    versions = ", ".join(f"i32 {number}" for number in nvvm.NVVM().get_ir_version())
    empty_module = (
        f'target triple = "nvptx64-nvidia-cuda"\ntarget datalayout = "{nvvm.NVVM().data_layout}"\n'
        f"!nvvmir.version = !{{!0}}\n!0 = !{{{versions}}}\n"
    )
    return re.findall(r"release .*, V([\d.]+)", nvvm.compile_ir(empty_module).decode())[0]


class InlineAsm(NamedTuple):
    """The arguments of `primitives.instruction`, which explains them."""

    text: str
    gives: str
    takes: str
    updates: bool
    pure: bool
    hint_since: int


def intrinsic(
    asm: InlineAsm, emulation: Callable[..., object], min_arch: int = 0, older_text: str = ""
) -> object:
    """Makes a function that kernels can call, with the name and the parameters of `emulation`."""
    from numba.cuda import extending, types

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> object:
        if _is_older_than(asm.hint_since):
            return context.get_dummy_value()
        chosen = asm._replace(text=older_text) if _is_older_than(min_arch) else asm
        return _emit(chosen, context, builder, signature, values)

    def typer(typing_context: object, *arguments: object) -> object:
        results = [] if asm.updates else [_register_type(letter) for letter in asm.gives]
        if len(results) > 1:
            return types.BaseTuple.from_types(results)(*arguments), lower
        return (results[0] if results else types.none)(*arguments), lower

    # Numba reads the primitive's parameters from this signature.
    names = ["typing_context", *inspect.signature(emulation).parameters]
    plain = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    vars(typer)["__signature__"] = inspect.Signature(plain)
    typer.__name__ = emulation.__name__
    typer.__doc__ = emulation.__doc__
    return extending.intrinsic(typer)


def _is_older_than(arch: int) -> bool:
    """Whether the kernel that is being compiled is for an older architecture."""
    from numba.cuda.core.targetconfig import ConfigStack

    return bool(arch) and ConfigStack().top().compute_capability[:2] < divmod(arch, 10)


def _register_type(letter: str) -> Any:
    from numba.cuda import types

    return {"f": types.float32, "d": types.float64, "r": types.int32, "l": types.int64}[letter]


def _emit(asm: InlineAsm, context: Any, builder: Any, signature: Any, values: Any) -> object:
    """Emits the LLVM IR of one call of a primitive, and returns its result."""
    from llvmlite import ir
    from numba.cuda import types

    arguments = zip(values, signature.args, strict=True)

    def element_pointer() -> Any:
        """Consumes two arguments: an array or a pointer, and an index."""
        base, base_type = next(arguments)
        if isinstance(base_type, types.Array):
            base = context.make_array(base_type)(context, builder, base).data
        return builder.gep(base, [context.cast(builder, *next(arguments), types.int64)])

    def operand(letter: str) -> Any:
        if letter == "p":
            return builder.ptrtoint(element_pointer(), ir.IntType(64))
        if letter == "s":
            generic = element_pointer()
            shared = builder.addrspacecast(generic, ir.PointerType(generic.type.pointee, SHARED))
            return builder.ptrtoint(shared, ir.IntType(32))
        return context.cast(builder, *next(arguments), _register_type(letter))

    updated = []
    if asm.updates:
        first = element_pointer()
        updated = [builder.gep(first, [ir.IntType(64)(at)]) for at in range(len(asm.gives))]
    inputs = [operand(letter) for letter in asm.takes]
    inputs += [builder.load(pointer) for pointer in updated]

    constraints = [f"={letter}" for letter in asm.gives]
    constraints += asm.takes.replace("p", "l").replace("s", "r")
    constraints += [str(at) for at in range(len(updated))]  # A digit ties an input to an output.
    if not asm.pure:
        constraints.append("~{memory}")

    outputs = [context.get_value_type(_register_type(letter)) for letter in asm.gives]
    several = len(outputs) > 1
    returned = ir.LiteralStructType(outputs) if several else next(iter(outputs), ir.VoidType())
    asm_type = ir.FunctionType(returned, [value.type for value in inputs])
    result = builder.asm(asm_type, asm.text, ",".join(constraints), inputs, not asm.pure)
    items = [builder.extract_value(result, i) if several else result for i in range(len(outputs))]
    for pointer, item in zip(updated, items, strict=False):
        builder.store(item, pointer)
    if asm.updates or not outputs:
        return context.get_dummy_value()
    return context.make_tuple(builder, signature.return_type, items) if several else result


def device_array(view: View) -> object:
    """Wraps device memory as a Numba array, without a copy."""
    from cuda.bindings.driver import CUdeviceptr
    from numba.cuda.cudadrv import devicearray, driver

    pointer = CUdeviceptr(view.address)
    memory = driver.MemoryPointer(cuda.current_context(), pointer, view.extent[1], owner=view)
    return devicearray.DeviceNDArray(view.shape, view.strides, view.dtype, gpu_data=memory)


def free_pending_memory() -> None:
    """Frees the arrays whose deallocation Numba has deferred."""
    cuda.current_context().memory_manager.deallocations.clear()


class Uncompiled(BaseException):
    """A `@cuda.jit` kernel was launched under `deferred_compiling` before it had been compiled."""

    def __init__(self, dispatcher: Any, argument_types: tuple[Any, ...]) -> None:
        self.dispatcher = dispatcher
        self.argument_types = argument_types

    def job(self) -> Callable[[], object]:
        """Compiles it, in any process that has a GPU. The result can be pickled."""
        given = self.dispatcher.py_func, self.argument_types, self.dispatcher.targetoptions
        return functools.partial(_compiled_kernel, *given)

    def adopt(self, kernel: object) -> None:
        self.dispatcher.add_overload(kernel, self.argument_types)


@contextlib.contextmanager
def deferred_compiling() -> Iterator[None]:
    """Meanwhile, a launch of a `@cuda.jit` kernel raises `Uncompiled` in place of compiling."""
    from numba.cuda.dispatcher import CUDADispatcher

    def defer(dispatcher: Any, *arguments: object) -> object:
        types = tuple(map(dispatcher.typeof_pyval, arguments))
        if types not in dispatcher.overloads:
            raise Uncompiled(dispatcher, types)
        return dispatcher.overloads[types]

    with mock.patch.object(CUDADispatcher, "_compile_for_args", defer):
        yield


def _compiled_kernel(fn: Callable[..., None], types: object, options: dict[str, Any]) -> object:
    from numba.cuda.dispatcher import _Kernel

    kernel = _Kernel(fn, types, **options)
    kernel.bind()
    return kernel


def with_line_tables() -> None:
    """From now on, every `@cuda.jit` kernel of this process is compiled with its source lines."""
    from numba.cuda.dispatcher import _Kernel

    original = _Kernel.__init__

    def with_lines(kernel: object, *args: object, **options: object) -> None:
        original(kernel, *args, **options | {"lineinfo": not options.get("debug")})

    _Kernel.__init__ = with_lines
