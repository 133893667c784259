"""Joins a variant to a case on a device: which arguments it takes, and how it is called."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from perfkit.arrays import is_array
from perfkit.device.base import Job
from perfkit.driver import Work
from perfkit.errors import require
from perfkit.harness.check.case import Case
from perfkit.harness.check.staging import LOADED, Buffers, DeviceInputs, Operand, OperandKind
from perfkit.spec import Adapter, Scratch, Variant, Weight, calls


def argument_names(case: Case, variant: Variant, prepared: Mapping[str, object]) -> list[str]:
    """What the variant takes. It raises UsageError where that cannot be served."""
    what = variant.part()
    inplace = case.inplace
    fresh = [name for name in case.outputs if name not in inplace]
    if isinstance(variant.fn, Adapter):
        return variant.fn.names([*case.inputs, *prepared], fresh, list(case.keys))
    offered = [*case.inputs, *prepared, *case.outputs]
    names = calls.taken(variant.fn, what, offered, [*case.keys, "stream", "streams"])
    # What `prepare` has made of a grid's value replaces that value.
    names += [name for name in prepared if name in calls.fixed_names(variant.fn)]
    if variant.role != "probe":
        wanted = [*inplace, *(fresh if set(fresh) & set(names) else [])]
        missing = [name for name in wanted if name not in names]
        require(not missing, f"{what} must take {', '.join(map(repr, missing))} too.")
    return names


class Binding:
    """A variant with its arguments at one case.

    operands, scalars: the arrays and the other values that it takes.
    returned: the outputs that it allocates and returns. These get no buffers, and serve only for
        their layout and their sentinels.
    """

    def __init__(self, inputs: DeviceInputs, variant: Variant) -> None:
        self.inputs = inputs
        self.device = inputs.device
        self.case = case = inputs.case
        self.variant = variant
        self.is_probe = variant.role == "probe"
        prepared = case.prepared(variant)
        self._names = argument_names(case, variant, prepared)
        values = {**case.keys, **case.inputs, **prepared}
        self.operands = {
            name: inputs.operand(name, variant, prepared)
            for name in self._names
            if name in case.outputs or _gets_buffers(case, values.get(name), name in prepared)
        }
        self.scalars = {k: values[k] for k in self._names if k in values and k not in self.operands}
        returned = [] if self.is_probe else [k for k in case.outputs if k not in self.operands]
        self.returned = {name: inputs.returned(name) for name in returned}
        self._needs_grad = [k for k in self.operands if getattr(values.get(k), "requires_grad", 0)]

    def calls(self, buffers: Buffers, copies: int) -> list[Work]:
        """A launch on each copy of the buffers, with all that can be done ahead already done."""
        fn = self.variant.fn
        library = self.variant.library
        streams = self.device.streams(self.case.problem.ranks, library)
        given: dict[str, object] = {"stream": streams[0], "streams": streams}
        common = {name: given[name] for name in self._names if name in given} | self.scalars
        # A `Launcher` takes views, since it would only turn a library's array into one again.
        bind_copies = getattr(fn, "bind_copies", None)

        def arguments(copy: int) -> dict[str, object]:
            views = {name: buffers.view(operand, copy) for name, operand in self.operands.items()}
            if bind_copies:
                return common | views
            return common | {name: self.device.wrap(view, library) for name, view in views.items()}

        if bind_copies:
            return bind_copies(arguments, copies)
        bind = getattr(fn, "bind", functools.partial(functools.partial, fn))
        if self._needs_grad and library == "torch":
            return [self._with_fresh_grads(bind, arguments(copy)) for copy in range(copies)]
        return [bind(**arguments(copy)) for copy in range(copies)]

    def _with_fresh_grads(self, bind: Callable[..., Work], arguments: dict[str, Any]) -> Work:
        """Autograd adds to `.grad`, so each launch must start without one."""
        leaves = [arguments[name].requires_grad_() for name in self._needs_grad]
        launch = bind(**arguments)

        def call() -> object:
            for leaf in leaves:
                leaf.grad = None
            return launch()

        return call

    def of_kind(self, *kinds: OperandKind) -> list[Operand]:
        return [operand for operand in self.operands.values() if operand.kind in kinds]

    def loads(self, buffers: Buffers, copies: int, *kinds: OperandKind) -> list[Job]:
        """The copies that put operands of these kinds into their starting state."""
        firsts = [buffers.against(operand.image, operand, 0) for operand in self.of_kind(*kinds)]
        return [
            (target + copy * size, source, size)
            for target, source, size in firsts
            for copy in range(copies)
        ]

    def load_all(self, buffers: Buffers, copies: int = 1) -> None:
        """Puts every operand into its starting state, as a variant's first launch needs."""
        self.device.copy(self.loads(buffers, copies, "scratch", *LOADED))


def _gets_buffers(case: Case, value: object, is_prepared: bool) -> bool:
    if is_prepared:
        return is_array(value) or isinstance(value, Scratch | Weight)
    return case.is_operand(value)


class SingleLaunch:
    """Calling it launches a binding once, across all ranks. It keeps what the variant returns."""

    def __init__(self, binding: Binding, buffers: Buffers) -> None:
        self._binding = binding
        self._call = binding.calls(buffers, 1)[0]
        self.result: object = None

    def __call__(self) -> None:
        with self._binding.device.forked(self._binding.case.problem.ranks):
            self.result = self._call()
