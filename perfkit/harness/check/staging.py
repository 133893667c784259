"""A case on a device: the images that its arrays start from, and the buffers that launches use."""

import random
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from perfkit.device.base import Device, Job
from perfkit.driver import Memory, View
from perfkit.harness.check.case import Case
from perfkit.harness.check.layout import INPUT_GUARD, OUTPUT_GUARD, Layout, sentinel
from perfkit.spec import Scratch, Variant

OperandKind = Literal["input", "output", "inplace", "scratch"]
WRITTEN: tuple[OperandKind, ...] = ("output", "inplace")
# These are restored before a launch. Scratch memory belongs to its variant, and is zeroed once.
LOADED: tuple[OperandKind, ...] = ("input", *WRITTEN)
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

    def operand(self, name: str, variant: Variant, prepared: Mapping[str, Any]) -> Operand:
        value = prepared.get(name)
        owner: Hashable = variant.prepare if name in prepared else None
        owner = variant.name if isinstance(value, Scratch) else owner
        if (owner, name) not in self._operands:
            kind, layout, values = self._contents(name, value)
            image = layout.image(values, INPUT_GUARD if kind == "input" else OUTPUT_GUARD)
            key = owner, name, layout.size
            rank = self.case.problem.homes.get(name, 0)
            self._operands[owner, name] = Operand(
                name, kind, layout, self.device.upload(image), key, rank
            )
        return self._operands[owner, name]

    def _contents(self, name: str, prepared: Any) -> tuple[OperandKind, Layout, np.ndarray]:
        case = self.case
        if isinstance(prepared, Scratch):
            shape = tuple(np.atleast_1d(prepared.shape).tolist())
            dtype = np.dtype(prepared.dtype)
            return "scratch", Layout.packed(shape, dtype), np.zeros((), dtype)
        if prepared is not None:
            return "input", Layout.of(prepared), prepared
        if name in case.arrays:
            kind: OperandKind = "inplace" if name in case.problem.inplace else "input"
            return kind, Layout.of(case.arrays[name]), case.arrays[name]
        layout = case.outputs[name]
        return "output", layout, sentinel(layout.dtype, case.expected.get(name))
