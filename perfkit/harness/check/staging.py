"""A case on a device: the images that its arrays start from, and the buffers that launches use."""

import math
import random
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from perfkit import arrays
from perfkit.arrays import Array
from perfkit.device.base import Device, Job
from perfkit.driver import Memory, View
from perfkit.dtypes import is_float
from perfkit.harness.check.case import Case
from perfkit.harness.check.layout import INPUT_GUARD, OUTPUT_GUARD, Layout, sentinel
from perfkit.spec import Scratch, Variant, Weight

# "state" is what a module may update, such as BatchNorm's statistics. It is restored, not judged.
OperandKind = Literal["input", "output", "inplace", "state", "scratch"]
WRITTEN: tuple[OperandKind, ...] = ("output", "inplace")
RESTORED: tuple[OperandKind, ...] = (*WRITTEN, "state")
# These are loaded before a launch. Scratch memory belongs to its variant, and is zeroed once.
LOADED: tuple[OperandKind, ...] = ("input", *RESTORED)
# These hold what a launch reads, so loading only them leaves an earlier answer in the outputs.
READ: tuple[OperandKind, ...] = ("input", "inplace", "state")
# A returned float result is poisoned by repeating an image of at most this many elements.
POISON_ELEMENTS = 1 << 24
LARGEST_SHIFT = 2 << 20


@dataclass(frozen=True, eq=False)
class Operand:
    """An array that a variant takes. `image` is its starting state on the device, with guards.

    Operands with one `key` use the same buffers, whichever variant or draw they belong to.
    """

    name: str
    kind: OperandKind
    layout: Layout
    image: Memory
    key: Hashable
    rank: int


class Buffers:
    """Holds `copies` buffers for every operand, which are allocated when first asked for.

    An allocator hands out the same few addresses again and again, and the offset between two arrays
    biases a time. With a `shuffler`, each operand starts at a random offset in its allocation.
    """

    def __init__(self, device: Device, copies: int, shuffler: random.Random | None = None) -> None:
        self.device = device
        self.copies = copies
        self.shuffler = shuffler
        self.slabs: dict[Hashable, Memory] = {}
        self.starts: dict[Hashable, int] = {}

    def address(self, operand: Operand, copy: int) -> int:
        key = operand.key
        size = operand.layout.size
        if key not in self.slabs:
            shift = self.shuffler.randrange(0, LARGEST_SHIFT, 1024) if self.shuffler else 0
            self.slabs[key] = self.device.allocate(shift + self.copies * size, operand.rank)
            self.starts[key] = self.slabs[key].address + shift
        return self.starts[key] + copy * size

    def view(self, operand: Operand, copy: int) -> View:
        return operand.layout.view(self.address(operand, copy), self.slabs[operand.key])

    def against(self, image: Memory, operand: Operand, copy: int) -> Job:
        """The job that copies `image` to an operand's buffer, or compares the two."""
        return self.address(operand, copy), image.address, operand.layout.size

    def contains(self, address: int) -> bool:
        return any(0 <= address - slab.address < slab.nbytes for slab in self.slabs.values())


class DeviceInputs:
    """Uploads each of a case's arrays once, when a variant first takes it."""

    def __init__(self, device: Device, case: Case) -> None:
        self.device = device
        self.case = case
        self._operands: dict[tuple[Hashable, str], Operand] = {}
        # These map an input array's id to it and its image: this case's, and another's.
        self._sources: dict[int, tuple[Array, Memory]] = {}
        self._shared: Mapping[int, tuple[Array, Memory]] = {}

    def edge_case(self, name: str) -> "DeviceInputs":
        """The inputs of an edge case, which share the images of the arrays that it leaves alone."""
        edge = DeviceInputs(self.device, self.case.edge_case(name))
        edge._shared = self._sources
        return edge

    def operand(self, name: str, variant: Variant, prepared: Mapping[str, Any]) -> Operand:
        value = prepared.get(name)
        owner: Hashable = variant.prepare if name in prepared else None
        owner = variant.name if isinstance(value, Scratch | Weight) else owner
        if (owner, name) not in self._operands:
            kind, layout, values = self._contents(name, value)
            if kind == "input" and id(values) in self._shared:
                image = self._shared[id(values)][1]
            else:
                guard = INPUT_GUARD if kind == "input" else OUTPUT_GUARD
                image = self._image(layout, values, guard)
            key = owner, name, layout.size
            rank = self.case.problem.homes.get(name, 0)
            self._operands[owner, name] = Operand(name, kind, layout, image, key, rank)
            if arrays.is_tensor(values) and values is self.case.arrays.get(name):
                # The case keeps a view of the image instead, which saves a copy of every input.
                view: Any = self.device.wrap(layout.view(image.address, image), "torch")
                view.requires_grad_(self.case.arrays[name].requires_grad)
                self.case.inputs[name] = self.case.arrays[name] = values = view
            if kind == "input":
                self._sources[id(values)] = values, image
        return self._operands[owner, name]

    def returned(self, name: str) -> Operand:
        """The sentinels for an output that a variant allocates, as a dense array."""
        if ("returned", name) not in self._operands:
            output = self.case.outputs[name]
            count = math.prod(output.shape)
            shape = (min(count, POISON_ELEMENTS),) if is_float(output.dtype) else output.shape
            layout = Layout.packed(shape, output.dtype)
            values = sentinel(output.dtype, self.case.expected.get(name))
            image = self._image(layout, values, OUTPUT_GUARD)
            self._operands["returned", name] = Operand(name, "output", layout, image, None, 0)
        return self._operands["returned", name]

    def _image(self, layout: Layout, values: Array, guard: int) -> Memory:
        """A tensor goes into its image without passing through the host."""
        if not arrays.is_tensor(values):
            return self.device.upload(layout.image(values, guard))
        image = self.device.allocate(layout.size)
        whole = View(image.address, (layout.size,), (1,), np.dtype(np.uint8), owner=image)
        with self.device.using("torch"):
            as_bytes: Any = self.device.wrap(whole, "torch")
            as_bytes.fill_(guard)
            if arrays.count(values) and math.prod(layout.shape):
                target = arrays.bits(self.device.wrap(layout.view(image.address, image), "torch"))
                source = arrays.bits(values.detach()).expand(layout.shape)
                # An expanded axis has one place for all its elements, which `copy_` refuses.
                once = tuple(slice(None if stride else 1) for stride in layout.strides)
                target[once].copy_(source[once])
        return image

    def _contents(self, name: str, prepared: Any) -> tuple[OperandKind, Layout, Array]:
        case = self.case
        if isinstance(prepared, Weight):
            is_state = prepared.is_state or case.reference.updates_weights
            return "state" if is_state else "input", Layout.of(prepared.array), prepared.array
        if isinstance(prepared, Scratch):
            shape = tuple(np.atleast_1d(prepared.shape).tolist())
            dtype = arrays.numpy_dtype(prepared.dtype)
            return "scratch", Layout.packed(shape, dtype), np.zeros((), dtype)
        if prepared is not None:
            return "input", Layout.of(prepared), prepared
        if name in case.arrays:
            kind: OperandKind = "inplace" if name in case.inplace else "input"
            return kind, Layout.of(case.arrays[name]), case.arrays[name]
        layout = case.outputs[name]
        return "output", layout, sentinel(layout.dtype, case.expected.get(name))
