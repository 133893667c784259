"""Turns a line of PTX into a function that kernels can call."""

import inspect
from collections.abc import Callable
from typing import Any

from numba import cuda

from perfkit.device.views import SIMULATED


def device_function(fn: Callable[..., Any]) -> Any:
    """A helper for kernels. It is always inlined: typing a real call would need a GPU."""
    return cuda.jit(device=True, inline="always")(fn)


def instruction(
    text: str, gives: str = "", takes: str = "", *, pure: bool = False, hint_since: int = 0
) -> Callable[[Callable[..., Any]], Any]:
    """Makes a primitive of the PTX in `text`. The decorated body is its twin in the simulator.

    `gives` and `takes` have a letter for each operand, which `text` names $0, $1 and so on: `f` is
    float32, `r` int32 and `l` int64. `p` takes two arguments, a pointer and an index, and passes
    that element's address. Several results come as a tuple. Unless the instruction is `pure`, the
    compiler keeps it, and keeps it in order with every access to memory. A mere hint is left out
    on architectures older than `hint_since`.
    """

    def decorate(twin: Callable[..., Any]) -> Any:
        return twin if SIMULATED else _intrinsic(text, gives, takes, pure, hint_since, twin)

    return decorate


def _intrinsic(
    text: str, gives: str, takes: str, pure: bool, since: int, twin: Callable[..., Any]
) -> Any:
    from llvmlite import ir
    from numba.cuda import types
    from numba.cuda.core.targetconfig import ConfigStack
    from numba.cuda.extending import intrinsic

    def kind(letter: str) -> Any:
        return {"f": types.float32, "r": types.int32, "l": types.int64}[letter]

    def operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
        pending = zip(values, signature.args, strict=True)
        found = []
        for letter in takes:
            value, typ = next(pending)
            if letter != "p":
                found.append(context.cast(builder, value, typ, kind(letter)))
                continue
            if isinstance(typ, types.Array):
                value = context.make_array(typ)(context, builder, value).data
            index = context.cast(builder, *next(pending), types.int64)
            found.append(builder.ptrtoint(builder.gep(value, [index]), ir.IntType(64)))
        return found

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if since and ConfigStack().top().compute_capability < divmod(since, 10):
            return context.get_dummy_value()
        inputs = operands(context, builder, signature, values)
        outputs = [context.get_value_type(kind(letter)) for letter in gives]
        returned = ir.LiteralStructType(outputs) if outputs[1:] else [*outputs, ir.VoidType()][0]
        constraints = [f"={letter}" for letter in gives] + list(takes.replace("p", "l"))
        constraints += [] if pure else ["~{memory}"]
        shape = ir.FunctionType(returned, [value.type for value in inputs])
        result = builder.asm(shape, text, ",".join(constraints), inputs, side_effect=not pure)
        if len(gives) > 1:
            items = [builder.extract_value(result, at) for at in range(len(gives))]
            return context.make_tuple(builder, signature.return_type, items)
        return result if gives else context.get_dummy_value()

    def typer(typing_context: Any, *arguments: Any) -> Any:
        results = [kind(letter) for letter in gives]
        result = types.BaseTuple.from_types(results) if results[1:] else [*results, types.none][0]
        return result(*arguments), lower

    # Numba reads the primitive's arguments from this signature.
    names = ["typing_context", *inspect.signature(twin).parameters]
    plain = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    vars(typer)["__signature__"] = inspect.Signature(plain)
    typer.__name__, typer.__doc__ = twin.__name__, twin.__doc__
    return intrinsic(typer)
