"""Turns a line of PTX into a function that kernels can call."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from numba import cuda

from perfkit.device.views import SIMULATED

# NVVM's number for shared memory's address space.
SHARED = 3


def device_function(fn: Callable[..., Any]) -> Any:
    """A helper for kernels. It is always inlined: typing a real call would need a GPU."""
    return cuda.jit(device=True, inline="always")(fn)


def instruction(
    text: str,
    gives: str = "",
    takes: str = "",
    *,
    updates: bool = False,
    pure: bool = False,
    hint_since: int = 0,
) -> Callable[[Callable[..., Any]], Any]:
    """Makes a primitive of the PTX in `text`. The decorated body is its twin in the simulator.

    `gives` and `takes` have a letter for each operand, which `text` names $0, $1 and so on: `f` is
    float32, `r` int32 and `l` int64. `p` takes two arguments, a pointer and an index, and passes
    that element's address; `s` does the same with the 32-bit address in a shared array. Several
    results come as a tuple. Unless the instruction is `pure`, the compiler keeps it, and keeps it
    in order with every access to memory. A mere hint is left out on architectures older than
    `hint_since`.

    One that `updates` returns nothing. Its first two arguments are a local array and an index, and
    the elements from there on are the operands of `gives`, which it both reads and writes.
    """

    def decorate(twin: Callable[..., Any]) -> Any:
        if SIMULATED:
            return twin
        return _intrinsic(text, gives, takes, updates, pure, hint_since, twin)

    return decorate


def _intrinsic(
    text: str,
    gives: str,
    takes: str,
    updates: bool,
    pure: bool,
    since: int,
    twin: Callable[..., Any],
) -> Any:
    from llvmlite import ir
    from numba.cuda import types
    from numba.cuda.core.targetconfig import ConfigStack
    from numba.cuda.extending import intrinsic

    def kind(letter: str) -> Any:
        return {"f": types.float32, "r": types.int32, "l": types.int64}[letter]

    def element(context: Any, builder: Any, pending: Iterator[Any]) -> Any:
        value, typ = next(pending)
        if isinstance(typ, types.Array):
            value = context.make_array(typ)(context, builder, value).data
        return builder.gep(value, [context.cast(builder, *next(pending), types.int64)])

    def operand(context: Any, builder: Any, pending: Iterator[Any], letter: str) -> Any:
        if letter == "p":
            return builder.ptrtoint(element(context, builder, pending), ir.IntType(64))
        if letter == "s":
            generic = element(context, builder, pending)
            shared = builder.addrspacecast(generic, ir.PointerType(generic.type.pointee, SHARED))
            return builder.ptrtoint(shared, ir.IntType(32))
        return context.cast(builder, *next(pending), kind(letter))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if since and ConfigStack().top().compute_capability[:2] < divmod(since, 10):
            return context.get_dummy_value()
        pending, places = zip(values, signature.args, strict=True), []
        if updates:
            first = element(context, builder, pending)
            places = [builder.gep(first, [ir.IntType(64)(at)]) for at in range(len(gives))]
        inputs = [operand(context, builder, pending, letter) for letter in takes]
        inputs += [builder.load(place) for place in places]
        outputs = [context.get_value_type(kind(letter)) for letter in gives]
        returned = ir.LiteralStructType(outputs) if outputs[1:] else [*outputs, ir.VoidType()][0]
        constraints = [f"={letter}" for letter in gives] + list(
            takes.replace("p", "l").replace("s", "r")
        )
        constraints += [str(at) for at in range(len(places))] + ([] if pure else ["~{memory}"])
        shape = ir.FunctionType(returned, [value.type for value in inputs])
        result = builder.asm(shape, text, ",".join(constraints), inputs, side_effect=not pure)
        several = len(gives) > 1
        items = [builder.extract_value(result, i) if several else result for i in range(len(gives))]
        for place, item in zip(places, items, strict=False):
            builder.store(item, place)
        if updates or not gives:
            return context.get_dummy_value()
        return context.make_tuple(builder, signature.return_type, items) if several else result

    def typer(typing_context: Any, *arguments: Any) -> Any:
        results = [] if updates else [kind(letter) for letter in gives]
        result = types.BaseTuple.from_types(results) if results[1:] else [*results, types.none][0]
        return result(*arguments), lower

    # Numba reads the primitive's arguments from this signature.
    names = ["typing_context", *inspect.signature(twin).parameters]
    plain = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    vars(typer)["__signature__"] = inspect.Signature(plain)
    typer.__name__, typer.__doc__ = twin.__name__, twin.__doc__
    return intrinsic(typer)
