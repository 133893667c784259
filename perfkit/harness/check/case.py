"""A case: a problem at one shape, with one draw of its inputs."""

import functools
import math
from collections.abc import Callable
from typing import Any

from perfkit import arrays
from perfkit.arrays import Array
from perfkit.dtypes import Unit
from perfkit.errors import UsageError, require, unknown
from perfkit.harness.check.inputs import checked_values, draw_inputs, edge_inputs
from perfkit.harness.check.layout import Layout
from perfkit.harness.check.outputs import output_layouts
from perfkit.harness.check.reference import Reference
from perfkit.spec import (
    Adapter,
    Default,
    DeviceKind,
    Problem,
    Shape,
    Variant,
    Weight,
    calls,
    is_non_negative,
    shape_text,
    with_defaults,
)


class Case:
    """The inputs are drawn at once. All that follows from them is worked out when first needed.

    draw: the number of this draw for the seed.
    limit: the most bytes that one input may take.
    kind: where the tensors of a PyTorch problem lie. NumPy's arrays are always on the host.
    inputs: stand in for a draw, as an edge case's do.
    """

    def __init__(
        self,
        problem: Problem,
        shape: Shape,
        seed: int,
        draw: int = 0,
        limit: float = math.inf,
        kind: DeviceKind = "cpu",
        inputs: dict[str, Any] | None = None,
    ) -> None:
        self.problem = problem
        self.shape = shape
        self.seed = seed
        self.draw = draw
        self.kind = kind
        self.has_tensors = problem.arrays == "torch"
        # This is PyTorch's name for the device that the arrays lie on.
        self.place = "cuda" if self.has_tensors and kind == "gpu" else "cpu"
        self.keys = with_defaults(problem, shape)
        self.text = shape_text(shape)
        seeds = [seed, draw] if draw else seed
        self.inputs = inputs or draw_inputs(problem, shape, seeds, limit, kind)
        self.arrays = {k: v for k, v in self.inputs.items() if self.is_operand(v)}
        self.input_bytes = sum(array.nbytes for array in self.arrays.values())
        for name in problem.inplace:
            if name not in self.arrays:
                raise unknown("in-place input", name, self.arrays)
        self._prepared: dict[Callable[..., object], dict[str, Any]] = {}

    def is_operand(self, value: Any) -> bool:
        """Whether a value gets buffers. A tensor that was left on the host is passed as it is."""
        return (
            value.device.type == self.place if arrays.is_tensor(value) else arrays.is_array(value)
        )

    def another_draw(self, later: int = 1) -> "Case":
        return Case(self.problem, self.shape, self.seed, self.draw + later, kind=self.kind)

    def edge_case(self, name: str) -> "Case":
        """This case with the inputs that one of the problem's `edge_cases` gives."""
        replaced = edge_inputs(self.problem, name, self.inputs, self.keys, self.seed, self.kind)
        inputs = self.inputs | replaced
        edge = Case(self.problem, self.shape, self.seed, self.draw, kind=self.kind, inputs=inputs)
        for prepare, made in self._prepared.items():  # Repacking weights again would be slow.
            if not replaced.keys() & calls.taken(prepare, "`prepare`", self.inputs, self.keys):
                edge._prepared[prepare] = made
        try:
            _ = edge.outputs  # This runs the reference, whose errors are no variant's.
        except UsageError as error:
            raise UsageError(f"On the edge case {name!r}: {error}") from error
        return edge

    def has_inputs_of(self, other: "Case") -> bool:
        """Whether both drew the same arrays."""
        if not self.arrays or self.arrays.keys() != other.arrays.keys():
            return False
        return all(arrays.same(array, other.arrays[name]) for name, array in self.arrays.items())

    @functools.cached_property
    def reference(self) -> Reference:
        given = self.problem, self.keys, self.inputs, self.arrays, self.seed, self.text
        if not self.has_tensors:
            return Reference(*given)
        from perfkit.harness.check.torch_reference import TorchReference

        return TorchReference(*given)

    @property
    def expected(self) -> dict[str, Array]:
        return self.reference.expected

    @property
    def inplace(self) -> tuple[str, ...]:
        return self.reference.inplace

    @functools.cached_property
    def outputs(self) -> dict[str, Layout]:
        return output_layouts(self.problem, self.keys, self.inputs, self.reference)

    def cost(self, fn: Callable[..., float], what: str) -> int:
        value = calls.call(fn, what, self.keys, self.inputs)
        require(is_non_negative(value), f"{what} must give a count, not {value!r}.")
        return round(value)

    @functools.cached_property
    def _operations(self) -> tuple[int | None, Unit]:
        return self.reference.operations()

    @functools.cached_property
    def flops(self) -> int | None:
        fn = self.problem.flops
        return self.cost(fn, self.problem.part("flops")) if fn else self._operations[0]

    @property
    def unit(self) -> Unit:
        return self._operations[1] if isinstance(self.problem.unit, Default) else self.problem.unit

    @functools.cached_property
    def bytes(self) -> int:
        if self.problem.bytes:
            return self.cost(self.problem.bytes, self.problem.part("bytes"))
        written = (out for name, out in self.outputs.items() if name not in self.reference.aliases)
        return self.input_bytes + sum(math.prod(out.shape) * out.dtype.itemsize for out in written)

    def weights(self, variant: Variant) -> dict[str, Weight]:
        return variant.fn.weights(self.place) if isinstance(variant.fn, Adapter) else {}

    def prepared(self, variant: Variant) -> dict[str, Any]:
        """A variant's weights, and what its `prepare` gives. An exception there is its failure."""
        if (prepare := variant.prepare) is None:
            return self.weights(variant)
        if prepare not in self._prepared:
            what = variant.part("prepare")
            values = {**self.keys, **self.inputs}
            if self.has_tensors:  # No tensor is read-only, so it gets copies.
                values |= {name: arrays.copy(tensor) for name, tensor in self.arrays.items()}
            names = calls.taken(prepare, what, self.inputs, self.keys)
            made = prepare(**{name: values[name] for name in names})
            made = checked_values(made, what, scratch=True, tensors=self.has_tensors)
            for name in made:
                require(name not in self.outputs, f"{what} may not replace the output {name!r}.")
            self._prepared[prepare] = made
        return self._prepared[prepare]
